"""For each limit, a chat body that has exactly the given amount of what it bounds."""

import json

from tests.support.exchanges import user


def _body(**fields):
    return json.dumps({"messages": [user("hi")], "max_tokens": 1, **fields}).encode()


def _with_raw(name, text):
    return _body()[:-1] + f', "{name}": {text}}}'.encode()


def _padded(size):
    return _with_raw("pad", '"' + "x" * (size - len(_with_raw("pad", '""'))) + '"')


def _nested_schema(depth):
    return _with_raw(
        "json_schema", '{"type": "array", "items": ' * (depth - 1) + '{"type": "null"}' + "}" * (depth - 1)
    )


BODIES = {
    "max_body_bytes": _padded,
    "max_json_depth": lambda depth: _with_raw("pad", "[" * (depth - 1) + "]" * (depth - 1)),
    # The rest of the body holds six values.
    "max_json_values": lambda count: _body(pad=[0] * (count - 6)),
    "max_schema_depth": _nested_schema,
    "max_messages": lambda count: _body(
        messages=[{"role": ("user", "assistant")[i % 2], "content": "a"} for i in range(count)]
    ),
    # The template's variables, none here, count as their braces.
    "max_text_length": lambda length: _body(messages=[{**user("a"), "name": "n" * (length - 3)}]),
    "max_tools": lambda count: _body(tools=[{"function": {"name": f"f{i}"}} for i in range(count)]),
    "max_stop_strings": lambda count: _body(stop=[f"stop{i}" for i in range(count)]),
    "max_stop_length": lambda length: _body(stop="s" * length),
    "max_choices": lambda count: _body(n=count),
    "max_logprobs": lambda count: _body(logprobs=True, top_logprobs=count),
    "max_grammar_bytes": lambda size: _body(grammar='root ::= "a" #'.ljust(size, "x")),
}


def largest_allowed(name, limit):
    # A grammar is measured together with a short note of what it is for.
    return BODIES[name](limit - 100 if name == "max_grammar_bytes" else limit)
