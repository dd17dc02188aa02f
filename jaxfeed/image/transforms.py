"""The public functions of `jf.image`. Each chooses a box, which `_extract` decodes and resizes."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from jaxfeed import arguments
from jaxfeed.errors import SpecError
from jaxfeed.image import codecs
from jaxfeed.image.codecs import Source
from jaxfeed.rows.spec import Array

Image: TypeAlias = bytes | bytearray | memoryview | Array | Mapping[str, Any]
Size: TypeAlias = int | Sequence[int]
Box: TypeAlias = tuple[int, int, int, int]  # top, left, height, width

_CROP_ATTEMPTS = 10


def decode(image: Image, size: Size | None = None, *, field: str = "image") -> Any:
    """Decodes the whole image, and resizes it to `size` if that is given.

    Resizing does not keep the aspect ratio.

    Raises:
        DataError: If the image is damaged, too large, or in an unsupported format.
    """
    return _apply_to(image, field, lambda source: _extract(source, (0, 0, *source[:2]), size))


def crop(
    image: Image,
    box: Sequence[int],
    size: Size | None = None,
    *,
    flip: bool = False,
    field: str = "image",
) -> Any:
    """Crops the image to a box.

    Args:
        box: `(top, left, height, width)`, in pixels. It must lie within the image.
        size: The size to resize the crop to. By default it is not resized.
        flip: Whether to mirror the result from left to right.
    """
    top, left, height, width = map(int, box)

    def apply(source: Source) -> Array:
        if not (
            0 <= top < top + height <= source.height and 0 <= left < left + width <= source.width
        ):
            raise SpecError(
                f"The box (top, left, height, width) is {(top, left, height, width)}, which is not "
                f"within an image of height {source.height} and width {source.width}."
            )
        return _extract(source, (top, left, height, width), size, flip)

    return _apply_to(image, field, apply)


def center_crop(
    image: Image, size: Size = 224, *, fraction: float = 0.875, field: str = "image"
) -> Any:
    """Crops the centre of the image, and resizes it to `size`.

    The defaults match resizing the shorter side to 256 and then cropping to 224 x 224.

    Args:
        fraction: The crop's side, relative to the largest box that fits in the image and has the
            aspect ratio of `size`.
    """
    wanted = _checked_size(size)
    if not 0 < fraction <= 1:
        raise SpecError(f"fraction is {fraction!r}. Give a number above 0 and at most 1.")

    def apply(source: Source) -> Array:
        scale = fraction * min(source.height / wanted[0], source.width / wanted[1])
        return _extract(source, _centred_box(source, wanted[0] * scale, wanted[1] * scale), wanted)

    return _apply_to(image, field, apply)


def random_resized_crop(
    image: Image,
    rng: np.random.Generator,
    size: Size = 224,
    *,
    scale: tuple[float, float] = (0.08, 1.0),
    ratio: tuple[float, float] = (3 / 4, 4 / 3),
    flip: bool = False,
    field: str = "image",
) -> Any:
    """Crops a box of random area, aspect ratio and position, and resizes it to `size`.

    If ten random boxes all fail to fit in the image, it crops the centre.

    Args:
        rng: The generator that `random_map` passes.
        scale: The range of the box's area, as a fraction of the image's.
        ratio: The range of the box's width divided by its height.
        flip: Whether to also mirror the result from left to right, with probability 1/2.
    """
    if not (0 < scale[0] <= scale[1] and 0 < ratio[0] <= ratio[1]):
        raise SpecError(f"scale is {scale} and ratio is {ratio}. Each must rise, from above 0.")

    def apply(source: Source) -> Array:
        mirror, down, across, *draws = rng.random(3 + 2 * _CROP_ATTEMPTS).tolist()
        for area_draw, ratio_draw in zip(draws[::2], draws[1::2], strict=True):
            area = source.height * source.width * (scale[0] + area_draw * (scale[1] - scale[0]))
            aspect = ratio[0] * (ratio[1] / ratio[0]) ** ratio_draw
            height, width = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
            if 0 < height <= source.height and 0 < width <= source.width:
                top, left = down * (source.height - height + 1), across * (source.width - width + 1)
                box = int(top), int(left), height, width
                break
        else:
            box = _centred_box(source, source.width / ratio[0], source.height * ratio[1])
        return _extract(source, box, size, flip and mirror < 0.5)

    return _apply_to(image, field, apply)


def random_flip(image: Image, rng: np.random.Generator, *, field: str = "image") -> Any:
    """Mirrors the image from left to right with probability 1/2. Use it in `random_map`."""
    return _apply_to(image, field, lambda s: _extract(s, (0, 0, *s[:2]), None, rng.random() < 0.5))


def _apply_to(image: Image, field: str, apply: Callable[[Source], Array]) -> Any:
    """Calls `apply` on a bare image, or on the `field` of a dict row."""
    if not isinstance(image, Mapping):
        return apply(Source.of(image))
    if field not in image:
        raise SpecError(f"The row has the fields {list(image)}, but no {field!r}. Pass field=.")
    return {**image, field: apply(Source.of(image[field]))}


def _checked_size(size: Any) -> tuple[int, int]:
    if isinstance(size, np.random.Generator):
        raise TypeError("This function is not random. Give it to map, not to random_map.")
    height, width = size if isinstance(size, Sequence) and len(size) == 2 else (size, size)
    return arguments.integer("size", height, 1), arguments.integer("size", width, 1)


def _centred_box(source: Source, height: float, width: float) -> Box:
    rows = min(max(round(height), 1), source.height)
    columns = min(max(round(width), 1), source.width)
    return (source.height - rows) // 2, (source.width - columns) // 2, rows, columns


def _extract(source: Source, box: Box, size: Size | None, flip: bool = False) -> Array:
    """Returns the pixels in `box`, resized to `size`.

    To limit aliasing, it halves the image until less than a factor of 2 is left, and only then
    interpolates.
    """
    cv2 = codecs.library("cv2")
    top, left, height, width = box
    rows, columns = (height, width) if size is None else _checked_size(size)
    max_shrink = min(height // rows, width // columns, 8)
    power_of_two = 1 << max(max_shrink.bit_length() - 1, 0)
    pixels, shrink = source.pixels(power_of_two, bottom=top + height, fast=size is not None)
    row_range = slice(top // shrink, -(-(top + height) // shrink))
    pixels = pixels[row_range, left // shrink : -(-(left + width) // shrink)]
    while len(pixels) >= 2 * rows or pixels.shape[1] >= 2 * columns:
        # Interpolating halfway averages two pixels, far faster than INTER_AREA does.
        sizes = zip(pixels.shape[1::-1], (columns, rows), strict=True)
        pixels = cv2.resize(pixels, [-(-n // 2) if n >= 2 * target else n for n, target in sizes])
    if pixels.shape[:2] != (rows, columns):
        pixels = cv2.resize(pixels, (columns, rows))
    result: Array = cv2.flip(pixels, 1) if flip else pixels
    return result
