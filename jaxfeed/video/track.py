"""Turns the packets of a file's first video stream into pixels."""

import bisect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxfeed.audio import ffmpeg
from jaxfeed.errors import DataError
from jaxfeed.rows.spec import Array
from jaxfeed.storage import limits

_SKIPPING_CODECS = ("h264", "hevc")  # these can pass over frames that no other refers to
# FFmpeg's average rate is 25 for any stream with no container, and for AVI that of its clock.
_NO_AVERAGE_RATE = ("h264", "hevc", "mpegvideo", "m4v", "obu", "avi")
# Stored times are rounded, so a frame counts as on show from this long before its own.
_SLACK_SECONDS = 0.001


class UndecodedError(Exception):
    """Holds the error for a frame that did not come out whole after its keyframe."""


class Track:
    """What all ways of finding frames share. They yield each frame with the keys that want it."""

    trusts_keyframes = True

    def __init__(self, container: Any) -> None:
        if not container.streams.video or container.streams.video[0].codec_context is None:
            raise DataError(f"The file has no video that FFmpeg can decode. {ffmpeg.REMEDY}")
        self._stream = stream = container.streams.video[0]
        self._container, self.format = container, container.format.name.split(",")[0]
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
        average = None if self.format in _NO_AVERAGE_RATE else stream.average_rate
        self.rate = float(average or stream.guessed_rate or 25)
        self._slack = min(_SLACK_SECONDS, 0.25 / self.rate)
        self._converter = ffmpeg.library().video.reformatter.VideoReformatter()
        ffmpeg.only(container, stream)

    def pixels(
        self, found: Iterable[tuple[Sequence[Any], Any]], keys: Iterable[Any], rotate: bool
    ) -> Iterator[tuple[Any, Array]]:
        """Yields each of `keys` with its frame's RGB pixels."""
        options = {"threads": 1} if "threads" in (self._converter.reformat.__doc__ or "") else {}
        missing, matrix = set(keys), None
        for own, frame in found:
            if frame.is_corrupt:
                raise UndecodedError(
                    ffmpeg.damaged_error("video", "the decoder had to guess at a frame")
                )
            if wanted := missing.intersection(own):
                if rotate:  # each frame has the track's matrix
                    matrix, rotate = frame.side_data.get("DISPLAYMATRIX"), False
                pixels = self._converter.reformat(frame, format="rgb24", **options).to_ndarray()
                pixels = pixels if matrix is None else _upright(pixels, matrix)
                yield from ((key, pixels) for key in wanted)
                if not (missing := missing - wanted):
                    return
        raise UndecodedError(
            ffmpeg.damaged_error("video", f"frame {min(missing)} cannot be decoded")
        )

    def _tick(self, second: float, origin: int) -> int:
        """Returns the latest time, in the stream's units, at which the frame on show may start."""
        return origin + int((second + self._slack) / float(self._stream.time_base))

    def _end(self, origin: int, last: Any) -> float:
        """Returns the second at which a file ends, given the packet of its last frame."""
        unit = self._stream.time_base
        ticks = 0 if self.format == "avi" else last.duration or 0  # AVI says 1 for every frame
        return float((last.pts - origin) * unit + (ticks * unit or 1 / self.rate))

    def _check_shown(self, second: float, origin: int, last: Any) -> None:
        if second >= (end := self._end(origin, last)):
            raise past_the_end(second, end)

    def _by_time(
        self, packets: list[Any], wanted: Mapping[int, list[Any]]
    ) -> Iterator[tuple[Sequence[Any], Any]]:
        """Decodes the runs of packets from a keyframe to a frame whose time is `wanted`."""
        keys = [0, *(place for place, packet in enumerate(packets) if packet.is_keyframe)]
        keys = keys if self.trusts_keyframes else [0]
        places = {packet.pts: place for place, packet in enumerate(packets)}
        runs: list[list[int]] = []
        for place in map(places.__getitem__, sorted(wanted)):
            key = bisect.bisect(keys, place) - 1
            while key and packets[keys[key]].pts > packets[place].pts:  # it leads an open GOP
                key -= 1
            if runs and keys[key] <= runs[-1][1]:
                runs[-1][1] = max(runs[-1][1], place + 1)
            else:
                runs.append([keys[key], place + 1])
        for start, stop in runs:
            self._decoder.flush_buffers()
            for frame in self._decoded(packets[start:stop], wanted):
                yield wanted.get(frame.pts, ()), frame

    def _decoded(self, packets: list[Any], times: Mapping[int, Any] | None = None) -> Iterator[Any]:
        can_skip = self._decoder.name in _SKIPPING_CODECS
        for packet in packets:
            if packet.is_corrupt:
                raise ffmpeg.damaged_error("video", "part of a frame is missing")
            if times and can_skip:
                self._decoder.skip_frame = "DEFAULT" if packet.pts in times else "NONREF"
            yield from self._decoder.decode(packet)
        yield from self._decoder.decode(None)


def past_the_end(second: float, end: float) -> DataError:
    return DataError(
        f"The video ends at {end:.6g} s, and has no frame at {second}. Choose the times by "
        'jf.video.info, or leave such rows out with on_error="skip".'
    )


def _upright(pixels: Array, matrix: Any) -> Array:
    """Turns and mirrors a frame as its display matrix says, to the nearest quarter turn."""
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    pixels, across, down = (pixels.swapaxes(0, 1), c, b) if abs(b) > abs(a) else (pixels, a, d)
    return np.ascontiguousarray(pixels[:: -1 if down < 0 else 1, :: -1 if across < 0 else 1])
