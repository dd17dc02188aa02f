"""The public functions of `jf.image`."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from jaxfeed import arguments
from jaxfeed.errors import SpecError
from jaxfeed.image import codecs
from jaxfeed.image.codecs import Source
from jaxfeed.rows.spec import Array

Size: TypeAlias = int | Sequence[int]
Box: TypeAlias = tuple[int, int, int, int]  # top, left, height, width

_TRIES = 10


def decode(image: Any, size: Size | None = None, *, field: str = "image") -> Any:
    """Returns the whole image, stretched to `size` if that is given."""
    return _on(image, field, lambda source: _cut(source, (0, 0, *source[:2]), size))


def crop(
    image: Any,
    box: Sequence[int],
    size: Size | None = None,
    *,
    flip: bool = False,
    field: str = "image",
) -> Any:
    """Returns the `(top, left, height, width)` box, stretched to `size` and mirrored if asked."""
    top, left, height, width = map(int, box)

    def apply(source: Source) -> Array:
        if not (
            0 <= top < top + height <= source.height and 0 <= left < left + width <= source.width
        ):
            raise SpecError(
                f"The box (top, left, height, width) is {(top, left, height, width)}, which is not "
                f"within an image of height {source.height} and width {source.width}."
            )
        return _cut(source, (top, left, height, width), size, flip)

    return _on(image, field, apply)


def center_crop(
    image: Any, size: Size = 224, *, fraction: float = 0.875, field: str = "image"
) -> Any:
    """Returns the middle, at `size`: `fraction` of the largest box of that shape that fits.

    The defaults match resizing the shorter side to 256 and cutting out 224.
    """
    wanted = _size(size)
    if not 0 < fraction <= 1:
        raise SpecError(f"fraction is {fraction!r}. Give a number above 0 and at most 1.")

    def apply(source: Source) -> Array:
        scale = fraction * min(source.height / wanted[0], source.width / wanted[1])
        return _cut(source, _centred(source, wanted[0] * scale, wanted[1] * scale), wanted)

    return _on(image, field, apply)


def random_resized_crop(
    image: Any,
    rng: np.random.Generator,
    size: Size = 224,
    *,
    scale: tuple[float, float] = (0.08, 1.0),
    ratio: tuple[float, float] = (3 / 4, 4 / 3),
    flip: bool = False,
    field: str = "image",
) -> Any:
    """Returns a random box, stretched to `size`.

    Args:
        scale: The range of the box's share of the image's area.
        ratio: The range of its width over its height.
        flip: Also mirror it, half of the time.
    """
    if not (0 < scale[0] <= scale[1] and 0 < ratio[0] <= ratio[1]):
        raise SpecError(f"scale is {scale} and ratio is {ratio}. Each must rise, from above 0.")

    def apply(source: Source) -> Array:
        mirror, down, across, *tries = rng.random(3 + 2 * _TRIES).tolist()
        for share, shape in zip(tries[::2], tries[1::2], strict=True):
            area = source.height * source.width * (scale[0] + share * (scale[1] - scale[0]))
            aspect = ratio[0] * (ratio[1] / ratio[0]) ** shape
            height, width = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
            if 0 < height <= source.height and 0 < width <= source.width:
                top, left = down * (source.height - height + 1), across * (source.width - width + 1)
                box = int(top), int(left), height, width
                break
        else:
            box = _centred(source, source.width / ratio[0], source.height * ratio[1])
        return _cut(source, box, size, flip and mirror < 0.5)

    return _on(image, field, apply)


def random_flip(image: Any, rng: np.random.Generator, *, field: str = "image") -> Any:
    """Returns the image mirrored from left to right, half of the time."""
    return _on(image, field, lambda s: _cut(s, (0, 0, *s[:2]), None, rng.random() < 0.5))


def _on(image: Any, field: str, apply: Callable[[Source], Array]) -> Any:
    if not isinstance(image, Mapping):
        return apply(Source.of(image))
    if field not in image:
        raise SpecError(f"The row has the fields {list(image)}, but no {field!r}. Pass field=.")
    return {**image, field: apply(Source.of(image[field]))}


def _size(size: Any) -> tuple[int, int]:
    if isinstance(size, np.random.Generator):
        raise TypeError("This function is not random. Give it to map, not to random_map.")
    height, width = size if isinstance(size, Sequence) and len(size) == 2 else (size, size)
    return arguments.integer("size", height, 1), arguments.integer("size", width, 1)


def _centred(source: Source, height: float, width: float) -> Box:
    rows, columns = (
        min(max(round(height), 1), source.height),
        min(max(round(width), 1), source.width),
    )
    return (source.height - rows) // 2, (source.width - columns) // 2, rows, columns


def _cut(source: Source, box: Box, size: Size | None, flip: bool = False) -> Array:
    """Shrinks by averaging until less than a factor of 2 is left, and interpolates for the rest."""
    cv2 = codecs.library("cv2")
    top, left, height, width = box
    rows, columns = (height, width) if size is None else _size(size)
    spare = min(height // rows, width // columns, 8)
    pixels, shrink = source.pixels(
        1 << max(spare.bit_length() - 1, 0), top + height, size is not None
    )
    down = slice(top // shrink, -(-(top + height) // shrink))
    pixels = pixels[down, left // shrink : -(-(left + width) // shrink)]
    while len(pixels) >= 2 * rows or pixels.shape[1] >= 2 * columns:
        # Interpolating halfway averages two pixels, far faster than INTER_AREA does.
        sizes = zip(pixels.shape[1::-1], (columns, rows), strict=True)
        pixels = cv2.resize(pixels, [-(-n // 2) if n >= 2 * aim else n for n, aim in sizes])
    if pixels.shape[:2] != (rows, columns):
        pixels = cv2.resize(pixels, (columns, rows))
    found: Array = cv2.flip(pixels, 1) if flip else pixels
    return found
