"""A strategy for conversations in any order of roles, in which every text is unique."""

import itertools
import json

from hypothesis import strategies as st

from server.request import Message, ToolCall

_KINDS = ["system", "user", "answer", "call", "calls", "talk and call", "result", "result"]


@st.composite
def conversations(draw):
    words = (f"word{number}q" for number in itertools.count())
    messages, unanswered = [], []
    for kind in draw(st.lists(st.sampled_from(_KINDS), min_size=1, max_size=7)):
        if kind == "result":
            messages.append(Message("tool", next(words), tool_call_id=unanswered.pop().id if unanswered else "stray"))
        elif "call" in kind:
            count = 2 if kind == "calls" else 1
            unanswered = [ToolCall(next(words), "f", json.dumps({"p": next(words)})) for _ in range(count)]
            messages.append(Message("assistant", next(words) if "talk" in kind else "", tool_calls=tuple(unanswered)))
        else:
            messages.append(Message("assistant" if kind == "answer" else kind, next(words)))
    return messages


def texts_in(messages):
    arguments = [json.loads(call.arguments)["p"] for message in messages for call in message.tool_calls]
    return [message.content for message in messages] + arguments
