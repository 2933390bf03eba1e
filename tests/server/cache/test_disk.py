"""--cache-dir. Whatever happens to its files, the answer is a cold run's."""

import os
import signal
import threading
from functools import partial
from unittest.mock import DEFAULT, Mock, call

import pytest

from server.cache import disk
from server.cache.format import read_head
from server.cache.keys import Key
from server.request import Scope
from server.slots import manager
from speculative import LoadError
from tests.support.engines import random_prompt
from tests.support.servers import PATIENCE, process, wait_until
from tests.support.slots import assert_as_cold, managing, prose

PROMPT = random_prompt(100)


@pytest.fixture
def model(models):
    return models / "qwen35.gguf"


def files(folder):
    return sorted(folder.glob("*.forerun"))


def ask_once(model, folder, prompt=PROMPT, **settings):
    with managing(model, cache_dir=folder, **settings) as rig:
        return rig.ask(prompt)


def test_a_pause_writes_slots_and_ram_off_the_worker_thread(model, tmp_path, monkeypatch):
    write, threads = disk.write_file, set()
    monkeypatch.setattr(disk, "write_file", lambda *args: threads.add(threading.current_thread().name) or write(*args))
    folder = tmp_path / "new" / "cache"
    with managing(model, cache_dir=folder, cache_write_delay=0.05, parallel=1) as rig:
        rig.together(rig.client(PROMPT), rig.client(random_prompt(100, 1)))
        wait_until(lambda: rig.status()["cache"]["disk"]["entries"] == 2)
    assert [path.stat().st_mode & 0o777 for path in (folder, *files(folder))] == [0o700, 0o600, 0o600]
    assert threads == {"cache-writer_0"}


def test_a_conversation_keeps_one_file_as_it_grows(model, tmp_path):
    prompt = PROMPT
    for turn in range(3):
        client = ask_once(model, tmp_path, prompt)
        assert (client.cached > 0, len(files(tmp_path))) == (turn > 0, 1)
        prompt = [*prompt, *client.reply, *random_prompt(30, turn + 1)]


@pytest.mark.parametrize(("name", "between"), [("llama", "nothing"), ("qwen35", "a title"), ("gemma3", "a restart")])
def test_a_conversation_whose_replies_come_back_trimmed_keeps_one_file_and_an_erase_removes_it(
    models, tmp_path, name, between
):
    def written(rig, chat):
        return any(len(entry.key) > len(chat.tokens) for entry in rig.manager._cache.disk.files)

    def own_files():
        return [path for path in files(tmp_path) if len(read_head(path).tokens) > 100]

    model, settings, chat = models / f"{name}.gguf", {"cache_dir": tmp_path, "cache_write_delay": 0}, None
    for _ in range(2 if between == "a restart" else 1):
        with managing(model, parallel=1, spec_type="none", **settings) as rig:
            for turn in range(3):
                if between == "a title":
                    rig.ask(random_prompt(30, turn), 1)
                chat = chat or rig.chat(prose(100), "Hi")
                reply = rig.ask(chat, 30).reply
                wait_until(partial(written, rig, chat))
                chat = chat.then(reply[1:], "And?")
            wait_until(lambda: len(files(tmp_path)) == rig.status()["cache"]["disk"]["entries"])
            assert len(own_files()) == 1
    with managing(model, parallel=1, spec_type="none", cache_dir=tmp_path) as rig:
        rig.ask(chat)
        _, deletion = rig.manager.when_idle(0, partial(rig.manager.actions.erase, owner="")).result(PATIENCE)
        deletion.result(PATIENCE)
    assert own_files() == []


def test_with_no_ram_a_displaced_conversation_comes_back_from_disk(model, tmp_path):
    with managing(model, cache_dir=tmp_path, cache_ram=0, parallel=1) as rig:
        rig.ask(PROMPT)
        rig.ask(random_prompt(50, 1))
        wait_until(lambda: rig.status()["cache"]["disk"]["entries"])
        hit = rig.ask(PROMPT)
        assert rig.stats.cached_tokens == {"disk": 96}
    assert_as_cold(model, hit)


def test_a_slow_file_holds_up_only_the_requests_that_need_it_and_is_read_once(model, tmp_path, monkeypatch):
    ask_once(model, tmp_path)
    read, reads, release = disk.read_file, [], threading.Event()
    monkeypatch.setattr(disk, "read_file", lambda path: reads.append(path) or (release.wait(PATIENCE) and read(path)))
    with managing(model, cache_dir=tmp_path) as rig:
        waiting = rig.submit(rig.client(PROMPT), rig.client(PROMPT))
        rig.ask(random_prompt(20, 1))
        assert not any(client.steps for client in waiting)
        release.set()
        assert [client.wait().cached for client in waiting] == [96, 96]
    assert len(reads) == 1


