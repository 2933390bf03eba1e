"""With LLAMA_SERVER=PATH: while nothing is cut, that binary builds the same infill prompts."""

import asyncio
import os
from pathlib import Path

import pytest

from server.bench.launch import Launcher, launch
from server.bench.sides import FORERUN, LLAMA_SERVER, StartedSide
from tests.slow.peer.model import write_model
from tests.support.llama_source import llama_source
from tests.support.models.variants import INFILL_TOKENS, variant
from tests.support.servers import client_for

BODIES = [
    {"input_prefix": "", "input_suffix": ""},
    {"input_prefix": "int main() {\n</s>", "input_suffix": "\n}\n", "prompt": "    return <s>"},
    {"input_prefix": "a", "input_suffix": "b", "input_extra": [{"filename": "x.h", "text": "int x;\n"}, {"text": "é"}]},
]


async def prompts(launcher, program, flags):
    # llama-server gives other files only what a batch leaves of the model's 2,048 tokens.
    async with launch(launcher, StartedSide(program, program, ("-t", "1", "-b", "512", *flags)), 4096) as server:
        with client_for(server.url) as http:
            replies = [http.post("/infill", json=body | {"n_predict": 1}).json() for body in BODIES]
    # llama-server's echo hides the space that SentencePiece puts first, though the model reads it.
    return [(reply["prompt"].removeprefix(" "), reply["tokens_evaluated"]) for reply in replies]


@pytest.mark.skipif("LLAMA_SERVER" not in os.environ, reason="It needs llama-server.")
@pytest.mark.parametrize(("tokens", "flags"), [(INFILL_TOKENS, ()), (INFILL_TOKENS[:3], ("--spm-infill",))])
def test_infill_prompts_are_llama_servers(tmp_path, tokens, flags):
    write_model(tmp_path / "plain.gguf", llama_source() / "models/ggml-vocab-llama-spm.gguf")
    model = variant(tmp_path / "plain.gguf", tmp_path / "infill.gguf", control_tokens=tokens)
    launcher = Launcher(model, {LLAMA_SERVER: Path(os.environ["LLAMA_SERVER"])})
    assert asyncio.run(prompts(launcher, FORERUN, flags)) == asyncio.run(prompts(launcher, LLAMA_SERVER, flags))
