"""The functions of `jf.image` that change colours and geometry at random."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxfeed import arguments
from jaxfeed.errors import DataError, SpecError
from jaxfeed.image import colors
from jaxfeed.image.codecs import Source
from jaxfeed.image.fields import IMAGE, Field, Fields, Fills, Image, Images, Modes, check_names
from jaxfeed.image.libraries import library
from jaxfeed.image.resampling import rounded
from jaxfeed.image.transforms import extract
from jaxfeed.rows.spec import Array
from jaxfeed.storage.references import Root

_MAX_MAGNITUDE = 30
_WARPS = ("shear_x", "shear_y", "translate_x", "translate_y", "rotate")
# Each takes a strength from -1 to 1.
_RECOLOURINGS: dict[str, Callable[[Array, float], Array]] = {
    "identity": lambda pixels, strength: pixels,
    "brightness": lambda pixels, strength: colors.brightness(pixels, 1 + 0.9 * strength),
    "color": lambda pixels, strength: colors.saturation(pixels, 1 + 0.9 * strength),
    "contrast": lambda pixels, strength: colors.contrast(pixels, 1 + 0.9 * strength),
    "sharpness": lambda pixels, strength: colors.sharpness(pixels, 1 + 0.9 * strength),
    "posterize": lambda pixels, strength: colors.posterize(pixels, 8 - round(4 * abs(strength))),
    "solarize": lambda pixels, strength: colors.solarize(pixels, 255 * (1 - abs(strength))),
    "autocontrast": lambda pixels, strength: colors.autocontrast(pixels),
    "equalize": lambda pixels, strength: colors.equalize(pixels),
}
_OPERATIONS = (*_WARPS, *_RECOLOURINGS)  # a draw picks by place, so never change this order
_FLAGS = {
    "area": "INTER_LINEAR",
    "bilinear": "INTER_LINEAR",
    "bicubic": "INTER_CUBIC",
    "lanczos": "INTER_LANCZOS4",
}


def color_jitter(
    image: Image,
    rng: np.random.Generator,
    brightness: float = 0.4,
    contrast: float = 0.4,
    saturation: float = 0.4,
    hue: float = 0.0,
    *,
    field: Fields = IMAGE,
    interpolation: str | None = None,
    mode: Modes = None,
    exif: bool = True,
    root: Root = None,
) -> Any:
    """Changes brightness, contrast, saturation and hue by random amounts, in a random order.

    All fields and frames get the same amounts. Masks and depth maps are only decoded.

    Args:
        brightness: The factor is drawn from `[max(0, 1 - brightness), 1 + brightness]`.
        contrast: The same, for contrast.
        saturation: The same, for saturation.
        hue: The hue turns by up to this fraction of the circle, either way. At most 0.5.
    """
    spreads = {"brightness": brightness, "contrast": contrast, "saturation": saturation, "hue": hue}
    for name, spread in spreads.items():
        _check_range(name, spread, 0.5 if name == "hue" else math.inf)
    images = Images.of(image, field, interpolation, mode, exif, root)
    draws = images.draws(rng, 8)
    steps = []
    for (name, spread), draw, turn in zip(spreads.items(), draws[:4], draws[4:], strict=True):
        low, high = (-spread, spread) if name == "hue" else (max(0, 1 - spread), 1 + spread)
        steps += [(turn, name, low + draw * (high - low))] if spread else []

    def apply(source: Source, own: Field) -> Array:
        pixels = extract(source, own, None, None)
        for _, name, amount in sorted(steps):
            pixels = _recoloured(pixels, images, own, getattr(colors, name), amount)
        return pixels

    return images.map(apply)


def rand_augment(
    image: Image,
    rng: np.random.Generator,
    num_ops: int = 2,
    magnitude: float = 9,
    *,
    fill: Fills = 0,
    field: Fields = IMAGE,
    interpolation: str | None = None,
    mode: Modes = None,
    exif: bool = True,
    root: Root = None,
) -> Any:
    """Applies RandAugment, with the 14 operations and the magnitudes of torchvision's.

    All fields and frames get the same operations. Masks and depth maps move with the image, and
    keep their values.

    Args:
        num_ops: How many operations to draw, with replacement.
        magnitude: Their strength, from 0 to 30.
        fill: What to put where a shear, shift or rotation leaves no pixel: a number, one for each
            channel, or `{name: fill}`.
        interpolation: For shears and rotations. The default is `"bilinear"`.
    """
    _check_range("magnitude", magnitude, _MAX_MAGNITUDE)
    images = Images.of(image, field, interpolation, mode, exif, root)
    draws = images.draws(rng, (arguments.integer("num_ops", num_ops, 0), 2))
    check_names("fill", fill, [own.name for own in images.fields])
    size = images.size()

    def apply(source: Source, own: Field) -> Array:
        pixels = extract(source, own, None, None)
        own_fill = own.fill(fill, pixels)
        for which, sign in draws:
            name = _OPERATIONS[int(which * len(_OPERATIONS))]
            strength = math.copysign(magnitude / _MAX_MAGNITUDE, sign - 0.5)
            if name in _WARPS:
                pixels = _warped(pixels, _matrix(name, strength, *size), own, own_fill)
            else:
                pixels = _recoloured(pixels, images, own, _RECOLOURINGS[name], strength)
        return pixels

    return images.map(apply)


def _check_range(name: str, value: Any, highest: float) -> None:
    if not (isinstance(value, numbers.Real) and 0 <= float(value) <= highest and value < math.inf):
        bounds = f"from 0 to {highest}" if highest < math.inf else "of at least 0"
        raise SpecError(f"{name} is {value!r}. Give a number {bounds}.")


def _recoloured(
    pixels: Array,
    images: Images,
    field: Field,
    change: Callable[[Array, float], Array],
    amount: float,
) -> Array:
    """Changes a picture's colours, and leaves its alpha, masks and depth maps as they are."""
    is_picture = pixels.dtype == np.uint8 and pixels.shape[2] <= 4
    if field.mode == "native" and (field.interpolation == "nearest" or not is_picture):
        if is_picture or len(images.fields) > 1 or field.interpolation == "nearest":
            return pixels
        raise DataError(
            f"The image has {pixels.shape[2]} channel(s) of {pixels.dtype}, but only uint8 colours "
            "can be augmented. Convert to floats afterwards."
        )
    if pixels.shape[2] in (1, 3):
        return change(pixels, amount)
    return np.concatenate([change(pixels[..., :-1].copy(), amount), pixels[..., -1:]], 2)


