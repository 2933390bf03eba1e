"""Reduces a JSON schema to what a grammar can express, and says what had to go. The result is never narrower."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from server.chat.syntax.grammars.formats import FORMATS
from server.chat.syntax.grammars.nodes import (
    LOWER_BOUNDS,
    NOTHING,
    TYPES,
    UPPER_BOUNDS,
    Node,
    both,
    extra_member,
    types_of,
)
from speculative.internal import GrammarError

# These can ask for keys that `properties` does not list.
_CONDITIONAL = frozenset({"if", "then", "else", "dependencies", "dependentRequired", "dependentSchemas"})
_OPENING = frozenset({"$dynamicRef", "$recursiveRef", "unevaluatedProperties"})
_INEXPRESSIBLE = _OPENING | _CONDITIONAL - {"then", "else"} | {"not", "contains", "uniqueItems", "unevaluatedItems"}
_COMBINING = frozenset({"allOf", "anyOf", "$ref"})
_OPEN: Node = {"additionalProperties": {}}
_MAX_COUNTED_ITEMS = 1000
_MAX_DEPTH_THROUGH_REFERENCES = 200
# Choices multiply when they must hold together.
_MAX_COMBINATIONS = 256
# In characters of the nodes that are made for one value.
_MAX_WORK = 2**21


@dataclass(frozen=True)
class Schema:
    root: Node
    # What each `$ref` points to.
    definitions: Mapping[str, Node]
    # Keywords that are no longer enforced.
    loosened: frozenset[str] = frozenset()
    # What is wrong with the original, as opposed to inexpressible. Those parts allow anything.
    faults: tuple[str, ...] = ()
    _expanded: dict[str, list[Node]] = field(default_factory=dict, compare=False)

    def alternatives(self, node: Node) -> list[Node]:
        """What a node allows, as nodes of one type each, with no reference or choice at their top."""
        options = _Expansion(self.definitions, self._expanded).of(node)
        return [{**option, "type": kind} for option in options for kind in types_of(option)]

    def objects(self) -> list[Node]:
        """The root's alternatives as a call's arguments, which are always an object."""
        return [node for node in self.alternatives(self.root) if node["type"] == "object"] or [{"type": "object"}]

    def arguments(self) -> Node:
        """The root as one object. For a choice of objects it has the properties of all, and what each requires."""
        return self._arguments

    @cached_property
    def _arguments(self) -> Node:
        objects = self.objects()
        if len(objects) == 1:
            return {"properties": {}, "required": [], **objects[0]}
        choices: dict[str, list[Node]] = {}
        for node in objects:
            for key, child in node.get("properties", {}).items():
                choices.setdefault(key, []).append(child)
        extras = [extra for extra in map(extra_member, objects) if extra is not None]
        always = set.intersection(*({*node.get("required", ())} for node in objects))
        return {
            "properties": {key: {"anyOf": children} for key, children in choices.items()},
            "required": [key for key in objects[0].get("required", ()) if key in always],
            "additionalProperties": {"anyOf": extras} if extras else NOTHING,
        }


class _Expansion:
    """Takes the references and choices off the top of a node, in bounded time."""

    def __init__(self, definitions: Mapping[str, Node], expanded: dict[str, list[Node]]) -> None:
        self._definitions = definitions
        self._expanded = expanded
        self._work = 0

    def of(self, node: Node, following: tuple[str, ...] = ()) -> list[Node]:
        if not _COMBINING & node.keys():
            return [node]
        parts = [self.of(part, following) for part in node.get("allOf", ())]
        if "$ref" in node:
            parts.append(self._follow(node["$ref"], following))
        if "anyOf" in node:
            parts.append(self._distinct(option for part in node["anyOf"] for option in self.of(part, following)))
        options = [{keyword: value for keyword, value in node.items() if keyword not in _COMBINING}]
        for part in parts:
            if len(options) > 1 and len(options) * len(part) > max(_MAX_COMBINATIONS, len(options)):
                part = [_OPEN]
            options = part if options == [{}] else self._distinct(both(a, b) for a in options for b in part)
        return options

    def _follow(self, name: str, following: tuple[str, ...]) -> list[Node]:
        if name in following or len(following) > _MAX_DEPTH_THROUGH_REFERENCES:
            return [_OPEN]
        if name not in self._expanded:
            self._expanded[name] = self.of(self._definitions[name], (*following, name))
        return self._expanded[name]

    def _distinct(self, nodes: Iterable[Node]) -> list[Node]:
        found = {}
        for node in nodes:
            self._work += len(key := json.dumps(node))
            if self._work > _MAX_WORK:
                raise GrammarError("its `allOf`, `anyOf` and `$ref` have too many combinations")
            if types_of(node):
                found[key] = node
        return list(found.values())


def reduce_schema(original: Mapping[str, Any], *, types_only: bool = False, lenient: bool = False) -> Schema:
    """`types_only` keeps just the names and types of the top properties, for a schema that is too large as a whole.

    `lenient` is for tools, whose schemas have slips: a keyword that nothing satisfies is left out.
    """
    reducer = _Reducer(original, lenient)
    schema = Schema(reducer.node(original, 0), reducer.definitions, frozenset(reducer.loosened), tuple(reducer.faults))
    if not types_only:
        return schema
    arguments = schema.arguments()
    root = {
        "type": "object",
        "properties": {
            key: {"type": list(dict.fromkeys(option["type"] for option in schema.alternatives(node)))}
            for key, node in arguments["properties"].items()
        },
        "required": arguments["required"],
        "additionalProperties": NOTHING if extra_member(arguments) is None else {},
    }
    return Schema(root, {}, frozenset({"everything but names and types"}))


def check_depth(value: Any, limit: int) -> None:
    level = [value]
    for _ in range(limit):
        children = (item.values() if isinstance(item, dict | Mapping) else item for item in level)
        level = [child for items in children for child in items if isinstance(child, dict | list | tuple)]
        if not level:
            return
    raise GrammarError(f"it is nested over {limit} deep (see --max-schema-depth)")


class _Reducer:
    def __init__(self, document: Mapping[str, Any], lenient: bool) -> None:
        self._document = document
        self._lenient = lenient
        self.definitions: dict[str, Node] = {}
        self.loosened: set[str] = set()
        self.faults: list[str] = []

    def node(self, given: Any, depth: int) -> Node:
        if not isinstance(given, Mapping):
            if not isinstance(given, bool):
                self.faults.append("a schema must be an object")
            return NOTHING if given is False else {}
        # As zod writes `undefined`.
        if given.get("not") == {} or given.get("not") is True:
            return NOTHING
        if depth > _MAX_DEPTH_THROUGH_REFERENCES:
            self.loosened.add("$ref")
            return _OPEN
        left_out = {keyword for keyword in _INEXPRESSIBLE & given.keys() if given[keyword] is not False}
        self.loosened |= left_out
        node = (
            self._values(given) | self._bounds(given) | self._array(given, depth + 1) | self._object(given, depth + 1)
        )
        node |= self._combined(given, depth + 1)
        if self._lenient:
            self._drop_the_impossible(node)
        conditions, named = [given[key] for key in _CONDITIONAL & given.keys()], node.get("properties", {})
        if left_out & _OPENING or not all(key in named for key in _keys_in(conditions)):
            node = _OPEN | node
        return {"anyOf": [node, {"type": "null"}]} if given.get("nullable") is True else node

    def _drop_the_impossible(self, node: Node) -> None:
        if "enum" in node and "type" in node and not types_of(node):
            del node["enum"]
            self.loosened.add("enum")
        # It would also forbid the keys that the branches list.
        if "allOf" in node and "properties" not in node and node.get("additionalProperties") == NOTHING:
            del node["additionalProperties"]
            self.loosened.add("additionalProperties")

    def _values(self, given: Mapping[str, Any]) -> Node:
        node: Node = {}
        if "type" in given:
            kinds = given["type"] if isinstance(given["type"], list) else [given["type"]]
            # Google's clients write them in capitals.
            kinds = [kind.lower() if self._lenient and isinstance(kind, str) else kind for kind in kinds]
            if kinds and all(kind in TYPES for kind in kinds):
                node["type"] = kinds if isinstance(given["type"], list) else kinds[0]
            else:
                self.faults.append(f"`type` must be one of {', '.join(TYPES)}")
        values = [given["const"]] if "const" in given else self._typed(given, "enum", list)
        try:
            node |= {"enum": json.loads(json.dumps(values, allow_nan=False))} if values else {}
        except ValueError:
            self.faults.append("`enum` and `const` must hold finite numbers")
        named, search = self._typed(given, "format", str), self._typed(given, "pattern", str)
        # A pattern says exactly what its library takes, and a format only roughly.
        if search:
            return node | {"searches": [("pattern", search)]}
        if named and named not in FORMATS:
            self.loosened.add("format")
        return node | ({"searches": [("format", FORMATS[named])]} if named in FORMATS else {})

    def _bounds(self, given: Mapping[str, Any]) -> Node:
        node: Node = {}
        for keyword in (*LOWER_BOUNDS, *UPPER_BOUNDS, "multipleOf"):
            if (value := given.get(keyword)) is None or isinstance(value, bool):
                continue
            counts = keyword.endswith(("Length", "Items", "Properties"))
            most = 2**31 if keyword.endswith("Length") else _MAX_COUNTED_ITEMS
            number = isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
            if not number or (counts and not 0 <= value <= most) or (keyword == "multipleOf" and value <= 0):
                self.loosened.add(keyword)
            else:
                node[keyword] = int(value) if counts else value
        # The early drafts' way.
        for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
            if given.get(exclusive) is True and bound in node:
                node[exclusive] = node.pop(bound)
        return node

    def _array(self, given: Mapping[str, Any], depth: int) -> Node:
        first, rest = self._typed(given, "prefixItems", list), given.get("items")
        if isinstance(rest, list):
            first, rest = rest, given.get("additionalItems")
        node: Node = {"prefixItems": [self.node(item, depth) for item in first]} if first else {}
        return node if rest is None else node | {"items": self.node(rest, depth)}

    def _object(self, given: Mapping[str, Any], depth: int) -> Node:
        node: Node = {}
        for keyword in ("properties", "patternProperties"):
            if (children := self._typed(given, keyword, dict)) is not None:
                node[keyword] = {key: self.node(child, depth) for key, child in children.items()}
        if isinstance(given.get("required"), list):
            node["required"] = list(dict.fromkeys(key for key in given["required"] if isinstance(key, str)))
        for keyword in ("additionalProperties", "propertyNames"):
            if given.get(keyword) is not None:
                node[keyword] = self.node(given[keyword], depth)
        return node

    def _combined(self, given: Mapping[str, Any], depth: int) -> Node:
        parts = [self.node(part, depth) for part in self._typed(given, "allOf", list) or ()]
        for keyword in ("oneOf", "anyOf"):
            if branches := self._typed(given, keyword, list):
                parts.append({"anyOf": [self.node(branch, depth) for branch in branches]})
                if keyword == "oneOf":
                    self.loosened.add("oneOf (as anyOf)")
        if reference := self._typed(given, "$ref", str):
            parts.append(self._reference(reference, depth))
        return {"allOf": parts} if parts else {}

    def _reference(self, reference: str, depth: int) -> Node:
        if reference != "#" and not reference.startswith("#/"):
            # Another document is never fetched.
            self.loosened.add("$ref")
            return _OPEN
        if reference not in self.definitions:
            target: Any = self._document
            try:
                for step in unquote(reference).split("/")[1:]:
                    target = target[
                        int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")
                    ]
            except (LookupError, TypeError, ValueError):
                self.faults.append("a `$ref` points to nothing")
                return _OPEN
            self.definitions[reference] = {}
            self.definitions[reference] = self.node(target, depth)
        return {"$ref": reference}

    def _typed(self, given: Mapping[str, Any], keyword: str, kind: type) -> Any:
        value = given.get(keyword)
        if value is None or isinstance(value, kind):
            return value
        self.faults.append(f"`{keyword}` has the wrong type")
        return None


def _keys_in(given: Any) -> Iterator[str]:
    """The keys that some schemas may ask for, and more. A reference could ask for any, so it counts as one."""
    if isinstance(given, list):
        for item in given:
            yield from [item] if isinstance(item, str) else _keys_in(item)
    elif isinstance(given, Mapping):
        for keyword, value in given.items():
            if keyword == "properties" and isinstance(value, Mapping):
                yield from value
            else:
                yield from [keyword] if keyword in ("$ref", "patternProperties") else _keys_in(value)
