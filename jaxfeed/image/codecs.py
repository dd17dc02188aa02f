"""Decodes images: JPEG with simplejpeg, and other formats with Pillow."""

import io
import re
import struct
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from jaxfeed import errors
from jaxfeed.errors import DataError
from jaxfeed.image import headers
from jaxfeed.image.headers import REMEDY
from jaxfeed.image.jpeg import DATA_LOST, Jpeg
from jaxfeed.image.libraries import library
from jaxfeed.rows.marked_arrays import is_pillow_image
from jaxfeed.rows.spec import Array
from jaxfeed.storage import limits

Box: TypeAlias = tuple[int, int, int, int]  # top, left, height, width

# Pillow decodes each of these without running another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "PPM", "TIFF", "AVIF")
_PILLOW_ERRORS = (
    OSError,
    SyntaxError,
    ValueError,
    EOFError,
    IndexError,
    RuntimeError,
    struct.error,
)
_ANIMATED = ("GIF", "PNG", "WEBP", "AVIF")
_ORIENTATION = 0x0112  # the EXIF tag
_UPSIDE_DOWN, _MIRRORED = (3, 4, 7, 8), (2, 3, 6, 7)  # its values, of which 5 to 8 first transpose


class Source(NamedTuple):
    """An image whose size is known, and which may not have been decoded yet."""

    height: int
    width: int
    content: Any  # a `Jpeg`, a Pillow image, or an array
    data: bytes | None = None  # the file, if there is one
    orientation: int = 1  # EXIF's. The height and width are those after turning.

    @classmethod
    def of(cls, image: Any, exif: bool = False) -> Self:
        source = cls._of_file(image) if type(image) is bytes else cls._stored(image)
        if exif and (orientation := _orientation(source)) > 1:
            height, width = source[1::-1] if orientation > 4 else source[:2]
            return source._replace(height=height, width=width, orientation=orientation)
        return source

    @classmethod
    def _stored(cls, image: Any) -> Self:
        if isinstance(image, np.ndarray) and image.ndim > 1 and image.dtype != object:
            if image.ndim > 3 or not image.size or image.dtype.kind not in "biuf":
                raise _bad_array_error(image)
            return cls(len(image), image.shape[1], np.atleast_3d(np.asarray(image)))
        if is_pillow_image(image):
            return cls(image.height, image.width, image.copy())
        if isinstance(image, np.ndarray) and image.dtype != np.uint8:
            raise TypeError(
                f"The image is an array of {image.dtype} with shape {image.shape}. Pass one image "
                "at a time: call map without batched=True, and before batch. For the frames of a "
                "clip, pass a list, or the dict row that holds them along one axis."
            )
        if not isinstance(image, bytes | bytearray | memoryview | np.ndarray):
            raise TypeError(
                f"The image is a {type(image).__name__}. Pass a file's bytes, a uint8 array or a "
                "Pillow image; for a path, pass root=."
            )
        return cls._of_file(bytes(image))

    @classmethod
    def _of_file(cls, data: bytes) -> Self:
        try:
            opened: Any = Jpeg(data)
        except (ValueError, LookupError):
            opened = None
        if opened is None or opened.space in ("CMYK", "YCCK"):
            opened = _open_with_pillow(data)
        if opened.height * opened.width > limits.PIXELS:
            raise _too_large_error(f"{opened.width} x {opened.height}")
        return cls(opened.height, opened.width, opened, data)

    @property
    def is_deep(self) -> bool:
        """Whether it holds anything but 8-bit channels, as a depth map does."""
        if isinstance(self.content, np.ndarray):
            return bool(self.content.dtype != np.uint8)
        return self._pillow_mode[:1] in ("I", "F") or self._has_deep_colour

    @property
    def has_labels(self) -> bool:
        """Whether its own values are a palette's indices or booleans, which cannot be averaged."""
        if isinstance(self.content, np.ndarray):
            return bool(self.content.dtype == bool)
        return self._pillow_mode in ("1", "P", "PA")

    @property
    def has_alpha(self) -> bool:
        return self._pillow_mode in ("RGBA", "LA")

    @property
    def _pillow_mode(self) -> str:
        return getattr(self.content, "mode", "")

    @property
    def _has_deep_colour(self) -> bool:
        """Whether it has 16 bits in each of several channels, of which Pillow keeps only 8."""
        if self.data is None or self._pillow_mode not in ("RGB", "RGBA"):
            return False
        if self.content.format == "PNG":
            return self.data[24] == 16
        if self.content.format == "TIFF":
            return 16 in self.content.tag_v2.get(258, ())  # BitsPerSample
        tiles = _open_with_pillow(self.data).tile if self.content.format == "PPM" else ()
        return any(tile[0] != "raw" and tile[3][-1] > 255 for tile in tiles)

    def pixels(self, mode: str, box: Box, shrink: int = 1, fast: bool = False) -> Array:
        """Decodes the pixels in `box`.

        Args:
            mode: "RGB", "L" or "native". The pixels have an axis of channels in each.
            shrink: A factor by which they may be shrunk: 1, 2, 4 or 8. Only JPEGs are.
            fast: Allows the faster, less exact DCT and chroma upsampling, for pixels to be resized.
        """
        if self.orientation > 1:
            height, width = self[1::-1] if self.orientation > 4 else self[:2]
            stored = self._replace(height=height, width=width, orientation=1)
            pixels = stored.pixels(mode, _stored_box(box, self), shrink, fast)
            return _upright(pixels, self.orientation)
        if self.data and getattr(self.content, "format", None) == "TIFF":
            self._check_tiff(mode == "native")
        elif mode == "native" and self.data and getattr(self.content, "format", "") in _ANIMATED:
            headers.check_still(self.content)
        if mode == "native" and type(self.content) is not Jpeg:
            return _within(self._native(), box)
        pixels = self._rgb(box, shrink, fast)
        if mode == "L":
            pixels = np.array(library("PIL.Image").fromarray(pixels).convert("L"))[..., None]
        elif mode == "native" and self.content.space == "Gray":
            pixels = pixels[..., :1].copy()
        return pixels

    def _check_tiff(self, keeps_bands: bool) -> None:
        try:
            headers.check_tiff(_open_with_pillow(self.data or b""), keeps_bands)
        except DataError:
            raise
        except (*_PILLOW_ERRORS, LookupError, TypeError) as error:
            raise _damaged_error(error) from None

    def _native(self) -> Array:
        if isinstance(self.content, np.ndarray):
            return self.content
        try:
            pixels = np.atleast_3d(np.array(self.content))
        except _PILLOW_ERRORS as error:
            raise _damaged_error(error) from None
        if self._has_deep_colour:  # Pillow has found it sound, so OpenCV will print nothing
            return _decode_deep_colour(self.data or b"", pixels.shape[2])
        if self._pillow_mode == "I" and self.content.format in ("PNG", "PPM"):
            return pixels.astype(np.uint16)
        if pixels.dtype == bool:  # Pillow's are bytes of 255
            return pixels.view(np.uint8) > 0
        return pixels.astype(pixels.dtype.newbyteorder("="), copy=False)

    def _rgb(self, box: Box, shrink: int, fast: bool) -> Array:
        if type(content := self.content) is Jpeg:
            pixels, warning = content.decode(box[0] + box[2], shrink, fast)
            if warning is None:
                return _within(pixels, box, shrink)
            if DATA_LOST.search(warning):
                raise _damaged_error(warning)
            # Pillow tolerates harmless flaws, such as stray bytes before a marker.
            content = _open_with_pillow(content.data)
        is_array = isinstance(content, np.ndarray)
        return _within(_to_rgb(content) if is_array else _decode_with_pillow(content), box)


