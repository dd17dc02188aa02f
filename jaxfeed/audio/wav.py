"""Finds the samples of a WAV file that its header leaves out, as when a recorder was cut off."""

import re

_NAME = re.compile(rb"[A-Za-z_][ -~]{3}")
_TAGS = (b"ID3", b"TAG", b"APET")
_UNKNOWN = b"\xff" * 4  # the size that a program writes when it cannot seek back


def with_true_size(data: bytes) -> bytes:
    """Returns a WAV whose samples run to its end, if its header says none. Others stay as they are.

    Raises:
        ValueError: If the header states some samples, and more seem to follow them.
    """
    if not (data.startswith(b"RIFF") and data.startswith(b"WAVE", 8)):
        return data
    at = 12
    while at < len(data) and not data.startswith(b"data", at):
        at = _end_of_chunk(data, at)
    if (end := _end_of_chunk(data, at)) + 8 >= len(data) or _is_metadata(data, end):
        return data
    if end == at + 8:
        return b"".join([b"RIFF", _UNKNOWN, data[8 : at + 4], _UNKNOWN, data[end:]])
    if _is_metadata(data, end - 1) or not data[end:].strip(b"\0"):  # a pad byte may be missing
        return data
    raise ValueError(f"{len(data) - end} bytes follow the samples that its header states")


def _end_of_chunk(data: bytes, at: int) -> int:
    size = int.from_bytes(data[at + 4 : at + 8], "little")
    return at + 8 + size + size % 2


def _is_metadata(data: bytes, at: int) -> bool:
    is_chunk = _NAME.match(data, at) and _end_of_chunk(data, at) <= len(data) + 1
    return data.startswith(_TAGS, at) or bool(is_chunk and not data.startswith(b"RIFF", at))
