"""What a server's own drafter gains, and what it costs: `python -m tests.slow.drafters.new_text [OWNER/REPO:QUANT]`.

Sampled new text is timed with and without `"speculative": false`. Rewrites, edits and the first token after a long
prompt are timed beside a server that has `--no-spec-draft-auto`. The sides take turns, and must write the same text.
"""

import asyncio
import sys
import uuid
from contextlib import AsyncExitStack
from statistics import geometric_mean

import psutil

from server.bench.client import connect
from server.bench.launch import Launcher, launch
from server.bench.sides import parse_sides
from server.bench.workloads import Case, Turn, background, load_cases, request_body
from server.models import DEFAULT_MODEL, SourceSettings
from server.models.resolve import pull_with_drafter

CHINESE = Case("sampled", "chinese", (Turn("请用中文详细解释为什么一年有四季。", 192, temperature=0.7),))
NO_THOUGHT = {"reasoning_effort": "none"}


async def until_quiet():
    """Two seconds into a pause, a server copies its state or reads ahead, which would slow the other."""
    await asyncio.sleep(2.2)
    while await asyncio.to_thread(psutil.cpu_percent, 0.3) > 10:
        pass


async def replies(case, sides, turn):
    """Each in a scope of its own, so that none is drafted from another."""
    found = {}
    for index in (0, 1) if turn % 2 else (1, 0):
        endpoint, fields = sides[index]
        await until_quiet()
        found[index] = await endpoint.ask(request_body(case, "shallow") | {"cache_salt": uuid.uuid4().hex} | fields)
    assert found[0].text == found[1].text
    return found[0], found[1]


async def compare(title, cases, sides, seconds=lambda reply: reply.generation_seconds):
    gains = {}
    for turn, case in enumerate(cases):
        ours, other = await replies(case, sides, turn)
        gains[case.name] = seconds(other) / seconds(ours)
    each = ", ".join(f"{name} {gain:.2f}" for name, gain in gains.items())
    print(f"{title}: {geometric_mean(gains.values()):.2f} times as fast ({each})", flush=True)


async def main(name=DEFAULT_MODEL):
    launcher = Launcher(pull_with_drafter(name, SourceSettings()))
    async with AsyncExitStack() as stack:

        async def start(flags):
            server = await stack.enter_async_context(launch(launcher, *parse_sides(f"side=forerun {flags}"), 8192))
            return await stack.enter_async_context(connect(server.url))

        default, without = await start(""), await start("--no-spec-draft-auto")
        for title, cases, fields in (("New text", load_cases("sampled"), {}), ("Chinese", [CHINESE], NO_THOUGHT)):
            await compare(title, cases, [(default, fields), (default, fields | {"speculative": False})])
        sides = [(default, NO_THOUGHT), (without, NO_THOUGHT)]
        for category in ("rewrite", "edit"):
            await compare(category.title(), load_cases(category)[:4], sides)
        turn = Turn((2 * background())[:18000], 2)
        tries = [Case("long", f"try {number}", (turn,)) for number in range(1, 5)]
        await compare("The first token after 4,000", tries, sides, lambda reply: reply.first_token_seconds)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
