"""Reads a video file with PyAV: all of its packets, which is cheap, and then only some frames."""

import bisect
import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxfeed.audio import ffmpeg
from jaxfeed.errors import DataError
from jaxfeed.rows.spec import Array
from jaxfeed.storage import limits

_TRUE_TIMES = ("mov", "matroska", "mpegts", "flv")  # these store when each frame is shown
_SKIPPING_CODECS = ("h264", "hevc")  # these can pass over frames that no other refers to


@contextlib.contextmanager
def opened(data: bytes) -> Iterator["Clip"]:
    with ffmpeg.opened(data, "video") as container:
        yield Clip(container)


class Clip:
    """The first video stream of a file."""

    def __init__(self, container: Any) -> None:
        if not container.streams.video or container.streams.video[0].codec_context is None:
            raise DataError(f"The file has no video that FFmpeg can decode. {ffmpeg.REMEDY}")
        stream = container.streams.video[0]
        self._decoder = decoder = stream.codec_context
        decoder.thread_count = 1  # the executor's threads are the ones that work in parallel
        # H.264 marks the frames that it patches up, and would explode at the start of an open GOP.
        strict = {} if decoder.name == "h264" else {"err_detect": "explode"}
        decoder.options = ffmpeg.DECODER_OPTIONS | strict
        self.size: tuple[int, int] = decoder.height, decoder.width
        if not 0 < decoder.height * decoder.width <= limits.PIXELS:
            raise DataError(
                f"The video's header is damaged, or its frames are over the limit of "
                f"{limits.PIXELS} pixels. {ffmpeg.REMEDY}"
            )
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
            and (container.format.name.split(",")[0] in _TRUE_TIMES or not decoder.has_b_frames)
        )
        if len(times) == len(self._packets) and (lost := self._lost_at_start()):
            self._shown = [number for number in self._shown if number not in lost]
        self.length = len(self._shown)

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

    def frames(self, numbers: list[int], rotate: bool) -> Iterator[tuple[int, Array]]:
        """Yields the RGB pixels of the frames that have these rising numbers."""
        converter, missing = ffmpeg.library().video.reformatter.VideoReformatter(), set(numbers)
        options = {"threads": 1} if "threads" in (converter.reformat.__doc__ or "") else {}
        matrix = None
        found = (
            self._by_time(numbers) if self._can_seek else enumerate(self._decoded(self._packets))
        )
        for number, frame in found:
            if frame.is_corrupt:
                raise ffmpeg.damaged_error("video", "the decoder had to guess at a frame")
            if number in missing:
                if rotate and len(missing) == len(numbers):  # each frame has the track's matrix
                    matrix = frame.side_data.get("DISPLAYMATRIX")
                pixels = converter.reformat(frame, format="rgb24", **options).to_ndarray()
                yield number, pixels if matrix is None else _upright(pixels, matrix)
                missing.remove(number)
                if not missing:
                    return
        raise ffmpeg.damaged_error("video", f"frame {min(missing)} cannot be decoded")

    def _by_time(self, numbers: list[int]) -> Iterator[tuple[int, Any]]:
        """Decodes the runs of packets from a keyframe to a wanted frame. Other frames get -1."""
        packets = self._packets
        in_order = sorted(self._shown, key=lambda place: packets[place].pts)
        keys = [0, *(place for place, packet in enumerate(packets) if packet.is_keyframe)]
        runs: list[list[int]] = []
        for place in (in_order[number] for number in numbers):
            key = bisect.bisect(keys, place) - 1
            while key and packets[keys[key]].pts > packets[place].pts:  # it leads an open GOP
                key -= 1
            if runs and keys[key] <= runs[-1][1]:
                runs[-1][1] = max(runs[-1][1], place + 1)
            else:
                runs.append([keys[key], place + 1])
        wanted = {packets[in_order[number]].pts: number for number in numbers}
        for start, stop in runs:
            for frame in self._decoded(packets[start:stop], wanted):
                yield wanted.get(frame.pts, -1), frame
            self._decoder.flush_buffers()

    def _decoded(self, packets: list[Any], times: dict[int, int] | None = None) -> Iterator[Any]:
        can_skip = self._decoder.name in _SKIPPING_CODECS
        for packet in packets:
            if packet.is_corrupt:
                raise ffmpeg.damaged_error("video", "part of a frame is missing")
            if times and can_skip:
                self._decoder.skip_frame = "DEFAULT" if packet.pts in times else "NONREF"
            yield from self._decoder.decode(packet)
        yield from self._decoder.decode(None)


def _upright(pixels: Array, matrix: Any) -> Array:
    """Turns and mirrors a frame as its display matrix says, to the nearest quarter turn."""
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    pixels, across, down = (pixels.swapaxes(0, 1), c, b) if abs(b) > abs(a) else (pixels, a, d)
    return np.ascontiguousarray(pixels[:: -1 if down < 0 else 1, :: -1 if across < 0 else 1])
