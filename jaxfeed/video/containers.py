"""Reads the size that a video file gives itself. FFmpeg takes a cut file for a shorter video."""

_MATROSKA, _SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"
_MP4_BOXES = (b"ftyp", b"moov", b"mdat", b"moof", b"free", b"wide", b"skip", b"sidx", b"uuid")


def stated_size(data: bytes) -> int:
    """Returns the fewest bytes that an MP4, Matroska or AVI file should have, and 0 for others."""
    if data.startswith(b"RIFF") and data[4:8] != b"\xff" * 4:
        return 8 + int.from_bytes(data[4:8], "little")
    if data.startswith(_MATROSKA):
        at = _end_of_element(data, 4)
        return _end_of_element(data, at + 4) if data[at : at + 4] == _SEGMENT else 0
    at = 0
    while data[at + 4 : at + 8] in _MP4_BOXES:
        size = int.from_bytes(data[at : at + 4])
        size = int.from_bytes(data[at + 8 : at + 16]) if size == 1 else size
        if size < 8:  # the box runs to the end of the file
            break
        at += size
    return at


def _end_of_element(data: bytes, at: int) -> int:
    """Returns where the Matroska element whose size is at `at` ends, or 0 if it does not say."""
    width = 9 - int.from_bytes(data[at : at + 1]).bit_length()
    unknown = (1 << 7 * width) - 1
    size = int.from_bytes(data[at : at + width]) & unknown
    return 0 if size == unknown else at + width + size
