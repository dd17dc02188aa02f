"""Decodes images to RGB pixels: JPEG with simplejpeg, and other formats with Pillow."""

import functools
import io
import re
import struct
from typing import Any, NamedTuple, Self

import numpy as np

from jaxfeed import extras
from jaxfeed.errors import DataError
from jaxfeed.rows.leaves import is_pillow_image
from jaxfeed.rows.spec import Array
from jaxfeed.storage import limits

# Pillow decodes each of these without running another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "PPM", "TIFF")
_PILLOW_ERRORS = (OSError, SyntaxError, ValueError, EOFError, IndexError, struct.error)
# libjpeg only warns of these errors, and fills the lost pixels with grey.
_DATA_LOST = re.compile("premature end|bad huffman|bad arithmetic|instead of RST", re.I)
# libjpeg gives this warning after it has decoded every row, if data is left. It is harmless.
_ROWS_LEFT_OVER = re.compile("extraneous bytes before marker 0xd9")
_START_OF_SCAN, _SEQUENTIAL_FRAMES = 0xDA, (0xC0, 0xC1)  # JPEG markers
_MCU_ROWS = 16  # libjpeg decodes up to this many rows together
_REMEDY = 'Replace it, or leave such rows out with on_error="skip".'


@functools.cache
def library(name: str) -> Any:
    return extras.load(name, "image", "jf.image")


