"""Finds frames by the index of an MP4 or Matroska file, and reads only the packets near them."""

import bisect
import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from jaxfeed.audio import ffmpeg
from jaxfeed.lazy import lazy
from jaxfeed.storage.references import Reader
from jaxfeed.video.track import Track

_FARTHEST_REORDERING = 16  # frames between a packet's place and its frame's
_PAST_ANY_END = 1 << 40  # in a stream's units


class Indexed(Track):
    """An open file, which may serve any number of calls."""

    def __init__(self, container: Any, reader: Reader) -> None:
        super().__init__(container)
        self.reader, self._index = reader, self._stream.index_entries
        packets = (packet for packet in container.demux(self._stream) if packet.size)
        self._firsts = list(itertools.islice(packets, 2))
        times = [packet.pts for packet in self._firsts]
        # After a cut, the first frames may refer to others that are gone. Only decoding tells.
        self.has_times = (
            self.format in ("mov", "matroska")
            and self._decoder.name != "vp8"  # it also stores frames that are only referred to
            and bool(times and None not in times and self._firsts[0].is_keyframe)
            and times == sorted(times)
        )
        reader.expect(0)

    def close(self) -> None:
        self._container.close()

    @lazy
    def length(self) -> int:
        """The number of frames, if the index has an entry for each and none other, or else 0.

        An edit list hides frames at the ends, or within. The latter shortens the span of times.
        """
        index, count = self._index, len(self._index)
        if not (self.has_times and self.format == "mov" and count == self._stream.frames):
            return 0
        ends = [0, *range(max(count - _FARTHEST_REORDERING - 1, 0), count)]
        span = (
            (index[count - 1].timestamp - index[0].timestamp) * self._stream.time_base * self.rate
        )
        is_plain = abs(span + 1 - count) < 0.5 and not any(index[n].is_discard for n in ends)
        return count * is_plain

    @lazy
    def seconds(self) -> float:
        """Only a plain MP4's header is sure not to count a late start or a longer sound."""
        if self.length and (stated := ffmpeg.seconds_of(self._container, self._stream)):
            return stated
        packets, _ = self._packets(_PAST_ANY_END, _PAST_ANY_END)
        shown = [packet for packet in packets if not packet.is_discard] or packets
        return self._end(self._stream.start_time or 0, max(shown, key=lambda packet: packet.pts))

    def at_times(self, seconds: list[float]) -> Iterator[tuple[Sequence[Any], Any]]:
        origin = self._stream.start_time or 0
        self._container.seek(self._tick(seconds[0], origin), stream=self._stream)  # loads any cues

        def keyframe_before(second: float) -> int:
            return int(self._index.search_timestamp(self._tick(second, origin) - self._delay))

        for group in [list(own) for _, own in itertools.groupby(seconds, keyframe_before)]:
            ticks = [self._tick(second, origin) for second in group]
            packets, has_ended = self._packets(ticks[0], ticks[-1])
            shown = sorted((p for p in packets if not p.is_discard), key=lambda packet: packet.pts)
            if not shown:
                raise ffmpeg.damaged_error("video", f"it has no frame at {group[0]} s")
            if has_ended:
                self._check_shown(group[-1], origin, shown[-1])
            wanted = collections.defaultdict(list)
            for second, tick in zip(group, ticks, strict=True):
                place = bisect.bisect(shown, tick, key=lambda packet: packet.pts)
                wanted[shown[max(place - 1, 0)].pts].append(second)
            yield from self._by_time(packets, wanted)

    def numbered(self, numbers: list[int]) -> Iterator[tuple[Sequence[Any], Any]]:
        def keyframe_before(number: int) -> int:
            return int(self._index.search_timestamp(self._index[number].timestamp))

        for _, group in itertools.groupby(numbers, keyframe_before):
            yield from self._by_time(*self._with_numbers(list(group)))

    @lazy
    def _delay(self) -> int:
        """About how long after its time in the index a frame is shown."""
        first = self._firsts[0]
        return int(first.pts - first.dts) if self.format == "mov" else 0

    def _with_numbers(self, numbers: list[int]) -> tuple[list[Any], dict[int, list[Any]]]:
        """Returns the packets for some frames, and the frames' times.

        The index is in the order of decoding. A frame's number is certain if it is shown after the
        first keyframe that was read, and before any packet that was not read can be.
        """
        for margin in (0, _FARTHEST_REORDERING, self.length):
            places = max(numbers[0] - margin, 0), min(numbers[-1] + margin, self.length - 1)
            first, last = (self._index[place].timestamp + self._delay for place in places)
            packets, has_ended = self._packets(first, last if margin < self.length else 1 << 62)
            start = self._index.search_timestamp(packets[0].dts, any_frame=True)
            times = sorted(packet.pts for packet in packets)
            if start <= numbers[0] and numbers[-1] - start < len(times):
                wanted = {times[number - start]: [number] for number in numbers}
                if packets[0].pts <= min(wanted) and (has_ended or max(wanted) <= last):
                    return packets, wanted
        raise ffmpeg.damaged_error("video", f"frame {numbers[-1]} cannot be found")

    def _packets(self, first: int, last: int) -> tuple[list[Any], bool]:
        """Returns the packets from a keyframe shown by `first`, to the last that may be by `last`.

        With them comes whether the file ends there.
        """
        start, earliest = first, self._firsts[0].pts
        while True:
            self._expect(start, last)
            self._container.seek(max(start, earliest), stream=self._stream)
            packets, has_ended = list[Any](), True
            for packet in self._container.demux(self._stream):
                if packets and packet.dts is not None and packet.dts > last:
                    has_ended = False
                    break
                if packet.size and packet.pts is not None and (packets or packet.is_keyframe):
                    packets.append(packet)
            if packets and (packets[0].pts <= first or start <= earliest):
                return packets, has_ended
            if start <= earliest:
                raise ffmpeg.damaged_error("video", "it has no keyframe")
            start -= 2 * (first - start) + int(1 / (self.rate * self._stream.time_base)) + 1

    def _expect(self, first: int, last: int) -> None:
        """Tells the reader how far the packets reach, so that one request can fetch them."""
        key = self._index.search_timestamp(first - self._delay)
        end = min(self._index.search_timestamp(last, any_frame=True) + 1, len(self._index) - 1)
        if 0 <= key <= end:
            self.reader.expect(
                max(self._index[end].pos + self._index[end].size - self._index[key].pos, 0)
            )