def _matrix(name: str, strength: float, height: int, width: int) -> Array:
    """Returns the affine map from the column and row of an output pixel to those of its input."""
    matrix = np.eye(2, 3)
    if name == "rotate":
        angle, centre = math.radians(30 * strength), np.array([width - 1, height - 1]) / 2
        matrix[:, :2] = [[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]]
        matrix[:, 2] = centre - matrix[:, :2] @ centre
        return matrix
    axis = int(name.endswith("y"))
    if name.startswith("shear"):  # about the corner, which is half a pixel from the first centre
        matrix[axis, 1 - axis], matrix[axis, 2] = 0.3 * strength, 0.15 * strength
    else:
        matrix[axis, 2] = -int(150 / 331 * (width, height)[axis] * strength)
    return matrix


def _warped(pixels: Array, matrix: Array, field: Field, fill: Array) -> Array:
    cv2, (height, width, channels) = library("cv2"), pixels.shape
    if field.interpolation == "nearest":  # by index, which keeps the values of any dtype
        places = np.arange(height * width, dtype=np.int32).reshape(height, width)
        places = cv2.warpAffine(
            places.view(np.uint8).reshape(height, width, 4),
            matrix,
            (width, height),
            flags=cv2.WARP_INVERSE_MAP | cv2.INTER_NEAREST,
            borderValue=(255,) * 4,  # -1
        )
        choices = np.concatenate([pixels.reshape(-1, channels), fill[None]])
        return np.asarray(choices.take(places.view(np.int32)[..., 0], 0))
    flags = cv2.WARP_INVERSE_MAP | getattr(cv2, _FLAGS[field.interpolation or "bilinear"])

    def warp(values: Array, border: Array) -> Array:
        return np.atleast_3d(
            cv2.warpAffine(
                values, matrix, (width, height), flags=flags, borderValue=border.tolist()
            )
        )

    if pixels.dtype == np.uint8 and channels <= 4:
        return warp(pixels, fill)
    planes = [warp(pixels[..., n].astype(float), fill[n : n + 1]) for n in range(channels)]
    return rounded(np.concatenate(planes, 2), pixels).astype(pixels.dtype)
