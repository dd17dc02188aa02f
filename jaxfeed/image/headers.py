"""Reads what image files say of themselves, where Pillow or libjpeg would pass over it."""

import math
import re
from typing import Any

from jaxfeed.errors import DataError

REMEDY = 'Replace it, or leave such rows out with on_error="skip".'
_BITS, _COLOURS, _DESCRIPTION, _SAMPLES, _PLANAR, _SIGNED = 258, 262, 270, 277, 284, 339  # TIFF's
_TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_USE_TIFFFILE = "Read it in a map, with tifffile.imread(io.BytesIO(data))."
_OTHER_FORMATS = {  # by an offset and the bytes there
    **dict.fromkeys([(4, b"ftyphei"), (4, b"ftyphev"), (4, b"ftypmif1")], "HEIC"),
    **dict.fromkeys([(0, b"\xff\x0a"), (4, b"JXL ")], "JPEG XL"),
    **dict.fromkeys([(0, b"\xff\x4f\xff\x51"), (4, b"jP  ")], "JPEG 2000"),
    (0, b"v/1\x01"): "OpenEXR",
    (0, b"8BPS"): "Photoshop",
    (0, b"\0\0\1\0"): "ICO",
    (128, b"DICM"): "DICOM",
}


def check_tiff(opened: Any, keeps_bands: bool) -> None:
    """Refuses a TIFF of which Pillow would give only a part, or wrong values."""
    tags, size = opened.tag_v2, opened.size
    bands, bits, problem = tags.get(_SAMPLES, 1), max(tags.get(_BITS, (1,))), None
    if (kind := (max(tags.get(_SIGNED, (1,))), bits)) in ((2, 8), (1, 32)):
        problem = f"holds {'int8' if kind == (2, 8) else 'uint32'}"
    elif bits > 8 and tags.get(_COLOURS) == 0:
        problem = "has over 8 bits, with 0 for white"
    elif re.match(r"(?s)ImageJ=.*\nimages=(?!1\n)", str(tags.get(_DESCRIPTION))):
        problem = "has several pages"
    elif bands > 1 and tags.get(_PLANAR) == 2 and bits > 8:
        problem = f"stores its {bands} bands as planes of over 8 bits"
    elif keeps_bands and (bands > len(opened.mode) or opened.mode == "RGBX"):
        problem = f"has {bands} bands, of which only the colours could be read"
    elif opened.is_animated:
        opened.seek(1)  # a much smaller second page is a preview
        problem = "has several pages" if 2 * math.prod(opened.size) > math.prod(size) else None
        opened.seek(0)
    if problem:
        raise DataError(f"The image is a TIFF that {problem}. {_USE_TIFFFILE}")


def check_still(opened: Any) -> None:
    if opened.is_animated:
        raise DataError(
            f'The image is an animated {opened.format}, and mode="native" would give one '
            'frame. For the first, pass mode="RGB"; for all those of a GIF, use jf.video.decode.'
        )


def unreadable(data: bytes) -> DataError:
    """Says why Pillow does not know a file."""
    if data.startswith(_TIFF):
        return DataError(
            "The image is a TIFF that is damaged, or has more bands or other samples than a photo "
            f"has. {_USE_TIFFFILE} If that fails too: {REMEDY}"
        )
    for (at, magic), name in _OTHER_FORMATS.items():
        if data.startswith(magic, at):
            return DataError(
                f"The image is in the format {name}, which jf.image does not read. Decode it in a "
                'map, or leave such rows out with on_error="skip".'
            )
    return DataError(
        "The image is no JPEG, PNG, WebP, AVIF, BMP, GIF, PPM or TIFF, or is damaged: its "
        f"{len(data)} bytes start with {data[:16]!r}. {REMEDY}"
    )
