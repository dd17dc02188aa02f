"""Decodes a JPEG with simplejpeg, no further down than a box needs."""

import re

import numpy as np

from jaxfeed.image.libraries import library
from jaxfeed.rows.spec import Array

_START_OF_SCAN, _SEQUENTIAL_FRAMES, _APP_1 = 0xDA, (0xC0, 0xC1), 0xE1  # markers
_MCU_ROWS = 16  # libjpeg decodes up to this many rows together
# libjpeg only warns of these errors, and fills the lost pixels with grey.
DATA_LOST = re.compile("premature end|bad huffman|bad arithmetic|instead of RST", re.I)
# libjpeg gives this warning after it has decoded every row, if data is left. It is harmless.
_ROWS_LEFT_OVER = "extraneous bytes before marker 0xd9"


class Jpeg:
    """A file whose header simplejpeg has read.

    Attributes:
        exif: Its EXIF segment, if it has one.
    """

    __slots__ = ("_height_at", "data", "exif", "height", "space", "width")

    def __init__(self, data: bytes) -> None:
        """Raises `ValueError` or `LookupError` if simplejpeg cannot read the header."""
        self.height, self.width, self.space, _ = library("simplejpeg").decode_jpeg_header(data)
        self.data, self.exif, self._height_at = data, b"", 0
        at, last = 2, len(data) - 9
        while at < last and data[at] == 0xFF and (marker := data[at + 1]) != _START_OF_SCAN:
            end = at + 1 if marker == 0xFF else at + 2 + (data[at + 2] << 8 | data[at + 3])
            if marker in _SEQUENTIAL_FRAMES:
                self._height_at = self._height_at or at + 5
            elif marker == _APP_1 and data.startswith(b"Exif\0\0", at + 4):
                self.exif = self.exif or data[at + 4 : end]
            at = end

    def decode(self, bottom: int, shrink: int, fast: bool) -> tuple[Array, str | None]:
        """Returns RGB pixels down to the row `bottom` at least, and libjpeg's warning, if any."""
        bottom += 2 * (not fast)  # exact upsampling looks at the rows below
        if (at := self._height_at) and (height := bottom + -bottom % _MCU_ROWS) < self.height:
            # A sequential JPEG is decoded only as far as the height in its header.
            upper = np.frombuffer(self.data, np.uint8).copy().data  # NumPy copies without the GIL
            upper[at : at + 2] = height.to_bytes(2)
            pixels, warning = self._decode(upper, height, shrink, fast)
            if warning is None or _ROWS_LEFT_OVER in warning:
                return pixels, None
        return self._decode(self.data, self.height, shrink, fast)

    def _decode(
        self, data: bytes | memoryview, height: int, shrink: int, fast: bool
    ) -> tuple[Array, str | None]:
        shape = -(-height // shrink), -(-self.width // shrink), 3
        out, (rows, columns) = np.empty(shape, np.uint8), shape[:2] if shrink > 1 else (0, 0)
        try:
            decoded = library("simplejpeg").decode_jpeg(
                data,
                fastdct=fast,
                fastupsample=fast,
                min_height=rows,
                min_width=columns,
                buffer=out,
            )
        except ValueError as error:
            return out, str(error)
        return out, None if decoded.shape == shape else "it was scaled otherwise"
