"""Junk for the reply parsers and the grammar builders. A reply never raises; a request raises its own error."""

import json
from dataclasses import replace
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from server.chat.reply.splitter import Splitter
from server.errors import RequestError
from server.request import OutputFormat, Tool
from speculative import Vocabulary
from speculative.errors import GrammarError
from tests.support.chat import STRING, babble, chat_format, gather, request, tool, write_vocabulary
from tests.support.chat_calls import chunkings, texts
from tests.support.chat_templates import TEMPLATES

TOOLS = [tool({"s": STRING, "n": {"type": "integer"}, "any": {}}), tool({}, "f2")]
ARGUMENTS = {"s": 'a\n"b', "n": 1, "any": [{"k": None}]}


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    vocabulary = Vocabulary.load(write_vocabulary(tmp_path_factory.mktemp("fuzz") / "vocabulary.gguf"))
    return cache(lambda name: chat_format(vocabulary, name))


@st.composite
def damaged(draw, text):
    """Slices of a good reply, out of order and with junk between."""
    ends = st.integers(0, len(text))
    slices = st.tuples(ends, ends).map(lambda pair: text[min(pair) : max(pair)])
    return text[: draw(ends)] + "".join(draw(st.lists(slices | texts, max_size=4))) + text[draw(ends) :]


@pytest.mark.parametrize("name", TEMPLATES)
@settings(max_examples=300)
@given(data=st.data(), cut=st.booleans(), stream_arguments=st.booleans())
def test_a_damaged_reply_is_read_the_same_in_any_chunking(chat, name, data, cut, stream_arguments):
    shape = replace(chat(name).prepare(request(tools=TOOLS)).setup.shape, stream_arguments=stream_arguments)
    thinking = shape.thinking
    good = f"{thinking.open}\nHm.\n{thinking.close}{thinking.resume.text}\n"
    text = data.draw(damaged(good + shape.dialect.write([("f", ARGUMENTS), ("f2", {})])))

    def read(chunks):
        splitter = Splitter(shape)
        return gather([part for chunk in chunks for part in splitter.feed(chunk)] + splitter.finish(cut=cut))

    whole = read([text])
    assert read(text) == whole == read(data.draw(chunkings(text)))
    assert all(isinstance(arguments, dict) for _, arguments in whole.calls)


KEYWORDS = """type properties required items prefixItems additionalProperties patternProperties anyOf allOf oneOf
    not $ref $defs enum const pattern format minLength maxLength minimum maximum multipleOf minItems
    maxItems minProperties nullable a b x-guidance""".split()  # noqa: SIM905
WORDS = [
    "string",
    "object",
    "array",
    "integer",
    "null",
    "#",
    "#/$defs/a",
    "#/properties/a",
    "a",
    "date",
    "^a+$",
    "(",
    "\ud800",
]
NUMBERS = [-1, 0, 1, 3, 2.5, 10**6, 10**30, 1e308, float("inf")]
schemas = st.dictionaries(
    st.sampled_from(KEYWORDS),
    st.recursive(
        st.sampled_from([*WORDS, *NUMBERS, None, True, False]),
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYWORDS), inner, max_size=4),
        max_leaves=8,
    ),
    max_size=4,
)


@pytest.mark.parametrize("name", ["hermes", "qwen-xml", "gemma4", "deepseek-v4"])
@settings(max_examples=400)
@given(schema=schemas, as_property=st.booleans())
def test_no_tool_schema_sinks_its_request(chat, name, schema, as_property):
    parameters = {"properties": {"a": schema}, "required": ["a"], "$defs": {"a": schema}} if as_property else schema
    asked = request(tools=[Tool("f", "", parameters)], tool_choice="required", reasoning_budget=0)

    reply = babble(chat(name).prepare(asked), 0, 120)

    assert reply.text == ""


def served(chat_format, asked, tokens):
    """A reply of random tokens that the grammar allows, or None if the request is refused."""
    try:
        return babble(chat_format.prepare(asked), 0, tokens)
    except (RequestError, GrammarError):
        return None


def test_any_response_schema_is_refused_or_gives_json(chat):
    documents = []

    @settings(max_examples=600)
    @given(schemas)
    def ask(schema):
        reply = served(chat("generic"), request(output_format=OutputFormat(schema=schema)), 120)
        if reply and reply.finished.reason == "stop":
            documents.append(json.loads(reply.text))

    ask()
    # About a third are served to their end.
    assert len(documents) > 100