def flip(data, index):
    return data[:index] + bytes([data[index] ^ 0x40]) + data[index + 1 :]


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda data: flip(data, 40), "fails its checksum"),
        (lambda data: flip(data, len(data) // 2), "fails its checksum"),
        (lambda data: data[:-100], "not as long"),
        (lambda data: b"", "cut short"),
    ],
)
def test_a_damaged_file_is_a_logged_miss_and_is_replaced(model, tmp_path, caplog, damage, complaint):
    first = ask_once(model, tmp_path)
    [path] = files(tmp_path)
    path.write_bytes(damage(path.read_bytes()))
    second = ask_once(model, tmp_path)
    assert (second.cached, second.reply) == (0, first.reply)
    assert complaint in caplog.text
    assert (path.exists(), len(files(tmp_path))) == (False, 1)


def test_a_file_that_vanishes_is_a_miss(model, tmp_path):
    first = ask_once(model, tmp_path)
    with managing(model, cache_dir=tmp_path) as rig:
        files(tmp_path)[0].unlink()
        second = rig.ask(PROMPT)
    assert (second.cached, second.reply) == (0, first.reply)


def test_a_state_that_llama_cpp_refuses_is_a_logged_miss(model, tmp_path, caplog):
    first = ask_once(model, tmp_path)
    [path] = files(tmp_path)
    head, snapshot = disk.read_file(path)
    disk.write_file(path, head.origin, head.scope, type(snapshot)(snapshot.tokens, b"?" * 99, {}, snapshot.checkpoints))
    with managing(model, cache_dir=tmp_path, cache_write_delay=1000) as rig:
        second = rig.ask(PROMPT)
        assert path.exists()
    assert (second.cached, second.reply) == (0, first.reply)
    assert "refused" in caplog.text
    assert ask_once(model, tmp_path).cached == 96


def test_a_file_too_long_for_the_context_is_kept_for_a_larger_one(model, tmp_path):
    long = random_prompt(400)
    ask_once(model, tmp_path, long)
    assert [ask_once(model, tmp_path, [*long[:200], 35], ctx_size=256).cached > 190 for _ in range(2)] == [False, True]
    assert ask_once(model, tmp_path, long).cached == 396


@pytest.mark.parametrize("fault", [OSError(5, "Input/output error"), MemoryError()])
def test_a_file_that_fails_to_read_once_serves_the_next_request(model, tmp_path, monkeypatch, fault):
    ask_once(model, tmp_path)
    [path] = files(tmp_path)
    read = Mock(wraps=disk.read_file, side_effect=[fault, DEFAULT])
    monkeypatch.setattr(disk, "read_file", read)
    with managing(model, cache_dir=tmp_path, cache_ram=0, parallel=1) as rig:
        assert rig.ask(PROMPT).cached == 0
        rig.ask(random_prompt(10, 1), 1)
        assert (rig.ask(PROMPT).cached, read.call_args_list) == (96, [call(path)] * 2)


def test_files_of_another_model_setting_or_release_are_passed_over_and_left(models, tmp_path, caplog):
    ask_once(models / "llama.gguf", tmp_path)
    newer, notes = tmp_path / f"{0:032x}.forerun", tmp_path / "notes.forerun"
    newer.write_bytes(b"FORERUN\0\3" + bytes(100))
    notes.write_text("mine")
    assert ask_once(models / "gemma3.gguf", tmp_path).cached == 0
    assert ask_once(models / "llama.gguf", tmp_path, cache_type_k="q8_0").cached == 0
    assert ask_once(models / "llama.gguf", tmp_path).cached == 99
    assert all(words in caplog.text for words in ("another model", "another KV cache types", "version 3"))
    assert (newer.exists(), notes.exists()) == (True, True)


