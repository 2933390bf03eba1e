"""`make bench`: every part of the comparison in docs/performance.md, in one run."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "build/bench"
# `make test-harnesses` records them.
AGENT_RUNS = [Path.home() / f".cache/forerun/agent-runs/{harness}-1.jsonl" for harness in ("pi", "aider")]
THINKER = ["-hf", "HuggingFaceTB/SmolLM3-3B:Q4_0"]
# About 8,000 tokens.
DEEP_CHARACTERS = 34_000
# ik_llama.cpp ignores the `reasoning_effort` with which the recorded requests turn thinking off.
IK_NOT_THINKING = "ik-ngram-short=ik-ngram-short --chat-template-kwargs '{\"enable_thinking\": false}'"
CHARTED = ("shallow", "deep", "four-clients")


def write_deep_workload(folder: Path) -> None:
    source = "\n".join(path.read_text(encoding="utf-8") for path in sorted((ROOT / "speculative/engine").glob("*.py")))
    prompt = f"{source[:DEEP_CHARACTERS]}\n\nWhat could go wrong if two threads used this code at once?"
    # A JSON string is a TOML string.
    case = f'[[case]]\nname = "engine"\n[[case.turn]]\nprompt = {json.dumps(prompt, ensure_ascii=False)}\n'
    (folder / "sampled.toml").write_text(f"temperature = 0.7\nmax_tokens = 192\n{case}", encoding="utf-8")


def parts(*, with_ik: bool) -> dict[str, list[str]]:
    """The flags of `forerun bench http` for each part. The tuned sides are those that were fastest on a CPU."""

    def sides(tuned: str, ik: str) -> list[str]:
        return ["--side", f"forerun,llama-server,{tuned}", *["--side", ik] * with_ik]

    def work(depth: str, clients: int, repeats: int, *more: str) -> list[str]:
        return ["--depths", depth, "--clients", str(clients), "--repeats", str(repeats), *more]

    drafting, sampled = sides("ngram-short", "ik-ngram-short"), ("--categories", "sampled", *THINKER)
    return {
        "shallow": drafting + work("shallow", 1, 2),
        "deep": drafting + work("deep", 1, 1, "--categories", "rewrite,sampled"),
        "four-clients": sides("ngram-split", "ik-split") + work("shallow", 4, 1),
        "thinking": drafting + work("shallow", 1, 2, *sampled),
        "deep-thinking": drafting + work("shallow", 1, 1, *sampled, "--workloads", str(RESULTS), "-c", "12288"),
        "agents": [*sides("ngram-short", IK_NOT_THINKING), *THINKER, "--requests", *map(str, AGENT_RUNS)],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-server", required=True)
    parser.add_argument("--ik-server")
    peers = parser.parse_args()
    bench = [str(Path(sys.executable).with_name("forerun")), "bench"]
    RESULTS.mkdir(parents=True, exist_ok=True)
    write_deep_workload(RESULTS)
    failed = []
    for name, flags in parts(with_ik=bool(peers.ik_server)).items():
        print(f"\n== {name} ==", flush=True)
        if name == "agents" and not all(path.exists() for path in AGENT_RUNS):
            print("Left out: run `make test-harnesses` first, which records the agents' requests.")
        elif subprocess.call([*bench, "http", *sys.argv[1:], *flags, "--output", RESULTS / f"{name}.json"]):
            failed.append(name)
    # A part that has failed may have left the results of an earlier run.
    if not set(failed) & set(CHARTED):
        charted = [RESULTS / f"{name}.json" for name in CHARTED]
        joined = subprocess.check_output([*bench, "report", *charted, "--json", "--chart", ROOT / "docs/benchmark.svg"])
        (ROOT / "bench-results.json").write_bytes(joined)
    sys.exit(f"These parts failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
