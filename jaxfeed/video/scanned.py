"""Finds frames by reading all of a file's packets, which is cheap beside decoding them."""

import bisect
import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from jaxfeed.errors import DataError
from jaxfeed.video.track import Track, past_the_end

_MOST_SKIPPED = 0.75  # of a frame's time, between two that count as evenly spaced
_TRUE_TIMES = ("mov", "matroska", "mpegts", "flv")  # these store when each frame is shown


class Scanned(Track):
    """Serves any format. `length` is the number of frames."""

    def __init__(self, container: Any) -> None:
        super().__init__(container)
        decoder, stream = self._decoder, self._stream
        self._packets = [packet for packet in container.demux(stream) if packet.size]
        # A packet that an edit list hides is still needed to decode the others.
        self._shown = [n for n, packet in enumerate(self._packets) if not packet.is_discard]
        if decoder.name == "vp8":  # it also stores frames that are only referred to
            self._shown = [n for n in self._shown if memoryview(self._packets[n])[0] & 0x10]
        times = {packet.pts for packet in self._packets} - {None}
        decode_times = [packet.dts for packet in self._packets if packet.dts is not None]
        self._can_seek = (
            len(times) == len(self._packets)
            and decode_times == sorted(decode_times)  # not so where recordings were joined
            and (self.format in _TRUE_TIMES or not decoder.has_b_frames)
        )
        self._has_times = self._can_seek or (
            self.format == "mpeg"
            and len(times) == len(self._packets)
            and decode_times == sorted(decode_times)
        )
        if len(times) == len(self._packets) and (lost := self._lost_at_start()):
            self._shown = [number for number in self._shown if number not in lost]
        self.length = len(self._shown)

    @property
    def seconds(self) -> float:
        shown = self._in_order() if self._has_times else []
        return self._end(shown[0].pts, shown[-1]) if shown else self.length / self.rate

    def _check_even(self) -> None:
        """Only a skip forwards counts, since recordings that were joined each start afresh."""
        known = [(n, p.dts) for n, p in enumerate(self._packets) if p.dts is not None]
        for (first, start), (last, stop) in itertools.pairwise(known):
            if (stop - start) * self._stream.time_base * self.rate > last - first + _MOST_SKIPPED:
                raise DataError(
                    "The video's frames are unevenly spaced, and the file does not say when each "
                    "is shown. Choose them by number, with frames=."
                )

    def _lost_at_start(self) -> set[int]:
        """Finds the frames that refer to others before the file's start, as after a cut."""
        packets = self._packets
        key = next((n for n, packet in enumerate(packets) if packet.is_keyframe), len(packets))
        later = range(key + 1, len(packets))
        leading = itertools.takewhile(lambda n: packets[n].pts < packets[key].pts, later)
        if not (doubtful := [*range(key), *leading]) or key == len(packets):
            return set()
        given = {frame.pts for frame in self._decoded(packets[key : max(key, doubtful[-1]) + 1])}
        self._decoder.flush_buffers()
        return {number for number in doubtful if packets[number].pts not in given}

    def numbered(self, numbers: list[int]) -> Iterator[tuple[Sequence[Any], Any]]:
        return self._frames({number: [number] for number in numbers})

    def at_times(self, seconds: list[float]) -> Iterator[tuple[Sequence[Any], Any]]:
        """Where a file stores no true times, its frames must be evenly spaced."""
        wanted = collections.defaultdict(list)
        shown = self._in_order() if self._has_times else []
        if not shown:
            self._check_even()
        for second in seconds:
            if shown:
                self._check_shown(second, shown[0].pts, shown[-1])
                tick = self._tick(second, shown[0].pts)
                number = bisect.bisect(shown, tick, key=lambda packet: packet.pts) - 1
            elif second >= self.length / self.rate:
                raise past_the_end(second, self.length / self.rate)
            else:
                number = min(int((second + self._slack) * self.rate), self.length - 1)
            wanted[number].append(second)
        return self._frames(wanted)

    def _in_order(self) -> list[Any]:
        return sorted((self._packets[n] for n in self._shown), key=lambda packet: packet.pts)

    def _frames(self, wanted: dict[int, list[Any]]) -> Iterator[tuple[Sequence[Any], Any]]:
        if not self._can_seek:
            frames = enumerate(self._decoded(self._packets))
            return ((wanted.get(number, ()), frame) for number, frame in frames)
        shown = self._in_order()
        return self._by_time(self._packets, {shown[n].pts: keys for n, keys in wanted.items()})
