"""One conversation with tools, through the openai or the anthropic client, in any of the three protocols."""

import json
from dataclasses import dataclass

import anthropic
import openai


@dataclass(frozen=True)
class Reply:
    text: str
    thought: str
    # Each call's name and arguments.
    calls: list
    ended: bool
    prompt_tokens: int
    cached_tokens: int
    written_tokens: int


def tool(name, description, **properties):
    schemas = {key: {"type": kind} if isinstance(kind, str) else kind for key, kind in properties.items()}
    parameters = {"type": "object", "properties": schemas, "required": list(properties)}
    return {"name": name, "description": description, "parameters": parameters}


class _Conversation:
    """Arguments go back as compact JSON, as from most harnesses."""

    def __init__(self, url, tools=(), *, thinking=False, choice="auto", budget=None, max_tokens=700, **sampling):
        self.url, self.tools, self.thinking, self.choice, self.budget = url, tools, thinking, choice, budget
        self.max_tokens, self.sampling = max_tokens, {"temperature": 0, **sampling}
        self.history, self.open_calls = [], []

    def ask(self, text):
        self.history.append({"role": "user", "content": text})
        return self.send()

    def answer(self, *results):
        self.history += self.results(zip(self.open_calls, results, strict=True))
        return self.send()

    @property
    def openai(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", timeout=900, max_retries=0)


class Chat(_Conversation):
    def results(self, pairs):
        return [{"role": "tool", "tool_call_id": call, "content": text} for call, text in pairs]

    def send(self):
        tools = [{"type": "function", "function": each} for each in self.tools]
        own = {"chat_template_kwargs": {"enable_thinking": self.thinking}}
        own |= {} if self.budget is None else {"reasoning_budget_tokens": self.budget}
        reply = self.openai.chat.completions.create(
            model="m",
            messages=self.history,
            max_tokens=self.max_tokens,
            extra_body=self.sampling | own,
            **({"tools": tools, "tool_choice": self.choice} if tools else {}),
        )
        (choice,), usage = reply.choices, reply.usage
        message = choice.message.model_dump(exclude_none=True)
        made = message.get("tool_calls", [])
        calls = [(each["function"]["name"], json.loads(each["function"]["arguments"])) for each in made]
        for each, (_, arguments) in zip(made, calls, strict=True):
            each["function"]["arguments"] = _compact(arguments)
        self.history.append(message)
        self.open_calls = [each["id"] for each in made]
        counts = usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, usage.completion_tokens
        texts = message.get("content", ""), message.get("reasoning_content", "")
        return Reply(*texts, calls, choice.finish_reason != "length", *counts)


class Responses(_Conversation):
    def results(self, pairs):
        return [{"type": "function_call_output", "call_id": call, "output": text} for call, text in pairs]

    def send(self):
        reply = self.openai.responses.create(
            model="m",
            input=self.history,
            max_output_tokens=self.max_tokens,
            tools=[{"type": "function", "strict": False, **each} for each in self.tools],
            tool_choice=self.choice,
            reasoning={"effort": "medium" if self.thinking else "none"},
            extra_body=self.sampling | ({} if self.budget is None else {"reasoning_budget_tokens": self.budget}),
        )
        items, usage = [item.model_dump(exclude_none=True) for item in reply.output], reply.usage
        made = [item for item in items if item["type"] == "function_call"]
        calls = [(each["name"], json.loads(each["arguments"])) for each in made]
        for each, (_, arguments) in zip(made, calls, strict=True):
            each["arguments"] = _compact(arguments)
        self.history += items
        self.open_calls = [each["call_id"] for each in made]
        thought = "".join(part["text"] for item in items if item["type"] == "reasoning" for part in item["content"])
        counts = usage.input_tokens, usage.input_tokens_details.cached_tokens, usage.output_tokens
        return Reply(reply.output_text, thought, calls, reply.status == "completed", *counts)


class Messages(_Conversation):
    def results(self, pairs):
        blocks = [{"type": "tool_result", "tool_use_id": call, "content": text} for call, text in pairs]
        return [{"role": "user", "content": blocks}]

    def send(self):
        tools = [
            {"name": t["name"], "description": t["description"], "input_schema": t["parameters"]} for t in self.tools
        ]
        budget = self.max_tokens if self.budget is None else self.budget
        reply = anthropic.Anthropic(base_url=self.url, api_key="none", timeout=900, max_retries=0).messages.create(
            model="m",
            messages=self.history,
            max_tokens=self.max_tokens,
            extra_body=self.sampling,
            **({"thinking": {"type": "enabled", "budget_tokens": budget}} if self.thinking else {}),
            **({"tools": tools, "tool_choice": {"type": self.choice.replace("required", "any")}} if tools else {}),
        )
        blocks, usage = [block.model_dump(exclude_none=True) for block in reply.content], reply.usage
        made = [block for block in blocks if block["type"] == "tool_use"]
        self.history.append({"role": "assistant", "content": blocks})
        self.open_calls = [each["id"] for each in made]
        texts = ("".join(block.get(key, "") for block in blocks) for key in ("text", "thinking"))
        counts = usage.input_tokens + usage.cache_read_input_tokens, usage.cache_read_input_tokens, usage.output_tokens
        return Reply(
            *texts, [(each["name"], each["input"]) for each in made], reply.stop_reason != "max_tokens", *counts
        )


def _compact(arguments):
    return json.dumps(arguments, separators=(",", ":"), ensure_ascii=False)
