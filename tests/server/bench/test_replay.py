import json
import re

import pytest

from server.bench.replay import main
from server.bench.traces import read_trace
from server.bench.traces.chatml import spell
from server.errors import CommandError
from server.request import Message, ToolCall
from tests.slow.timing import replay_cost
from tests.speculative.drafters.writing import FUNCTION
from tests.support.agents import TEMPLATE
from tests.support.exchanges import user
from tests.support.tool_loops import FORGETFUL, tool_loop

ARGUMENTS = {"path": "café.py", "old": FUNCTION, "new": FUNCTION.replace("open_balance", "spent"), "all": True}
CALL = {"id": "1", "type": "function", "function": {"name": "edit", "arguments": json.dumps(ARGUMENTS)}}
LISTING = "".join(f"{number:6}\t{line}\n" for number, line in enumerate(FUNCTION.splitlines(), 1))
RUN = {
    "name": "[rename]",
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "Rename it."}, {"type": "image_url", "image_url": {}}]},
        {"role": "tool", "tool_call_id": "0", "content": LISTING},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "1", "content": "Done."},
        {"role": "assistant", "content": "I renamed it."},
    ],
}
LINE = json.dumps(RUN, ensure_ascii=False)


@pytest.fixture
def trace(tmp_path):
    def write(content):
        path = tmp_path / "runs.jsonl"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def replay(smollm, trace, capsys):
    def run(*flags, content=LINE, model=smollm):
        assert main([str(trace(content)), "--model", str(model), "--json", *flags]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize("dialect", ["json", "xml"])
def test_an_edit_gains_more_on_a_flat_curve_than_on_a_cpu(replay, dialect):
    flat, cpu = (replay("--curve", curve, "--dialect", dialect) for curve in ("flat", "cpu"))
    assert flat["speedup"] > 3.5 > cpu["speedup"] > 1.7
    assert flat["modelled"] and flat["turns"] == 2


def test_the_speedup_is_tokens_over_the_price_of_the_passes(replay):
    report = replay("--curve", "flat", "--spec-policy", "fixed")
    price = report["passes"] + 0.02 * report["drafted"]["lookup"]
    assert report["speedup"] == pytest.approx(report["tokens"] / price, abs=0.001)
    assert report["passes"] == pytest.approx(report["tokens"] - report["accepted"]["lookup"], abs=report["turns"])


def test_settings_can_be_tried(replay):
    assert replay("--curve", "flat", "--spec-type", "none")["speedup"] == 1
    tried = replay(
        "--curve", "flat", "--spec-type", "ngram-mod", "--spec-ngram-mod-n-match", "4", "--spec-ngram-mod-n-min", "1"
    )
    assert list(tried["accepted"]) == ["ngram-mod"]
    with pytest.raises(CommandError, match="draft-mtp cannot be replayed"):
        replay("--spec-type", "draft-mtp")


def test_a_conversation_gains_nothing_from_a_copy_of_it(replay):
    first, second = replay("--curve", "flat", "--spec-policy", "fixed", content=f"{LINE}\n{LINE}")["conversations"]
    assert first == second


def test_prompt_reuse_is_that_of_the_template(replay):
    answer = {"role": "assistant", "content": "Done."}
    content = json.dumps({"messages": [*tool_loop(), answer, user("Go on."), answer]})
    kept, forgotten = (
        replay("--curve", "flat", "--chat-template", each, content=content) for each in (TEMPLATE, FORGETFUL)
    )
    # Where each prompt extends the one before, only the last one's tokens are ever new.
    assert kept["prompt_tokens"] - kept["reused_tokens"] < kept["prompt_tokens"] / 3
    assert 0 < forgotten["reused_tokens"] < kept["reused_tokens"] - 300


def test_the_measured_curve_is_the_models(replay, models):
    report = replay("--threads", "1", model=models / "llama.gguf")
    assert report["curve"] == "measured" and report["prices"]["1"] == 1 and report["prices"]["64"] > 0


def test_the_table_says_that_it_is_modelled(smollm, trace, capsys):
    main([str(trace(LINE)), "--model", str(smollm), "--curve", "flat"])
    assert re.search(r"\[rename\] +2 .* \d\.\d\dx.*Modelled, not timed", capsys.readouterr().out, re.DOTALL)


def test_the_cost_of_drafting_is_given_for_each_text_and_context(smollm, monkeypatch, capsys):
    monkeypatch.setattr(replay_cost, "_CONTEXTS", (1000, 4000))
    monkeypatch.setattr(replay_cost, "_PASSAGES", 2)
    replay_cost.main(["--model", str(smollm)])
    rows = re.findall(r"^(source code|one token) +(\d+)(?: +[\d.]+){5}$", capsys.readouterr().out, re.MULTILINE)
    assert rows == [(text, context) for text in ("source code", "one token") for context in ("1000", "4000")]


def test_calls_are_spelt_in_the_dialect():
    message = Message("assistant", "Look.", tool_calls=(ToolCall("", "ls", '{"path":"é\\n","all":true}'),))
    as_json = '{"name": "ls", "arguments": {"path": "é\\n", "all": true}}'
    as_xml = "<function=ls>\n<parameter=path>\né\n\n</parameter>\n<parameter=all>\ntrue\n</parameter>\n</function>"
    for dialect, text in (("json", as_json), ("xml", as_xml)):
        assert spell(message, dialect) == ("assistant", f"Look.\n<tool_call>\n{text}\n</tool_call>")


@pytest.mark.parametrize(
    "saved",
    [
        f"\ufeff{LINE}\r\n\r\n{LINE}\r\n",
        f"{LINE}\n\ufeff{LINE}",
        f"{LINE}\n{LINE}\n".encode("utf-16"),
        json.dumps([RUN, RUN], indent=2),
        f"{LINE}\n{LINE}".replace('"user"', '" User"'),
    ],
    ids=["windows", "joined files", "utf-16", "array", "role as typed"],
)
def test_a_file_reads_the_same_however_it_was_saved(trace, saved):
    assert read_trace(trace(saved)).runs == read_trace(trace(f"{LINE}\n{LINE}")).runs


@pytest.mark.parametrize(
    ("bad", "problem"),
    [
        (LINE[:-1].encode(), "not valid JSON"),
        (b"hello", "not valid JSON"),
        (b"7", 'expected an object with "messages"'),
        (b'{"name": "x"}', "messages: Field required"),
        (b'{"messages": [{"role": "robot"}]}', r"messages\[0\].role"),
        (b'{"messages": [{"role": "user", "content": 3}]}', r"messages\[0\].content"),
        (b'{"messages": [], "name": "caf\xe9"}', "not UTF-8"),
        (b"[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named_by_its_number(trace, bad, problem):
    with pytest.raises(CommandError, match=f"runs.jsonl, line 3: {problem}"):
        read_trace(trace(b"\n".join([LINE.encode(), b"", bad, LINE.encode()])))


def test_a_missing_or_empty_file_is_an_error(trace, tmp_path):
    with pytest.raises(CommandError, match="Cannot read"):
        read_trace(tmp_path / "absent.jsonl")
    with pytest.raises(CommandError, match="no assistant turn"):
        read_trace(trace(""))
