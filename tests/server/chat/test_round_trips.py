"""A grammar forbids only what is invalid: what a schema accepts comes back as the model meant it."""

import json
import random
from decimal import Decimal
from itertools import permutations

import pytest

from server.chat.dialects import BY_NAME
from server.errors import RequestError
from server.request import OutputFormat, Tool
from tests.support.chat import STRING, RefusedError, babble, play, request, tool
from tests.support.gbnf import allows
from tests.support.schemas import FORMATS, draw_case, is_valid
from tests.support.spellings import Speller

FORMAT = "response_format"
INTEGER = {"type": "integer"}
every_syntax = pytest.mark.parametrize("way", [FORMAT, "hermes", "qwen-xml", "glm", "gemma4", "deepseek-v4"])


def prepare(chat, way, schema):
    if way == FORMAT:
        return chat().prepare(request(output_format=OutputFormat(schema=schema)))
    tools = [Tool("f", "", schema)]
    return chat(way).prepare(request(tools=tools, thinking=False, tool_choice="required", parallel_tool_calls=False))


def comes_back(chat, way, schema, value, speller=None, gives_up=False):
    """What the client gets from a model that wants to write the value, or None if it is not let."""
    if way == FORMAT:
        text = speller.value(value) if speller else json.dumps(value)
    else:
        text = speller.call(BY_NAME[way], "f", value) if speller else BY_NAME[way].write([("f", value)])
    prepared = prepare(chat, way, schema)
    # A grammar that had to give up on the schema would let anything through.
    assert gives_up == any("everything" in str(each.loosened) for each in prepared.setup.shape.tools.values())
    try:
        reply = play(prepared, text)
    except RefusedError:
        return None
    return json.loads(reply.text) if way == FORMAT else reply.calls[0][1]


def holding(schema):
    return tool({"v": schema}, required=["v"]).parameters


@pytest.mark.parametrize("way", [FORMAT, *BY_NAME])
def test_any_valid_value_in_any_spelling_comes_back_equal(chat, way):
    for number in range(30 if way == FORMAT else 4):
        chance = random.Random(f"{way} {number}")
        schema, value = draw_case(chance)

        assert comes_back(chat, way, schema, value, Speller(chance)) == value, schema


@every_syntax
@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"properties": {"a": INTEGER, "b": INTEGER}}, {"b": 1, "a": 2}),
        ({"items": {"properties": {"a": INTEGER, "b": INTEGER}, "required": ["a"]}}, [{"b": 1, "a": 2}]),
        ({"anyOf": [{"not": {}}, STRING]}, "123"),
        ({"type": "integer", "enum": [1234567890123456789]}, 1234567890123456789),
        ({"type": "integer", "minimum": 2**64 + 1, "maximum": 2**64 + 1}, 2**64 + 1),
        ({"type": "string", "pattern": "^cat|dog$"}, "catalog"),
        ({"type": "string", "pattern": "(^a$)|(^b$)|c"}, "accent"),
        ({"type": "number", "minimum": 0, "maximum": 1}, 3e-5),
        ({"type": "string", "enum": ["ü/🦊"]}, "ü/🦊"),
        ({"anyOf": [{"type": "string", "maxLength": 3}, {"type": "array"}]}, [1, 2, 3]),
        ({"enum": ["1a", 12]}, 12),
        ({"properties": {"a": INTEGER}, "if": {"required": ["a"]}, "then": {"required": ["b"]}}, {"a": 1, "b": 2}),
    ],
)
def test_a_value_is_not_changed_or_lost(chat, way, schema, value):
    assert comes_back(chat, way, holding(schema), {"v": value}) == {"v": value}


@pytest.mark.parametrize("text", [r'"\u00fc"', r'"a\/b"', r'"\ud83e\udd8a"', '"\x7f"'])
@pytest.mark.parametrize("bounds", [{}, {"maxLength": 3}, {"pattern": "^[^x]+$"}])
def test_a_string_may_have_any_escape(chat, bounds, text):
    assert play(prepare(chat, FORMAT, STRING | bounds), text).text == text


