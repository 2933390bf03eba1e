"""A request's line in the log: counts, speeds and positions, and none of its text."""

import logging
from bisect import bisect_right

from server.cache.index import MIN_GAIN
from server.slots.admission import Tier
from server.slots.job import Job
from server.slots.reuse import Found

logger = logging.getLogger(__name__)

# Reuse is poor if more than this share of what was read could have been in the nearest cached sequence.
POOR = 0.25
_SOURCES = {Tier.FORK: "another slot", Tier.RAM: "RAM", Tier.DISK: "disk"}


def log_ending(job: Job, how: str) -> None:
    usage = job.usage()
    read, written = job.read, usage.completion_tokens
    fields = {
        "slot": usage.slot,
        "outcome": how,
        "reused": usage.cached_tokens,
        "read": read,
        "read_per_second": _speed(read, usage.prompt_seconds),
        "written": written,
        # The first token comes from the prompt's last pass.
        "written_per_second": _speed(written - 1, usage.generation_seconds),
        "drafted": sum(usage.drafted.values()),
        "kept": sum(usage.accepted.values()),
        "overruled": job.overruled(),
    }
    line = (
        "Slot {slot} {outcome}: reused {reused}, read {read} at {read_per_second}/s, "
        "wrote {written} at {written_per_second}/s, kept {kept} of {drafted} drafted"
    ).format(**fields)
    line += f", overruled {fields['overruled']}" if fields["overruled"] else ""
    logger.info("%s.%s", line, job.reuse and f" {job.reuse}", extra={**job.tag, "fields": fields})


def explain_reuse(job: Job, found: Found | None) -> str:
    """Where the reused tokens came from, if not from a slot, and why there were no more, if reuse was poor."""
    if found is None:
        return "cache_prompt is off."
    total = len(job.prompt)
    notes = [f"Reuse came from {_SOURCES[found.tier]}."] if job.cached and found.tier in _SOURCES else []
    much = max(MIN_GAIN, POOR * (total - job.cached))
    if not found.common:
        notes.append("Nothing cached starts as the prompt does.")
    if found.common and min(found.known, total) - found.common >= much:
        where = _in_message(job, found.common)
        notes.append(f"The prompt parted from a cached one of {found.known} at token {found.common}{where}.")
    if min(found.common, total - 1) - job.cached >= much:
        notes.append(f"{found.common} tokens matched, but nothing nearer had a checkpoint, room, or a copy that paid.")
    return " ".join(notes)


def _in_message(job: Job, position: int) -> str:
    if not job.messages:
        return ""
    if passed := bisect_right(job.messages, position, key=lambda message: message.start):
        start, number, role = job.messages[passed - 1]
        return f", {position - start} into message {number} ({role})"
    return ", in the system text or the tools"


def _speed(tokens: int, seconds: float) -> float:
    return round(tokens / seconds, 1) if seconds and tokens > 0 else 0.0
