"""The promises that the small test templates hold, on the real ones."""

from contextlib import suppress
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from server.chat.dialects import BY_NAME
from server.chat.format import ChatFormat
from server.chat.reply.splitter import Splitter
from server.request import Message, ToolCall
from server.settings.chat import ChatSettings
from speculative import LoadError, Vocabulary
from tests.support.chat import STRING, calling, gather, play, request, result, tool, user, written_reply
from tests.support.chat_calls import calls_and_tools, chunkings
from tests.support.chat_conversations import conversations, texts_in

FAMILIES = {
    "hermes": """Qwen-Qwen2.5-7B-Instruct Qwen-Qwen3-0.6B Qwen-QwQ-32B NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use
        NousResearch-Hermes-3-Llama-3.1-8B-tool_use ibm-granite-granite-4.0 ibm-granite-granite-4.1 MiMo-VL Reka-Edge
        Bielik-11B-v3.0-Instruct""",
    "qwen-xml": "Qwen3-Coder Qwen3.5-4B NVIDIA-Nemotron-3-Nano-30B-A3B-BF16 StepFun3.5-Flash LFM3",
    "seed": "ByteDance-Seed-OSS",
    "glm": "GLM-4.6 GLM-4.7-Flash inclusionai-ling-3.0-flash Spark2.5 poolside-Laguna-S-2.1 poolside-Laguna-XS-2.1",
    "gemma4": "google-gemma-4-31B-it",
    "gpt-oss": "openai-gpt-oss-120b llm-jp-llm-jp-4.1-8b-thinking",
    "llama3": "meta-llama-Llama-3.1-8B-Instruct meta-llama-Llama-3.2-3B-Instruct meta-llama-Llama-3.3-70B-Instruct",
    "mistral": """Mistral-Small-3.2-24B-Instruct-2506 mistralai-Ministral-3-14B-Reasoning-2512
        unsloth-mistral-Devstral-Small-2507""",
    "mistral-list": "mistralai-Mistral-Nemo-Instruct-2407",
    "deepseek": "deepseek-ai-DeepSeek-V3.1",
    "deepseek-r1": "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B deepseek-ai-DeepSeek-R1-Distill-Llama-8B "
    "llama-cpp-deepseek-r1",
    "deepseek-v3.2": "deepseek-ai-DeepSeek-V3.2",
    "deepseek-v4": "deepseek-ai-DeepSeek-V4 deepseek-ai-DeepSeek-V4-Flash-0731",
    "kimi-k2": "Kimi-K2-Instruct Kimi-K2-Thinking moonshotai-Kimi-K2",
    "minimax-m2": "MiniMax-M2",
    "minicpm5": "openbmb-MiniCPM5-1B",
    "minimax-m1": "MiniMax-M1",
    "gigachat-3": "GigaChat3-10B-A1.8B",
    "gigachat-3.1": "GigaChat3.1-10B-A1.8B",
    "functionary-3.1": "meetkai-functionary-medium-v3.1",
    "nemotron-v2": "NVIDIA-Nemotron-Nano-v2",
    "firefunction": "fireworks-ai-llama-3-firefunction-v2",
    "apriel": "Apriel-1.6-15b-Thinker-fixed unsloth-Apriel-1.5",
    "apertus": "Apertus-8B-Instruct",
    "cohere": "CohereForAI-c4ai-command-r7b-12-2024-tool_use Cohere2MoE",
    "granite-3": "ibm-granite-granite-3.3-2B-Instruct",
    "lfm2": "LFM2-8B-A1B LFM2.5-8B-A1B LFM2.5-Instruct LFM2.5-VL",
    "hy3": "tencent-Hy3",
    "k2-horizon": "IFM-K2-Horizon",
    "kimi-k3": "Kimi-K3",
    "solar": "upstage-Solar-Open-100B",
    "inkling": "thinkingmachines-Inkling thinkingmachines-Inkling-2-Small",
    "muse": "muse-glimmer muse-spark",
    # This copy of SmolLM3's template has had its tools taken out.
    "generic": "google-gemma-2-2b-it microsoft-Phi-3.5-mini-instruct HuggingFaceTB-SmolLM3-3B",
}
# These have a format of their own, which no dialect describes.
UNFITTED = {"MiniMax-M3", "CohereForAI-c4ai-command-r-plus-tool_use", "meetkai-functionary-medium-v3.2"}
DIALECT_OF = {name: dialect for dialect, names in FAMILIES.items() for name in names.split()}
every_template = pytest.mark.parametrize("name", DIALECT_OF)
TOOLS = [tool({"p": STRING})]


@pytest.fixture(scope="session")
def vocabulary(published):
    return cache(lambda name: Vocabulary.load(published / f"ggml-vocab-{name}.gguf"))


@pytest.fixture(scope="session")
def chat(published, vocabulary):
    def make(name, vocabulary_name="gpt-2"):
        template = published / "templates" / f"{name}.jinja"
        return ChatFormat(vocabulary(vocabulary_name), ChatSettings(chat_template_file=template))

    return cache(make)


@every_template
def test_the_dialect_is_found(chat, name):
    assert chat(name).dialect_name == DIALECT_OF[name]


