"""Drives `server.chat` with no engine: a vocabulary with every dialect's markers, and a model that reads a script."""

import itertools
import json
from dataclasses import dataclass, field

import gguf
import numpy as np

from server.chat.format import ChatFormat
from server.events import CallArguments, CallEnd, CallStart, Finished, Reasoning, Text, Usage
from server.request import Conversation, GenerationRequest, Message, Tool, ToolCall
from server.settings.chat import ChatSettings
from speculative import SamplingParams
from speculative.decoding.grammar import tokenize_continuation
from tests.support.chat_templates import TEMPLATES

CONTROL = [
    *["<|im_end|>", "<|im_start|>", "<|start|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|end|>", "<|call|>"],
    *["<|return|>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]", "<|tool_call>"],
    *["<tool_call|>", "<｜tool▁sep｜>", "<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>", "<|tool_call_begin|>"],
    *["<|begin|>", "<|message_model|>", "<|open|>", "<|close|>", "<|sep|>"],
]
USER_DEFINED = ["<think>", "</think>", "<tool_call>", "</tool_call>", '<|"|>', "<|channel>", "<channel|>", "<table>"]
# Tokens that straddle the edges of frames, as those of real vocabularies do.
MERGES = ['{ "', '" :', '" ,', '" }', "} }", "< /", "= f", "> Ċ", "Ċ Ċ", 'Ġ "', "n a", "m e", "na me", "Ġ Ġ"]
STRING = {"type": "string"}
GREEDY = SamplingParams(temperature=0)
# Hypothesis draws words from the source, so a real word could stand in a call too.
_RESULT = "zqresult"


def write_vocabulary(path, *, add_bos=False):
    spare = itertools.count(256)
    characters = [chr(b if 32 < b < 127 or (b > 160 and b != 173) else next(spare)) for b in range(256)]
    normal = characters + [merge.replace(" ", "") for merge in MERGES]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(normal + CONTROL + USER_DEFINED)
    writer.add_token_types([1] * len(normal) + [3] * len(CONTROL) + [4] * len(USER_DEFINED))
    writer.add_token_merges(MERGES)
    writer.add_eos_token_id(len(normal))
    if add_bos:
        writer.add_bos_token_id(len(normal) + 1)
    writer.add_add_bos_token(add_bos)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def chat_format(vocabulary, dialect="generic", **settings):
    return ChatFormat(vocabulary, ChatSettings(**{"chat_template": TEMPLATES[dialect], **settings}))


def tool(properties, name="f", **keywords):
    return Tool(name, "Does it.", {"type": "object", "properties": properties, **keywords})


def user(text="x"):
    return Message("user", text)


def calling(*calls, content="", reasoning=""):
    """Each call is a name and its arguments."""
    made = [ToolCall(f"call{index}", name, json.dumps(arguments)) for index, (name, arguments) in enumerate(calls)]
    return Message("assistant", content, reasoning, tuple(made))


def result(text, index=0):
    return Message("tool", text, tool_call_id=f"call{index}")


def request(*messages, tools=(), stop=(), output_format=None, logprobs=None, **conversation):
    conversation = Conversation(messages or (user(),), tuple(tools), **conversation)
    return GenerationRequest("id", conversation, stop=stop, output_format=output_format, logprobs=logprobs)


@dataclass
class Reply:
    text: str = ""
    reasoning: str = ""
    # Of complete calls: the name and the parsed arguments.
    calls: list = field(default_factory=list)
    finished: Finished | None = None
    events: list = field(default_factory=list, compare=False)


def gather(events):
    reply, begun = Reply(events=events), {}
    for event in events:
        match event:
            case Text(text):
                reply.text += text
            case Reasoning(text):
                reply.reasoning += text
            case CallStart(index, _, name):
                begun[index] = [name, ""]
            case CallArguments(index, text):
                begun[index][1] += text
            case CallEnd(index):
                reply.calls.append((begun[index][0], json.loads(begun[index][1])))
            case Finished():
                assert event is events[-1]
                reply.finished = event
    return reply


