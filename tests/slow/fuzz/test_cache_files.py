"""No file can make the reader fail in any way but its own, or make the server abort or answer wrongly."""

import json
import struct
import tracemalloc
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from server.cache.format import CacheFileError, read_file, write_file
from tests.server.cache.test_format import SNAPSHOT, VERSION_1
from tests.support.engines import random_prompt
from tests.support.slots import managing

WHOLE = VERSION_1.read_bytes()
HEADER_BYTES, TOKENS = struct.unpack_from("<II", WHOLE, 12)
HEADER = json.loads(WHOLE[20 : 20 + HEADER_BYTES])

edits = st.lists(st.tuples(st.floats(0, 1), st.integers(0, 8), st.binary(max_size=8)), min_size=1, max_size=4)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.integers(0, 20) | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from([*HEADER, *HEADER["state"]]), inner),
    max_leaves=8,
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "file"


def edited(data, changes):
    for where, removed, inserted in changes:
        # Half of the edits fall near the start, where the sizes are.
        index = int(where**4 * len(data))
        data = data[:index] + inserted + data[index + removed :]
    return data


def read(path, data):
    """The snapshot, or None if it was refused. Memory must follow the file's size, and not what it claims."""
    path.write_bytes(data)
    tracemalloc.start()
    try:
        return read_file(path)[1]
    except CacheFileError:
        return None
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 1 << 20


@settings(max_examples=5000)
@given(edits)
def test_an_edited_file_is_refused_or_unchanged(path, changes):
    assert read(path, edited(WHOLE, changes)) in (None, SNAPSHOT)


@settings(max_examples=3000)
@given(st.data(), values)
def test_a_wrong_header_under_right_checksums_is_refused_or_consistent(path, data, value):
    header = json.loads(json.dumps(HEADER))
    place = data.draw(st.sampled_from([header, header["state"], header["state"]["drafters"], *header["checkpoints"]]))
    place[data.draw(st.sampled_from(sorted(place)))] = value
    text, rest = json.dumps(header).encode(), WHOLE[20 + HEADER_BYTES :]
    head = WHOLE[:12] + struct.pack("<II", len(text), TOKENS) + text + rest[: 4 * TOKENS]
    body = rest[4 * TOKENS + 4 : -4]
    snapshot = read(
        path, head + struct.pack("<I", zlib.crc32(head)) + body + struct.pack("<I", zlib.crc32(head + body))
    )
    if snapshot:
        assert (snapshot.tokens, snapshot.nbytes) == (SNAPSHOT.tokens, len(body))
        assert all(0 < checkpoint.length <= TOKENS for checkpoint in snapshot.checkpoints)


@pytest.fixture(scope="module", params=["llama", "qwen35", "gemma3"])
def real(request, models, tmp_path_factory):
    """A model, its cache file, that file's bytes, and the reply."""
    model, folder = models / f"{request.param}.gguf", tmp_path_factory.mktemp("cache")
    with managing(model, cache_dir=folder, ctx_size=256) as rig:
        reply = rig.ask(random_prompt(40)).reply
    [file] = folder.iterdir()
    return model, file, file.read_bytes(), reply


def answer(model, file):
    with managing(model, cache_dir=file.parent, ctx_size=256) as rig:
        reply = rig.ask(random_prompt(40)).reply
    for each in file.parent.iterdir():
        each.unlink()
    return reply


@settings(max_examples=40)
@given(edits)
def test_a_server_with_a_damaged_file_answers_rightly(real, changes):
    model, file, whole, reply = real
    file.write_bytes(edited(whole, changes))
    assert answer(model, file) == reply


@settings(max_examples=40)
@given(st.data())
def test_a_state_cut_short_under_right_checksums_is_evaluated_again(real, data):
    """As a file would look to a llama.cpp that saves more than the one that wrote it."""
    model, file, whole, reply = real
    file.write_bytes(whole)
    head, snapshot = read_file(file)
    part = data.draw(st.sampled_from(range(1 + len(snapshot.checkpoints))))
    damaged = [snapshot, *snapshot.checkpoints][part]
    object.__setattr__(damaged, "state", damaged.state[: data.draw(st.integers(0, len(damaged.state) - 1))])
    write_file(file, head.origin, head.scope, snapshot)
    assert answer(model, file) == reply
