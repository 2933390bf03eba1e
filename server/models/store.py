"""Where pulled models lie on disk. docs/models.md describes the layout, which later releases must still read."""

import logging
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from filelock import FileLock, Timeout

from server.models.hashes import is_intact
from server.models.names import MAIN, ModelName, choose, parts_of

logger = logging.getLogger(__name__)

_LAYOUT = "v1"
# What we know about a repository's downloads. It lies among them, and so goes when they do.
_NOTES = ".forerun"
# The order in which llama-server looks, so that both find the same downloads.
_HUB_CACHE_VARIABLES = (("LLAMA_CACHE", ""), ("HF_HUB_CACHE", ""), ("HUGGINGFACE_HUB_CACHE", ""), ("HF_HOME", "hub"))

# Given the files of a folder and the model among them, the file that goes with it.
Companion = Callable[[Collection[str], str], str | None]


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

    def find(self, name: ModelName) -> tuple[Path | None, Path | None]:
        """A whole model that needs no download; or else, second, the damaged file that keeps it from being one.

        The path keeps its links: a split model's parts are found by name.
        """
        for folder in (*self.snapshots(name), self._import_folder(name)):
            if parts := choose(files_in(folder), name):
                damaged = self.first_damaged(folder, parts)
                return (None, damaged) if damaged else (folder / parts[0], None)
        return None, None

    def beside(self, name: ModelName, model: Path, choose: Companion) -> tuple[Path | None, Path | None]:
        """As `find`, for the projector or the head of a model that is here."""
        for folder in filter(model.is_relative_to, (*self.snapshots(name), self._import_folder(name))):
            if file := choose(files_in(folder), model.relative_to(folder).as_posix()):
                damaged = self.first_damaged(folder, parts_of(file))
                return (None, damaged) if damaged else (folder / file, None)
        return None, None

    def first_damaged(self, snapshot: Path, files: Iterable[str]) -> Path | None:
        return next((snapshot / file for file in files if not is_intact(snapshot / file, self.checks(snapshot))), None)

    @staticmethod
    def checks(snapshot: Path) -> Path:
        """The folder that records which of a repository's files matched their hashes."""
        return snapshot.parents[1] / _NOTES / "checked"

    @staticmethod
    def discard(download: Path) -> None:
        if download.is_symlink():
            (download.parent / download.readlink()).unlink(missing_ok=True)
        download.unlink(missing_ok=True)

    def snapshots(self, name: ModelName) -> list[Path]:
        """The downloads of this revision: its current commit, and then, for main, earlier ones."""

        def is_current(snapshot: Path) -> bool:
            return name.revision in (snapshot.name, *_refs(snapshot))

        every = (snapshot for folder in self._hub_folders(name.repo) for snapshot in folder.glob("snapshots/*"))
        ours = [
            snapshot for snapshot in every if is_current(snapshot) or (name.revision == MAIN and _on_main(snapshot))
        ]
        return sorted(ours, key=lambda snapshot: (is_current(snapshot), snapshot.stat().st_mtime), reverse=True)

    def note_revision(self, name: ModelName, commit: str) -> None:
        """Before a download. The hub's layout alone cannot tell an earlier commit of main from any other."""
        snapshot = self.hub_cache / _folder_name(name.repo) / "snapshots" / commit
        on_main = name.revision == MAIN or (snapshot.exists() and _on_main(snapshot))
        # A read-only cache may already hold all that is asked for.
        with suppress(OSError):
            _branch_note(snapshot).parent.mkdir(parents=True, exist_ok=True)
            _branch_note(snapshot).write_text(MAIN if on_main else name.revision)

    def import_path(self, name: ModelName, quant: str) -> Path:
        folder = self._import_folder(name)
        file = f"{name.repo.partition('/')[2]}-{quant}.gguf"
        return next((path for path in folder.glob("*.gguf") if path.name.lower() == file.lower()), folder / file)

    def projector_path(self, name: ModelName) -> Path:
        """One serves all the quants of an import."""
        return self._import_folder(name) / "mmproj-F16.gguf"

    @contextmanager
    def importing(self, name: ModelName) -> Iterator[Path]:
        """Holds off other imports of the repository, and gives an empty folder on the store's file system."""
        folder = self._import_folder(name)
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / ".lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            logger.info("Waiting for another import of %s", name.repo)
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
    def _import_folder(self, name: ModelName) -> Path:
        return self.imports / (name.repo.lower() + ("" if name.revision == MAIN else f"@{quote(name.revision, '')}"))

    def _hub_folders(self, repo: str) -> list[Path]:
        wanted = _folder_name(repo).lower()
        return [folder for folder in self.hub_cache.glob("models--*") if folder.name.lower() == wanted]


def _folder_name(repo: str) -> str:
    return f"models--{repo.replace('/', '--')}"


def _refs(snapshot: Path) -> set[str]:
    """The branches and tags that were at this commit when they were last fetched."""
    folder = snapshot.parents[1] / "refs"
    return {ref for ref in files_in(folder) if (folder / ref).read_bytes().strip() == os.fsencode(snapshot.name)}


def _branch_note(snapshot: Path) -> Path:
    return snapshot.parents[1] / _NOTES / "fetched-as" / snapshot.name


def _on_main(snapshot: Path) -> bool:
    """Whether main is or was at this commit. Other programs leave no note, so there the refs decide."""
    refs, note = _refs(snapshot), _branch_note(snapshot)
    return MAIN in refs or (note.read_text() == MAIN if note.is_file() else not refs)
