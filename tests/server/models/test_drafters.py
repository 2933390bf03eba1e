"""A model gets a drafter with no flag."""

import logging
from dataclasses import replace

import pytest

from server.models import SourceSettings, resolve_models
from server.models import drafters as known
from server.models.resolve import pull_with_drafter
from server.settings.server import ServerSettings
from speculative.fit.machine import MIB
from speculative.fit.shape import shape_of
from tests.speculative.fit.test_planner import dense_shape
from tests.support.moe import large_header

UNIVERSAL = known.UNIVERSAL.name


@pytest.fixture
def repos(hub, models, monkeypatch):
    """The universal drafter counts as so small that it pays for a generated model."""
    monkeypatch.setattr(known, "UNIVERSAL", replace(known.UNIVERSAL, megabytes=0))
    for repo, name in {"a/plain": "llama", "a/headed": "qwen35", "a/gemma": "gemma4", UNIVERSAL.repo: "gemma3"}.items():
        hub.repos[repo] = {f"{name}-Q4_K_M.gguf": (models / f"{name}.gguf").read_bytes()}
    hub.repos["a/gemma"]["mtp-gemma4-Q8_0.gguf"] = (models / "gemma4-assistant.gguf").read_bytes()
    return hub.repos


def drafter_of(**settings):
    found = resolve_models(ServerSettings(**settings))
    assert found.spec_draft_optional == bool(found.spec_draft_model)
    return found.spec_draft_model and found.spec_draft_model.name


@pytest.mark.parametrize(
    ("repo", "drafter"), [("a/headed", None), ("a/gemma", "mtp-gemma4-Q8_0.gguf"), ("a/plain", "gemma3-Q4_K_M.gguf")]
)
def test_a_named_model_gets_its_head_or_else_a_small_model_and_the_hub_is_asked_once(hub, repos, repo, drafter):
    assert drafter_of(hf_repo=repo) == drafter
    assert len(hub.downloads) == 1 + bool(drafter)
    hub.requests.clear()
    assert (drafter_of(hf_repo=repo), hub.requests) == (drafter, [])


@pytest.mark.parametrize("repo", ["a/plain", "a/gemma"])
@pytest.mark.parametrize(
    "settings", [{"spec_draft_auto": False}, {"spec_type": "none"}, {"spec_type": "lookup"}, {"spec_policy": "fixed"}]
)
def test_nothing_is_fetched_that_would_not_be_used(hub, repos, repo, settings):
    assert (drafter_of(hf_repo=repo, **settings), len(hub.downloads)) == (None, 1)


def test_a_whole_model_with_mtp_in_its_name_is_not_fetched_as_a_head(hub, repos):
    repos["a/headed"]["qwen35-mtp-Q4_K_M.gguf"] = b"GGUF"
    assert (drafter_of(hf_repo="a/headed"), hub.downloads) == (None, ["qwen35-Q4_K_M.gguf"])


def test_the_model_starts_without_a_drafter_that_cannot_be_had(hub, repos, caplog):
    del repos[UNIVERSAL.repo]
    assert drafter_of(hf_repo="a/plain") is None
    assert f"Going on without it. Hugging Face has no repository {UNIVERSAL.repo}" in caplog.text
    repos[UNIVERSAL.repo] = {"broken-Q4_K_M.gguf": b"GGUF"}
    assert drafter_of(hf_repo="a/plain") is None
    assert "Not drafting with broken-Q4_K_M.gguf" in caplog.text


def test_a_file_fetches_nothing_and_uses_the_drafter_that_pull_has_brought(hub, repos, models, caplog):
    caplog.set_level(logging.INFO)
    assert (drafter_of(model=models / "llama.gguf"), hub.requests) == (None, [])
    assert f"run: forerun pull {UNIVERSAL}" in caplog.text

    pull_with_drafter("a/plain", SourceSettings())
    assert drafter_of(model=models / "llama.gguf") == "gemma3-Q4_K_M.gguf"


@pytest.mark.parametrize(
    ("shape", "repos"),
    [
        (dense_shape(layers=2, layer_mib=40), []),
        (dense_shape(), ["SmolLM2-135M-Instruct"]),
        (dense_shape(layers=80, layer_mib=500), ["Llama-3.2-1B-Instruct-GGUF", "SmolLM2-135M-Instruct"]),
        (replace(shape_of(large_header()), architecture="qwen3moe", n_vocab=151936), ["SmolLM2-135M-Instruct"]),
    ],
)
def test_a_drafter_is_chosen_by_the_weights_that_one_token_reads(shape, repos):
    assert [name.repo.partition("/")[2] for name in known.drafters_for(shape)] == repos


def test_a_token_reads_the_output_matrix_and_not_the_embeddings():
    assert dense_shape(layers=2, layer_mib=40).bytes_per_token == 480 * MIB


def test_a_head_that_cannot_be_fetched_does_not_cost_the_model(hub, repos, caplog):
    repo, head = next((repo, file) for repo, files in repos.items() for file in files if file.startswith("mtp-"))
    hub.failures["HEAD", head] = [403] * 9

    assert drafter_of(hf_repo=repo) != head
    assert "Going on without its MTP head" in caplog.text
