"""llama.cpp's own grammars, and schemas, on a vocabulary of full size."""

import json
import random

import pytest

from server.chat.dialects.qwen import QWEN_XML
from server.request import OutputFormat
from speculative import Vocabulary
from tests.support.chat import STRING, chat_format, play, request, tool
from tests.support.gbnf import allows, derive


@pytest.fixture(scope="module")
def chat(published):
    return chat_format(Vocabulary.load(published / "ggml-vocab-qwen35.gguf"), "qwen-xml")


def test_each_of_llama_cpps_grammars_allows_the_texts_that_its_rules_make(chat, published):
    grammars = {path.stem: path.read_text(encoding="utf-8") for path in (published.parent / "grammars").glob("*.gbnf")}
    known = {"arithmetic": ["4+4=8\n"], "c": ["int main(){return integer+1;}"], "json": ['{"a": [1.5, "b c"]}']}
    assert known.keys() < grammars.keys()

    for name, grammar in grammars.items():
        prepared = chat.prepare(request(output_format=OutputFormat(grammar=grammar), thinking=False))
        for text in known.get(name, ()):
            assert play(prepared, text).text == text
        for text in (derive(grammar, random.Random(seed)) for seed in range(100)):
            assert allows(prepared, text), (name, text)


def test_a_long_list_of_values_does_not_fail_in_the_middle_of_a_reply(chat):
    values = [f"{chr(0x4E00 + n)}{chr(0x5E00 + n)}/市" for n in range(3000)]

    prepared = chat.prepare(request(output_format=OutputFormat(schema={"enum": values}), thinking=False))

    for text in (json.dumps(values[7]), json.dumps(values[2999], ensure_ascii=False).replace("/", r"\/")):
        assert play(prepared, text).text == text


def test_a_counted_raw_string_does_not_fail_in_the_middle_of_a_reply(chat):
    calls = [("f", {"title": "It fails when the file is empty"})]
    tools = [tool({"title": STRING | {"maxLength": 200}})]

    prepared = chat.prepare(request(tools=tools, tool_choice="required", thinking=False))

    assert play(prepared, QWEN_XML.write(calls)).calls == calls
