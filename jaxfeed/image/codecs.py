"""Turns encoded images into RGB pixels: JPEG through simplejpeg, and the rest through Pillow."""

from __future__ import annotations

import functools
import io
import re
import struct
from typing import Any, NamedTuple

import numpy as np

from jaxfeed import extras
from jaxfeed.errors import DataError
from jaxfeed.rows.spec import Array
from jaxfeed.storage import limits

_FORMATS = (
    "JPEG",
    "PNG",
    "WEBP",
    "BMP",
    "GIF",
    "PPM",
    "TIFF",
)  # none of which runs another program
# libjpeg only warns of these, and then fills in grey.
_LOSS = re.compile("premature end|bad huffman|bad arithmetic|instead of RST", re.I)
# If this is its first complaint, it has decoded every row and then passed over the rest unharmed.
_ROWS_LEFT_OVER = re.compile("extraneous bytes before marker 0xd9")
_START_OF_SCAN, _SEQUENTIAL_FRAMES = 0xDA, (0xC0, 0xC1)
_BAND = 16  # rows that are decoded together


@functools.cache
def library(name: str) -> Any:
    return extras.load(name, "image", "jf.image")


class Source(NamedTuple):
    """An image whose size is known, and which may not have been decoded yet."""

    height: int
    width: int
    content: Any  # JPEG bytes for simplejpeg, a Pillow image, or an array

    @classmethod
    def of(cls, image: Any) -> Source:
        if isinstance(image, np.ndarray) and image.ndim > 1:
            pixels = _rgb(image)
            return cls(len(pixels), pixels.shape[1], pixels)
        if not isinstance(image, bytes | bytearray | memoryview | np.ndarray):
            raise TypeError(
                f"The image is a {type(image).__name__}. Pass a file's bytes or a uint8 array; for "
                "a path, pass pathlib.Path(path).read_bytes()."
            )
        data, source = bytes(image), None
        try:
            height, width, space, _ = library("simplejpeg").decode_jpeg_header(data)
            source = cls(height, width, data) if space not in ("CMYK", "YCCK") else None
        except (ValueError, LookupError):
            pass
        if source is None:
            opened = _open(data)
            source = cls(opened.height, opened.width, opened)
        if source.height * source.width > limits.PIXELS:
            raise _too_large(f"{source.width} x {source.height}")
        return source

    def pixels(self, shrink: int, bottom: int, rough: bool) -> tuple[Array, int]:
        """Returns the pixels, and how many times smaller they are: 1, or `shrink` (2, 4 or 8).

        Args:
            bottom: The rows from this one on may be left out.
            rough: They will be resized, so a JPEG may take the fast DCT, and repeat its colour.
        """
        if isinstance(self.content, np.ndarray):
            return self.content, 1
        if not isinstance(self.content, bytes):
            return _loaded(self.content), 1
        height = min(-(-(bottom + 2 * (not rough)) // _BAND) * _BAND, self.height)
        if height < self.height and (top := _shortened(self.content, height)):
            pixels, warning = _jpeg(top, height, self.width, shrink, rough)
            if warning is None or _ROWS_LEFT_OVER.search(warning):
                return pixels, shrink
        pixels, warning = _jpeg(self.content, self.height, self.width, shrink, rough)
        if warning is None:
            return pixels, shrink
        if _LOSS.search(warning):
            raise _broken(warning)
        return _loaded(_open(self.content)), 1  # a blemish, such as stray bytes before a marker


def _jpeg(
    data: bytes, height: int, width: int, shrink: int, rough: bool
) -> tuple[Array, str | None]:
    """Returns the pixels as far as they were decoded, and libjpeg's first complaint."""
    out = np.empty((-(-height // shrink), -(-width // shrink), 3), np.uint8)
    least = {"min_height": len(out), "min_width": out.shape[1]} if shrink > 1 else {}
    try:
        found = library("simplejpeg").decode_jpeg(
            data, fastdct=rough, fastupsample=rough, buffer=out, **least
        )
    except ValueError as error:
        return out, str(error)
    return out, None if found.shape == out.shape else "it was scaled otherwise"


def _shortened(data: bytes, height: int) -> bytes | None:
    """Returns a sequential JPEG with a lower height in its header, so that decoding stops there."""
    at = 2
    while at + 9 < len(data) and data[at] == 0xFF and data[at + 1] != _START_OF_SCAN:
        if data[at + 1] in _SEQUENTIAL_FRAMES:
            return b"".join([data[: at + 5], height.to_bytes(2), memoryview(data)[at + 7 :]])
        at += 2 + int.from_bytes(data[at + 2 : at + 4])
    return None


def _open(data: bytes) -> Any:
    pillow = library("PIL.Image")
    try:
        return pillow.open(io.BytesIO(data), formats=_FORMATS)
    except (pillow.DecompressionBombError, pillow.DecompressionBombWarning) as error:
        raise _too_large(re.search(r"\d+", str(error))[0]) from None  # type: ignore[index]
    except pillow.UnidentifiedImageError:
        raise DataError(
            f"The image is no JPEG, PNG, WebP, BMP, GIF, PPM or TIFF, or is damaged: its "
            f"{len(data)} bytes start with {data[:16]!r}. {_CURE}"
        ) from None
    except _DAMAGE as error:
        raise _broken(error) from None


def _loaded(opened: Any) -> Array:
    try:
        if opened.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
            return _rgb((np.asarray(opened) >> 8).astype(np.uint8))
        opened.load()
        opened.info.pop("transparency", None)
        return np.array(opened if opened.mode == "RGB" else opened.convert("RGB"))
    except _DAMAGE as error:
        raise _broken(error) from None


def _rgb(pixels: Array) -> Array:
    channels = pixels[..., None] if pixels.ndim == 2 else pixels
    if pixels.dtype != np.uint8 or channels.ndim != 3 or channels.shape[2] > 4 or not pixels.size:
        raise DataError(
            f"The image is {pixels.dtype} of shape {pixels.shape}. Pass uint8 pixels of shape "
            "(height, width) or (height, width, channels), and convert to floats afterwards."
        )
    return channels[..., :3] if channels.shape[2] > 2 else channels[..., :1].repeat(3, axis=2)


_DAMAGE = (OSError, SyntaxError, ValueError, EOFError, IndexError, struct.error)
_CURE = 'Replace it, or leave such rows out with on_error="skip".'


def _broken(error: Exception | str) -> DataError:
    return DataError(f"The image is cut short or damaged ({error}). {_CURE}")


def _too_large(size: str) -> DataError:
    return DataError(f"The image has {size} pixels, over the limit of {limits.PIXELS}. {_CURE}")
