"""Checksums of items' ids, by which a restore notices that a window holds other items."""

import zlib
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from jaxfeed.rows.spec import Array

_KEPT_BITS, _STRIDE = 0xFFFFFF, 1024


def checksum(numbers: Array, start: int = 0) -> int:
    """Returns 24 bits. Saved state holds them: never change it."""
    return _crc(numbers, start) & _KEPT_BITS


def _crc(numbers: Array, start: int) -> int:
    return zlib.crc32(np.ascontiguousarray(numbers, "<i8").data, start)


class Checksums:
    """Gives the `checksum` of ever longer runs of some ids, without reading each run whole."""

    def __init__(self, ids: Array) -> None:
        self._ids = ids
        self._known: dict[tuple[int, int], int] = {}  # by a run's start and its whole strides

    def of(self, start: int, count: int) -> int:
        ids, known = self._ids[start : start + count], self._known
        done = strides = len(ids) // _STRIDE
        while done and (start, done) not in known:
            done -= 1
        crc = known.get((start, done), 0)
        if done < strides:
            crc = known[start, strides] = _crc(ids[done * _STRIDE : strides * _STRIDE], crc)
        return checksum(ids[strides * _STRIDE :], crc)


class Seen(Mapping[str, list[int]]):
    """A `WindowPosition.seen` that is worked out when it is read. Most never are."""

    __slots__ = ("_arguments", "_numbers")

    def __init__(self, numbers: Callable[..., list[int]], *arguments: int) -> None:
        self._numbers, self._arguments = numbers, arguments

    def __getitem__(self, key: str) -> list[int]:
        return {"seen": self._numbers(*self._arguments)}[key]

    def __iter__(self) -> Iterator[str]:
        return iter(["seen"])

    def __len__(self) -> int:
        return 1
