"""lm-evaluation-harness scores a multiple-choice task through the server, and gets a direct run's numbers."""

import json
import os
import subprocess

import numpy as np
import pytest

from tests.support.drafters import Recorder
from tests.support.engines import finish, load
from tests.support.isolation import assert_isolated
from tests.support.servers import running

# The first choice is the right one.
QUESTIONS = {
    "The capital of France is": ["Paris", "Madrid", "a kind of cheese", "Tokyo"],
    "Water freezes when it gets very": ["cold", "loud", "purple", "expensive to insure"],
    "Monday, Tuesday, Wednesday,": ["Thursday", "Sunday", "October", "forty-two"],
    "A baby cat is called a": ["kitten", "puppy", "crème brûlée", "🦉"],
    "One, two, three, four,": ["five", "nine", "zero", "many more"],
    "She unlocked the door with her": ["key", "sandwich", "left ear", "cloud"],
    "Bees make": ["honey", "steel beams", "milk", "glass"],
    "The sun rises in the": ["east", "cellar", "evening news", "west wing"],
}
OFFLINE = ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK")


def write_task(folder):
    rows = [json.dumps({"question": question, "choices": choices}) for question, choices in QUESTIONS.items()]
    (folder / "questions.jsonl").write_text("\n".join(rows))
    task = {
        "task": "everyday",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "questions.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }
    (folder / "everyday.yaml").write_text(json.dumps(task))
    return folder / "everyday.yaml"


def direct(engine, question, choice):
    """The log likelihood of a choice, which is written a token at a time, and whether greedy decoding gives it."""
    context = engine.vocabulary.tokenize(question)
    tokens = engine.vocabulary.tokenize(f"{question} {choice}")[len(context) :]
    sequence, decoder = engine.open(), Recorder(engine, len(tokens), tokens=tokens)
    engine.begin(sequence, context, decoder)
    finish(engine, sequence)
    engine.release(sequence)
    rows = np.array(decoder.rows, np.float64)
    scores = rows[np.arange(len(tokens)), tokens] - np.log(np.exp(rows).sum(axis=1))
    return scores.sum(), rows.argmax(axis=1).tolist() == tokens


@pytest.mark.timeout(900)
def test_the_harness_gets_the_log_likelihoods_of_a_direct_run(tmp_path):
    assert_isolated()
    model = os.environ["SCORING_MODEL"]
    with running(model=model, ctx_size=1024) as server:
        target = f"model={os.environ['SCORING_TOKENIZER']},base_url={server.url}/v1/completions,max_retries=1"
        command = [
            os.environ["SCORING_PYTHON"],
            "-m",
            "lm_eval",
            "--model",
            "local-completions",
            "--model_args",
            target,
        ]
        command += ["--tasks", write_task(tmp_path), "--batch_size", "32", "--log_samples", "--output_path", tmp_path]
        subprocess.run(command, cwd=tmp_path, env=os.environ | dict.fromkeys(OFFLINE, "1"), check=True)
    (log,) = tmp_path.rglob("samples_everyday_*.jsonl")
    samples = [json.loads(line) for line in log.read_text().splitlines()]

    engine = load(model, spec_type="none", ctx_size=256)
    expected = [
        direct(engine, each["doc"]["question"], choice) for each in samples for choice in each["doc"]["choices"]
    ]
    found = [(float(score), str(greedy) == "True") for each in samples for score, greedy in each["filtered_resps"]]
    gap = max(abs(ours[0] - theirs[0]) for ours, theirs in zip(expected, found, strict=True))
    right = sum(each["acc"] for each in samples)
    print(f"{len(found)} log likelihoods, at most {gap:.2g} from a direct run's; {right:g} of {len(samples)} right")

    # With ggml's kernels, logits depend on the size of the pass.
    assert gap < (1e-4 if engine.description["cpu_kernels"]["same_bits"] else 0.5)
    assert [greedy for _, greedy in found] == [greedy for _, greedy in expected]
    assert len(samples) == len(QUESTIONS) and right >= 6
