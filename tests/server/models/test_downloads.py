"""A download is the hub's file, of the revision that was named, or else an error with the true cause."""

import errno
import hashlib
import shutil

import pytest
from huggingface_hub import file_download, hf_hub_download, scan_cache_dir

from server.models import ModelError, SourceSettings, pull
from tests.server.models.checkpoints import checkpoint
from tests.server.models.hub import commit_of

FILE = "m-Q8_0.gguf"
NAME = "a/m:Q8_0"
MAIN, V2 = b"GGUF of main", b"GGUF of v2"


@pytest.fixture(autouse=True)
def repo(hub, waits):
    hub.repos["a/m"] = {FILE: MAIN}
    hub.branches["a/m"] = {"v2": {FILE: V2}, "refs/pr/1": {FILE: V2}}
    return hub.repos["a/m"]


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "huggingface" / "hub"


def test_a_file_that_comes_damaged_is_fetched_again(hub):
    hub.corrupt[FILE] = 1
    assert pull(NAME).read_bytes() == MAIN


def test_a_file_that_stays_damaged_is_an_error_and_is_not_kept(hub, cache):
    hub.corrupt[FILE] = 99
    with pytest.raises(ModelError, match="does not match the hub's hash"):
        pull(NAME)
    assert [*cache.rglob("*.gguf"), *cache.glob("*/blobs/*")] == []


@pytest.mark.parametrize("file", ["tokenizer.json", "model.safetensors"])
def test_an_import_is_made_only_of_checked_files(hub, file):
    hub.repos["a/m"] = checkpoint()
    hub.corrupt[file] = 1
    pull(NAME)
    assert hub.downloads.count(file) == 2


@pytest.mark.parametrize("update", [False, True])
@pytest.mark.parametrize("damaged", [MAIN[:6], MAIN[:-4] + bytes(4)], ids=["cut", "zeroed"])
def test_a_file_that_was_damaged_here_is_fetched_again(damaged, update):
    pull(NAME).write_bytes(damaged)
    assert pull(NAME, update=update).read_bytes() == MAIN


def test_a_damaged_file_is_named_when_it_cannot_be_fetched():
    pull(NAME).write_bytes(MAIN[:6])
    with pytest.raises(ModelError, match=f"{FILE} is damaged.*offline mode"):
        pull(NAME, SourceSettings(offline=True))


def test_another_programs_download_is_read_once_and_needs_no_request(hub, cache):
    path = hf_hub_download("a/m", FILE, cache_dir=cache, endpoint=hub.url)
    hub.requests.clear()
    with pytest.MonkeyPatch.context() as patch:
        reads, digest = [], hashlib.file_digest
        patch.setattr(hashlib, "file_digest", lambda *arguments: reads.append(1) or digest(*arguments))
        assert str(pull(NAME)) == str(pull(NAME)) == path
    assert (len(reads), hub.requests) == (1, [])
    assert scan_cache_dir(cache).warnings == []


@pytest.mark.parametrize(("status", "retried"), [(503, True), (429, True), (403, False)])
def test_an_update_that_the_hub_refuses_is_an_error_and_keeps_the_old_file(hub, repo, waits, status, retried):
    pull(NAME)
    repo[FILE] = b"GGUF new"
    hub.failures["HEAD", FILE] = [status] * 99
    with pytest.raises(ModelError, match=f"{FILE} of a/m.*{status}"):
        pull(NAME, update=True)
    assert (bool(waits), pull(NAME).read_bytes()) == (retried, MAIN)


@pytest.mark.parametrize("failing", [("GET", None), ("HEAD", FILE), ("GET", FILE)])
def test_an_update_outlasts_a_short_outage(hub, repo, failing):
    pull(NAME)
    repo[FILE] = b"GGUF new"
    hub.failures[failing] = [503, 503]
    assert pull(NAME, update=True).read_bytes() == b"GGUF new"


def test_another_programs_download_of_a_branch_is_not_taken_for_main(hub, cache):
    hf_hub_download("a/m", FILE, revision="v2", cache_dir=cache, endpoint=hub.url)
    assert pull(NAME).read_bytes() == MAIN


def test_a_quant_from_an_earlier_commit_of_main_needs_no_request(hub, repo, cache):
    old = pull(NAME)
    repo["m-Q4_0.gguf"] = b"GGUF added later"
    pull("a/m:Q4_0")
    # As other programs leave the cache.
    for notes in cache.glob("*/.forerun"):
        shutil.rmtree(notes)
    hub.requests.clear()
    assert (pull(NAME), hub.requests) == (old, [])


@pytest.mark.parametrize(
    "name",
    [
        f"https://huggingface.co/a/m/blob/{commit_of({FILE: V2})}/{FILE}",
        f"https://huggingface.co/a/m/resolve/refs%2Fpr%2F1/{FILE}?download=true",
        "https://huggingface.co/a/m/tree/v2",
        f"hf://a/m@v2/{FILE}",
        "a/m@refs/pr/1:Q8_0",
    ],
)
def test_a_link_gives_its_own_revision_and_leaves_main_alone(name):
    assert pull(name).read_bytes() == V2
    assert pull(NAME).read_bytes() == MAIN
    assert pull(name, SourceSettings(offline=True)).read_bytes() == V2


def test_an_import_of_a_branch_is_kept_apart_from_mains(hub):
    hub.repos["a/m"] = checkpoint()
    hub.branches["a/m"]["v2"] = checkpoint(edit=lambda tensors: tensors["model.norm.weight"].fill(2))
    branch = pull("a/m@v2:Q8_0").read_bytes()
    assert pull(NAME).read_bytes() != branch == pull("a/m@v2:Q8_0").read_bytes()


def test_a_missing_revision_is_named():
    with pytest.raises(ModelError, match="no branch, tag or commit v3"):
        pull("a/m@v3")


def test_what_is_here_starts_when_its_repository_has_gone(hub):
    here = pull("a/m")
    del hub.repos["a/m"]
    assert pull("a/m") == here
    with pytest.raises(ModelError, match="no repository"):
        pull("a/m", update=True)


@pytest.fixture
def last_shard(hub):
    hub.repos["a/m"] = checkpoint(shards=2)
    return max(file for file in hub.repos["a/m"] if file.endswith(".safetensors"))


def test_a_later_shard_that_is_refused_gives_that_cause(hub, last_shard):
    hub.failures["GET", last_shard] = [403] * 99
    with pytest.raises(ModelError, match=f"{last_shard} of a/m.*403"):
        pull(NAME)


def test_a_later_shard_that_fills_the_disk_gives_that_cause(last_shard, monkeypatch):
    get = file_download.http_get

    def filling(url, *arguments, **options):
        if url.endswith(last_shard):
            raise OSError(errno.ENOSPC, "No space left on device")
        get(url, *arguments, **options)

    monkeypatch.setattr(file_download, "http_get", filling)
    with pytest.raises(ModelError, match=f"Cannot store {last_shard}.*No space left"):
        pull(NAME)
