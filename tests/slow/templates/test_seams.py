"""A draft model's text becomes the target's tokens, between published vocabularies of each kind."""

import pytest

from speculative import Vocabulary
from tests.support.seams import hold_the_seams, through_text


@pytest.mark.parametrize("name", ["llama-bpe", "qwen35", "gemma-4", "llama-spm", "deepseek-coder", "command-r"])
@pytest.mark.parametrize("is_target", [True, False])
def test_no_byte_is_lost_or_made_up_at_any_cut(published, smollm, name, is_target):
    pair = [Vocabulary.load(published / f"ggml-vocab-{name}.gguf"), Vocabulary.load(smollm)]
    hold_the_seams(through_text(*(pair if is_target else pair[::-1])))
