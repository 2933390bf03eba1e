"""A conversation's images: read for a model that has a projector, and else refused or noted."""

import base64
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

from server.abandoning import stop_if_abandoned
from server.errors import ContextOverflowError, RequestError
from server.logs import warn_once
from server.request import IMAGE_MARK, AttachedImage, Message, newest_question
from speculative import Engine, Image, InputError

logger = logging.getLogger(__name__)

# A rendered prompt, and ascending offsets into it, to its tokens and their counts before each offset.
Tokenize = Callable[[str, Sequence[int]], tuple[list[int], list[int]]]

_NOTE = "[image omitted: this model can only read text]"
_BAD_NOTE = "[image omitted: it cannot be read]"
# How llama-server shows an image in a prompt's text.
_SHOWN = "<__media__>"
_SCHEME = re.compile(r"([a-z][a-z\d+.-]{0,15}):", re.IGNORECASE)
_LARGEST_FILE = 64 << 20
# Decoding takes time, so it stops once the images alone fill so many contexts.
_HOPELESS = 2


class ImageReader:
    """Thread-safe. Its methods raise RequestError."""

    def __init__(self, engine: Engine | None, media_path: Path | None) -> None:
        self._vision = engine.vision if engine else None
        self._context = engine.traits.n_ctx_seq if engine else 0
        self._media_path = media_path

    def read(self, messages: Sequence[Message], scope: str) -> tuple[list[Message], dict[str, Image]]:
        """The messages, with a note for each image that the model cannot see, and the others by their marks."""
        shown, images, tokens = list(messages), dict[str, Image](), 0
        self._check_together(messages, scope)
        for index, message in enumerate(messages):
            attached = _attached(message)
            if attached and (self._vision is None or message.role == "assistant"):
                shown[index] = _noted(message, messages)
            elif self._vision:
                for number, each in enumerate(attached, 1):
                    stop_if_abandoned()
                    try:
                        images[each.mark] = images.get(each.mark) or self._vision.read(self._file(each.url), scope)
                    except InputError as error:
                        if _must_be_seen(message, messages):
                            problem = f"Cannot use image {number} of message {index + 1} ({message.role}). {error}"
                            raise RequestError(problem, param="messages", code="invalid_image") from None
                        warn_once(logger, "An earlier message or a tool result holds a bad image: a note stands in")
                        shown[index] = replace(message, content=shown[index].content.replace(each.mark, _BAD_NOTE))
                        continue
                    if (tokens := tokens + len(images[each.mark].tokens)) > _HOPELESS * self._context:
                        raise ContextOverflowError(tokens, self._context)
        return shown, images

    def _check_together(self, messages: Sequence[Message], scope: str) -> None:
        def files() -> Iterator[bytes]:
            for url in {each.url for message in messages for each in _attached(message)}:
                with suppress(InputError):
                    yield self._file(url)

        try:
            if self._vision and any(message.images for message in messages):
                self._vision.check_together(files(), scope)
        except InputError as error:
            raise RequestError(str(error), param="messages", code="invalid_image") from None

    def _file(self, url: str) -> bytes:
        """`url` may also be bare base64."""
        url = url.strip()
        scheme = match[1].lower() if (match := _SCHEME.match(url)) else ""
        if scheme == "file":
            return self._local_file(unquote(url[len("file:") :].removeprefix("//")))
        if scheme not in ("", "data"):
            raise InputError("This server fetches no URL. Send the image's data, as data:image/png;base64,...")
        data = (url.partition(",")[2] if scheme else url).encode().translate(None, b" \r\n")
        try:
            return base64.b64decode(data + b"=" * (-len(data) % 4), b"-_", validate=True)
        except ValueError:
            raise InputError("Its data is not base64.") from None

    def _local_file(self, name: str) -> bytes:
        if self._media_path is None:
            raise InputError("A file:// URL needs the server to have --media-path. Send the image's data.")
        try:
            folder = self._media_path.resolve()
            # As in llama-server, the folder is also the root of file:///NAME.
            path = (folder / (name if Path(name).is_relative_to(folder) else name.lstrip("/"))).resolve()
            # One answer for all, so that a client learns nothing of files elsewhere.
            if path.is_relative_to(folder) and path.is_file():
                if path.stat().st_size <= _LARGEST_FILE:
                    return path.read_bytes()
                raise InputError(f"The file is larger than {_LARGEST_FILE >> 20} MiB.")
        except InputError:
            raise
        except (OSError, ValueError, RuntimeError):
            pass
        raise InputError("No such file can be read under --media-path.")


def tokenize_with_images(
    rendered: str, offsets: Sequence[int], images: Mapping[str, Image], tokenize: Tokenize
) -> tuple[list[int], list[int]]:
    """As `tokenize`, with each image's tokens for its mark. The texts between them are tokenised apart, as by mtmd."""
    tokens: list[int] = []
    positions: list[int] = []
    start = 0
    marks = [match for match in IMAGE_MARK.finditer(rendered) if match[0] in images] if images else []
    for mark in (*marks, None):
        end = mark.start() if mark else len(rendered)
        inside = [max(0, offset - start) for offset in offsets[len(positions) :] if offset <= end or not mark]
        text, counts = tokenize(rendered[start:end], inside)
        positions += [len(tokens) + count for count in counts]
        tokens += text
        if mark:
            tokens += images[mark[0]].tokens
            start = mark.end()
    return tokens, positions


def without_marks(text: str) -> str:
    return IMAGE_MARK.sub(_SHOWN, text)


def _attached(message: Message) -> list[AttachedImage]:
    """Some edits of a history clear a message's content."""
    marks = set(IMAGE_MARK.findall(message.content)) if message.images else ()
    return [each for each in message.images if each.mark in marks]


def _must_be_seen(message: Message, messages: Sequence[Message]) -> bool:
    """An answer about an image that the model has not seen would be invented, but an agent must be able to go on."""
    return message.role == "system" or message is newest_question(messages)


def _noted(message: Message, messages: Sequence[Message]) -> Message:
    if _must_be_seen(message, messages):
        where = "A system message" if message.role == "system" else "The newest user message"
        problem = (
            f"{where} holds content that cannot be read (image). This server has no projector: start it with "
            "--mmproj FILE, or with -hf and a model that has one."
        )
        raise RequestError(problem, param="messages", code="unsupported_content")
    warn_once(logger, "An earlier message or a tool result holds something unreadable (image): a note stands in")
    first, *rest = IMAGE_MARK.split(message.content)
    lines = (first, *(line for text in rest for line in (_NOTE, text)))
    return replace(message, content="\n".join(filter(None, lines)))
