"""What the soak sends: seeded conversations in each protocol, bad input, and clients that leave."""

import json
import socket
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from tests.support.exchanges import CHAT, connect, data_of, deltas, raw_request, text_of, user

WORDS = "slot draft cache token prompt reply queue layer batch state edit file line test".split()  # noqa: SIM905
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"], "additionalProperties": False}


@dataclass(frozen=True)
class Talk:
    system: str
    messages: list
    max_tokens: int
    constrained: bool


def talks(rng, count):
    """Many share a system text, as an agent's requests do."""

    def text(most_words):
        return " ".join(rng.choices(WORDS, k=rng.randint(2, most_words)))

    systems = [text(25) for _ in range(8)]
    for _ in range(count):
        turns = [[user(text(5)), {"role": "assistant", "content": text(5)}] for _ in range(rng.randint(0, 2))]
        messages = [*(message for turn in turns for message in turn), user(text(5))]
        yield Talk(rng.choice(systems), messages, rng.choice([1, 5, 10, 20, 40, 100]), rng.random() < 0.15)


@dataclass(frozen=True)
class Protocol:
    path: str
    fields: Callable
    whole_text: Callable
    streamed_text: Callable
    ended: Callable
    # The field with the prompt. Protocols that have `prompt` get no template, and so other replies.
    source: str = "messages"

    @property
    def raw(self):
        return self.source == "prompt"

    def body(self, talk, **extra):
        return {"model": "m", "temperature": 0, **self.fields(talk), **extra}

    def text(self, response):
        if "event-stream" not in response.headers["content-type"]:
            return self.whole_text(response.json())
        events = list(data_of(response.text.splitlines()))
        assert self.ended(events[-1]), events[-1]
        return "".join(self.streamed_text(events))


def _chat_fields(talk):
    form = {"type": "json_schema", "json_schema": {"schema": SCHEMA}} if talk.constrained else None
    messages = [{"role": "system", "content": talk.system}, *talk.messages]
    return {"messages": messages, "max_tokens": talk.max_tokens, "response_format": form}


def _responses_fields(talk):
    form = {"type": "json_schema", "name": "s", "schema": SCHEMA} if talk.constrained else {"type": "text"}
    limit = talk.max_tokens
    return {"instructions": talk.system, "input": talk.messages, "max_output_tokens": limit, "text": {"format": form}}


def _messages_fields(talk):
    form = {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}} if talk.constrained else {}
    return {"system": talk.system, "messages": talk.messages, "max_tokens": talk.max_tokens, **form}


def _raw_fields(talk):
    prompt = "\n".join([talk.system, *(message["content"] for message in talk.messages)])
    return {"prompt": prompt, "max_tokens": talk.max_tokens, "json_schema": SCHEMA if talk.constrained else None}


PROTOCOLS = [
    Protocol(CHAT, _chat_fields, text_of, deltas, lambda last: last["choices"][0]["finish_reason"]),
    Protocol(
        "/v1/responses",
        _responses_fields,
        lambda reply: "".join(part["text"] for item in reply["output"] for part in item["content"]),
        lambda events: (event["delta"] for event in events if event["type"] == "response.output_text.delta"),
        lambda last: last["type"] in ("response.completed", "response.incomplete"),
        source="input",
    ),
    Protocol(
        "/v1/messages",
        _messages_fields,
        lambda reply: "".join(block["text"] for block in reply["content"]),
        lambda events: (event["delta"]["text"] for event in events if event["type"] == "content_block_delta"),
        lambda last: last["type"] == "message_stop",
    ),
    Protocol(
        "/v1/completions",
        _raw_fields,
        lambda reply: reply["choices"][0]["text"],
        lambda events: (choice["text"] for event in events for choice in event["choices"]),
        lambda last: last["choices"][0]["finish_reason"],
        source="prompt",
    ),
    Protocol(
        "/completion",
        _raw_fields,
        lambda reply: reply["content"],
        lambda events: (event["content"] for event in events),
        lambda last: last["stop"],
        source="prompt",
    ),
]


def bad_body(rng, protocol, body):
    """Bytes that the server must refuse."""
    data = json.dumps(body).encode()
    if protocol.raw:
        sources = [rng.choice([7, [None], [[-1]]]), "overflow " * 800, ["a"] * 9000]
    else:
        sources = [rng.choice([7, [7], [{"role": "nobody"}]]), [user("overflow " * 800)], [user("a")] * 9000]
    wrong = [
        {"temperature": float("nan")},
        {"top_p": 9},
        {"logit_bias": {"99999999": 1}},
        {"stop": 5} if protocol.raw else {"tools": 5},
        *({protocol.source: source} for source in sources),
    ]
    return rng.choice(
        [
            data[: rng.randrange(len(data))],
            b"[" * 5000,
            rng.randbytes(200),
            *(json.dumps(body | w).encode() for w in wrong),
        ]
    )


STAGES = ("in the headers", "in the body", "at once", "while it waits or is read", "at the first byte", "mid-stream")


def leave(rng, server, path, body, key, stage):
    """Send a request and disconnect at this stage, by a close or by a reset. Returns what had been received."""
    request, received = raw_request(body, path, f"x-api-key: {key}\r\n"), b""
    cut = {"in the headers": 30, "in the body": -10}.get(stage)
    with connect(server) as connection:
        connection.sendall(request[:cut])
        if stage == "while it waits or is read":
            time.sleep(rng.uniform(0, 0.03))
        elif stage == "at the first byte":
            received = connection.recv(12)
        elif stage == "mid-stream":
            while (
                received.count(b"data: ") < 5
                and not received.endswith(b"0\r\n\r\n")
                and (more := connection.recv(9999))
            ):
                received += more
        if rng.random() < 0.5:
            with suppress(OSError):
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    return received
