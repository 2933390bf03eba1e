"""The default model, whose template knows no tools, under real clients."""

import json

import openai
import pytest
from pydantic import BaseModel
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from tests.support.servers import running

pytestmark = pytest.mark.timeout(1200)


def function(name, description, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


WEATHER = function("get_weather", "Get the current weather in a city.", city={"type": "string"})
EDIT = function(
    "edit_file",
    "Replace old_text with new_text in a file.",
    **{name: {"type": "string"} for name in ("path", "old_text", "new_text")},
)


@pytest.fixture(scope="module")
def server():
    # The fixed policy drafts whatever the machine's load, so the drafts that are tested do happen.
    with running(ctx_size=4096, temperature=0, n_predict=200, spec_policy="fixed") as server:
        yield server


@pytest.fixture
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", timeout=900, max_retries=0)


def test_the_model_calls_a_tool_and_uses_its_result(client):
    messages = [{"role": "user", "content": "What is the weather in Lisbon right now?"}]

    first = client.chat.completions.create(model="m", messages=messages, tools=[WEATHER]).choices[0]

    assert first.finish_reason == "tool_calls", first.message
    (call,) = first.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Lisbon"})

    messages += [first.message, {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 23, "sky": "foggy"}'}]
    second = client.chat.completions.create(model="m", messages=messages, tools=[WEATHER]).choices[0]

    assert second.finish_reason == "stop", second.message
    assert "23" in second.message.content


class Address(BaseModel):
    city: str
    country: str


class Person(BaseModel):
    name: str
    age: int
    address: Address


def test_parse_returns_a_nested_object_and_the_grammar_drafts_its_keys(client):
    text = "Extract the person as JSON: Maria Silva is 41 and lives in Porto, Portugal."

    reply = client.chat.completions.parse(
        model="m", messages=[{"role": "user", "content": text}], response_format=Person
    )

    assert reply.choices[0].message.parsed == Person(
        name="Maria Silva", age=41, address=Address(city="Porto", country="Portugal")
    )
    assert reply.timings["draft_n_accepted"] >= reply.usage.completion_tokens / 4


class Forecast(BaseModel):
    city: str
    celsius: int


def test_pydantic_ai_completes_a_run_with_a_tool_and_a_typed_result(server):
    provider = OpenAIProvider(base_url=f"{server.url}/v1", api_key="none")
    agent, asked = Agent(OpenAIChatModel("m", provider=provider), output_type=Forecast), []

    @agent.tool_plain
    def get_temperature(city: str) -> int:
        """Get the current temperature of a city, in degrees Celsius."""
        asked.append(city)
        assert len(asked) < 4, "The model keeps calling the tool."
        return 23

    run = agent.run_sync("What is the temperature in Lisbon?")

    assert asked == ["Lisbon"]
    assert run.output == Forecast(city="Lisbon", celsius=23)


def test_an_edit_call_has_the_same_arguments_with_drafts_as_without(client):
    source = 'def greet(name):\n    message = "Hello, " + name\n    print(message)\n    return message\n'
    task = f"The file greet.py holds:\n{source}\nRewrite the whole function, with Hello changed to Welcome."

    drafted, plain = (
        client.chat.completions.create(
            model="m",
            messages=[{"role": "user", "content": task}],
            tools=[EDIT],
            tool_choice="required",
            extra_body={"speculative": drafts},
        )
        for drafts in (True, False)
    )

    assert drafted.timings["draft_n_accepted"] > 0
    assert plain.timings.get("draft_n", 0) == 0
    assert drafted.choices[0].message.tool_calls[0].function == plain.choices[0].message.tool_calls[0].function
