"""From an image file's bytes to its pixels, as a viewer would show them."""

import io
import threading
from contextlib import suppress

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from speculative.errors import InputError
from speculative.llama.projector import Pixels

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
# Qwen's own limit. Resizing would leave a thinner image no pixels.
_THINNEST = 200
# So the limit on pixels bounds the memory of all requests together.
_one_at_a_time = threading.Lock()


def read_pixels(file: bytes, most_pixels: int) -> Pixels:
    """Upright, on white, and of an animation the first frame. Raises InputError."""
    too_large = f"It has over {most_pixels:,} pixels (see --image-max-pixels). Send a smaller one."
    try:
        with _one_at_a_time, Image.open(io.BytesIO(file), formats=_FORMATS) as image:
            if image.width * image.height > most_pixels:
                raise InputError(too_large)
            if max(image.size) > _THINNEST * min(image.size):
                raise InputError(f"One of its sides is over {_THINNEST} times as long as the other.")
            ImageOps.exif_transpose(image, in_place=True)
            return np.asarray(_in_rgb(image))
    except (InputError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise InputError(too_large) from None
    except UnidentifiedImageError:
        raise InputError("It is no PNG, JPEG, WebP, GIF or BMP file.") from None
    # Pillow's decoders raise errors of many types.
    except Exception:
        raise InputError("The file is damaged or cut short.") from None


def count_pixels(file: bytes) -> int:
    """From its header alone. Zero for a file that has none."""
    with suppress(Exception), Image.open(io.BytesIO(file), formats=_FORMATS) as image:
        return image.width * image.height
    return 0


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):
        # Pillow would clip 16-bit greys to white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    page, drawing = Image.new("RGB", image.size, "white"), image if image.mode == "RGBA" else image.convert("RGBA")
    page.paste(drawing, mask=drawing)
    return page
