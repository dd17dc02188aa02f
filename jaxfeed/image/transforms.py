"""The functions of `jf.image` that crop and resize. Each chooses a box for `extract`."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from jaxfeed import arguments
from jaxfeed.errors import DataError, SpecError
from jaxfeed.image import resampling
from jaxfeed.image.codecs import Box, Source
from jaxfeed.image.fields import IMAGE, Field, Fields, Fills, Image, Images, Modes, check_names
from jaxfeed.image.headers import REMEDY
from jaxfeed.rows import named
from jaxfeed.rows.named import Name
from jaxfeed.rows.spec import Array
from jaxfeed.storage import limits, references
from jaxfeed.storage.references import Root

Size: TypeAlias = int | Sequence[int]

_CROP_ATTEMPTS, _HEADER_BYTES = 10, (1 << 13, 1 << 17)
_FITS = ("stretch", "cover", "contain", "pad")


def decode(
    image: Image,
    size: Size | None = None,
    *,
    field: Fields = IMAGE,
    interpolation: str | None = None,
    mode: Modes = None,
    exif: bool = True,
    root: Root = None,
) -> Any:
    """Decodes the whole image, and resizes it to `size` if that is given.

    Resizing does not keep the aspect ratio. The other functions take the same keywords.

    Args:
        field: The name of the image in a dict row, or `{name: interpolation}` for several. Name a
            nested field as `"steps/image"`.
        interpolation: `"nearest"`, `"bilinear"`, `"bicubic"`, `"lanczos"` or `"area"`, which give
            Pillow's pixels. The default is a faster approximation of `"bilinear"`.
        mode: `"RGB"`, `"L"` for one channel of grey, or `"native"` for the file's own channels and
            depth; or `{name: mode}`. The default is `"RGB"`, except that in a dict of fields, those
            that are `"nearest"` or are not 8-bit stay `"native"`.
        exif: Whether to first turn the image as its EXIF orientation says, as viewers do.
        root: A folder or a URL. The image is then a path below it, or a sequence of paths.

    Raises:
        DataError: If the image is damaged, too large, or in an unsupported format.
    """
    wanted = None if size is None else checked_size(size)
    images = Images.of(image, field, interpolation, mode, exif, root)
    return images.map(lambda source, own: extract(source, own, None, wanted))


def info(image: Image, *, field: Name = "image", exif: bool = True, root: Root = None) -> Any:
    """Returns a dict of the `height` and `width` that `decode` gives, without decoding."""
    value = named.get(image, field) if isinstance(image, Mapping) else image
    if root is None:
        height, width = Images.of(image, field, None, None, exif).size()
        return {"height": height, "width": width}
    file = references.locate(root, value)
    if references.head(file, 2) == b"\xff\xd8":  # other formats may have EXIF at their end
        for count in _HEADER_BYTES:
            with contextlib.suppress(DataError):
                return info(references.head(file, count), exif=exif)
    return info(references.whole(file), exif=exif)


def resize(
    image: Image,
    size: Size,
    *,
    fit: str = "stretch",
    fill: Fills = 0,
    field: Fields = IMAGE,
    interpolation: str | None = "bilinear",
    mode: Modes = None,
    exif: bool = True,
    root: Root = None,
) -> Any:
    """Resizes the image, keeping its aspect ratio if `fit` says so.

    Args:
        fit: `"stretch"` gives exactly `size`. `"cover"` gives the smallest image that covers it, so
            one number sets the shorter side. `"contain"` gives the largest that fits in it, so one
            number sets the longer side. `"pad"` puts that in the centre of `size`.
        fill: What `"pad"` pads with: a number, one for each channel, or `{name: fill}`.
    """
    rows, columns = checked_size(size)
    arguments.choice("fit", fit, _FITS)
    images = Images.of(image, field, interpolation, mode, exif, root)
    check_names("fill", fill, [own.name for own in images.fields])

    def apply(source: Source, own: Field) -> Array:
        pixels = extract(source, own, None, _fitted(source, rows, columns, fit))
        if fit != "pad":
            return pixels
        padded = np.empty((rows, columns, pixels.shape[2]), pixels.dtype)
        padded[:] = np.tile(own.fill(fill, pixels), (columns, 1))
        top, left, height, width = _centred_box((rows, columns), *pixels.shape[:2])
        padded[top : top + height, left : left + width] = pixels
        return padded

    return images.map(apply)


def crop(
    image: Image,
    box: Sequence[int],
    size: Size | None = None,
    *,
    flip: bool = False,
    field: Fields = IMAGE,
    interpolation: str | None = None,
    mode: Modes = None,
    exif: bool = True,
    root: Root = None,
) -> Any:
    """Crops the image to a box.

    Args:
        box: `(top, left, height, width)`, in pixels. It must lie within the image.
        size: The size to resize the crop to. By default it is not resized.
        flip: Whether to mirror the result from left to right.
    """
    top, left, height, width = map(int, box)
    own_box, wanted = (top, left, height, width), None if size is None else checked_size(size)
    images = Images.of(image, field, interpolation, mode, exif, root)
    rows, columns = images.size()
    if not (0 <= top < top + height <= rows and 0 <= left < left + width <= columns):
        raise SpecError(
            f"The box (top, left, height, width) is {own_box}, which is not "
            f"within an image of height {rows} and width {columns}."
        )
    return images.map(lambda source, own: extract(source, own, own_box, wanted, flip))


def center_crop(
    image: Image,
    size: Size = 224,
    *,
    fraction: float | None = 0.875,
    field: Fields = IMAGE,
    interpolation: str | None = None,
    mode: Modes = None,
    exif: bool = True,
    root: Root = None,
) -> Any:
    """Crops the centre of the image, and resizes it to `size`.

    The defaults take the part of the image that resizing the shorter side to 256 and then cropping
    to 224 x 224 would, to within a pixel. It crops first, so the pixels' values differ a little.

    Args:
        fraction: The crop's side, relative to the largest box that fits in the image and has the
            aspect ratio of `size`. With `None`, it cuts out `size` and does not resize.
    """
    rows, columns = checked_size(size)
    if fraction is not None and not 0 < fraction <= 1:
        raise SpecError(f"fraction is {fraction!r}. Give a number above 0 and at most 1.")
    images = Images.of(image, field, interpolation, mode, exif, root)
    height, width = whole = images.size()
    if fraction is not None:
        scale = fraction * min(height / rows, width / columns)
        box, wanted = _centred_box(whole, rows * scale, columns * scale), (rows, columns)
    elif rows <= height and columns <= width:
        box, wanted = (
            (round((height - rows) / 2), round((width - columns) / 2), rows, columns),
            None,
        )
    else:
        raise DataError(
            f"The image has the height and width {whole}, too small for a crop of "
            f'{(rows, columns)}. Resize it first, with fit="cover".'
        )
    return images.map(lambda source, own: extract(source, own, box, wanted))


def random_resized_crop(
    image: Image,
    rng: np.random.Generator,
    size: Size = 224,
    *,
    scale: tuple[float, float] = (0.08, 1.0),
    ratio: tuple[float, float] = (3 / 4, 4 / 3),
    flip: bool = False,
    field: Fields = IMAGE,
    interpolation: str | None = None,
    mode: Modes = None,
    exif: bool = True,
    root: Root = None,
) -> Any:
    """Crops a box of random area, aspect ratio and position, and resizes it to `size`.

    If ten random boxes all fail to fit in the image, it crops the centre. All fields and frames
    get the same box and flip.

    Args:
        rng: The generator that `random_map` passes.
        scale: The range of the box's area, as a fraction of the image's.
        ratio: The range of the box's width divided by its height.
        flip: Whether to also mirror the result from left to right, with probability 1/2.
    """
    if not (0 < scale[0] <= scale[1] and 0 < ratio[0] <= ratio[1]):
        raise SpecError(f"scale is {scale} and ratio is {ratio}. Each must rise, from above 0.")
    wanted = None if size is None else checked_size(size)
    images = Images.of(image, field, interpolation, mode, exif, root)
    rows, columns = images.size()
    mirror, down, across, *draws = images.draws(rng, 3 + 2 * _CROP_ATTEMPTS)
    for area_draw, ratio_draw in zip(draws[::2], draws[1::2], strict=True):
        area = rows * columns * (scale[0] + area_draw * (scale[1] - scale[0]))
        aspect = ratio[0] * (ratio[1] / ratio[0]) ** ratio_draw
        height, width = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < height <= rows and 0 < width <= columns:
            top, left = down * (rows - height + 1), across * (columns - width + 1)
            box = int(top), int(left), height, width
            break
    else:
        box = _centred_box((rows, columns), columns / ratio[0], rows * ratio[1])
    return images.map(lambda source, own: extract(source, own, box, wanted, flip and mirror < 0.5))


def random_flip(
    image: Image,
    rng: np.random.Generator,
    *,
    field: Fields = IMAGE,
    interpolation: str | None = None,
    mode: Modes = None,
    exif: bool = True,
    root: Root = None,
) -> Any:
    """Mirrors the image from left to right with probability 1/2. Use it in `random_map`."""
    images = Images.of(image, field, interpolation, mode, exif, root)
    flip = images.draws(rng, 1)[0] < 0.5
    return images.map(lambda source, own: extract(source, own, None, None, flip))


def checked_size(size: Any) -> tuple[int, int]:
    if type(size) is int and size > 0 and size * size <= limits.PIXELS:
        return size, size
    if isinstance(size, np.random.Generator):
        raise TypeError("This function is not random. Give it to map, not to random_map.")
    size = size.tolist() if isinstance(size, np.ndarray) else size
    height, width = size if isinstance(size, Sequence) and len(size) == 2 else (size, size)
    height, width = arguments.integer("size", height, 1), arguments.integer("size", width, 1)
    if height * width > limits.PIXELS:
        raise SpecError(f"size is {size}, over the limit of {limits.PIXELS} pixels. Lower it.")
    return height, width


def extract(
    source: Source, field: Field, box: Box | None, size: tuple[int, int] | None, flip: bool = False
) -> Array:
    """Returns the pixels in `box`, resized to `size`."""
    box = box or (0, 0, source.height, source.width)
    rows, columns = size or box[2:]
    if field.interpolation is None:
        max_shrink = min(box[2] // rows, box[3] // columns, 8)
        power_of_two = 1 << max(max_shrink.bit_length() - 1, 0)
        pixels = source.pixels("RGB", box, power_of_two, fast=size is not None)
        return resampling.quickly(pixels, rows, columns, flip)
    pixels = source.pixels(field.mode, box)
    if field.mode == "native" and source.has_alpha and pixels.dtype == np.uint8:
        return resampling.with_alpha(pixels, rows, columns, flip, field.interpolation)
    return resampling.as_pillow_does(pixels, rows, columns, flip, field.interpolation)


def _centred_box(whole: tuple[int, int], height: float, width: float) -> Box:
    rows, columns = min(max(round(height), 1), whole[0]), min(max(round(width), 1), whole[1])
    return (whole[0] - rows) // 2, (whole[1] - columns) // 2, rows, columns


def _fitted(source: Source, rows: int, columns: int, fit: str) -> tuple[int, int]:
    """Returns the size to resize to. "cover" rounds down, as torchvision's `Resize` does."""
    if fit == "stretch":
        return rows, columns
    height, width = columns * source.height / source.width, rows * source.width / source.height
    if fit != "cover":
        return max(min(rows, round(height)), 1), max(min(columns, round(width)), 1)
    rows, columns = max(rows, int(height)), max(columns, int(width))
    if rows * columns > limits.PIXELS:
        raise DataError(
            f"The image of {source.width} x {source.height} pixels would grow to {columns} x "
            f"{rows}, over the limit of {limits.PIXELS}. {REMEDY}"
        )
    return rows, columns
