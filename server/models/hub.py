"""Lists and downloads the files of a repository on Hugging Face."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi, constants, errors

from server.models.errors import HubUnreachableError, ModelError
from server.models.store import Store

logger = logging.getLogger(__name__)

# The client would report what else runs on this machine, and would call huggingface.co for it even with a mirror set.
constants.HF_HUB_DISABLE_TELEMETRY = True


class Hub:
    def __init__(self, store: Store, token: str | None) -> None:
        self._store = store
        # MODEL_ENDPOINT is llama-server's name for a mirror.
        endpoint = os.environ.get("MODEL_ENDPOINT") or os.environ.get("HF_ENDPOINT") or constants.ENDPOINT
        self._api = HfApi(endpoint=endpoint.rstrip("/"), token=token)

    def files(self, repo: str) -> set[str]:
        with _explained(repo):
            info = self._api.model_info(repo, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)
        return {sibling.rfilename for sibling in info.siblings or ()}

    def download(self, repo: str, files: Sequence[str]) -> Path:
        """Gives the folder that holds them. Each file appears there whole or not at all."""
        self._store.remove_abandoned_downloads(repo)
        folders = set()
        for file in files:
            if file.endswith((".gguf", ".safetensors")):
                logger.info("Fetching %s from %s", file, repo)
            with _explained(repo):
                path = self._api.hf_hub_download(repo, file, cache_dir=self._store.hub_cache)
            folders.add(Path(path).parents[file.count("/")])
        if len(folders) > 1:
            raise ModelError(f"{repo} changed while it was being downloaded. Try again.")
        return folders.pop()


@contextmanager
def _explained(repo: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError as error:
        raise ModelError(f"{repo} is gated. Accept its terms on its Hugging Face page, and set HF_TOKEN.") from error
    except errors.RepositoryNotFoundError as error:
        raise ModelError(f"Hugging Face has no repository {repo}. If it is private, set HF_TOKEN.") from error
    except Exception as error:
        # The client passes on the errors of its HTTP library, of its Xet library and of the file system.
        cause = " ".join(str(error).split()) or type(error).__name__
        raise HubUnreachableError(f"Could not get {repo} from Hugging Face: {cause}") from error