GBNF = [
    *[
        "root",
        "a",
        "\nroot ::=",
        "\na ::=",
        '"x"',
        '""',
        '"\\x00"',
        "[a-z]",
        "[^a]",
        "[]",
        "[^]",
        "[\\]-]",
        ".",
        "(",
        ")",
    ],
    *["|", "*", "+", "?", "{2}", "{0,9999}", "{,", "#", "\n", '"', "[", "\\", "<think>", "\ud800", '"\ud800"', "%json"],
]


def test_any_gbnf_is_refused_or_runs(chat):
    replies = []

    @settings(max_examples=1500)
    @given(st.lists(st.sampled_from(GBNF), max_size=10))
    def ask(parts):
        grammar = "root ::= " + " ".join(parts)
        replies.append(served(chat("generic"), request(output_format=OutputFormat(grammar=grammar)), 20))

    ask()
    assert all(reply.finished for reply in replies if reply)
    # About a sixth are valid.
    assert sum(map(bool, replies)) > 100


def references(count, link):
    definitions = {f"d{index}": link({"$ref": f"#/$defs/d{index + 1}"}) for index in range(count)}
    return {"properties": {"a": {"$ref": "#/$defs/d0"}}, "$defs": definitions | {f"d{count}": STRING}}


def references_from_the_end(count):
    """Each definition is first reached from the top, so no single descent shows how long their chain is."""
    schema = references(count, lambda following: {"properties": {"next": following}})
    return schema | {"properties": {f"p{n:05}": {"$ref": f"#/$defs/d{count - n}"} for n in range(count + 1)}}


def doubling(count):
    return "root ::= r0\n" + "".join(f"r{n} ::= r{n + 1} r{n + 1}\n" for n in range(count)) + f'r{count} ::= "a" | "b"'


HEAVY_SCHEMAS = {
    "alias chain": references(10000, lambda following: following),
    "object chain": references(10000, lambda following: {"properties": {"next": following}}),
    "chain from its end": references_from_the_end(7000),
    "doubling allOf": references(60, lambda following: {"allOf": [following, following]}),
    "doubling anyOf": references(60, lambda following: {"anyOf": [following, following]}),
    "wide": {"properties": {f"p{index}": STRING for index in range(20000)}},
    "long enum": {"properties": {"a": {"enum": [f"v{index}" for index in range(60000)]}}},
    "long constant": {"properties": {"a": {"const": "ab" * 200000}}},
    "nested counts": {"properties": {"a": {"type": "string", "pattern": "((a{999}){999}){999}"}}},
    "optional items": {"properties": {"a": {"type": "string", "pattern": "a?" * 100000}}},
    "nested groups": {"properties": {"a": {"type": "string", "pattern": "(" * 100000 + ")" * 100000}}},
}
TOO_HEAVY = {("generic", "chain from its end")}
HEAVY_GRAMMARS = {
    "doubling": doubling(150),
    "long sequence": "root ::= " + '"a"? ' * 100000,
    "long choice": "root ::= " + " | ".join(f'"w{index}"' for index in range(60000)),
    "stacked repeats": 'root ::= "a"' + "{1,2}" * 50000,
    "recursive ring": "root ::= r0\n" + "".join(f'r{n} ::= "a" r{(n + 1) % 20000} | root\n' for n in range(20000)),
}


@pytest.mark.parametrize("name", ["hermes", "qwen-xml", "gemma4", "format"])
@pytest.mark.parametrize("case", HEAVY_SCHEMAS)
def test_a_heavy_schema_is_served_or_refused_and_the_process_lives(chat, name, case):
    schema = HEAVY_SCHEMAS[case]
    if name == "format":
        name, asked = "generic", request(output_format=OutputFormat(schema=schema))
    else:
        asked = request(tools=[Tool("f", "", schema)], tool_choice="required", reasoning_budget=0)
    reply = served(chat(name), asked, 80)
    assert reply is None if (name, case) in TOO_HEAVY else reply.finished


@pytest.mark.parametrize("case", HEAVY_GRAMMARS)
def test_a_heavy_grammar_is_served_or_refused_and_the_process_lives(chat, case):
    asked = request(output_format=OutputFormat(grammar=HEAVY_GRAMMARS[case]))
    reply = served(chat("generic"), asked, 40)
    assert reply.finished if case == "long choice" else reply is None
