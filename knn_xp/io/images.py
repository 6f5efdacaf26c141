"""Pictures, decoded by Pillow."""

from __future__ import annotations

import io
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from knn_xp.io.source import Source

if TYPE_CHECKING:
    from PIL.Image import Image

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".pbm", ".ppm")
MAX_PIXELS = 80_000_000
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_ORIENTATION_TAG = 0x0112


def read_picture(folder: Source, name: str) -> np.ndarray:
    """Return upright, opaque uint8 pixels of shape (height, width) or (height, width, 3)."""
    from PIL import Image, ImageOps

    with _open(folder, name) as image:
        ImageOps.exif_transpose(image, in_place=True)
        # Only TIFF and PFM have 32-bit pixels, and those have no agreed black and white.
        if image.mode == "F" or (image.mode == "I" and image.format == "TIFF"):
            if not np.isin(np.asarray(image), np.arange(256)).all():
                raise ValueError("its values do not fit 8-bit pixels; save the images as one .npy file")
        elif image.mode.startswith("I"):
            return (np.asarray(image) >> 8).astype(np.uint8)
        mode = "L" if _is_grey(image) else "RGB"
        if image.has_transparency_data:
            image = image.convert("RGBA")
            # White ink on a transparent ground would vanish on white paper.
            shown = np.asarray(image.convert("L"))[np.asarray(image.getchannel("A")) > 0]
            paper = "black" if shown.size and shown.min() > 127 else "white"
            image = Image.alpha_composite(Image.new("RGBA", image.size, paper), image)
        return np.asarray(image.convert(mode))


def common_shape(folder: Source, names: list[str]) -> tuple[int, ...]:
    """The commonest size among the pictures, with three channels if any of them is in colour."""
    sizes: Counter[tuple[int, int]] = Counter()
    channels: tuple[int, ...] = ()
    for name in names:
        with _open(folder, name) as image:
            # Asking a PNG that has no EXIF block up front would decode all its pixels.
            sideways = "exif" in image.info and image.getexif().get(_ORIENTATION_TAG) in (5, 6, 7, 8)
            sizes[image.size if sideways else (image.height, image.width)] += 1
            channels = channels if _is_grey(image) else (3,)
    return (*sizes.most_common(1)[0][0], *channels)


def _is_grey(image: Image) -> bool:
    return image.mode in ("1", "L", "LA", "F") or image.mode.startswith("I")


@contextmanager
def _open(folder: Source, name: str) -> Iterator[Image]:
    from PIL import Image

    content = folder.read_item(name)
    try:
        with Image.open(io.BytesIO(content), formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"{image.width} x {image.height} is over the limit of {MAX_PIXELS:,} pixels")
            if image.format != "MPO" and getattr(image, "is_animated", False):
                raise ValueError("it has several frames; save each as a file of its own")
            yield image
    except Image.UnidentifiedImageError:
        raise ValueError(f"{folder.child(name)}: not a picture, or a damaged one") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"{folder.child(name)}: cannot read the picture: {error}") from None
