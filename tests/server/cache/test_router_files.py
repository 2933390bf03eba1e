"""What a router of release 0.2 stored, with and without an image, is found and restored.

The files in release-0.2/ belong to the generated models. If the models change, write them again with that release:

    mkdir old && git archive 370c0f9 | tar -x -C old && cp -r tests/support/models old/tests/support
    PYTHONPATH=old python tests/server/cache/test_router_files.py
"""

import shutil
import tempfile
from pathlib import Path

import pytest

from tests.support.exchanges import chat, ok, text_of
from tests.support.images import data_url, noise, picture
from tests.support.models import write_all
from tests.support.routers import router

FOLDER = Path(__file__).with_name("release-0.2")
WORDS = "Keep these words for another release to read."
QUESTIONS = {"text": WORDS, "image": [picture(data_url(noise(32, 32))), {"type": "text", "text": WORDS}]}


def serve(models, home, *flags):
    (home / "models.ini").write_text(f"[old/model]\nm = {models}/qwen35.gguf\nmmproj = {models}/mmproj-qwen.gguf")
    return router(home, "--models-preset", home / "models.ini", "--spec-type", "none", *flags)


def ask(server, kind, **fields):
    return chat(server, QUESTIONS[kind], model="old/model", max_tokens=6, temperature=0, **fields)


@pytest.mark.parametrize("flag", ["--cache-dir", "--slot-save-path"])
def test_the_files_of_a_router_are_restored(models, tmp_path, flag):
    with serve(models, tmp_path, flag, shutil.copytree(FOLDER / flag[2:], tmp_path / "stored")) as server:
        for kind in QUESTIONS:
            if flag == "--slot-save-path":
                ok(server.http.post("/slots/0?action=restore", json={"filename": kind, "model": "old/model"}))
            reply = ask(server, kind)
            assert reply["timings"]["cache_n"] > len(WORDS)
            assert text_of(reply) == text_of(ask(server, kind, cache_prompt=False))


def test_a_presets_cache_is_found_when_it_comes_to_share_its_model_with_another(models, tmp_path):
    files = f"m = {models}/qwen35.gguf\nmmproj = {models}/mmproj-qwen.gguf\n"
    (tmp_path / "models.ini").write_text(f"[new]\n{files}temp = 1\n[old/model]\n{files}")
    flags = ("--spec-type", "none", "--cache-dir", shutil.copytree(FOLDER / "cache-dir", tmp_path / "stored"))
    with router(tmp_path, "--models-preset", tmp_path / "models.ini", *flags) as server:
        assert ask(server, "text")["timings"]["cache_n"] > len(WORDS)
        assert "Loading new in" in server.log


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write_all(Path(scratch))
        (FOLDER / "slot-save-path").mkdir(parents=True)
        stores = ("--cache-dir", FOLDER / "cache-dir", "--slot-save-path", FOLDER / "slot-save-path")
        with serve(Path(scratch), Path(scratch), *stores) as server:
            for slot, kind in enumerate(QUESTIONS):
                ask(server, kind, id_slot=slot)
                ok(server.http.post(f"/slots/{slot}?action=save", json={"filename": kind, "model": "old/model"}))
