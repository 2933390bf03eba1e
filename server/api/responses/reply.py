"""Writes a reply in the Responses protocol."""

import itertools
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass

from server.api.blocks import Block, BlockWriter, Json
from server.api.inputs.custom_tools import custom_input
from server.api.replies import RunningTimings, prompt_progress, timings, token_logprob
from server.api.responses.schema import Format, ResponsesBody, ToolChoice
from server.api.responses.tools import SEARCH, Toolbox, echo
from server.errors import RequestError
from server.events import Event, Finished, Progress


@dataclass(frozen=True)
class _Prose:
    """How one kind of text is spelt: the item and its list that hold it, its part, and the stems of its events."""

    item: Json
    field: str
    part: Json
    part_event: str
    text_event: str


_ANSWER = _Prose(
    item={"type": "message", "role": "assistant"},
    field="content",
    part={"type": "output_text", "annotations": []},
    part_event="content_part",
    text_event="output_text",
)
_REASONING = _Prose(
    item={"type": "reasoning", "summary": []},
    field="content",
    part={"type": "reasoning_text"},
    part_event="content_part",
    text_event="reasoning_text",
)
_SUMMARY = _Prose(
    item={"type": "reasoning"},
    field="summary",
    part={"type": "summary_text"},
    part_event="reasoning_summary_part",
    text_event="reasoning_summary_text",
)
_ID_PREFIXES = {"text": "msg", "reasoning": "rs", "call": "fc"}


