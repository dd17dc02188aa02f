"""Arrays that remember something of the value that they were made from."""

import contextvars
import copy
import reprlib
import sys
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

GUARDED_KINDS = "iubO"  # of dtypes: integers, truths and strings
PALETTE_MODES = ("P", "PA")
_OTHER_COLOURS = ("CMYK", "YCbCr", "LAB", "HSV")

# The fields of the batch that a function is working on, which `jf.image` must not take for clips.
WHOLE_BATCH = contextvars.ContextVar[Sequence[Any]]("WHOLE_BATCH", default=())


def is_pillow_image(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ()))


def pixels_of(image: Any) -> Any:
    """Returns a Pillow image's pixels, as RGB if its own channels would be mistaken for those."""
    is_rgb_like = image.mode not in (*PALETTE_MODES, *_OTHER_COLOURS)
    return np.array(
        image if is_rgb_like else image.convert("RGBA" if image.mode == "PA" else "RGB")
    )


class ImageArray(np.ndarray[Any, Any]):
    """The pixels of a Pillow image, with that image, which the next function gets.

    A copy keeps its `original`. An array that is computed from it has none.
    """

    original: Any = None

    @classmethod
    def of(cls, image: Any) -> Self:
        return _with_original(pixels_of(image), copy.deepcopy(image))  # type: ignore[no-any-return]

    def copy(self, order: Any = "C") -> Any:
        return _with_original(np.array(self, order=order), self.original)

    def __deepcopy__(self, memo: Any) -> Any:
        return self.copy()

    def __reduce__(self) -> Any:
        return _with_original, (np.asarray(self), self.original)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array.view(np.ndarray)


def _with_original(pixels: Any, image: Any) -> Any:
    pixels = pixels.view(ImageArray)
    pixels.original = image
    return pixels


def guarded(value: Any) -> Any:
    """Returns vectors of integers, truths or strings as `GuardedArray`s, and the rest as is."""
    is_vector = type(value) is np.ndarray and value.ndim == 1 and value.dtype.kind in GUARDED_KINDS
    return value.view(GuardedArray) if is_vector else value


class GuardedArray(np.ndarray[Any, Any]):
    """A vector that refuses `ids + [eos]`, which NumPy would take for adding `eos` to every id."""

    def _check(self, other: Any) -> None:
        is_guarded = self.ndim == 1 and self.dtype.kind in GUARDED_KINDS
        is_unlike = type(other) is GuardedArray and other.ndim == 1 and other.shape != self.shape
        if is_guarded and (isinstance(other, list) or is_unlike):
            raise TypeError(
                f"This value is an array, so + would add {reprlib.repr(other)} to its entries, and "
                "not join the two. To join them, use np.concatenate([x, y]), or list(x) + list(y). "
                "To add them, use np.add(x, y)."
            )

    def __add__(self, other: Any) -> Any:
        self._check(other)
        return super().__add__(other)

    def __radd__(self, other: Any) -> Any:
        self._check(other)
        return super().__radd__(other)

    def __iadd__(self, other: Any) -> Any:
        self._check(other)
        return super().__iadd__(other)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        if return_scalar:
            return array[()]
        return array if array is self else guarded(array.view(np.ndarray))

    def __reduce__(self) -> Any:
        return np.asarray(self).__reduce__()

    def __repr__(self) -> str:
        return repr(np.asarray(self))