class RefusedError(Exception):
    """The decoder did not let the model write its script."""


def tokens_of(prepared, text):
    return tokenize_continuation(prepared.setup.vocabulary, text, parse_special=True)


def favouring(vocabulary, token):
    logits = np.zeros(vocabulary.size, np.float32)
    logits[token] = 50
    return logits


def play(prepared, script, max_tokens=None):
    """The reply of a model that wants to write the script, and then to end. It may be made to use other tokens."""
    vocabulary, decoder = prepared.setup.vocabulary, prepared.decoder(GREEDY, max_tokens)
    waiting, events, reason = tokens_of(prepared, script), [], None
    while reason is None:
        wanted = waiting[0] if waiting else vocabulary.eos
        token = decoder.pick(favouring(vocabulary, wanted))
        if token == wanted:
            waiting = waiting[1:]
        else:
            rest, piece = b"".join(map(vocabulary.piece, waiting)), vocabulary.piece(token)
            if not rest.startswith(piece):
                raise RefusedError(rest.decode(errors="replace"))
            waiting = tokens_of(prepared, rest.removeprefix(piece).decode())
        reason = decoder.accept(token)
        events += decoder.drain(["sampled"])
    if waiting and reason == "stop" and not prepared.setup.stop:
        raise RefusedError(vocabulary.detokenize(waiting))
    return gather(events + decoder.finish(reason, Usage()))


def babble(prepared, seed, max_tokens=1500):
    """The reply of a model that picks at random, with a liking for what closes things."""
    vocabulary, random = prepared.setup.vocabulary, np.random.default_rng(seed)
    closing = np.array([vocabulary.piece(token)[:1] in (b'"', b"}", b"]") for token in range(vocabulary.size)])
    decoder, events, reason = prepared.decoder(GREEDY, max_tokens), [], None
    ending = []
    while reason is None:
        logits = random.gumbel(size=vocabulary.size).astype(np.float32) + 4 * closing
        if not ending and random.random() < 0.15:
            ending = tokens_of(prepared, _closing_tag(prepared))
        if ending:
            logits[ending.pop(0)] += 30
        reason = decoder.accept(decoder.pick(logits))
        events += decoder.drain(["sampled"])
    return gather(events + decoder.finish(reason, Usage()))


def _closing_tag(prepared):
    """What ends a raw string, which chance would never spell."""
    syntax = prepared.setup.shape.dialect and prepared.setup.shape.dialect.arguments
    return "\n" * getattr(syntax, "padded", 0) + getattr(syntax, "close", "") or getattr(syntax, "quote", '"')


def sent_back(reply):
    """The reply as a harness returns it: with its ids, and its arguments in the harness's own spelling."""
    ids = [event.id for event in reply.events if isinstance(event, CallStart)]
    made = (
        ToolCall(each, name, json.dumps(arguments)) for each, (name, arguments) in zip(ids, reply.calls, strict=True)
    )
    return Message("assistant", reply.text, reply.reasoning, tuple(made))


def written_reply(chat, tools, message):
    """An assistant's calls as the template renders them, which is how the model has learnt to write them."""
    results = [result(_RESULT, index) for index in range(len(message.tool_calls))]
    prepared = chat.prepare(request(user("zq"), message, *results, tools=tools))
    dialect, rendered = prepared.setup.shape.dialect, prepared.text.partition("zq")[2]
    text = rendered[rendered.index(dialect.tag) if dialect.inline else dialect.opener.regex.search(rendered).start() :]
    text = text.replace("[TOOL_RESULTS]", _RESULT)
    ends = (dialect.end or dialect.close).text.split()
    if ends and not ends[-1].endswith("}"):
        before_result = text[: text.index(_RESULT)]
        end = ends[-1] if ends[-1] in before_result else ends[-1][-12:]
        return text[: before_result.rindex(end) + len(end)]
    return text[: text.rindex("}", 0, text.index(_RESULT)) + 1]
