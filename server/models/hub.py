"""Lists and downloads the files of a repository on Hugging Face."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from huggingface_hub import HfApi, constants, errors, get_hf_file_metadata, hf_hub_url
from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_exponential

from server.models.errors import HubError, ModelError
from server.models.hashes import verify
from server.models.names import MAIN, ModelName
from server.models.store import Store

logger = logging.getLogger(__name__)

# The client would report what else runs on this machine, and would call huggingface.co for it even with a mirror set.
constants.HF_HUB_DISABLE_TELEMETRY = True

_ATTEMPTS = 4
_PASSING_STATUSES = {408, 429, 500, 502, 503, 504}


class Hub:
    """One revision of one repository."""

    def __init__(self, name: ModelName, store: Store, token: str | None) -> None:
        self._name = name
        self._store = store
        self._token = token
        # MODEL_ENDPOINT is llama-server's name for a mirror.
        endpoint = os.environ.get("MODEL_ENDPOINT") or os.environ.get("HF_ENDPOINT") or constants.ENDPOINT
        self._api = HfApi(endpoint=endpoint.rstrip("/"), token=token)

    def files(self, *, retry: bool) -> set[str]:
        repo, revision = self._name.repo, self._name.revision
        with self._explained(repo):
            info = _retrying(_ATTEMPTS if retry else 1)(
                self._api.model_info,
                repo,
                revision=None if revision == MAIN else revision,
                timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
            )
        return {sibling.rfilename for sibling in info.siblings or ()}

    def download(self, files: Sequence[str]) -> Path:
        """Gives the folder that holds them. Each has been checked against the hub's hash."""
        self._store.remove_abandoned_downloads(self._name.repo)
        folders = set()
        for file in files:
            if file.endswith((".gguf", ".safetensors")):
                logger.info("Fetching %s from %s", file, self._name.repo)
            with self._explained(f"{file} of {self._name.repo}"):
                folders.add(self._verified(file))
        if len(folders) > 1:
            raise self._changed()
        return folders.pop()

    def _verified(self, file: str) -> Path:
        repo, revision, endpoint = self._name.repo, self._name.revision, self._api.endpoint
        # Asked for apart from the download, which gives an older file, as a success, when this request fails.
        url = hf_hub_url(repo, file, revision=revision, endpoint=endpoint)
        wanted = get_hf_file_metadata(url, token=self._token, endpoint=endpoint, retry_on_errors=True)
        if wanted.commit_hash and constants.REGEX_COMMIT_OID.fullmatch(wanted.commit_hash):
            self._store.note_revision(self._name, wanted.commit_hash)
        fetch = partial(self._api.hf_hub_download, repo, file, revision=revision, cache_dir=self._store.hub_cache)
        for anew in (False, True):
            path = Path(_retrying(_ATTEMPTS)(fetch, force_download=anew))
            snapshot = path.parents[file.count("/")]
            if snapshot.name != wanted.commit_hash:
                if anew:
                    raise self._changed()
            elif wanted.size in (None, path.stat().st_size) and verify(path, wanted.etag, Store.checks(snapshot)):
                return snapshot
            elif not anew:
                logger.warning("%s does not match the hub's hash, so it is fetched again", file)
        Store.discard(path)
        raise HubError(f"{file} of {repo} came damaged: it does not match the hub's hash. Check any mirror or proxy.")

    def _changed(self) -> HubError:
        return HubError(f"{self._name.repo} changed while it was being downloaded. Try again.")

    @contextmanager
    def _explained(self, subject: str) -> Iterator[None]:
        repo = self._name.repo
        try:
            yield
        except ModelError:
            raise
        except Exception as error:
            # The client passes on the errors of its HTTP library, of its Xet library and of the file system.
            match cause := _cause(error):
                case errors.GatedRepoError():
                    message = f"{repo} is gated. Accept its terms on its Hugging Face page, and set HF_TOKEN."
                case errors.RepositoryNotFoundError():
                    message = f"Hugging Face has no repository {repo}. If it is private, set HF_TOKEN."
                case errors.RevisionNotFoundError():
                    message = f"{repo} has no branch, tag or commit {self._name.revision}."
                case OSError(strerror=str(reason)):
                    message = f"Cannot store {subject} in {self._store.hub_cache}: {reason}."
                case _:
                    reason = " ".join(str(cause).split()) or type(cause).__name__
                    message = f"Could not get {subject} from Hugging Face: {reason}"
            raise HubError(message) from error


def _cause(error: BaseException) -> BaseException:
    """The client wraps a failed request in an error that blames the connection, whatever the hub answered."""
    wraps = isinstance(error, errors.LocalEntryNotFoundError) or type(error) is ValueError
    return error.__cause__ if wraps and error.__cause__ else error


def _retrying(attempts: int) -> Retrying:
    def may_pass(error: BaseException) -> bool:
        cause = _cause(error)
        return isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code in _PASSING_STATUSES

    return Retrying(
        retry=retry_if_exception(may_pass), stop=stop_after_attempt(attempts), wait=wait_exponential(), reraise=True
    )
