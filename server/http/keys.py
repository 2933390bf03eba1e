"""Finds out which API key a request carries."""

import hashlib
import hmac
import logging
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from starlette.datastructures import Headers

from server.args.key_syntax import read_keys
from server.errors import RequestError
from server.settings.http import HttpSettings
from speculative import InputError
from speculative.internal import unquote

logger = logging.getLogger(__name__)


class Keys:
    """Holds only digests, so that comparing takes the same time whatever a key's length."""

    def __init__(self, settings: HttpSettings) -> None:
        self._given = _digests(map(unquote, settings.api_key))
        self._file = settings.api_key_file
        self._version = _version(self._file) if self._file else None
        self._listed = _digests(read_keys(self._file)) if self._file else []

    def __bool__(self) -> bool:
        return bool(self._given or self._file)

    def key_id(self, headers: Headers) -> str:
        """A digest of the caller's key, or empty on a server with no keys. Raises a 401 for an unknown one."""
        if not self:
            return ""
        self._follow_file()
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offers = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        # Header values arrive decoded as Latin-1.
        digests = [_digest(key) for offer in offers if (key := offer.encode("latin-1").strip())]
        known = self._given + self._listed
        matches = [each for digest in digests for each in known if hmac.compare_digest(digest, each)]
        if matches:
            return matches[0]
        problem = "The API key is not valid." if digests else "An API key is needed, as a bearer token or x-api-key."
        raise RequestError(problem, status=401, code="invalid_api_key")

    def _follow_file(self) -> None:
        if not self._file or (version := _version(self._file)) == self._version:
            return
        self._version = version
        try:
            # Whoever removes the last key means it to stop working. The server stays closed.
            self._listed = _digests(read_keys(self._file, may_be_empty=True))
        except InputError as error:
            logger.error("%s. The keys that it held before still count", error)
        else:
            logger.info("--api-key-file has changed, and has %d keys", len(self._listed))


def _version(path: Path) -> tuple[int, ...] | None:
    """None if it is missing, and () for a pipe, which can be read only once."""
    with suppress(OSError):
        file = path.stat()
        return (file.st_ino, file.st_size, file.st_ctime_ns) if stat.S_ISREG(file.st_mode) else ()
    return None


def _digests(keys: Iterable[str]) -> list[str]:
    return [_digest(key.encode(errors="surrogateescape")) for key in keys]


def _digest(key: bytes) -> str:
    # Owners are derived from this value, so it must never change.
    return hashlib.sha256(b"forerun key\0" + key).hexdigest()
