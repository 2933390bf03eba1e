"""Gives the calls in a rendered prompt the white space with which the model wrote them."""

from collections.abc import Sequence

from server.chat.dialects import Dialect
from server.chat.prompt.turns import Turn
from server.chat.syntax.layout import Layout

# These bound the time that a search can take, and the white space that an id can add.
_MAX_MISSES = 16
_MAX_CALL_LENGTH = 2**17


def with_calls_as_written(rendered: str, turns: Sequence[Turn], dialect: Dialect) -> str:
    """A client's text cannot spell a call's tag, so only the template's own calls are found."""
    layouts = {call.id: Layout.in_id(call.id) for turn in turns for call in turn.calls}
    if not dialect.inline or set(layouts.values()) <= {Layout()}:
        return rendered
    parts: list[str] = []
    done = misses = 0
    for turn in turns:
        searched = done
        if turn.calls and dialect.tag in turn.reasoning and misses < _MAX_MISSES:
            thought = rendered.find(turn.reasoning.strip(), done)
            searched, misses = (done, misses + 1) if thought < 0 else (thought + len(turn.reasoning.strip()), misses)
        for index, call in enumerate(turn.calls):
            usual, layout = dialect.write_call(call.name, call.arguments, first=not index).lstrip(), layouts[call.id]
            head = dialect.write_head(call.name, first=not index).lstrip()
            if misses >= _MAX_MISSES or (start := rendered.find(head, max(searched, done))) < 0:
                misses += 1
                continue
            before = rendered[done:start]
            if layout.newlines_before is not None:
                before = before.rstrip("\n") + "\n" * layout.newlines_before
            whole = dialect.writes_json and len(usual) < _MAX_CALL_LENGTH and rendered.startswith(usual, start)
            parts += before, layout.lay_out(usual) if whole else head
            done = start + len(usual if whole else head)
    return "".join(parts) + rendered[done:]
