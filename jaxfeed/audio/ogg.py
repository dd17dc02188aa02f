"""Finds where an Ogg file should end. Its decoders take a cut file for a shorter one."""

_MAGIC, _HEADER_BYTES = b"OggS", 27  # a header's last byte counts the segments' sizes that follow


def stated_size(data: bytes) -> int:
    """Returns the end of the last page that starts in `data`, and 0 if it is no Ogg file."""
    at = 0
    while at < len(data) and _MAGIC.startswith(data[at : at + 4]):
        at += _HEADER_BYTES
        sizes = data[at : at + (count := int.from_bytes(data[at - 1 : at]))]
        at += count + sum(sizes)
    return at
