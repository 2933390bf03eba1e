"""pi, opencode and Codex against the real server."""

import logging
import re
from itertools import pairwise

import pytest

from server.bench.traces import read_trace
from tests.slow.harnesses.harnesses import READ, SUMMARY, read_edit_finish, scripted_agent
from tests.support.servers import running

TASK = "Change old to new in a.txt"
PI = [("pi", ("--protocol", protocol)) for protocol in ("chat", "responses", "messages")]


def named(value):
    return value if isinstance(value, str) else "".join(value[1:]) or "default"


def _log(workspace):
    [log] = workspace.home.glob(".*/**/sessions/**/*.jsonl")
    return log


def _replayed(workspace):
    trace = read_trace(_log(workspace))
    assert not trace.unread
    return trace.runs[0].turns


@pytest.mark.parametrize("harness, flags", [*PI, ("opencode", ()), ("codex", ())], ids=named)
def test_a_harness_edits_a_file_and_each_turn_reuses_the_whole_prompt_before_it(workspace, vocabulary, harness, flags):
    with scripted_agent(vocabulary, read_edit_finish(harness)) as server:
        workspace.connect(harness, server, *flags)
        output = workspace.run(TASK)
    print([(turn.tokens, turn.reused) for turn in server.turns])
    assert workspace.file.read_text() == "hello new\n"
    assert "All done." in output
    assert len(server.turns) == 3
    assert "hello old" in server.turns[1].prompt and "<think>\nFirst look." in server.turns[1].prompt
    assert all(turn.reused >= before.tokens for before, turn in pairwise(server.turns))
    if harness != "opencode":
        calls, answer = _replayed(workspace)[:2], _replayed(workspace)[2:]
        assert [(turn.reply.reasoning, len(turn.reply.tool_calls)) for turn in calls] == [
            ("First look.", 1),
            ("Now change it.", 1),
        ]
        assert [turn.reply.content for turn in answer] == ["All done."]


@pytest.mark.parametrize("harness, flags", [*PI, ("opencode", ()), ("codex", ())], ids=named)
def test_a_harness_turns_thinking_off_as_the_manual_says(workspace, vocabulary, harness, flags):
    off = {"pi": "--thinking off", "opencode": "--variant none", "codex": "-c model_reasoning_effort=none"}
    with scripted_agent(vocabulary, ["All done."]) as server:
        workspace.connect(harness, server, *flags)
        workspace.run(TASK)
        workspace.run(TASK, flags=off[harness])
    assert [turn.prompt.endswith("</think>\n\n") for turn in server.turns] == [False, True]


@pytest.mark.parametrize("harness, flags", [*PI, ("opencode", ())], ids=named)
def test_overflow_makes_a_harness_compact_and_go_on(workspace, vocabulary, caplog, harness, flags):
    caplog.set_level(logging.INFO, "server")
    # The second file overflows the context in one step, before any usage figure could have warned the harness.
    context, lines = {"pi": (8192, (300, 450)), "opencode": (16384, (100, 700))}[harness]
    for name, count in zip(("first.txt", "second.txt"), lines, strict=True):
        (workspace.project / name).write_text("the quick brown fox jumps over the lazy dog\n" * count)
    replies = [READ[harness]("first.txt"), READ[harness]("second.txt"), *read_edit_finish(harness)]
    with scripted_agent(vocabulary, replies, context=context) as server:
        workspace.connect(harness, server, *flags)
        workspace.run(TASK)
    assert "context_length_exceeded" in caplog.text
    assert [SUMMARY in turn.prompt for turn in server.turns] == [False, False, True, True, True]
    if harness == "pi":
        # Headless, pi may log nothing after the compaction.
        logged = re.findall('"stopReason":"(?:toolUse|stop)"', _log(workspace).read_text())
        assert len(_replayed(workspace)) == len(logged) >= 2
    assert workspace.file.read_text() == "hello new\n"


@pytest.mark.parametrize("ping_seconds, survives", [(0.5, True), (-1, False)], ids=["keep-alives", "control"])
def test_a_first_token_later_than_codexs_idle_limit_does_not_drop_the_stream(
    workspace, vocabulary, ping_seconds, survives
):
    replies = read_edit_finish("codex")
    with scripted_agent(vocabulary, replies, first_token_seconds=9, sse_ping_interval=ping_seconds) as server:
        workspace.connect("codex", server, extra="stream_idle_timeout_ms = 3000\nstream_max_retries = 0\n")
        output = workspace.run(TASK)
    assert ("idle timeout" not in output) == survives
    assert (workspace.file.read_text() == "hello new\n") == survives


@pytest.mark.timeout(1800)
def test_pi_on_the_default_model_makes_a_tool_call_that_runs(workspace, default_model):
    written = workspace.project / "b.txt"
    with running(model=default_model, temperature=0) as server:
        workspace.connect("pi", server)
        # This small model may repeat its call for ever, so the run ends with the first.
        task = "Use the write tool to write the text hello to the file b.txt"
        workspace.run(task, until=lambda: written.exists() and written.read_text(), timeout=1700)
    assert "hello" in written.read_text()
