"""Writes a reply in the Messages protocol."""

import secrets

from server.api.anthropic.framing import error_body
from server.api.anthropic.history import SIGNATURE, signature_holding
from server.api.anthropic.schema import MessagesBody
from server.api.blocks import Block, BlockWriter, Json
from server.errors import RequestError
from server.events import Finished, Usage

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageWriter(BlockWriter):
    def __init__(self, model: str, body: MessagesBody, prompt_tokens: int, context: int) -> None:
        super().__init__()
        self._hides_thoughts = bool(body.thinking and body.thinking.display == "omitted")
        self._max_tokens = body.max_tokens
        self._context = context
        self._head = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant", "model": model}
        self._content: list[Json] = []
        self._stop: Json = {"stop_reason": None, "stop_sequence": None}
        self._usage = _usage(Usage(prompt_tokens=prompt_tokens))

    def started(self) -> list[Json]:
        return [{"type": "message_start", "message": self.body()}]

    def opened(self, block: Block) -> list[Json]:
        return [{"type": "content_block_start", "index": block.index, "content_block": _content(block)}]

    def grew(self, block: Block, text: str) -> Json:
        if block.kind == "reasoning" and self._hides_thoughts:
            return self.keep_alive()
        kind, key = _DELTAS[block.kind]
        return _delta(block, {"type": kind, key: text})

    def closed(self, block: Block, *, complete: bool) -> list[Json]:
        content = _content(block)
        if block.kind == "reasoning" and self._hides_thoughts:
            content |= {"thinking": "", "signature": signature_holding(block.text)}
        self._content.append(content)
        stop = {"type": "content_block_stop", "index": block.index}
        if block.kind == "reasoning":
            return [_delta(block, {"type": "signature_delta", "signature": content["signature"]}), stop]
        return [stop]

    def keep_alive(self) -> Json:
        return {"type": "ping"}

    def finished(self, finished: Finished) -> list[Json]:
        self._stop = {"stop_reason": _STOP_REASONS[finished.reason], "stop_sequence": None}
        if finished.reason == "stop" and finished.stop_string is not None:
            self._stop = {"stop_reason": "stop_sequence", "stop_sequence": finished.stop_string}
        usage = finished.usage
        if finished.reason == "length" and usage.fills(self._context) and usage.completion_tokens != self._max_tokens:
            self._stop["stop_reason"] = "model_context_window_exceeded"
        self._usage = _usage(usage)
        return [{"type": "message_delta", "delta": self._stop, "usage": self._usage}, {"type": "message_stop"}]

    def failed(self, error: RequestError) -> Json:
        return error_body(error)

    def body(self) -> Json:
        return {**self._head, "content": list(self._content), **self._stop, "usage": self._usage}


def _content(block: Block) -> Json:
    """The block as it stands: empty when it has just opened."""
    text = block.text
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": SIGNATURE if text else ""}
    if block.kind == "text":
        return {"type": "text", "text": text}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": block.arguments()}


def _delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _usage(usage: Usage) -> Json:
    # Here, unlike in OpenAI's protocols, the three input counts add up to the prompt.
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
        **({"tries": usage.tries} if usage.tries > 1 else {}),
    }