class ResponseWriter(BlockWriter):
    """`keep` gets the finished response before the client hears of it, so the next request finds it stored.

    It returns whether it has stored it, and is None if nothing is to be.
    """

    def __init__(
        self, response_id: str, model: str, body: ResponsesBody, toolbox: Toolbox, keep: Callable[[Json], bool] | None
    ) -> None:
        super().__init__()
        self._toolbox = toolbox
        self._keep = keep
        self._body = body
        self.running: RunningTimings | None = None
        summary = body.reasoning and (body.reasoning.summary or body.reasoning.generate_summary)
        # A client that asks for a summary shows only summaries.
        self._prose = {
            "text": _ANSWER,
            "reasoning": _SUMMARY if summary else _REASONING,
        }
        self._numbers = itertools.count()
        self._item_stem = secrets.token_hex(12)
        self._output: list[Json] = []
        self._response: Json = {
            "id": response_id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "store": keep is not None,
            **_echo_request(body),
        }

    def write(self, choice: int, event: Event) -> str:
        """With what llama-server adds to each event on request."""
        extra: Json = {}
        if self.running:
            self.running.note(choice, event)
            extra |= {"timings": timings(event.usage)} if isinstance(event, Finished) else self.running.fields(choice)
        if isinstance(event, Progress) and self._body.return_progress:
            extra["prompt_progress"] = prompt_progress(event)
        return self.encode([each | extra for each in self._translate(event)])

    def encode(self, events: list[Json]) -> str:
        for event in events:
            event["sequence_number"] = next(self._numbers)
        return super().encode(events)

    def started(self) -> list[Json]:
        return [self._lifecycle("created"), self._lifecycle("in_progress")]

    def opened(self, block: Block) -> list[Json]:
        added = _item_event("added", block, self._item(block, "in_progress"))
        if block.kind == "call":
            return [added]
        prose = self._prose[block.kind]
        return [added, self._event(block, f"{prose.part_event}.added", part={**prose.part, "text": ""})]

    def grew(self, block: Block, text: str) -> Json:
        if block.kind != "call":
            prose = self._prose[block.kind]
            return self._event(block, f"{prose.text_event}.delta", delta=text, **_logprobs(block, block.latest))
        kind = self._toolbox.restore(block.name).kind
        if kind == SEARCH:
            return self.keep_alive()
        if kind == "custom":
            # The input is known only once the JSON around it is whole.
            return self._event(block, "custom_tool_call_input.delta", delta="")
        return self._event(block, "function_call_arguments.delta", delta=text)

    def closed(self, block: Block, *, complete: bool) -> list[Json]:
        item = self._item(block, "completed" if complete else "incomplete")
        self._output.append(item)
        if block.kind != "call":
            prose = self._prose[block.kind]
            events = [
                self._event(block, f"{prose.text_event}.done", text=block.text, **_logprobs(block, 0)),
                self._event(block, f"{prose.part_event}.done", part=item[prose.field][0]),
            ]
        elif "execution" in item:
            events = []
        elif "input" in item:
            events = [
                self._event(block, "custom_tool_call_input.delta", delta=item["input"]),
                self._event(block, "custom_tool_call_input.done", input=item["input"]),
            ]
        else:
            events = [self._event(block, "function_call_arguments.done", name=item["name"], arguments=block.text)]
        return [*events, _item_event("done", block, item)]

    def keep_alive(self) -> Json:
        """It comes often, so it leaves out the parts of the request that can be long."""
        brief: Json = {"instructions": None, "metadata": None, "text": None, "tools": [], "tool_choice": "auto"}
        return {"type": "response.in_progress", "response": self.body() | brief}

    def finished(self, finished: Finished) -> list[Json]:
        if finished.reason == "length" and not self._body.prewarm:
            self._response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        else:
            self._response |= {"status": "completed", "completed_at": int(time.time())}
        self._response["usage"] = _usage(finished)
        self._response["store"] = bool(self._keep and self._keep(self.body()))
        return [self._lifecycle(self._response["status"])]

    def failed(self, error: RequestError) -> Json:
        # The protocol has a closed list of codes. An overflow never gets here: it is refused before the stream.
        code = "invalid_prompt" if error.status == 400 else "server_error"
        self._response |= {"status": "failed", "error": {"code": code, "message": error.message}}
        return self._lifecycle("failed")

    def body(self) -> Json:
        return {**self._response, "output": list(self._output)}

    def _lifecycle(self, name: str) -> Json:
        return {"type": f"response.{name}", "response": self.body()}

    def _event(self, block: Block, name: str, /, **fields: object) -> Json:
        event = {"type": f"response.{name}", "item_id": self._item_id(block), "output_index": block.index, **fields}
        if block.kind != "call":
            event[f"{self._prose[block.kind].field}_index"] = 0
        return event

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._item_stem}{block.index}"

    def _item(self, block: Block, status: str) -> Json:
        """The item as it stands: empty when it has just opened."""
        item: Json = {"id": self._item_id(block), "status": status}
        if block.kind != "call":
            prose = self._prose[block.kind]
            part = {**prose.part, "text": block.text, **(_logprobs(block, 0) if block.logprobs else {})}
            return item | prose.item | {prose.field: [part] if block.text else []}
        tool = self._toolbox.restore(block.name)
        if tool.kind == SEARCH:
            search = {"type": "tool_search_call", "execution": "client", "arguments": block.arguments()}
            return item | search | {"call_id": block.call_id}
        item |= {"call_id": block.call_id, "name": tool.name} | (
            {"namespace": tool.namespace} if tool.namespace else {}
        )
        if tool.kind == "custom":
            return item | {"type": "custom_tool_call", "input": custom_input(block.text)}
        return item | {"type": "function_call", "arguments": block.text}


def _logprobs(block: Block, start: int) -> Json:
    return {"logprobs": list(map(token_logprob, block.logprobs[start:]))} if block.kind == "text" else {}


def _item_event(name: str, block: Block, item: Json) -> Json:
    return {"type": f"response.output_item.{name}", "output_index": block.index, "item": item}


def _usage(finished: Finished) -> Json:
    usage = finished.usage
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": finished.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        **({"tries": usage.tries} if usage.tries > 1 else {}),
    }


def _echo_request(body: ResponsesBody) -> Json:
    choice = body.tool_choice or "auto"
    output = (body.text and body.text.format) or Format()
    kind = output.type or ("text" if output.json_schema is None else "json_schema")
    named = {"name": output.name or "response", "schema": output.json_schema} if kind == "json_schema" else {}
    return {
        "instructions": body.instructions,
        "max_output_tokens": body.max_output_tokens,
        "metadata": body.metadata or {},
        "parallel_tool_calls": body.parallel_tool_calls is not False,
        "previous_response_id": body.previous_response_id,
        "temperature": body.temperature,
        "text": {"format": {"type": kind, **named}},
        "tool_choice": choice.model_dump(exclude_none=True) if isinstance(choice, ToolChoice) else choice,
        "tools": echo(body.tools or []),
        "top_p": body.top_p,
        "truncation": body.truncation or "disabled",
    }
