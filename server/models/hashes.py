"""Checks a download against the hub's hash, and remembers the result, so that a start need not read the whole file."""

import hashlib
import logging
import os
import re
from contextlib import suppress
from pathlib import Path

logger = logging.getLogger(__name__)

_DIGEST = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


def verify(path: Path, etag: str | None, records: Path) -> bool:
    """Reads the whole file. The hub's ETag is a hash of the content; a mirror's may be none, and then says nothing."""
    if etag is None or not _DIGEST.fullmatch(etag):
        return True
    stamp = _stamp(path)
    matches = _has_hash(path, etag)
    # The cache may be read-only.
    with suppress(OSError):
        records.mkdir(parents=True, exist_ok=True)
        (records / etag).write_text(stamp if matches else "")
    return matches


def is_intact(path: Path, records: Path) -> bool:
    """With no request: a download is a link to a file that is named by its hash. Reads it only if it has changed."""
    etag = path.readlink().name if path.is_symlink() else ""
    if not _DIGEST.fullmatch(etag):
        return True
    with suppress(OSError):
        if (records / etag).read_text() == _stamp(path):
            return True
    # Where no result can be kept, every start would read the whole model. Loading still refuses one that is cut short.
    if not os.access(next(folder for folder in (records, *records.parents) if folder.exists()), os.W_OK):
        return True
    logger.info("Checking %s against its hash", path.name)
    return verify(path, etag, records)


def _stamp(path: Path) -> str:
    status = path.stat()
    return f"{status.st_size} {status.st_mtime_ns}"


def _has_hash(path: Path, digest: str) -> bool:
    """A large file has the SHA-256 of its bytes. A small one has its id in git, which also covers a header."""
    header = b"blob %d\0" % path.stat().st_size
    if len(digest) == 40:
        return _hash(path, "sha1", header) == digest
    return any(_hash(path, "sha256", start) == digest for start in (b"", header))


def _hash(path: Path, algorithm: str, start: bytes) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.new(algorithm, start, usedforsecurity=False)).hexdigest()
