"""Finds frames by reading all of a file's packets, which is cheap beside decoding them."""

import bisect
import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxfeed.rows.spec import Array
from jaxfeed.video.track import Track, past_the_end

_MOST_DRIFT = 0.75  # of a frame's time, over a file that counts as evenly spaced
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
        return self._end(shown[0].pts, shown[-1]) if shown else float(self._guessed_times()[-1])

    def _guessed_times(self) -> Array:
        """Returns when each frame starts and the last one ends, for a file that does not say.

        The frames are evenly spaced, unless their times of decoding add up to another length.
        """
        packets = [self._packets[number] for number in self._shown]
        known = [
            (n, float(p.dts * p.time_base)) for n, p in enumerate(packets) if p.dts is not None
        ]
        numbers, times = np.array(known).reshape(-1, 2).T
        steps, even = np.diff(times), np.arange(self.length + 1) / self.rate
        if not len(steps) or steps.min() < 0:  # as where recordings were joined
            return even
        if abs(np.ptp(times) * self.rate - np.ptp(numbers)) < _MOST_DRIFT:
            return even
        starts = np.interp(np.arange(self.length), numbers, times - times[0])
        return np.append(starts, starts[-1] + np.median(steps / np.diff(numbers)))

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
        wanted = collections.defaultdict(list)
        shown = self._in_order() if self._has_times else []
        times = [] if shown else self._guessed_times().tolist()
        for second in seconds:
            if shown:
                self._check_shown(second, shown[0].pts, shown[-1])
                tick = self._tick(second, shown[0].pts)
                number = bisect.bisect(shown, tick, key=lambda packet: packet.pts) - 1
            elif second >= times[-1]:
                raise past_the_end(second, times[-1])
            else:
                number = min(bisect.bisect(times, second + self._slack), self.length) - 1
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
