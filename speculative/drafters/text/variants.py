"""A prompt's text as a model will write it: a tool shows a file one way, and a call quotes it another."""

import json
import re
from itertools import pairwise

from speculative.drafters.text.index import Origin

# `cat -n`, `grep -n` and the read tools of agents: "    12\t", "12: ", "00012| ", "12→", "L12: ", "src/a.py:12:".
_NUMBERED = re.compile(r"^(?:[\w./-]+\.\w+[:-]| *L?)(\d{1,7})(\t|→| ?[|│]|[:-])( ?)", re.MULTILINE)
# A JSON string with several lines in it, as in a tool's result that was encoded once more.
_ENCODED = re.compile(r'"(?:output|content|stdout|text|result)": ?("(?:[^"\\\n]|\\.){40,}+")')


def without_line_numbers(text: str) -> str:
    """Only where numbers count up line by line: a lone "3: " is text."""
    found = list(_NUMBERED.finditer(text))
    runs = [pair for pair in pairwise(found) if int(pair[1][1]) == int(pair[0][1]) + 1]
    numbered = list(dict.fromkeys(match for pair in runs for match in pair))
    # Whether a space belongs to the prefix shows in the lines that are not indented.
    unspaced = {match[2] for match in numbered if not match[3] and text[match.end() : match.end() + 1].strip()}
    parts, position = [], 0
    for match in numbered:
        parts.append(text[position : match.start()])
        position = match.end(2) if match[2] in "\t→" or match[2] in unspaced else match.end()
    return "".join([*parts, text[position:]])


def variants(text: str) -> list[tuple[Origin, str]]:
    """The spellings of a text that differ from it."""
    plain = without_line_numbers(_ENCODED.sub(_decoded, text).replace("\r", ""))
    escaped = json.dumps(plain, ensure_ascii=False)[1:-1]
    spellings = {text: Origin.PROMPT}
    spellings.setdefault(plain, Origin.PLAIN)
    spellings.setdefault(escaped, Origin.ESCAPED)
    return [(origin, spelling) for spelling, origin in spellings.items() if origin is not Origin.PROMPT]


def _decoded(match: re.Match[str]) -> str:
    try:
        return f"\n{json.loads(match[1])}\n" if "\\n" in match[1] else match[0]
    except ValueError:
        return match[0]
