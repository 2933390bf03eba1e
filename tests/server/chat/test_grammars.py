"""Response formats, GBNF, forced text and the limits on grammars."""

import json
import logging
import random
from dataclasses import replace

import jsonschema
import numpy as np
import pytest

from server.chat.dialects import GENERIC
from server.chat.dialects.hermes import HERMES
from server.chat.dialects.qwen import QWEN_XML
from server.chat.format import ChatFormat
from server.errors import RequestError
from server.request import GenerationRequest, Message, OutputFormat, Scope
from server.settings.chat import ChatSettings
from speculative import Vocabulary
from tests.support.chat import (
    GREEDY,
    STRING,
    RefusedError,
    babble,
    chat_format,
    favouring,
    play,
    request,
    tokens_of,
    tool,
    user,
)
from tests.support.chat_templates import TEMPLATES
from tests.support.gbnf import allows, derive

ADDRESS = {"type": "object", "properties": {"city": STRING, "postal_code": STRING}, "required": ["city", "postal_code"]}
PERSON = {
    "type": "object",
    "properties": {"full_name": STRING, "age": {"type": "integer"}, "address": {"$ref": "#/$defs/Address"}},
    "required": ["full_name", "age", "address"],
    "$defs": {"Address": ADDRESS},
}
MARIA = {"full_name": "Maria", "age": 41, "address": {"city": "Porto", "postal_code": "4000"}}
STYLES = {"spaced": {}, "compact": {"separators": (",", ":")}, "indented": {"indent": 2}, "tabs": {"indent": "\t"}}


def formatted(chat, **output_format):
    return chat.prepare(request(output_format=OutputFormat(**output_format)))


def accepts(prepared, text):
    try:
        return play(prepared, text).text == text
    except RefusedError:
        return False


@pytest.mark.parametrize("style", STYLES)
def test_the_model_keeps_its_own_json_white_space(chat, style):
    assert accepts(formatted(chat(), schema=PERSON), json.dumps(MARIA, **STYLES[style]))


@pytest.mark.parametrize("space", [" " * 41, "\n" * 4, "\n \n"])
def test_white_space_is_bounded(chat, space):
    assert not accepts(formatted(chat(), schema={"type": "object"}), "{" + space + "}")


def test_a_model_that_babbles_still_follows_the_schema(chat):
    for seed in range(5):
        jsonschema.validate(json.loads(babble(formatted(chat(), schema=PERSON), seed).text), PERSON)


def test_unnamed_properties_are_allowed_only_if_the_schema_says_so(chat):
    text = '{"city": "", "postal_code": "", "more": 1}'

    assert not accepts(formatted(chat(), schema=ADDRESS), text)
    assert accepts(formatted(chat(), schema={**ADDRESS, "additionalProperties": True}), text)


def test_a_format_is_loosened_only_where_it_must_be(chat, caplog):
    schema = {"type": "array", "uniqueItems": True, "items": {"type": "string", "format": "colour", "maxLength": 1}}

    with caplog.at_level(logging.INFO):
        prepared = formatted(chat(), schema=schema)

    assert "The grammar of the response format does not hold in full: format, uniqueItems" in caplog.messages
    assert accepts(prepared, '["a", "a"]')
    assert not accepts(prepared, '["ab"]')


def test_a_format_goes_on_from_a_prefilled_answer(chat):
    asked = request(user(), Message("assistant", '{"city": "Por'), output_format=OutputFormat(schema=ADDRESS))

    assert accepts(chat().prepare(asked), 'to", "postal_code": "1"}')


def test_a_raw_prompt_can_have_a_grammar(chat):
    prepared = chat().prepare(GenerationRequest("id", "x", output_format=OutputFormat(grammar='root ::= "yes"')))

    assert babble(prepared, 0).text == "yes"


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        ('root ::= "yes" | "no"', "no", "maybe"),
        ('\ufeff# A comment\r\nroot ::= (\r\n  "a" | # more\r\n  "b"\r\n)+ |\r\n "c"\r\n', "abba", "ac"),
        (r'root ::= "\x41\u0020\U0001F98A\n\"\\/"', 'A 🦊\n"\\/', "A"),
        (r"root ::= [^a-c\]] [-+*/] [&&~^] [\u00e0-\u00ff]", "d/&é", "]/&é"),
        ('root ::= word "x"\nword ::= [a-z]+', "abxx", "ab"),
        ('root ::= . "a"{2} "b"{1,} "c"{0,1}? ("d" | )', "\naabb", "\nab"),
        ('root ::= "(" root* ")" | start\nstart ::= "s"', "(()(s))", "(()"),
        ('root ::= sum-Of\nsum-Of ::= sum-Of "+" n | n\nn ::= [0-9]+', "1+22+3", "1++2"),
        ('root ::= (sum "\\n")+\nsum ::= n | "(" sum ")"\nn ::= [0-9]+ [ \\n]*', "(4 )\n8\n", "8"),
        ('root ::= "(" root ")" | word "x" root?\nword ::= [a-z]+', "(abxx(ax))", "(ab)"),
        ('root ::= "ab" root | "a" "bc" | "éa" | "é" "è" root', "abéèabc", "abéè"),
        ('root ::= "<|im_start|>"', None, ""),
    ],
)
def test_gbnf_means_what_it_does_to_llama_cpp(chat, grammar, good, bad):
    prepared = formatted(chat(), grammar=grammar)

    assert accepts(prepared, good) if good else babble(prepared, 0).text == "<|im_start|>"
    assert not accepts(prepared, bad)


