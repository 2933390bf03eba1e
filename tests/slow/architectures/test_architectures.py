"""Each architecture is right under cuts, drafts, company, fork, rewind and restore, or is refused with a reason."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from speculative import EngineSettings, LoadError, Work
from speculative.internal import CheckedEngine
from tests.support.drafters import Recorder
from tests.support.engines import finish, random_prompt

# Diffusion models.
REFUSED = dict.fromkeys(("dream", "llada", "llada-moe", "rnd1"), "cannot generate text")
# For all others the log must promise the same bits, and then no difference at all is allowed.
ROUNDING = {"bloom", "cogvlm", "grok", "inkling2", "jais", "minimax-01", "minimax-m3", "mpt", "refact"}


def rows_of(engine, *prompts):
    """The logits of the first prompt's reply, with the others read in the same passes."""
    sequences = [engine.open() for _ in prompts]
    decoders = [Recorder(engine, 8, tokens=random_prompt(8, seed)) for seed in range(len(prompts))]
    for each in zip(sequences, prompts, decoders, strict=True):
        engine.begin(*each)
    engine.step([Work(sequence, 16) for sequence in sequences])
    finish(engine, *sequences, max_rows=13)
    for sequence in sequences:
        engine.release(sequence)
    return np.stack(decoders[0].rows)


def trial(path):
    """The reason for a refusal, or else whether the same bits are promised, and what went wrong."""
    wrong, promises = [], set()
    for layout in ({"ctx_size": 512}, {"ctx_size": 1024, "parallel": 2, "n_rs_seq": 3}):
        try:
            checked = CheckedEngine(EngineSettings(model=path, threads=1, ubatch_size=64, spec_type="none", **layout))
        except LoadError as error:
            return str(error).replace(path.name, "")
        with checked.engine as engine:
            findings = [each for each in checked.findings(random_prompt(2000)) if each.name.startswith("logits")]
            assert len(findings) >= 5
            wrong += [(layout, each) for each in findings if not each.passed]
            prompts = [random_prompt(length, seed=length) for length in (50, 41)]
            alone, together = rows_of(engine, prompts[0]), rows_of(engine, *prompts)
            if not np.abs(together - alone).max() <= (0 if engine.facts.same_bits else 0.05 * alone.std()):
                wrong.append((layout, "company", np.abs(together - alone).max() / alone.std()))
            promises.add(engine.description["plan"][-1])
    return promises, wrong


def test_an_architecture_is_right_or_refused(path):
    # An abort then fails one test, with BrokenProcessPool.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        result = process.submit(trial, path).result()

    name = path.stem.rpartition("-")[0]
    if name in REFUSED:
        assert REFUSED[name] in result
    else:
        assert not isinstance(result, str), result
        assert result[1] == []
        assert [line.endswith(": yes") for line in result[0]] == [name not in ROUNDING], result[0]
