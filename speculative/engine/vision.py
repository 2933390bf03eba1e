"""Turns image files into what a prompt holds, and encodes their tiles on a thread of its own."""

import hashlib
import logging
import threading
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from cachetools import LRUCache

from speculative.engine.model_files import ModelFiles
from speculative.errors import EvaluationError, InputError
from speculative.fit.plan import Plan
from speculative.llama.model import Model
from speculative.llama.projector import Chunks, Pixels, Projector
from speculative.tiles import FEWEST_CELLS, Embeddings, Image, Layout, Tile, stand_ins

log = logging.getLogger(__name__)

# A conversation sends all of its images with every request. So many are recognised without being decoded again.
_REMEMBERED = 4096
# The side of a square that any model scales down.
_HUGE = 8192
# A prompt's new images may have the pixels of so many of the largest. By default that is 190 full-HD screenshots.
_LARGEST_TOGETHER = 8


class Vision:
    """Any thread may call `read`."""

    def __init__(self, plan: Plan, model: Model, n_ubatch: int) -> None:
        settings = plan.settings
        assert settings.mmproj is not None
        files, most = ModelFiles(settings.mmproj), settings.image_max_tokens
        self._projector: Projector | None = Projector(files.path, model, plan, most)
        self._n_ubatch = n_ubatch
        if not self._projector.causal and any(map(self._too_large, self._projector.measure(_HUGE, _HUGE))):
            log.warning(
                "Images are scaled down to %d tokens: this model reads one in a single micro-batch (-ub).", n_ubatch
            )
            self._projector, most = None, n_ubatch
            self._projector = Projector(files.path, model, plan, most)
        files.loaded()
        # What an image's rows depend on, beside its pixels.
        self._identity = repr((files.tensor_digest, settings.image_min_tokens, most)).encode()
        self._most_pixels = settings.image_max_pixels
        self._seen: LRUCache[tuple[str, bytes], tuple[int, int, bytes]] = LRUCache(_REMEMBERED)
        self._lock = threading.Lock()
        self._encoder = ThreadPoolExecutor(1, "image-encoder")
        # The image that the encoder is in the middle of.
        self._cut: tuple[bytes, Chunks] | None = None
        self.tiles_encoded = 0

    def read(self, file: bytes, scope: str = "") -> Image:
        """Raises InputError for a file that cannot be used. Nothing is encoded until a step needs it.

        A file that was read before is quicker to read, but only in the same `scope`.
        """
        width, height, digest = self._look_at(file, scope)
        tokens: list[int] = []
        tiles = []
        parts = self._loaded().measure(width, height)
        last = max(index for index, part in enumerate(parts) if isinstance(part, Layout))
        for index, part in enumerate(parts):
            if not isinstance(part, Layout):
                tokens += part
                continue
            cells = len(part.origin)
            if self._too_large(part):
                raise InputError(f"It needs {cells} tokens in one micro-batch: raise --ubatch-size.")
            if cells < FEWEST_CELLS:
                raise InputError(f"It makes fewer than {FEWEST_CELLS} tokens: raise --image-min-tokens.")
            ids = stand_ins(repr((self._identity, width, height, digest, index)).encode(), cells)
            tiles.append(Tile(ids, part, partial(self._start, file, index, cells, last=index == last)))
            tokens += ids
        return Image(tuple(tokens), tuple(tiles))

    def check_together(self, files: Iterable[bytes], scope: str = "") -> None:
        """Raises InputError if reading all of one prompt's files would take too long. It decodes none."""
        from speculative.engine.pictures import count_pixels

        sizes = {(scope, hashlib.sha256(file).digest()): count_pixels(file) for file in files}
        with self._lock:
            new = [pixels for key, pixels in sizes.items() if key not in self._seen]
        most = _LARGEST_TOGETHER * self._most_pixels
        if sum(pixels for pixels in new if pixels <= self._most_pixels) > most:
            raise InputError(
                f"The images have over {most:,} pixels in all (see --image-max-pixels). Send smaller ones."
            )

    def close(self) -> None:
        self._encoder.shutdown(cancel_futures=True)
        self._projector = self._cut = None

    def _loaded(self) -> Projector:
        if (projector := self._projector) is None:
            raise InputError("The engine is closed.")
        return projector

    def _too_large(self, part: tuple[int, ...] | Layout) -> bool:
        return isinstance(part, Layout) and not part.causal and len(part.origin) > self._n_ubatch

    def _look_at(self, file: bytes, scope: str) -> tuple[int, int, bytes]:
        """Its width, its height and a digest of its pixels."""
        key = scope, hashlib.sha256(file).digest()
        with self._lock:
            seen = self._seen.get(key)
        if seen is None:
            pixels = self._pixels(file)
            seen = pixels.shape[1], pixels.shape[0], hashlib.sha256(pixels.data).digest()
            with self._lock:
                self._seen[key] = seen
        return seen

    def _pixels(self, file: bytes) -> Pixels:
        # Only an engine that is shown an image needs Pillow.
        from speculative.engine.pictures import read_pixels

        return read_pixels(file, self._most_pixels)

    def _start(self, file: bytes, index: int, cells: int, *, last: bool) -> Future[Embeddings]:
        return self._encoder.submit(self._encode, file, index, cells, last)

    def _encode(self, file: bytes, index: int, cells: int, last: bool) -> Embeddings:
        projector, cut, self._cut = self._loaded(), self._cut, None
        chunks = cut[1] if cut and cut[0] is file else projector.cut(self._pixels(file))
        rows = projector.encode(chunks, index)
        if len(rows) != cells:
            raise EvaluationError(f"llama.cpp made {len(rows)} rows of an image, where it had counted {cells}.")
        self._cut = None if last else (file, chunks)
        self.tiles_encoded += 1
        return rows