def test_a_recursive_grammar_allows_every_text_that_its_rules_make(chat):
    chance = random.Random(0)

    def item(depth):
        group = [f"({choices(depth - 1)})"] if depth else []
        return chance.choice(['"a"', '"ab"', '"ba"', "[ab]", "[bc]", "word", *group]) + chance.choice(" " * 3 + "*+?")

    def choices(depth):
        return " | ".join(
            " ".join(item(depth) for _ in range(chance.randint(1, 2))) for _ in range(chance.randint(1, 2))
        )

    for _ in range(100):
        word = choices(0).replace("word", '"c"')
        grammar = f"root ::= {choices(1)} | {item(0)} root {item(0)}\nword ::= {word}"
        prepared = formatted(chat(), grammar=grammar)
        for text in (derive(grammar, chance) for _ in range(6)):
            assert allows(prepared, text), (grammar, text)


def chain(length):
    return "root ::= r0\n" + "".join(f'r{n} ::= "a" r{n + 1}\n' for n in range(length)) + f'r{length} ::= "b"'


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ("", "no rule named `root`"),
        ("root ::= other", "no rule named `other`"),
        ('root ::= "a"\nb ::= "open', "line 2: unexpected"),
        ('root ::= ("a"', "not closed"),
        ("root ::= *", "nothing to repeat"),
        (r'root ::= "\q"', "not a character"),
        ('root ::= "a"{3,2}', "must ascend"),
        ("root ::= [z-a]", "Cannot make a grammar"),
        ("root ::= root", "Cannot make a grammar"),
        ("root ::= " + "(" * 10000, "nested"),
        (chain(10000), "nested"),
    ],
    ids=lambda value: value[:20],
)
def test_a_wrong_grammar_is_refused_with_its_cause(chat, grammar, cause):
    with pytest.raises(RequestError, match=cause):
        formatted(chat(), grammar=grammar)


def nested(depth):
    return {"items": nested(depth - 1)} if depth > 1 else {}


def test_limits_name_their_flags(chat):
    limited = chat(max_schema_depth=5, max_grammar_bytes=500)

    formatted(limited, schema=nested(5))
    with pytest.raises(RequestError, match="--max-schema-depth"):
        formatted(limited, schema=nested(6))
    with pytest.raises(RequestError, match="--max-schema-depth"):
        limited.render(request(tools=[tool({"p": nested(4)})]))
    with pytest.raises(RequestError, match="--max-grammar-bytes"):
        formatted(limited, grammar=f'root ::= "{"a" * 500}"')


def test_a_grammar_is_compiled_once_for_each_owner(chat):
    asked = request(tools=[tool({"p": STRING})])
    first, again, other = (
        chat().prepare(replace(asked, scope=Scope.of(owner))).setup.constraints.grammar for owner in ("a", "a", "b")
    )

    assert first is again
    assert first is not other


@pytest.fixture(scope="module")
def real(smollm):
    return Vocabulary.load(smollm)


def test_forced_text_can_be_written_in_any_tokens(smollm):
    vocabulary = Vocabulary.load(smollm)
    prepared = chat_format(vocabulary).prepare(request(output_format=OutputFormat(grammar='root ::= "get_value.py"')))

    for pieces in (["get", "_", "value", ".", "py"], ["g", "et", "_", "val", "ue", ".", "p", "y"]):
        decoder = prepared.decoder(GREEDY, None)
        for (token,) in map(vocabulary.tokenize, pieces):
            assert decoder.pick(favouring(vocabulary, token)) == token
            decoder.accept(token)


def drafts_along(prepared, script):
    """The script, with each token that `forced` foresaw in brackets; and how many of its drafts were wrong."""
    vocabulary, tokens = prepared.setup.vocabulary, tokens_of(prepared, script)
    decoder, undrafted = prepared.decoder(GREEDY, None), prepared.decoder(GREEDY, None)
    shown, draft, wrong = "", [], 0
    for token in tokens:
        draft = draft or decoder.forced()
        assert decoder.allowed(draft) == len(draft)
        # Asking for a draft must leave no trace.
        assert np.array_equal(decoder._steering._mask(), undrafted._steering._mask())
        foreseen = draft[:1] == [token]
        wrong += bool(draft) and not foreseen
        draft = draft[1:] if foreseen else []
        shown += f"«{vocabulary.detokenize([token])}»" if foreseen else vocabulary.detokenize([token])
        for each in (decoder, undrafted):
            assert each.pick(favouring(vocabulary, token)) == token
            each.accept(token)
    return shown.replace("»«", ""), wrong


@pytest.mark.parametrize("style", STYLES)
def test_keys_and_punctuation_are_drafted_in_the_models_own_style_and_tokens(real, style):
    chat = ChatFormat(real, ChatSettings())

    shown, wrong = drafts_along(formatted(chat, schema=PERSON), json.dumps(MARIA, **STYLES[style]))

    undrafted = "".join(part.partition("«")[0] for part in shown.split("»"))
    assert not any(key in undrafted for key in ("age", "address", "city", "postal_code", "}"))
    # The style is not known until the model has shown it.
    assert wrong <= (0 if style == "spaced" else 2)


@pytest.mark.parametrize("dialect", [GENERIC, HERMES, QWEN_XML], ids=lambda dialect: dialect.name)
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_calls_frame_is_drafted(real, dialect, choice):
    chat = ChatFormat(real, ChatSettings(chat_template=TEMPLATES[dialect.name]))
    tools = [tool({"city": STRING}, "get_weather", required=["city"])]
    prepared = chat.prepare(request(tools=tools, tool_choice=choice, parallel_tool_calls=False, thinking=False))

    shown, wrong = drafts_along(prepared, dialect.write([("get_weather", {"city": "Porto"})]))

    undrafted = "".join(part.partition("«")[0] for part in shown.split("»"))
    assert not any(word in undrafted for word in ("get_weather", "city", "function", "arguments", "/tool_call"))
    assert wrong == 0