@every_syntax
@pytest.mark.parametrize("nested", [False, True])
def test_an_object_may_have_hundreds_of_optional_properties(chat, way, nested):
    schema = {"properties": {f"p{index}": STRING | {"maxLength": 9 + index % 3} for index in range(700)}}
    value = {"p699": "z", "p0": "a", "p350": "m"}
    schema, value = (holding(schema), {"v": value}) if nested else (schema, value)

    assert comes_back(chat, way, schema, value) == value


@every_syntax
@pytest.mark.parametrize(
    "awkward",
    [
        {"type": "object", "properties": dict.fromkeys("abc", STRING), "minProperties": 1},
        {"type": "string", "pattern": "^a$", "minLength": 2},
        {"type": "integer", "minimum": 5, "maximum": 1},
        {"$ref": "#/properties/odd"},
    ],
)
def test_an_awkward_field_costs_the_others_nothing(chat, way, awkward):
    schema = tool({"odd": awkward, "mode": {"enum": ["on"]}, "count": INTEGER | {"maximum": 9}}).parameters

    assert comes_back(chat, way, schema, {"mode": "on", "count": 9}) == {"mode": "on", "count": 9}
    assert comes_back(chat, way, schema, {"mode": "up"}) is None
    assert comes_back(chat, way, schema, {"count": 10}) is None


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"properties": {"a": {}, "b": {}}, "required": ["b"]}, '{"a":1,"b":1}', ['{"a":1}', '{"b":1,"b":1}']),
        ({"properties": dict.fromkeys("abc", True), "minProperties": 2}, '{"c":1,"a":1}', ['{"a":1}']),
        (
            {"properties": dict.fromkeys("abc", True), "maxProperties": 2, "required": ["c"]},
            '{"a":1,"c":1}',
            ['{"a":1,"b":1,"c":1}'],
        ),
        ({"minProperties": 1, "maxProperties": 2}, '{"a":1,"b":1}', ["{}", '{"a":1,"b":1,"c":1}']),
        (
            {"required": ["z"]},
            '{"a":1,"b":1,"c":1,"d":1,"z":1,"e":1,"f":1}',
            ['{"a":1,"b":1,"c":1,"d":1,"e":1,"z":1}', '{"a":1}'],
        ),
        ({"propertyNames": {"enum": ["a"]}}, '{"a":1}', ['{"b":1}']),
        ({"patternProperties": {"^x": INTEGER}, "additionalProperties": STRING}, '{"x":1,"y":""}', ['{"x":""}']),
        ({"properties": {"a": False}, "additionalProperties": True}, '{"b":1}', ['{"a":1}']),
        ({"prefixItems": [STRING], "items": INTEGER, "minItems": 2, "maxItems": 3}, '["",1]', ['[""]', '["",1,1,1]']),
        ({"allOf": [{"items": {"minimum": 2}}, {"items": {"maximum": 3}}]}, "[2,3]", ["[1]", "[4]"]),
        ({"type": "integer", "multipleOf": 5}, "-15", ["7", "2.5"]),
        (INTEGER, "12e3", ["2.0", "2.5e1", "10e-1"]),
        ({"minimum": 0, "maximum": 100}, "25e-2", ["2024e-2", "1.1e2"]),
        ({"minimum": 0, "maximum": 1}, "0.30E-04", ["1.1e0"]),
        ({"properties": {"a": {}, "b": {}}, "dependentRequired": {"a": ["b"]}}, '{"b":1}', ['{"c":1}']),
        ({"type": "number", "multipleOf": 0.25}, "1.5", ["1.3", "1.55"]),
        ({"type": "number", "multipleOf": 0.01}, "19.990", ["19.991"]),
        ({"pattern": r"^(?!x)\p{Lu}[\w-.]{1,2}$"}, r'"\u00dc-"', ['"ü-"', r'"\u0040-"', '"A"']),
        (STRING, '""', [r'"\ud83e"', r'"\x"', '"\n"']),
    ],
)
def test_a_grammar_still_holds_what_it_can(chat, schema, good, bad):
    prepared = prepare(chat, FORMAT, schema)

    assert [text for text in (good, *bad) if allows(prepared, text)] == [good]