def test_the_log_warns_of_each_template_that_shows_tools_and_has_no_dialect(published, vocabulary, caplog):
    warned = set()
    for path in (published / "templates").glob("*.jinja"):
        caplog.clear()
        with suppress(LoadError):
            ChatFormat(vocabulary("gpt-2"), ChatSettings(chat_template_file=path))
        warned |= {path.stem for message in caplog.messages if "--tool-dialect" in message}

    assert warned == UNFITTED


@every_template
@settings(max_examples=12)
@given(data=st.data())
def test_any_call_that_the_template_renders_is_read_back(chat, name, data):
    calls, tools = data.draw(calls_and_tools(2 if BY_NAME[DIALECT_OF[name]].separator else 1))
    text = written_reply(chat(name), tools, calling(*calls))
    shape = chat(name).prepare(request(tools=tools)).setup.shape
    splitter = Splitter(shape)
    thought = shape.thinking.close if splitter.thinking else ""

    parts = [part for chunk in data.draw(chunkings(thought + text)) for part in splitter.feed(chunk)]

    assert gather(parts + splitter.finish(cut=False)).calls == calls


@every_template
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_the_grammar_allows_the_call_as_the_template_writes_it(chat, name, choice):
    properties = {"text": STRING, "count": {"type": "integer"}, "flag": {"type": "boolean"}, "list": {"type": "array"}}
    tools, calls = [tool(properties)], [("f", {"text": '  a "b"\n', "count": 5, "flag": True, "list": [{"k": "v"}]})]
    prepared = chat(name).prepare(request(tools=tools, tool_choice=choice))
    shape = prepared.setup.shape
    thought = f"Hm.{shape.thinking.close}" if shape.starts_thinking else ""

    assert play(prepared, thought + written_reply(chat(name), tools, calling(*calls))).calls == calls


@every_template
@settings(max_examples=40)
@given(messages=conversations())
def test_no_message_is_lost(chat, name, messages):
    prepared = chat(name).prepare(request(*messages, tools=TOOLS))

    assert [text for text in [*texts_in(messages), "Does it."] if text not in prepared.text] == []


@every_template
def test_each_step_of_an_agents_turn_extends_the_prompt(chat, name):
    def step(index):
        call = ToolCall(f"call{index}", "f", '{"p": "a"}')
        return Message("assistant", "Next.", "Hm.", (call,)), result("ok", index), Message("system", "reminder")

    start = [Message("system", "rules"), user("task"), *step(0)]

    first, second = (chat(name).render(request(*start, *more, tools=TOOLS)) for more in ((), step(1)))

    assert second.text.startswith(first.text[: first.text.index("reminder")])


@pytest.mark.parametrize(
    ("name", "vocabulary_name"),
    [
        ("Qwen3.5-4B", "qwen35"),
        ("Qwen-Qwen2.5-7B-Instruct", "qwen2"),
        ("google-gemma-4-31B-it", "gemma-4"),
        ("meta-llama-Llama-3.1-8B-Instruct", "llama-bpe"),
        ("microsoft-Phi-3.5-mini-instruct", "phi-3"),
        ("mistralai-Mistral-Nemo-Instruct-2407", "llama-spm"),
    ],
)
@settings(max_examples=30)
@given(text=st.lists(st.sampled_from([" ", "  ", "\n", "\t", "word", "<b>", "<|", "é", "🦊", "12", "</"])).map("".join))
def test_prompts_get_the_tokens_that_llama_cpp_gives_them_whole(chat, vocabulary, name, vocabulary_name, text):
    messages = Message("system", text), user(text), calling(("f", {"p": text})), result(text)

    prompt = chat(name, vocabulary_name).render(request(*messages, tools=TOOLS))

    whole = vocabulary(vocabulary_name).tokenize(prompt.text, parse_special=True)
    assert list(prompt.tokens) in (whole, [vocabulary(vocabulary_name).bos, *whole])


@pytest.mark.parametrize(("name", "vocabulary_name"), [("Qwen3.5-4B", "qwen35"), ("google-gemma-4-31B-it", "gemma-4")])
def test_a_familys_own_vocabulary_writes_its_calls_and_keeps_text_as_text(chat, vocabulary, name, vocabulary_name):
    family, tokens = chat(name, vocabulary_name), vocabulary(vocabulary_name)
    calls = [("f", {"p": "def f():\n    return '<b>'\n"})] * 2
    prepared = family.prepare(request(tools=TOOLS, tool_choice="required", thinking=False))
    structure = {
        spelling: token for spelling, token in tokens.special_tokens.items() if spelling in family.template_source
    }
    spellings = [spelling for spelling in structure if "<" in spelling]

    hostile = family.render(request(user(" ".join(spellings))))

    assert play(prepared, written_reply(family, TOOLS, calling(*calls))).calls == calls
    assert " ".join(spellings) in tokens.detokenize(hostile.tokens)
    plain = family.render(request())
    assert [hostile.tokens.count(structure[s]) for s in spellings] == [
        plain.tokens.count(structure[s]) for s in spellings
    ]
