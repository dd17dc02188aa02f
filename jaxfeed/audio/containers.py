"""Reads the size that a video file gives itself. FFmpeg takes a cut file for a shorter video."""

from jaxfeed.audio import ogg

_MATROSKA, _SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"
_MP4_BOXES = (b"ftyp", b"moov", b"mdat", b"moof", b"free", b"wide", b"skip", b"sidx", b"uuid")
_TRANSPORT_SYNC = b"GGG"  # a byte of each of the first three packets
_GIF_IMAGE, _GIF_EXTENSION = b",", b"!"


def stated_size(data: bytes) -> int:
    """Returns the fewest bytes that a file should have, or 0 if its format does not tell."""
    if data.startswith(b"OggS"):
        return ogg.stated_size(data)
    if data.startswith(b"GIF8"):
        return _end_of_gif(data)
    for first, packet in ((0, 188), (4, 192)):  # MPEG-TS, and Blu-ray's kind of it
        if data[first : 3 * packet : packet] == _TRANSPORT_SYNC and data[4:8] not in _MP4_BOXES:
            return len(data) + -len(data) % packet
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


def _end_of_gif(data: bytes) -> int:
    """Returns the end of the last block that starts in `data`. The closing byte may be absent."""

    def byte(at: int) -> int:
        return data[at] if at < len(data) else 0

    def palette_bytes(flags: int) -> int:
        return 6 << (flags & 7) if flags & 0x80 else 0

    at = 13 + palette_bytes(byte(10))
    while (kind := data[at : at + 1]) in (_GIF_IMAGE, _GIF_EXTENSION):
        at += 11 + palette_bytes(byte(at + 9)) if kind == _GIF_IMAGE else 2
        while size := byte(at):
            at += 1 + size
        at += 1
    return at