class Source(NamedTuple):
    """An image whose size is known, and which may not have been decoded yet."""

    height: int
    width: int
    content: Any  # JPEG bytes for simplejpeg, a Pillow image, or an array

    @classmethod
    def of(cls, image: Any) -> Self:
        original = getattr(image, "original", None)
        if original is not None and original.mode not in ("RGB", "RGBA", "L", "LA"):
            image = original
        if isinstance(image, np.ndarray) and image.ndim > 1:
            pixels = _to_rgb(np.asarray(image))
            return cls(len(pixels), pixels.shape[1], pixels)
        if is_pillow_image(image):
            return cls(image.height, image.width, image.copy())
        if isinstance(image, np.ndarray) and image.dtype != np.uint8:
            raise TypeError(
                f"The image is an array of {image.dtype} with shape {image.shape}. Pass one image "
                "at a time: call map without batched=True, and before batch."
            )
        if not isinstance(image, bytes | bytearray | memoryview | np.ndarray):
            raise TypeError(
                f"The image is a {type(image).__name__}. Pass a file's bytes, a uint8 array or a "
                "Pillow image; for a path, pass pathlib.Path(path).read_bytes()."
            )
        data, source = bytes(image), None
        try:
            height, width, space, _ = library("simplejpeg").decode_jpeg_header(data)
            source = cls(height, width, data) if space not in ("CMYK", "YCCK") else None
        except (ValueError, LookupError):
            pass
        if source is None:
            opened = _open_with_pillow(data)
            source = cls(opened.height, opened.width, opened)
        if source.height * source.width > limits.PIXELS:
            raise _too_large_error(f"{source.width} x {source.height}")
        return source

    def pixels(self, shrink: int, bottom: int, fast: bool) -> tuple[Array, int]:
        """Decodes the image, and returns its pixels and the factor by which they were shrunk.

        Args:
            shrink: The factor wanted: 1, 2, 4 or 8. Only JPEGs are shrunk while they are decoded.
            bottom: Rows from this one on are not needed, and may be left out.
            fast: Allows the faster, less exact DCT and chroma upsampling, for pixels to be resized.
        """
        if isinstance(self.content, np.ndarray):
            return self.content, 1
        if not isinstance(self.content, bytes):
            return _decode_with_pillow(self.content), 1
        height = min(-(-(bottom + 2 * (not fast)) // _MCU_ROWS) * _MCU_ROWS, self.height)
        if height < self.height and (top := _with_height(self.content, height)):
            pixels, warning = _decode_jpeg(top, height, self.width, shrink, fast)
            if warning is None or _ROWS_LEFT_OVER.search(warning):
                return pixels, shrink
        pixels, warning = _decode_jpeg(self.content, self.height, self.width, shrink, fast)
        if warning is None:
            return pixels, shrink
        if _DATA_LOST.search(warning):
            raise _damaged_error(warning)
        # Pillow tolerates harmless flaws, such as stray bytes before a marker.
        return _decode_with_pillow(_open_with_pillow(self.content)), 1


def _decode_jpeg(
    data: bytes, height: int, width: int, shrink: int, fast: bool
) -> tuple[Array, str | None]:
    """Returns the pixels as far as they were decoded, and libjpeg's first warning, if any."""
    out = np.empty((-(-height // shrink), -(-width // shrink), 3), np.uint8)
    min_size = {"min_height": len(out), "min_width": out.shape[1]} if shrink > 1 else {}
    try:
        decoded = library("simplejpeg").decode_jpeg(
            data, fastdct=fast, fastupsample=fast, buffer=out, **min_size
        )
    except ValueError as error:
        return out, str(error)
    return out, None if decoded.shape == out.shape else "it was scaled otherwise"


def _with_height(data: bytes, height: int) -> bytes | None:
    """Lowers the height in a JPEG's header, so that decoding stops at that row.

    Returns `None` unless the JPEG is sequential.
    """
    offset = 2
    while offset + 9 < len(data) and data[offset] == 0xFF and data[offset + 1] != _START_OF_SCAN:
        if data[offset + 1] in _SEQUENTIAL_FRAMES:
            return b"".join(
                [data[: offset + 5], height.to_bytes(2), memoryview(data)[offset + 7 :]]
            )
        offset += 2 + int.from_bytes(data[offset + 2 : offset + 4])
    return None


def _open_with_pillow(data: bytes) -> Any:
    pillow = library("PIL.Image")
    try:
        return pillow.open(io.BytesIO(data), formats=_FORMATS)
    except (pillow.DecompressionBombError, pillow.DecompressionBombWarning) as error:
        raise _too_large_error(re.search(r"\d+", str(error))[0]) from None  # type: ignore[index]
    except pillow.UnidentifiedImageError:
        raise DataError(
            f"The image is no JPEG, PNG, WebP, BMP, GIF, PPM or TIFF, or is damaged: its "
            f"{len(data)} bytes start with {data[:16]!r}. {_REMEDY}"
        ) from None
    except _PILLOW_ERRORS as error:
        raise _damaged_error(error) from None


def _decode_with_pillow(opened: Any) -> Array:
    # Pillow also uses its 32-bit mode, "I", for the 16 bits of a PNG or a PGM.
    if opened.mode == "F" or (opened.mode == "I" and opened.format not in ("PNG", "PPM")):
        raise DataError(
            f"The image has signed, 32-bit or float pixels (mode {opened.mode}), whose range is "
            "not known. Open it with Pillow, and scale it to uint8 yourself."
        )
    try:
        if opened.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
            return _to_rgb((np.asarray(opened) >> 8).astype(np.uint8))
        opened.load()
        opened.info.pop("transparency", None)
        return np.array(opened if opened.mode == "RGB" else opened.convert("RGB"))
    except _PILLOW_ERRORS as error:
        raise _damaged_error(error) from None


def _to_rgb(pixels: Array) -> Array:
    channels = pixels[..., None] if pixels.ndim == 2 else pixels
    if pixels.dtype != np.uint8 or channels.ndim != 3 or channels.shape[2] > 4 or not pixels.size:
        raise DataError(
            f"The image is {pixels.dtype} of shape {pixels.shape}. Pass uint8 pixels of shape "
            "(height, width) or (height, width, channels), and convert to floats afterwards."
        )
    return channels[..., :3] if channels.shape[2] > 2 else channels[..., :1].repeat(3, axis=2)


def _damaged_error(error: Exception | str) -> DataError:
    return DataError(f"The image is cut short or damaged ({error}). {_REMEDY}")


def _too_large_error(size: str) -> DataError:
    return DataError(f"The image has {size} pixels, over the limit of {limits.PIXELS}. {_REMEDY}")
