"""Where pulled models lie on disk. docs/models.md describes the layout, which later releases must still read."""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from server.models.names import ModelName, choose

logger = logging.getLogger(__name__)

_LAYOUT = "v1"
# The order in which llama-server looks, so that both find the same downloads.
_HUB_CACHE_VARIABLES = (("LLAMA_CACHE", ""), ("HF_HUB_CACHE", ""), ("HUGGINGFACE_HUB_CACHE", ""), ("HF_HOME", "hub"))


def files_in(folder: Path) -> set[str]:
    """Leaves out hidden folders, which hold unfinished work, and links whose target was deleted."""
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    return {name for name in names if not name.startswith(".")}


@dataclass(frozen=True)
class Store:
    hub_cache: Path
    imports: Path

    @classmethod
    def locate(cls, model_store: Path | None) -> "Store":
        cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
        named = (Path(os.environ[name], below) for name, below in _HUB_CACHE_VARIABLES if os.environ.get(name))
        hub_cache = next(named, cache / "huggingface" / "hub")
        imports = (model_store or cache.expanduser() / "forerun" / "models") / _LAYOUT
        return cls(hub_cache.expanduser().absolute(), imports.absolute())

    def find(self, name: ModelName) -> Path | None:
        """A whole model that needs no download. The path keeps its links: a split model's parts are found by name."""
        for folder in (*self.snapshots(name.repo), self._import_folder(name.repo)):
            if parts := choose(files_in(folder), name):
                return folder / parts[0]
        return None

    def snapshots(self, repo: str) -> list[Path]:
        """The downloaded revisions of a repository, the current one first."""
        snapshots = [snapshot for folder in self._hub_folders(repo) for snapshot in folder.glob("snapshots/*")]
        return sorted(snapshots, key=lambda snapshot: (_is_main(snapshot), snapshot.stat().st_mtime), reverse=True)

    def import_path(self, repo: str, quant: str) -> Path:
        folder = self._import_folder(repo)
        file = f"{repo.partition('/')[2]}-{quant}.gguf"
        return next((path for path in folder.glob("*.gguf") if path.name.lower() == file.lower()), folder / file)

    @contextmanager
    def importing(self, repo: str) -> Iterator[Path]:
        """Holds off other imports of the repository, and gives an empty folder on the store's file system."""
        folder = self._import_folder(repo)
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / ".lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            logger.info("Waiting for another import of %s", repo)
            lock.acquire()
        scratch = folder / ".importing"
        try:
            # An import that was killed could not clear up after itself.
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir()
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
            lock.release()

    def remove_abandoned_downloads(self, repo: str) -> None:
        """huggingface_hub neither resumes nor removes the piece that a killed download leaves."""
        for folder in self._hub_folders(repo):
            for piece in folder.glob("blobs/*.incomplete"):
                blob = piece.name.partition(".")[0]
                try:
                    # A running download holds this lock.
                    with FileLock(self.hub_cache / ".locks" / folder.name / f"{blob}.lock", blocking=False):
                        piece.unlink(missing_ok=True)
                except Timeout:
                    continue

    # The hub ignores the case of names, so the store must too.
    def _import_folder(self, repo: str) -> Path:
        return self.imports / repo.lower()

    def _hub_folders(self, repo: str) -> list[Path]:
        wanted = f"models--{repo.replace('/', '--')}".lower()
        return [folder for folder in self.hub_cache.glob("models--*") if folder.name.lower() == wanted]


def _is_main(snapshot: Path) -> bool:
    main = snapshot.parents[1] / "refs" / "main"
    return main.is_file() and main.read_text().strip() == snapshot.name
