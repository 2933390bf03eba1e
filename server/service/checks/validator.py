"""The program that validates.

A schema can make validation take exponential time, or overflow a native stack. So it is confined to a process of its
own. It imports next to nothing, and so starts quickly.
"""

import json
import math
import re
from collections import Counter
from functools import lru_cache, partial
from itertools import product
from typing import Any, NoReturn

import jsonschema_rs
import regex

from server import confined
from server.chat.syntax.grammars.formats import FORMATS

# A schema is read as the newest draft that it fits, because clients mix them, whatever `$schema` says.
_DRAFTS: tuple[type[jsonschema_rs.Validator], ...] = (
    jsonschema_rs.Draft202012Validator,
    jsonschema_rs.Draft201909Validator,
    jsonschema_rs.Draft7Validator,
    jsonschema_rs.Draft4Validator,
)
_ANNOTATIONS = {"$schema", "$comment", "title", "description", "default", "examples", "deprecated"}
_NAMED_SCHEMAS = {"properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions"}
_VALUES = {"const", "enum", "dependentRequired"}
_COMBINING = ("$ref", "allOf", "anyOf", "oneOf")
_LONGEST_QUOTE = 200
_LONGEST_REMEMBERED = 2**15


class _LoosePattern:
    """Takes what JavaScript, Python or Rust would: they differ on `\\w`, and on patterns such as `[\\w-.]`."""

    def __init__(self, parent_schema: dict[str, Any], value: Any, schema_path: list[str | int]) -> None:
        # Python's own `$` also matches before a last newline.
        strict = re.sub(r"(?<!\\)\$\Z", r"\\Z", value)
        self._readings = [regex.compile(strict, flags) for flags in (regex.UNICODE, regex.ASCII)]

    def validate(self, instance: Any) -> None:
        if isinstance(instance, str) and not any(reading.search(instance) for reading in self._readings):
            _refuse("no match")


def schema_fault(scope: str, schema: str) -> str:
    """Why nothing can be checked against the schema, or nothing."""
    try:
        _validator(scope, schema)
    except jsonschema_rs.ValidationError as error:
        return f"at {_path(error.instance_path)}, {error.message[:_LONGEST_QUOTE]}"
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        return str(error)[:_LONGEST_QUOTE]
    return ""


def reply_fault(scope: str, schema: str, text: str) -> str:
    """Where the text breaks the schema and how, or nothing. It quotes no value."""
    try:
        value = json.loads(text, object_pairs_hook=_object, parse_float=_finite, parse_constant=_finite)
        _validator(scope, schema).validate(value)
    except jsonschema_rs.ValidationError as error:
        return f"{_path(error.instance_path)} breaks `{_keyword(error)}`"
    except json.JSONDecodeError:
        return "it is not complete JSON"
    except (ValueError, RecursionError) as error:
        return str(error)[:_LONGEST_QUOTE]
    return ""


def _validator(scope: str, schema: str) -> jsonschema_rs.Validator:
    return _remembered(scope, schema) if len(schema) <= _LONGEST_REMEMBERED else _compile(json.loads(schema))


@lru_cache(maxsize=64)
def _remembered(scope: str, schema: str) -> jsonschema_rs.Validator:
    return _compile(json.loads(schema))


def _compile(schema: Any) -> jsonschema_rs.Validator:
    standard, errors = _standard(schema), []
    drafts = _DRAFTS[1:] if "2019-09" in str(schema.get("$schema")) else _DRAFTS
    for keywords, draft in product((_LOOSE, None), drafts):
        try:
            validator: jsonschema_rs.Validator = draft(
                standard, formats=_FORMATS, validate_formats=True, offline=True, keywords=keywords
            )
            return validator
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            errors.append(error)
    raise errors[0]


def _standard(given: Any) -> Any:
    """The schema without the habits of OpenAPI and of early drafts, and without what asserts nothing."""
    if isinstance(given, list):
        return [_standard(item) for item in given]
    if not isinstance(given, dict):
        return given
    schema: dict[str, Any] = {}
    for keyword, value in given.items():
        if keyword in _NAMED_SCHEMAS and isinstance(value, dict):
            schema[keyword] = {name: _standard(child) for name, child in value.items()}
        elif keyword == "const" or not (value is None or keyword in _ANNOTATIONS):
            schema[keyword] = value if keyword in _VALUES else _standard(value)
    # As in the grammar, a pattern beats a format.
    if isinstance(schema.get("pattern"), str):
        schema.pop("format", None)
    if isinstance(schema.get("required"), bool):
        del schema["required"]
    elif isinstance(schema.get("required"), list):
        schema["required"] = list({str(key): key for key in schema["required"]}.values())
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)
    if schema.get("nullable") is True:
        # Only what can refuse null moves, so that pointers to the rest still hold.
        refusing = {key: schema.pop(key) for key in ("type", "enum", "const", "not", *_COMBINING) if key in schema}
        schema |= {"if": {"type": "null"}, "else": refusing} if "if" not in schema else {"anyOf": [_NULL, refusing]}
    return schema


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        _refuse(f"an object has the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} more than once")
    return members


def _finite(text: str) -> float:
    return number if math.isfinite(number := float(text)) else _refuse("a number is too large to read")


def _refuse(problem: str) -> NoReturn:
    raise ValueError(problem)


def _has_format(name: str, text: str) -> bool:
    return re.fullmatch(FORMATS[name], text) is not None


def _keyword(error: jsonschema_rs.ValidationError) -> str:
    """A schema of `false` has no keyword, so it goes by the one that holds it, or by its property's name."""
    return next((step for step in reversed(error.schema_path) if isinstance(step, str)), "false")[:_LONGEST_QUOTE]


def _path(steps: list[str | int]) -> str:
    written = (f".{step}" if str(step).isidentifier() else f"[{json.dumps(step)}]" for step in steps)
    return f"${''.join(written)}"[:_LONGEST_QUOTE]


_NULL = {"type": "null"}
_LOOSE: dict[str, Any] = {"pattern": _LoosePattern}
_FORMATS: dict[str, Any] = {name: partial(_has_format, name) for name in FORMATS}


def faults(scope: str, schemas: list[str], text: str | None) -> list[str]:
    return [schema_fault(scope, each) if text is None else reply_fault(scope, each, text) for each in schemas]


if __name__ == "__main__":
    confined.answer(faults)