def _within(pixels: Array, box: Box, shrink: int = 1) -> Array:
    top, left, height, width = box
    rows = slice(top // shrink, -(-(top + height) // shrink))
    return pixels[rows, left // shrink : -(-(left + width) // shrink)]


def _orientation(source: Source) -> int:
    """Returns the EXIF orientation that is still to be applied. A damaged tag counts as none."""
    opened, data = source.content, source.data
    try:
        if type(opened) is Jpeg:
            if not opened.exif:
                return 1
            (tags := library("PIL.Image").Exif()).load(opened.exif)
        elif isinstance(opened, np.ndarray) or opened.format == "TIFF":  # Pillow turns a TIFF
            return 1
        elif data and opened.format == "PNG":  # to find tags that follow the pixels, it decodes
            if b"eXIf" not in data and b"Raw profile type exif" not in data:
                return 1
            tags = _open_with_pillow(data).getexif()
        else:
            tags = opened.getexif()
        orientation = tags.get(_ORIENTATION)
    except _PILLOW_ERRORS:
        return 1
    return int(orientation) if orientation in range(1, 9) else 1


def _stored_box(box: Box, source: Source) -> Box:
    """Returns where a box of the upright image lies in the file."""
    top, left, height, width = box
    top = source.height - top - height if source.orientation in _UPSIDE_DOWN else top
    left = source.width - left - width if source.orientation in _MIRRORED else left
    return (left, top, width, height) if source.orientation > 4 else (top, left, height, width)


def _upright(pixels: Array, orientation: int) -> Array:
    turned = pixels.swapaxes(0, 1) if orientation > 4 else pixels
    down, across = orientation in _UPSIDE_DOWN, orientation in _MIRRORED
    return np.ascontiguousarray(turned[:: -1 if down else 1, :: -1 if across else 1])


def _decode_deep_colour(data: bytes, channels: int) -> Array:
    cv2 = library("cv2")
    pixels: Array | None = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise _damaged_error("OpenCV cannot read its 16-bit channels")
    is_grey = data.startswith(b"\x89PNG") and data[25] == 4  # with alpha
    return pixels.take([0, 3] if is_grey else [2, 1, 0, 3][:channels], 2)


def _open_with_pillow(data: bytes) -> Any:
    pillow = library("PIL.Image")
    try:
        return pillow.open(io.BytesIO(data), formats=_FORMATS)
    except (pillow.DecompressionBombError, pillow.DecompressionBombWarning) as error:
        raise _too_large_error(re.search(r"\d+", str(error))[0]) from None  # type: ignore[index]
    except pillow.UnidentifiedImageError:
        raise headers.unreadable(data) from None
    except _PILLOW_ERRORS as error:
        raise _damaged_error(error) from None


def _decode_with_pillow(opened: Any) -> Array:
    # Pillow also uses its 32-bit mode, "I", for the 16 bits of a PNG or a PGM.
    if opened.mode == "F" or (opened.mode == "I" and opened.format not in ("PNG", "PPM")):
        raise DataError(
            f"The image has signed, 32-bit or float pixels (mode {opened.mode}), whose range is "
            'not known. Pass mode="native" to keep them as they are.'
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
    channels = np.atleast_3d(pixels)
    if pixels.dtype != np.uint8 or channels.shape[2] > 4:
        raise _bad_array_error(pixels)
    return channels[..., :3] if channels.shape[2] > 2 else channels[..., :1].repeat(3, axis=2)


def _bad_array_error(pixels: Array) -> DataError:
    return DataError(
        f"The image is {pixels.dtype} of shape {pixels.shape}. Pass uint8 pixels of shape (height, "
        'width) or (height, width, channels); for other numbers or channels, pass mode="native".'
    )


def _damaged_error(error: Exception | str) -> DataError:
    errors.raise_if_out_of_memory(error)
    return DataError(f"The image is cut short or damaged ({error}). {REMEDY}")


def _too_large_error(size: str) -> DataError:
    return DataError(f"The image has {size} pixels, over the limit of {limits.PIXELS}. {REMEDY}")