def test_bounds_on_a_number_are_exact_with_or_without_an_exponent(chat):
    chance = random.Random(0)
    values = [
        Decimal(digits).scaleb(power) for digits in (0, 1, -1, 25, -25, 99, 101, -909) for power in (-5, -1, 0, 2)
    ]
    tests = {"minimum": "__ge__", "maximum": "__le__", "exclusiveMinimum": "__gt__", "exclusiveMaximum": "__lt__"}
    for keyword, test in tests.items():
        for bound in (Decimal(0), *chance.sample(values, 5)):
            prepared = prepare(chat, FORMAT, {"type": "number", keyword: float(bound)})
            for value in (*values, bound + Decimal("1e-9"), bound - Decimal("1e-9")):
                power = value.adjusted()
                for text in (f"{value:f}", f"{value:e}", f"{value.scaleb(-power):f}E{power:+03}"):
                    assert allows(prepared, text) == getattr(value, test)(bound), (keyword, bound, text)


@pytest.mark.parametrize(
    ("name", "good"),
    [
        ("date", ["2000-02-29", "2024-02-29", "2023-12-31"]),
        ("date-time", ["2024-01-31t23:59:60.25Z", "2024-01-01T00:00:00-08:00"]),
        ("duration", ["P1Y2M3DT4H5M6S", "PT1S", "P2W"]),
        ("email", ["a+b@x.example", '"a b"@[192.0.2.1]']),
        ("hostname", ["a-b.example"]),
        ("ipv4", ["192.0.2.0"]),
        ("ipv6", ["::", "2001:db8::1", "::ffff:192.0.2.1", "1:2:3:4:5:6:7:8"]),
        ("uri", ["https://u@[::1]:80/a%20b?c=d#e", "urn:x"]),
        ("uuid4", ["9b1deb4d-3b7d-4bad-9bdd-2b0d7b3dcb6d"]),
    ],
)
def test_a_format_allows_its_values_and_guides_the_model_to_one(chat, name, good):
    schema = STRING | {"format": name}
    prepared = prepare(chat, FORMAT, schema)

    assert all(allows(prepared, json.dumps(text)) for text in good)
    assert not any(allows(prepared, json.dumps(text)) for text in ("not one", "1900-02-29 ", ""))
    if name in FORMATS.checkers:
        assert all(is_valid(schema, json.loads(babble(prepared, seed).text)) for seed in range(3))


def test_a_schema_with_endless_combinations_is_refused(chat):
    schema = {"allOf": [{"anyOf": [{"properties": {f"{key * 99}{n}": {}}} for key in "ab"]} for n in range(999)]}

    with pytest.raises(RequestError, match="too many combinations"):
        prepare(chat, FORMAT, schema)


def test_references_that_go_deeper_than_a_stack_end_no_process(chat):
    names = {f"d{n}": {"properties": {"a": {"$ref": f"#/$defs/d{n + 1}"}}} for n in range(400)} | {"d400": {}}
    # Listed from the end, each is met at a small depth. Required ones come first in the grammar, and so d0 does.
    schema = {"properties": {name: {"$ref": f"#/$defs/{name}"} for name in reversed(names)}, "required": ["d0"]}

    assert comes_back(chat, "hermes", schema | {"$defs": names}, {"d0": {}}, gives_up=True) == {"d0": {}}


@pytest.mark.parametrize("required", ["", "a", "b", "ac", "abc"])
@pytest.mark.parametrize("extras", [False, True])
def test_an_ordered_format_allows_just_the_keys_in_their_order(chat, required, extras):
    schema = {"properties": dict.fromkeys("abc", INTEGER), "required": [*required], "additionalProperties": extras}
    prepared = chat().prepare(request(output_format=OutputFormat(schema | {"type": "object"}, ordered=True)))

    for keys in (keys for count in range(5) for keys in permutations("abcx", count)):
        valid = list(keys) == sorted(keys) and set(required) <= set(keys) and (extras or "x" not in keys)
        assert allows(prepared, json.dumps(dict.fromkeys(keys, 1))) == valid, keys


@every_syntax
def test_a_key_with_brackets_and_a_listed_word_that_looks_like_null_come_back(chat, way):
    schema = tool({"page[size]": INTEGER, "level": {"anyOf": [{"enum": ["None", "1"]}, {"type": "null"}]}}).parameters

    for level in ("None", "1", None):
        assert comes_back(chat, way, schema, {"page[size]": 5, "level": level}) == {"page[size]": 5, "level": level}
