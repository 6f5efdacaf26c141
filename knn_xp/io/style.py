"""Converting a picture to the size, colours and ink of a set of training images."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from knn_xp.io.dataset import describe_shape


def is_image_shape(shape: tuple[int, ...]) -> bool:
    """Whether one row of this shape is a grey or an RGB image."""
    return len(shape) == 2 or (len(shape) == 3 and shape[2] in (1, 3))


@dataclass(frozen=True)
class Ink:
    """How figures sit on the plain background of grey training images.

    Attributes
    ----------
    dark : bool
        Whether the ink is darker than the background.
    extent : float
        The share of the frame that a typical figure spans, along the axis that it fills most.
    thinnest, typical : float
        Stroke widths in pixels.
    """

    dark: bool
    extent: float
    thinnest: float
    typical: float


@dataclass(frozen=True)
class ImageStyle:
    """What training images have in common.

    Attributes
    ----------
    shape : tuple of int
        (height, width) or (height, width, channels).
    black, white : float
        The values that stand for black and for white.
    two_valued : bool
        Whether there are no values between them.
    ink : Ink or None
        None for photographs and other images with no plain background.
    """

    shape: tuple[int, ...]
    black: float = 0.0
    white: float = 255.0
    two_valued: bool = False
    ink: Ink | None = None

    @classmethod
    def of(cls, images: np.ndarray) -> ImageStyle:
        """Measure a stack of shape (n, height, width) or (n, height, width, channels)."""
        sample = images[:: max(1, len(images) // 100, images.size // 2**22)].astype(np.float64)
        low, high = float(images.min()), float(images.max())
        two_valued = low < high and bool(np.all((sample == low) | (sample == high)))
        # Pictures need not use their whole range, so the usual ranges are recognised.
        if low >= 0 and not two_valued:
            low, high = 0.0, 1.0 if high <= 1 else 255.0 if 32 < high <= 255 else high
        sample = ((sample - low) / (high - low or 1)).reshape(*sample.shape[:3], -1)
        ink = _measure_ink(sample[..., 0]) if np.all(sample == sample[..., :1]) else None
        return cls(images.shape[1:], low, high, two_valued, ink)

    @property
    def is_bitmap(self) -> bool:
        """Whether the images are digit matrices: ink of 1 on a background of 0."""
        zero_or_one = self.two_valued and (self.black, self.white) == (0, 1)
        return zero_or_one and len(self.shape) == 2 and not (self.ink and self.ink.dark)

    def match(self, picture: np.ndarray) -> tuple[np.ndarray, list[str]]:
        """Convert a uint8 picture, grey or RGB, and list what was changed."""
        changes = []
        if picture.ndim == 3 and (self.ink or self.shape[2:] != (3,)):
            from PIL import Image

            if self.shape[2:] != (3,):
                changes.append("made grey")
            picture = np.asarray(Image.fromarray(picture).convert("L"))
        levels = picture.astype(np.float32)
        resized = levels.shape[:2] != self.shape[:2]
        if resized:
            changes.append(f"resized to {describe_shape(self.shape[:2])}")
        if self.ink:
            levels = 255 - levels if self.ink.dark else levels
            if np.percentile(_border(levels), 25) > (levels.min() + levels.max()) / 2:
                levels = 255 - levels
                changes.append("inverted")
            if resized:
                levels = _reframe(levels, self.shape[:2], self.ink)
                changes.append("centred on their ink")
            elif self.two_valued:
                levels = _stretch(levels)
            levels = 255 - levels if self.ink.dark else levels
        elif resized:
            levels = _resize(levels, self.shape[:2])
        if len(self.shape) == 3 and levels.ndim == 2:
            levels = np.repeat(levels[..., None], self.shape[2], axis=2)
        return self._values(levels), changes

    def _values(self, levels: np.ndarray) -> np.ndarray:
        """Move brightness from 0 to 255 on to the scale of the training images."""
        share = levels > 127.5 if self.two_valued else levels.astype(np.float64) / 255
        values = self.black + share * (self.white - self.black)
        whole_bytes = self.black == 0 and (self.white == 255 or (self.two_valued and self.white == 1))
        return np.rint(values).astype(np.uint8) if whole_bytes else values


def _border(images: np.ndarray) -> np.ndarray:
    edges = images[..., 0, :], images[..., -1, :], images[..., :, 0], images[..., :, -1]
    return np.concatenate(edges, axis=-1)


def _box(mask: np.ndarray) -> tuple[slice, slice]:
    rows, columns = np.flatnonzero(mask.any(axis=1)), np.flatnonzero(mask.any(axis=0))
    return slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)


def _stroke_width(mask: np.ndarray) -> float:
    """A long stroke's area is its width times half its outline."""
    padded = np.pad(mask, 1)
    outline = np.count_nonzero(np.diff(padded, axis=0)) + np.count_nonzero(np.diff(padded, axis=1))
    return 2 * int(np.count_nonzero(mask)) / max(int(outline), 1)


def _measure_ink(images: np.ndarray) -> Ink | None:
    """Describe grey images with values from 0 to 1, if nearly all have the same plain background."""
    backgrounds = np.median(_border(images), axis=1)
    dark = bool(np.median(backgrounds) > 0.5)
    if np.mean(np.abs(backgrounds - dark) < 0.2) < 0.9:
        return None
    masks = [mask for mask in np.abs(images - dark) > 0.25 if mask.any()]
    if not masks:
        return None
    extent = np.median([np.max(np.divide(mask[_box(mask)].shape, mask.shape)) for mask in masks])
    thinnest, typical = np.percentile([_stroke_width(mask) for mask in masks], [2, 50])
    return Ink(dark, float(extent), float(thinnest), float(typical))


def _resize(levels: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    from PIL import Image

    if levels.ndim == 3:
        return np.stack([_resize(levels[..., channel], size) for channel in range(3)], axis=2)
    return np.asarray(Image.fromarray(levels).resize((size[1], size[0]), Image.Resampling.BILINEAR))


def _stretch(levels: np.ndarray) -> np.ndarray:
    """Take grey paper to 0 and faint ink to 255."""
    paper = np.percentile(_border(levels), 25)
    return np.clip((levels - paper) * (255 / max(levels.max() - paper, 1)), 0, 255).astype(np.float32)


def _reframe(levels: np.ndarray, size: tuple[int, ...], ink: Ink) -> np.ndarray:
    """Give a light figure on a dark ground the position, size and stroke width of the training images."""
    from PIL import Image, ImageFilter

    detail = 4  # strokes are thickened at this multiple of the final size
    levels = _stretch(levels)
    frame = np.zeros((size[0] * detail, size[1] * detail), np.float32)
    mask = levels > 96
    if not mask.any():
        return _resize(frame, size)
    figure = levels[_box(mask)]
    zoom = ink.extent * np.min(np.divide(frame.shape, figure.shape))
    stroke = _stroke_width(mask) * zoom / detail
    growth = round((ink.typical - stroke) * detail / 2) if stroke < ink.thinnest else 0
    zoom *= max(0.5, 1 - 2 * growth / (zoom * max(figure.shape)))
    height, width = (max(1, round(side * zoom)) for side in figure.shape)
    top, left = (frame.shape[0] - height) // 2, (frame.shape[1] - width) // 2
    frame[top : top + height, left : left + width] = _resize(figure, (height, width))
    if growth:
        thickened = Image.fromarray(_stretch(frame).astype(np.uint8))
        for _ in range(growth):
            thickened = thickened.filter(ImageFilter.MaxFilter(3))
        frame = np.asarray(thickened, np.float32)
    return _resize(frame, size)