def test_a_full_disk_is_logged_and_not_tried_for_ever(model, tmp_path, caplog, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with managing(model, cache_dir=tmp_path, cache_write_delay=0) as rig:
        rig.ask(PROMPT)
        wait_until(lambda: "No space left" in caplog.text)
    assert caplog.text.count("No space left") == 1
    assert not list(tmp_path.iterdir())


def test_a_state_is_written_once_a_full_disk_has_room_again(model, tmp_path, monkeypatch):
    full = OSError(28, "No space left on device")
    monkeypatch.setattr(os, "fsync", Mock(side_effect=[full, full, None]))
    monkeypatch.setattr(disk, "FIRST_RETRY", 0.01)
    with managing(model, cache_dir=tmp_path, cache_write_delay=0) as rig:
        rig.ask(PROMPT)
        wait_until(lambda: files(tmp_path))


def test_a_second_server_that_starts_during_a_write_leaves_it_alone(model, tmp_path, monkeypatch):
    writing, started = threading.Event(), threading.Event()
    monkeypatch.setattr(os, "fsync", lambda _: (writing.set(), started.wait(PATIENCE)))
    with managing(model, cache_dir=tmp_path, cache_write_delay=0) as rig:
        rig.ask(PROMPT)
        assert writing.wait(PATIENCE)
        with managing(model, cache_dir=tmp_path):
            left = list(tmp_path.iterdir())
        started.set()
    assert (len(left), len(files(tmp_path))) == (1, 1)


def test_links_pipes_and_folders_with_the_names_of_cache_files_are_skipped(model, tmp_path):
    ask_once(model, tmp_path)
    link, pipe, folder = (tmp_path / f"{n:032x}.forerun" for n in range(3))
    link.symlink_to(tmp_path / "gone")
    os.mkfifo(pipe)
    folder.mkdir()
    assert ask_once(model, tmp_path).cached == 96
    assert all(map(os.path.lexists, (link, pipe, folder)))


def test_a_folder_that_cannot_be_made_stops_the_start(model, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(LoadError, match="--cache-dir"):
        ask_once(model, tmp_path / "file")


# The server, with a disk on which the second file never gets to its end.
STUCK_IN_A_WRITE = """
import itertools, os, sys, threading
from server.cli.main import main
writes = itertools.count()
os.fsync = lambda file: next(writes) and (os.ftruncate(file, 1000), threading.Event().wait())
sys.argv.insert(1, "serve")
sys.exit(main())
"""


def test_kill_9_in_a_write_loses_only_that_write_and_sigterm_loses_nothing(model, tmp_path):
    def ask(server, seed):
        body = {"prompt": prose(200, seed), "max_tokens": 20, "temperature": 0}
        reply = server.http.post("/v1/completions", json=body).json()
        return reply["choices"][0]["text"], reply["usage"]["prompt_tokens_details"]["cached_tokens"] >= 190

    flags = ("-m", model, "-c", 2048, "--cache-dir", tmp_path)
    with process(*flags, "--cache-write-delay", 0, command=("-c", STUCK_IN_A_WRITE)) as server:
        first, _ = ask(server, 1)
        wait_until(lambda: files(tmp_path))
        second, _ = ask(server, 2)
        wait_until(lambda: any(path.stat().st_size == 1000 for path in tmp_path.iterdir()))
        server.process.kill()
        assert server.process.wait(PATIENCE) == -signal.SIGKILL
    assert len(list(tmp_path.iterdir())) == 2
    with process(*flags, "--cache-write-delay", 1000) as server:
        assert [ask(server, 1), ask(server, 2)] == [(first, True), (second, False)]
    assert [path.suffix for path in tmp_path.iterdir()] == [".forerun"] * 2


def test_a_disk_that_fills_before_the_limit_gives_up_its_oldest_file(model, tmp_path, monkeypatch):
    write = disk.write_file

    def with_room_for_two(*arguments):
        if len(files(tmp_path)) >= 2:
            raise OSError(28, "No space left on device")
        return write(*arguments)

    monkeypatch.setattr(disk, "write_file", with_room_for_two)
    monkeypatch.setattr(disk, "FIRST_RETRY", 0.01)
    prompts = [random_prompt(100, seed) for seed in range(3)]
    with managing(model, cache_dir=tmp_path, cache_write_delay=0) as rig:
        for prompt in prompts:
            rig.ask(prompt)
            wait_until(lambda: any(e.key.common(Key.of(Scope(), prompt)) > 99 for e in rig.manager._cache.disk.files))  # noqa: B023


def test_a_server_that_never_pauses_still_writes(model, tmp_path, monkeypatch):
    monkeypatch.setattr(manager, "OVERDUE_SECONDS", 0)
    with managing(model, cache_dir=tmp_path, cache_write_delay=0, parallel=2) as rig:
        held = threading.Event()
        (endless,) = rig.submit(rig.client(random_prompt(50, 1), 3000, on_tokens=lambda *_: held.wait(0.01)))
        rig.ask(PROMPT)
        wait_until(lambda: files(tmp_path))
        assert rig.status()["queue"]["running"] == 1
        rig.manager.cancel(endless.job)


@pytest.mark.parametrize("parallel", [1, 4])
def test_a_turn_that_is_not_to_be_cached_does_not_cost_the_turns_before_it(model, tmp_path, parallel):
    with managing(model, cache_dir=tmp_path, cache_write_delay=600, parallel=parallel) as rig:
        first = rig.ask(PROMPT)
        following = [*PROMPT, *first.reply, *random_prompt(60, 1)]
        rig.ask(following, cache_prompt=False)
        rig.ask(random_prompt(100, 2))

    assert max(len(read_head(path).tokens) for path in files(tmp_path)) < len(following)
    assert ask_once(model, tmp_path, following, parallel=parallel).cached >= len(PROMPT)
