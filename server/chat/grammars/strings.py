"""String schemas, for dialects that write a string raw rather than as JSON."""

import re

from server.chat.frames import escape
from server.chat.grammars.lark import ANY_TEXT
from server.chat.grammars.schema import Node, listed_values

# While it counts characters, llguidance must work out a new mask for each token, at milliseconds each.
_MAX_COUNTED = 256
_INNER_ANCHOR = re.compile(r"(?<![\\\[])\^|(?<!\\)\$")


def string_conditions(node: Node, loosened: set[str]) -> list[str]:
    """Patterns that the whole string must match. Keywords that have none are added to `loosened`."""
    if values := listed_values(node):
        return [f"(?:{'|'.join(map(escape, values))})"]
    conditions = []
    if "pattern" in node:
        if whole := _unanchored(node["pattern"]):
            conditions.append(whole)
        else:
            loosened.add("pattern")
    shortest, longest = (node.get(keyword) for keyword in ("minLength", "maxLength"))
    if longest is not None and longest > _MAX_COUNTED:
        loosened.add("maxLength")
        longest = None
    if shortest or longest is not None:
        conditions.append(f"(?s:.{{{int(shortest or 0)},{'' if longest is None else int(longest)}}})")
    if "format" in node:
        loosened.add("format")
    return conditions


def _unanchored(search: str) -> str | None:
    """A schema's pattern may match anywhere unless it is anchored, and a grammar's must match everything."""
    at_start, at_end = search.startswith("^"), search.endswith("$") and not search.endswith("\\$")
    core = search[at_start : len(search) - at_end]
    if _INNER_ANCHOR.search(core):
        return None
    return f"{'' if at_start else ANY_TEXT}(?:{core}){'' if at_end else ANY_TEXT}"
