"""The rules for an object's members. In any order, a rule's parameter has a bit for each that has been written."""

from collections.abc import Sequence
from dataclasses import dataclass

from server.chat.syntax.grammars.lark import Lark, repeated

# Of a parameter's 64 bits, the rest count other members.
_TRACKED = 60
_COUNTER = f"[{_TRACKED}:64]"
# A small model that may invent keys seldom comes to a required one. After this many it must, and can then go on.
_DETOURS = 4


@dataclass(frozen=True)
class Member:
    # A terminal, and an expression for what follows it.
    key: str
    value: str
    required: bool = False


class AnyOrder:
    """`lead` may stand before each member. Keywords that are not enforced are added to `loosened`."""

    def __init__(self, lark: Lark, loosened: set[str], *, lead: str = "", separator: str = "") -> None:
        self._lark = lark
        self._loosened = loosened
        self._lead = lead
        self._separator = separator

    def of(self, members: Sequence[Member], extras: Sequence[Member], fewest: int, most: int | None) -> str:
        """Each member at most once, all that are required, and any extras. Members that have no bit may repeat."""
        ordered = sorted(members, key=lambda member: not member.required)
        tracked, untracked = ordered[:_TRACKED], ordered[_TRACKED:]
        required = sum(member.required for member in tracked)
        free = self._repeatable([*untracked, *extras])
        if any(member.required for member in untracked):
            self._loosened.add("required")
        if most is not None and most < max(fewest, required):
            self._loosened.add("maxProperties")
            most = None
        if most == 0 or not (tracked or free):
            return ""
        if not tracked:
            more = repeated(f"{self._separator} {free}", fewest, most, after=1) * (most != 1)
            return self._lark.rule(f"{free} {more}") + "?" * (not fewest)
        # Only the tracked members are counted.
        if fewest > max(required, 1) and (free or fewest > len(tracked)):
            self._loosened.add("minProperties")
            fewest = 1
        if free and most is not None:
            self._loosened.add("maxProperties")
        most = len(tracked) if most is None else min(most, len(tracked))
        return self._tracking(tracked, free, 0 if free else fewest, most) + "?" * (not (required or fewest))

    def _tracking(self, tracked: Sequence[Member], free: str, fewest: int, most: int) -> str:
        lark, separator, required = self._lark, self._separator, sum(member.required for member in tracked)
        item, onward = lark.new_name(), lark.new_name()
        rest = lark.new_name() if free else onward
        # The last places under a limit are kept for the members that are required.
        room = f"bit_count_lt([{required}:{_TRACKED}], {most - required})"
        choices = (
            f"{member.key} {member.value} {rest}::set_bit({bit}) %if "
            + (f"bit_clear({bit})" if member.required else f"and(bit_clear({bit}), {room})")
            for bit, member in enumerate(tracked)
        )
        lark.define(f"{item}::_", " | ".join(choices))
        complete = f"is_ones([0:{required}])" if required else "true"
        ending = f'"" %if and({complete}, bit_count_ge([0:{_TRACKED}], {fewest}))'
        lark.define(
            f"{onward}::_", f"{ending} | {separator} {self._lead} {item}::_ %if bit_count_lt([0:{_TRACKED}], {most})"
        )
        if not free:
            return lark.rule(f"{self._lead} {item}::0x0")
        # A rule of its own, since the right recursion of the others would make a long run quadratic.
        run = lark.rule(f"({separator} {free})*")
        detour = f"{separator} {free} {rest}::incr({_COUNTER}) %if and(not({complete}), lt({_COUNTER}, {_DETOURS}))"
        lark.define(f"{rest}::_", f"{run} {onward}::_ %if {complete} | {onward}::_ %if not({complete}) | {detour}")
        return lark.rule(f"{self._lead} {item}::0x0 | {free} {rest}::{1 << _TRACKED:#x}")

    def _repeatable(self, members: Sequence[Member]) -> str:
        """Keys whose values are alike share a terminal, so that hundreds cost the parser no more than a few."""
        keys: dict[str, list[str]] = {}
        for member in members:
            keys.setdefault(member.value, []).append(member.key)
        choices = [f"{self._lark.terminal(' | '.join(alike))} {value}" for value, alike in keys.items()]
        return self._lark.rule(f"{self._lead} {self._lark.one_of(choices)}") if choices else ""


class InOrder(AnyOrder):
    """The members as the schema lists them, and then any extras."""

    def of(self, members: Sequence[Member], extras: Sequence[Member], fewest: int, most: int | None) -> str:
        if not members:
            return super().of(members, extras, fewest, most)
        lark, separator, free = self._lark, self._separator, self._repeatable(extras)
        self._loosened.update(["minProperties"] * (fewest > 0), ["maxProperties"] * (most is not None))
        # From the back: all that may follow an earlier member, and all that may come if there is none.
        rest = free and lark.rule(f"({separator} {free})*")
        first = free and f"{free} {rest}"
        for member in reversed(members):
            own = lark.rule(f"{self._lead} {member.key} {member.value}")
            first = lark.rule(f"{own} {rest}" + (f" | {first}" if first and not member.required else ""))
            rest = lark.rule(f"({separator} {own}){'?' * (not member.required)} {rest}")
        return first + "?" * (not any(member.required for member in members))
