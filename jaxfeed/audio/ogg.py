"""Walks an Ogg file's pages. Its decoders take a cut or chained file for a shorter one."""

import itertools
from collections.abc import Iterator

_MAGIC, _HEADER_BYTES = b"OggS", 27  # a header's last byte counts the segments' sizes that follow
_BEGINS_STREAM = 2  # a flag in a page's sixth byte
LONGEST_PAGE, MOST_VORBIS_SAMPLES = _HEADER_BYTES + 255 * 256, 255 * 4096  # in one page


def _page_ends(data: bytes) -> Iterator[int]:
    at = 0
    while at < len(data) and _MAGIC.startswith(data[at : at + 4]):
        at += _HEADER_BYTES
        sizes = data[at : at + (count := int.from_bytes(data[at - 1 : at]))]
        yield (at := at + count + sum(sizes))


def stated_size(data: bytes) -> int:
    """Returns the end of the last page that starts in `data`, and 0 if it is no Ogg file."""
    return max(_page_ends(data), default=0)


def samples_in_last_page(tail: bytes) -> int:
    """Given a Vorbis file's last two pages or more. Each header counts the samples so far."""
    ends = [int.from_bytes(page[1:9], "little") for page in tail.split(_MAGIC + b"\0")[1:]]
    count = ends[-1] - ends[-2] if len(ends) > 1 else 0
    return count if 0 < count < MOST_VORBIS_SAMPLES else MOST_VORBIS_SAMPLES


def links(data: bytes) -> list[bytes]:
    """Splits Ogg files that were joined end to end, as radio recordings are."""

    def begins(at: int) -> bool:
        return data.startswith(_MAGIC, at) and bool(sum(data[at + 5 : at + 6]) & _BEGINS_STREAM)

    pages = itertools.pairwise([0, *_page_ends(data)])
    starts = [at for before, at in pages if begins(at) and not begins(before)]
    return [data[start:stop] for start, stop in itertools.pairwise([0, *starts, len(data)])]
