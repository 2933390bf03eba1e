"""Number schemas, as terminals."""

import json
from decimal import Decimal
from functools import lru_cache

from server.chat.syntax.frames import escape
from server.chat.syntax.grammars.effort import is_workable
from server.chat.syntax.grammars.lark import Lark, pattern
from server.chat.syntax.grammars.nodes import FEW_VALUES, Node, listed_values
from server.chat.syntax.grammars.ranges import NO_POINT, Range, numbers_in

_ANY_NUMBER = r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?"
_FEW_PLACES = 3
_MAX_DIGITS = 40
_BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")


def number_terminal(node: Node, loosened: set[str]) -> str:
    """It holds `multipleOf` only as far as the count of decimals.

    An integer has no point. A model that wants 2.5 would be driven to `2.0`, which typed clients refuse, or to `2.5e1`.
    """
    places = _places(_exact(node["multipleOf"])) if "multipleOf" in node else None
    places = NO_POINT if node["type"] == "integer" else places
    values = listed_values(node) or ()
    if values and all(_is_short(_exact(value)) for value in values):
        return pattern("|".join(_listed(value, in_full=len(values) <= FEW_VALUES) for value in values))
    bounds = {keyword: _exact(node[keyword]) for keyword in _BOUNDS if keyword in node}
    kept = {keyword: bound for keyword, bound in bounds.items() if _is_short(bound)}
    loosened.update(bounds.keys() - kept, ["enum"] * bool(values))
    if places is not None and places > _MAX_DIGITS:
        places = None
    # At one value, the exclusive bound is the tighter.
    low, no_low = max(((kept[k], k != "minimum") for k in _BOUNDS[:2] if k in kept), default=(None, False))
    high, with_high = min(((kept[k], k == "maximum") for k in _BOUNDS[2:] if k in kept), default=(None, True))
    if not (bounded := _numbers(Range(low, high, not no_low, with_high), places)):
        loosened.update(kept)
    return pattern(bounded or _numbers(Range(), places))


def number_rule(lark: Lark, node: Node, loosened: set[str]) -> str:
    """It holds `multipleOf` too, but for a number with an exponent, or a whole one with a point."""
    terminal = lark.terminal(number_terminal(node, loosened))
    step = _exact(1 if "enum" in node else node.get("multipleOf", 1))
    places = _places(step)
    if step.scaleb(places) == 1:
        return terminal
    if 0 < places <= _FEW_PLACES and 1 % step == 0:
        fractions = "|".join(f"{step * count:f}"[2:].rstrip("0") for count in range(int(1 / step)))
        return lark.terminal(f"{terminal} & " + pattern(rf"[^.]*(?:\.(?:{fractions})0*)?|.*[eE].*"))
    # llguidance reads bounds as doubles, and refuses some true multiples of a fraction.
    kept = {key: node[key] for key in ("multipleOf", *_BOUNDS) if key in node and abs(node[key]) < 2**53}
    rule = f"%json {json.dumps({'type': 'integer', **kept, 'x-guidance': {'whitespace_flexible': False}})}"
    if not places and "multipleOf" in kept and _is_workable(rule):
        return f"{lark.rule(rule)} | " + lark.terminal(f"{terminal} & {pattern('-0|.*[.eE].*')}")
    loosened.add("multipleOf")
    return terminal


def _listed(value: float, *, in_full: bool) -> str:
    exact = _exact(value)
    if not in_full:
        return "|".join(escape(text) for text in dict.fromkeys((f"{exact:f}", repr(value))))
    return numbers_in(Range(exact, exact), NO_POINT if isinstance(value, int) else None)


def _exact(number: float) -> Decimal:
    return Decimal(repr(number))


def _is_short(number: Decimal) -> bool:
    return abs(number.adjusted()) < _MAX_DIGITS


def _places(number: Decimal) -> int:
    return len(f"{number:f}".partition(".")[2].rstrip("0"))


@lru_cache(maxsize=256)
def _numbers(span: Range, places: int | None) -> str:
    return _ANY_NUMBER if span == Range() and places is None else numbers_in(span, places)


@lru_cache(maxsize=256)
def _is_workable(rule: str) -> bool:
    return is_workable(f"start: {rule}")
