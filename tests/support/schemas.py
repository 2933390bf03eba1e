"""Draws a value together with a schema that accepts it, from every keyword of JSON Schema."""

import json
import re
import uuid

import jsonschema

FORMATS = jsonschema.FormatChecker(["date", "email", "ipv4", "uuid"])
_FORMATTED = {
    "date": ["2024-02-29", "2000-02-29", "1999-12-31"],
    "email": ["a.b@example.org"],
    "ipv4": ["192.0.2.255"],
    "uuid": ["123e4567-e89b-12d3-a456-426614174000"],
    "uuid4": ["9B1DEB4D-3b7d-4bad-9bdd-2b0d7b3dcb6d"],
}
_TEXTS = [
    "",
    "a",
    "catalog",
    "dog",
    "a/b",
    "ü",
    "🦊 거",
    'say "x"',
    "a\\b",
    "1\n2\t3",
    " x ",
    "\x7f",
    "\x01",
    "<b>",
    "007",
]
_NUMBERS = [0, 1, -1, 7, 12, 100, -250, 1234567890123456789, 0.5, -0.25, 3e-05, 19.75, 1e21, -0.0, 2.0]
_KEYS = ["a", "ab", "b", "path", "x-1", "a/b", "ключ", "type", "new text"]


@FORMATS.checks("uuid4", raises=ValueError)
def _is_uuid4(value):
    return not isinstance(value, str) or uuid.UUID(value).version == 4


def is_valid(schema, value):
    """By another library than the server's."""
    return jsonschema.Draft202012Validator(schema, format_checker=FORMATS).is_valid(value)


def keywords_of(schema):
    """And the names of its properties."""
    return set(re.findall(r'"([$\w]+)": ', json.dumps(schema)))


def draw_case(random, depth=2):
    """A schema of an object, and an object that it accepts."""
    drawing = _Drawing(random)
    schema, value = drawing.object(depth)
    schema |= {"$defs": drawing.definitions} if drawing.definitions else {}
    assert is_valid(schema, value), (schema, value)
    return schema, value


class _Drawing:
    def __init__(self, random):
        self.random = random
        self.definitions = {}

    def case(self, depth):
        kinds = [self.string, self.string, self.number, self.number, self.word] + [self.array, self.object] * depth
        schema, value = self.random.choice(kinds)(depth)
        return self.wrapped(schema, value) if self.random.random() < 0.4 else schema, value

    def some(self, *choices, chance=0.25):
        return {k: v for choice in choices if self.random.random() < chance for k, v in choice.items()}

    def wrapped(self, schema, value):
        other = {"type": "null"} if value is not None else {"type": "boolean"}
        name, kind = f"D{len(self.definitions)}", self.random.randrange(10)
        if kind < 2:
            self.definitions[name] = schema | ({"$dynamicAnchor": name} if kind else {})
            return {"$dynamicRef": f"#{name}"} if kind else {"$ref": f"#/$defs/{name}"}
        return [
            {"anyOf": [other, schema]},
            {"anyOf": [{"not": {}}, schema]},
            {"oneOf": [schema, other]},
            {"allOf": [{"type": schema["type"]}, schema]},
            {**schema, "not": {"enum": [{"never": 1}, *(v for v in ("b", 2, 3, []) if v != value)]}},
            {**schema, "if": {"type": schema["type"]}, "then": {"const": value}, "else": False},
            {"type": schema["type"], "enum": [value, "other"]},
            {"const": value},
        ][kind - 2]

    def word(self, depth):
        value = self.random.choice([True, False, None])
        return {"type": "null" if value is None else "boolean"}, value

    def string(self, depth):
        if self.random.random() < 0.25:
            name = self.random.choice(list(_FORMATTED))
            return {"type": "string", "format": name}, self.random.choice(_FORMATTED[name])
        value = self.random.choice(_TEXTS)
        patterns = ["^cat|dog$", r"^\d+$", "^[^<]*$", "a", r"^(?!b)", r"^[\w/]{1,8}$", r"(^|\s)x", "^.{0,7}$", "[ü거]"]
        pattern = self.random.choice([each for each in patterns if re.search(each, value, re.ASCII)])
        bounds = self.some({"minLength": len(value)}, {"maxLength": len(value) + 1}, {"pattern": pattern}, chance=0.4)
        return {"type": "string", **bounds}, value

    def number(self, depth):
        value = self.random.choice(_NUMBERS)
        kind = "integer" if isinstance(value, int) and self.random.random() < 0.7 else "number"
        gap = max(1, abs(value) // 2)
        # Not 19.75: the manual says that under `multipleOf` it cannot be written as 1.975e1.
        stepped = abs(value) < 999 and value % (1 if abs(value) > 1 else 0.25) == 0
        step = [{"multipleOf": self.random.choice([0.25, abs(value) or 3])}] * stepped
        bounds = {"minimum": value}, {"maximum": value}, {"exclusiveMinimum": value - gap}
        return {"type": kind, **self.some(*bounds, {"exclusiveMaximum": value + gap}, *step)}, value

    def array(self, depth):
        cases = [self.case(depth - 1) for _ in range(self.random.randrange(4))]
        schemas, value = [schema for schema, _ in cases], [item for _, item in cases]
        shapes = [{}]
        if cases:
            shapes = [
                {"items": {"anyOf": schemas}},
                {"prefixItems": schemas, self.random.choice(["items", "unevaluatedItems"]): False},
                {"prefixItems": schemas[:1], "items": {"anyOf": schemas}},
                {"contains": schemas[0], "minContains": 1, "maxContains": len(value)},
            ]
        unique = [{"uniqueItems": True}] * is_valid({"uniqueItems": True}, value)
        bounds = self.some({"minItems": len(value)}, {"maxItems": len(value) + 1}, *unique, chance=0.5)
        return {"type": "array", **self.random.choice(shapes), **bounds}, value

    def object(self, depth):
        cases = {key: self.case(depth - 1) for key in self.random.sample(_KEYS, self.random.randrange(1, 5))}
        schemas = {key: schema for key, (schema, _) in cases.items()}
        required = [key for key in cases if self.random.random() < 0.6]
        value = {key: item for key, (_, item) in cases.items() if key in required or self.random.random() < 0.8}
        (first, rest), last = (dict(list(schemas.items())[part]) for part in (slice(1), slice(1, None))), [*cases][-1]
        shapes = [
            {"properties": schemas},
            {"properties": schemas, "additionalProperties": False},
            {"properties": first | rest, "additionalProperties": {"type": "integer"}},
            {"properties": {k: v for k, v in schemas.items() if k != last}, "additionalProperties": schemas[last]},
            {"properties": rest, "patternProperties": {f"^{key}$": schema for key, schema in first.items()}},
            {"allOf": [{"properties": first}, {"properties": rest}], "unevaluatedProperties": False},
            {"properties": rest, "anyOf": [{"properties": first}, {"required": ["never"]}]},
        ]
        present = list(value)[:2]
        bounds = self.some(
            {"minProperties": len(value)},
            {"maxProperties": len(value)},
            {"propertyNames": {"maxLength": 8}},
            {"dependentRequired": dict.fromkeys(present, present)},
            {"dependentSchemas": {key: {"required": present} for key in present}},
            chance=0.15,
        )
        return {"type": "object", **self.random.choice(shapes), "required": required, **bounds}, value
