"""Ollama's clients work with real models, unchanged but for the address."""

import base64
import json
import subprocess
from pathlib import Path

import numpy as np
import ollama
import pytest
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_ollama import ChatOllama, OllamaEmbeddings
from PIL import Image

from tests.support.exchanges import user
from tests.support.images import as_file
from tests.support.real_models import EMBEDDER, SEER, THINKER

pytestmark = pytest.mark.timeout(1800)

# As one would type them.
NAMES = {"thinker": THINKER.partition(":")[0], "seer": SEER, "embedder": f"{EMBEDDER}:latest"}
OPTIONS = {"temperature": 0, "num_predict": 900}
QUESTIONS = {
    "chat": "What is the capital of France? Answer in one sentence.",
    "tool": "What is the weather in Oslo?",
    "image": "What colour is this picture? Give a very brief answer.",
    "texts": ["How do I read a file?", "Open the file and read it.", "Bananas are yellow."],
}
_CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {
    "type": "function",
    "function": {"name": "get_weather", "description": "Get the weather in a city.", "parameters": _CITY},
}
SCHEMA = {"title": "Capital", **_CITY}
WEATHER = '{"temperature": "17 C", "sky": "clear"}'
IMAGE = base64.b64encode(as_file(Image.new("RGB", (96, 96), "red"))).decode()


def with_python(url):
    client, thinker = ollama.Client(url), {"model": NAMES["thinker"], "options": OPTIONS}
    stream = client.chat(messages=[user(QUESTIONS["chat"])], stream=True, think=False, **thinker)
    pieces, messages = [part.message.content for part in stream], [user(QUESTIONS["tool"])]
    message = client.chat(messages=messages, tools=[TOOL], think=True, **thinker).message
    messages += message, {"role": "tool", "tool_name": message.tool_calls[0].function.name, "content": WEATHER}
    formatted = client.chat(messages=[user(QUESTIONS["chat"])], format=SCHEMA, think=False, **thinker)
    return {
        "pieces": pieces,
        "thought": message.thinking,
        "calls": [[call.function.name, call.function.arguments] for call in message.tool_calls],
        "answer": client.chat(messages=messages, tools=[TOOL], think=True, **thinker).message.content,
        "formatted": json.loads(formatted.message.content),
        "seen": client.generate(NAMES["seer"], QUESTIONS["image"], images=[IMAGE], options=OPTIONS).response,
        "vectors": client.embed(NAMES["embedder"], QUESTIONS["texts"]).embeddings,
    }


def with_javascript(url):
    given = {"host": url, "names": NAMES, "options": OPTIONS, "questions": QUESTIONS, "tool": TOOL}
    given |= {"weather": WEATHER, "schema": SCHEMA, "image": IMAGE}
    return json.loads(subprocess.check_output(["node", Path(__file__).with_name("client.cjs"), json.dumps(given)]))


def with_langchain(url):
    def model(role, reasoning=False):
        return ChatOllama(model=NAMES[role], base_url=url, reasoning=reasoning, **OPTIONS)

    agent, messages = model("thinker", True).bind_tools([TOOL]), [HumanMessage(QUESTIONS["tool"])]
    message = agent.invoke(messages)
    messages += message, ToolMessage(WEATHER, tool_call_id=message.tool_calls[0]["id"])
    parts = [
        {"type": "image_url", "image_url": f"data:image/png;base64,{IMAGE}"},
        {"type": "text", "text": QUESTIONS["image"]},
    ]
    return {
        "pieces": [part.content for part in model("thinker").stream(QUESTIONS["chat"])],
        "thought": message.additional_kwargs["reasoning_content"],
        "calls": [[call["name"], call["args"]] for call in message.tool_calls],
        "answer": agent.invoke(messages).content,
        "formatted": model("thinker").with_structured_output(SCHEMA).invoke(QUESTIONS["chat"]),
        "seen": model("seer").invoke([HumanMessage(parts)]).content,
        "vectors": OllamaEmbeddings(model=NAMES["embedder"], base_url=url).embed_documents(QUESTIONS["texts"]),
    }


@pytest.mark.parametrize("use", [with_python, with_javascript, with_langchain])
def test_a_client_streams_calls_a_tool_formats_sees_and_embeds(router, use):
    got = use(router.url)

    assert "Paris" in "".join(got["pieces"]) and len(got["pieces"]) > 2
    assert got["thought"] and got["calls"] == [["get_weather", {"city": "Oslo"}]]
    assert "17" in got["answer"] and "<" not in got["answer"]
    assert got["formatted"] == {"city": "Paris"}
    assert "red" in got["seen"].lower()
    question, near, far = np.array(got["vectors"])
    assert question @ near > question @ far + 0.3
