"""String schemas, as patterns that the whole of a string must match."""

import json
from collections.abc import Iterable
from functools import lru_cache

from server.chat.syntax.frames import escape
from server.chat.syntax.grammars.characters import EVERY, Spelling, in_json, one, raw
from server.chat.syntax.grammars.effort import is_workable
from server.chat.syntax.grammars.lark import all_of
from server.chat.syntax.grammars.nodes import FEW_VALUES, Node, listed_values
from server.chat.syntax.grammars.patterns import translate_pattern
from server.chat.syntax.markers import valid_text

# While it counts raw characters, llguidance must work out a new mask for each token, at milliseconds each.
_MAX_COUNTED: dict[Spelling, int] = {raw: 256, in_json: 2**20}


def spelled(text: str, spell: Spelling) -> str:
    return "".join([_spelled(character, spell) for character in valid_text(text)])


def string_conditions(node: Node, spell: Spelling, loosened: set[str]) -> list[str]:
    """With none, any string will do. Keywords that they do not hold in full are added to `loosened`."""
    if values := listed_values(node):
        return [f"(?:{'|'.join(_listed(values, spell))})"]
    wanted = []
    for keyword, search in node.get("searches", ()):
        translation = translate_pattern(search, spell)
        wanted.append((keyword, translation.pattern))
        if not translation.exact:
            loosened.add(keyword)
    shortest, longest = node.get("minLength", 0), node.get("maxLength", "")
    if longest != "" and not shortest <= longest <= _MAX_COUNTED[spell]:
        loosened.add("maxLength")
        longest = ""
    if shortest or longest != "":
        wanted.append(("minLength" if longest == "" else "maxLength", f"{spell(EVERY)}{{{shortest},{longest}}}"))
    conditions: list[str] = []
    for keyword, condition in wanted:
        if _is_workable(*conditions, condition):
            conditions.append(condition)
        else:
            loosened.add(keyword)
    return conditions


def _listed(values: list[str], spell: Spelling) -> Iterable[str]:
    if len(values) <= FEW_VALUES or spell is raw:
        return (spelled(value, spell) for value in values)
    usual = (json.dumps(valid_text(value), ensure_ascii=escaped)[1:-1] for value in values for escaped in (False, True))
    return map(escape, dict.fromkeys(form for text in usual for form in (text, text.replace("/", r"\/"))))


@lru_cache(maxsize=4096)
def _spelled(character: str, spell: Spelling) -> str:
    return spell(one(character))


@lru_cache(maxsize=256)
def _is_workable(*conditions: str) -> bool:
    """Conditions that no text meets, or that are too complex, would otherwise fail in the middle of a reply."""
    return is_workable(f'start: TEXT\nTEXT: "<" ({all_of(conditions)}) ">"')
