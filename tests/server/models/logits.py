"""What an imported model computes, for comparison with transformers."""

from contextlib import closing

from speculative import DraftHints, SamplingDecoder
from tests.support.engines import GREEDY, finish, load


class _Recorder(SamplingDecoder):
    def pick(self, logits):
        self.logits = logits.copy()
        return super().pick(logits)


def logits_after(path, prompt):
    with closing(load(path, ctx_size=256, spec_type="none")) as engine:
        sequence, decoder = engine.open(), _Recorder(engine.vocabulary, GREEDY, prompt, 1)
        engine.begin(sequence, prompt, decoder, DraftHints())
        finish(engine, sequence)
        return decoder.logits
