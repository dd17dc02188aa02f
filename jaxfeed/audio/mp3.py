"""Counts the frames of an MP3.

If an MP3 does not state its length in a Xing frame, libsndfile guesses it from the size of the
first frame, and decodes no further. That can lose most of a file whose bit rate varies.
"""

import re

_MPEG_1 = 3
_KILOBITS_1 = (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320)
_KILOBITS_2 = (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
_RATES = {_MPEG_1: (44100, 48000, 32000), 2: (22050, 24000, 16000), 0: (11025, 12000, 8000)}
# The size of a Layer III frame, by the first three bytes of its header.
_SIZES = {
    bytes(
        [0xFF, 0xE2 | version << 3 | no_crc, bit_rate << 4 | rate << 2 | padding << 1 | private]
    ): ((144_000 if version == _MPEG_1 else 72_000) * kilobits // hertz + padding)
    for version, rates in _RATES.items()
    for bit_rate, kilobits in enumerate(_KILOBITS_1 if version == _MPEG_1 else _KILOBITS_2, 1)
    for rate, hertz in enumerate(rates)
    for no_crc in (0, 1)
    for padding in (0, 1)
    for private in (0, 1)
}
_ZEROS = re.compile(b"\0*")


def with_true_length(data: bytes) -> bytes:
    """Returns an MP3 that starts with a correct Xing frame. Other files are returned as they are.

    Raises:
        ValueError: If frames are missing.
    """
    start = end = at = after_tags(data, 0)
    if data[start : start + 3] not in _SIZES:
        return data
    count, header = 0, data[start : start + 4].ljust(4)
    while (size := _SIZES.get(data[at : at + 3])) and at + size <= len(data):
        count, at = count + 1, (end := at + size)
        if data[at : at + 1] != b"\xff":
            at = after_tags(data, at, over_zeros=False)
    if count < 2 and (size or at == len(data)):
        raise ValueError("it ends within its first two frames")
    if not size and _has_frames(data, at, header[:2]):
        raise ValueError(f"no frame starts at byte {at}")

    is_mono, is_mpeg_1 = header[3] >> 6 == 3, header[1] >> 3 & 3 == _MPEG_1
    place = 4 + ((17 if is_mono else 32) if is_mpeg_1 else (9 if is_mono else 17))
    tag = data[start + place : start + place + 12].ljust(12, b"\0")
    if tag[:4] in (b"Xing", b"Info"):
        stated, count = int.from_bytes(tag[8:]) if tag[7] & 1 else 0, count - 1
        if stated > count + 1:  # some encoders count the Xing frame too
            raise ValueError(f"it has {max(count, 0)} of its {stated} frames")
        if stated == count:
            return data
        start += _SIZES[header[:3]]
    own = bytes([0xFF, header[1] | 1, 0xE0 | header[2] & 0x0C, header[3]])
    frame = own.ljust(place, b"\0") + b"Xing" + (1).to_bytes(4) + max(count, 0).to_bytes(4)
    return frame.ljust(_SIZES[own[:3]], b"\0") + data[start:end]


def after_tags(data: bytes, at: int, over_zeros: bool = True) -> int:
    """Skips ID3 tags, and the zeros that may pad them."""
    while True:
        if data[at : at + 3] == b"ID3":
            size = sum(byte << 7 * n for n, byte in enumerate(data[at + 9 : at + 5 : -1]))
            at, over_zeros = at + 10 + size, True
        elif data[at : at + 3] == b"TAG":
            at += 128
        else:
            return max(_ZEROS.match(data, at).end(), at) if over_zeros else at  # type: ignore[union-attr]


def _has_frames(data: bytes, at: int, prefix: bytes) -> bool:
    """Whether two frames in a row come after `at`, where there should be only tags."""
    while (at := data.find(prefix, at) + 1) > 0:
        if (size := _SIZES.get(data[at - 1 : at + 2])) and data.startswith(prefix, at - 1 + size):
            return True
    return False
