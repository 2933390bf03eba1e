"""Strategies that make any call together with a tool that allows it."""

from hypothesis import strategies as st

from server.request import Tool

_AWKWARD = [
    *[
        "\n",
        "\r\n",
        " ",
        "\t",
        "    ",
        '"',
        "\\",
        "\\n",
        "{",
        "}",
        "[",
        "]",
        ",",
        ":",
        "<",
        ">",
        "</",
        "&amp;",
        "🦊",
        "거",
    ],
    *["007", "5", "true", "null", "None", '{"a": 1}', "<tool_call>", "</tool_call>", "</think>", "</function>", "```"],
    *["<parameter=", "<arg_key>", "[TOOL_CALLS]", "<|im_end|>", "\x00", "\u2028"],
]
texts = st.lists(st.sampled_from(_AWKWARD) | st.text(st.characters(codec="utf-8"), max_size=4), max_size=6).map("".join)
keys = st.sampled_from(["a", "ab", "path", "old_text", "-n", "file path", "ключ", "name", "a.b", "true", "f"])
_scalars = st.one_of(
    texts, st.integers(-(10**9), 10**9), st.booleans(), st.none(), st.integers(-9999, 9999).map(lambda n: n / 8)
)
values = st.recursive(
    _scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3), max_leaves=5
)
arguments = st.dictionaries(keys, values, max_size=4)
_NAMES = ["f", "f_2", "mcp__fs__read-file", "files.read"]


def schema_of(value):
    if isinstance(value, dict):
        properties = {key: schema_of(item) for key, item in value.items()}
        return {"type": "object", "properties": properties, "required": list(value)[:2]}
    if isinstance(value, list):
        return {"type": "array", "items": {"anyOf": [schema_of(item) for item in value]} if value else {}}
    return {"type": {str: "string", bool: "boolean", int: "integer", float: "number"}.get(type(value), "null")}


@st.composite
def calls_and_tools(draw, most):
    names = draw(st.permutations(_NAMES))
    calls = [(name, draw(arguments)) for name in names[: draw(st.integers(1, most))]]
    called = dict(calls)
    return calls, [Tool(name, "Does it.", schema_of(called.get(name, {}))) for name in _NAMES]


@st.composite
def chunkings(draw, text):
    cuts = sorted(draw(st.sets(st.integers(0, len(text)), max_size=12)))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]
