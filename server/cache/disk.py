"""The cache's folder. Its index belongs to the worker thread, and a thread of its own reads and writes the files."""

import errno
import logging
import math
import os
import re
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

from server.cache.format import (
    CacheFileError,
    DamagedFileError,
    owner_of,
    read_file,
    read_head,
    remove_partial_files,
    write_file,
)
from server.cache.index import Entry, StateIndex
from server.cache.keys import Key
from server.cache.origin import Origin
from server.request import Scope
from speculative import LoadError, Snapshot
from speculative.internal import Traits

logger = logging.getLogger(__name__)

# Any other file in the folder is left alone.
_OWN_NAME = re.compile(r"[0-9a-f]{32}\.forerun")
# A state that waits to be written is held in memory beyond every budget.
MAX_WRITES = 2
# Seconds until a write that failed is tried again. They double with each failure in a row, up to the second figure.
FIRST_RETRY, LAST_RETRY = 1.0, 60.0


class DiskCache:
    """A fault in reading or writing does not reach the caller: it is logged, and the result is a miss."""

    def __init__(self, folder: Path, limit: float, origin: Origin, traits: Traits, wake: Callable[[], None]):
        """`wake` is called from another thread when a read or a write has ended."""
        self.files: StateIndex[Path] = StateIndex(limit)
        # States on their way to a file, which can be found meanwhile.
        self.unwritten: StateIndex[Snapshot] = StateIndex(math.inf)
        # By `time.monotonic`, when writing is worth another try.
        self.retry_at = 0.0
        self._retry_seconds = 0.0
        self._folder = folder
        self._origin = origin
        self._traits = traits
        self._wake = wake
        self._writes: dict[Future[Entry[Path] | OSError], Entry[Snapshot]] = {}
        # Separate, so that a request's read never waits behind a write.
        self._writer = ThreadPoolExecutor(1, "cache-writer")
        self._reader = ThreadPoolExecutor(1, "cache-reader")
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            remove_partial_files(folder)
            found = [(stat, path) for path in self._own_files() if (stat := _stat(path))]
        except OSError as error:
            raise LoadError(f"--cache-dir {folder} cannot be used: {error.strerror}") from None
        for stat, path in sorted(found, key=lambda item: item[0].st_mtime):
            self._index(path, stat.st_size)

    @property
    def busy(self) -> bool:
        return bool(self._writes)

    @property
    def can_write(self) -> bool:
        return len(self._writes) < MAX_WRITES

    def write(self, entry: Entry[Snapshot]) -> bool:
        """Start to write a state. False if it is too large, or too many are waiting."""
        if not self.can_write or entry.state.nbytes > self.files.limit:
            return False
        waiting = Entry(entry.key, entry.stops, entry.nbytes, entry.state)
        self.unwritten.add(waiting)
        future = self._writer.submit(self._write, waiting)
        self._writes[future] = waiting
        future.add_done_callback(lambda _: self._wake())
        return True

    def read(self, entry: Entry[Path]) -> Future[Snapshot | Exception]:
        """Give a result that is an error to `read_failed`."""
        self.files.touch(entry)
        future = self._reader.submit(self._read, entry)
        future.add_done_callback(lambda _: self._wake())
        return future

    def read_failed(self, entry: Entry[Path], error: Exception) -> None:
        """Only a damaged file is deleted. After a fault of the disk or of memory, the next request tries again."""
        if isinstance(error, DamagedFileError):
            self.discard(entry)
        elif isinstance(error, CacheFileError | FileNotFoundError):
            self.files.remove(entry)

    def settle(self, timeout: float = 0.0) -> bool:
        """Take the files that have been written into the index. False if a write has failed."""
        sound = True
        for future in wait(self._writes, timeout).done:
            waiting, written = self._writes.pop(future), future.result()
            if isinstance(written, OSError):
                sound = False
                self._put_off(waiting, written)
                if written.errno in (errno.ENOSPC, errno.EDQUOT):
                    self._make_room(waiting.nbytes)
            else:
                self.retry_at = self._retry_seconds = 0.0
                # It may have been erased or superseded meanwhile.
                (self._add if waiting in self.unwritten else self.discard)(written)
            self.unwritten.remove(waiting)
        return sound

    def discard(self, entry: Entry[Path]) -> None:
        self.files.remove(entry)
        self._writer.submit(_delete, entry.state)

    def erase(self, unwanted: Callable[[Key], bool], owner: str | None = None) -> Future[None]:
        """Delete those states, and any other file of `owner`, whatever model or process wrote it.

        The result comes when the files are gone, or is the OSError for one that is not.
        """
        writes = [future for future, waiting in self._writes.items() if unwanted(waiting.key)]
        for future in writes:
            self.unwritten.remove(self._writes[future])
        # An entry with no tokens is another model's file, of an owner that the index does not know.
        entries = [entry for entry in self.files if len(entry.key) and unwanted(entry.key)]
        for entry in entries:
            self.files.remove(entry)

        def delete() -> None:
            # The writer is one thread, so those writes have ended.
            written = (future.result() for future in writes)
            paths = [entry.state for entry in (*entries, *written) if isinstance(entry, Entry)]
            if owner is not None and self._folder.exists():
                paths += (path for path in self._own_files() if owner_of(path) == owner)
            for path in paths:
                path.unlink(missing_ok=True)

        return self._writer.submit(delete)

    def close(self) -> None:
        self._reader.shutdown(wait=False, cancel_futures=True)
        self._writer.shutdown(wait=not self.busy, cancel_futures=self.busy)

    def _own_files(self) -> list[Path]:
        return [path for path in self._folder.iterdir() if _OWN_NAME.fullmatch(path.name) and _stat(path)]

    def _index(self, path: Path, size: int) -> None:
        try:
            head = read_head(path)
            if differences := self._origin.differences(head.origin):
                raise CacheFileError(f"was made with another {', '.join(differences)}")
        except (CacheFileError, OSError) as error:
            logger.warning("Cache file %s is not used: it %s", path.name, describe(error))
            if isinstance(error, DamagedFileError):
                _delete(path)
            else:
                # Another model or release may want it. It matches no prompt, and is the first to make room.
                self._add(Entry(Key(Scope(salt=path.name)), None, size, path, usable=False))
            return
        fits = len(head.tokens) <= self._traits.n_ctx_seq
        if not fits:
            logger.warning("Cache file %s is not used: its %d tokens exceed the context", path.name, len(head.tokens))
        stops = head.checkpoint_lengths if self._traits.needs_checkpoints else None
        self._add(Entry(head.key, stops, size, path, usable=fits))

    def _add(self, entry: Entry[Path]) -> None:
        for gone in self.files.add(entry):
            self.discard(gone)

    def _make_room(self, nbytes: int) -> None:
        """The disk has filled before the limit. Nothing goes for a state that would not fit even then."""
        for gone in self.files.shrink(self.files.nbytes - nbytes) if nbytes <= self.files.nbytes else ():
            self.discard(gone)

    def _put_off(self, entry: Entry[Snapshot], error: OSError) -> None:
        if not self._retry_seconds:
            logger.warning("%d tokens could not be written to --cache-dir: %s", len(entry.key), error.strerror)
        self._retry_seconds = min(LAST_RETRY, 2 * self._retry_seconds or FIRST_RETRY)
        self.retry_at = time.monotonic() + self._retry_seconds

    def _write(self, entry: Entry[Snapshot]) -> Entry[Path] | OSError:
        path, key = self._folder / f"{uuid.uuid4().hex}.forerun", entry.key
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            size = write_file(path, self._origin, key.scope, entry.state, key.reply_start, key.follows)
        except OSError as error:
            return error.with_traceback(None)
        except MemoryError:
            return OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))
        return Entry(key, entry.stops, size, path)

    def _read(self, entry: Entry[Path]) -> Snapshot | Exception:
        try:
            head, saved = read_file(entry.state)
            if self._origin.differences(head.origin) or head.key != entry.key:
                raise CacheFileError("has been replaced by another")
        except (CacheFileError, OSError, MemoryError) as error:
            logger.warning("Cache file %s is not used: it %s", entry.state.name, describe(error))
            # Its frames hold all that was read.
            return error.with_traceback(None)
        with suppress(OSError):
            # The next start orders the files by this time.
            os.utime(entry.state)
        return self._origin.usable_part(saved, head.origin)


def describe(error: Exception) -> str:
    """Words to follow "the file", with no path in them."""
    if isinstance(error, CacheFileError):
        return str(error)
    return f"cannot be read ({error.strerror if isinstance(error, OSError) else 'out of memory'})"


def _stat(path: Path) -> os.stat_result | None:
    """None for all but a plain file: a dangling link, a pipe, or what another process has just deleted."""
    with suppress(OSError):
        return path.stat() if path.is_file() else None
    return None


def _delete(path: Path) -> None:
    try:
        path.unlink(missing_ok=True)
    except OSError as error:
        logger.warning("Cache file %s cannot be deleted: %s", path.name, error.strerror)
