"""Reads a video file with PyAV: all of its packets, which is cheap, and then only some frames."""

import bisect
import contextlib
import functools
import io
from collections.abc import Iterator
from typing import Any

from jaxfeed import extras
from jaxfeed.errors import DataError
from jaxfeed.rows.spec import Array
from jaxfeed.storage import limits
from jaxfeed.video import containers

# Other formats, such as playlists, would have FFmpeg open the files and addresses that they name.
_OPTIONS = {
    "format_whitelist": "mov,matroska,avi,mpegts,mpeg,mpegvideo,flv,ivf,ogg,gif,h264,hevc",
    "protocol_whitelist": "none",
}
_DECODER_OPTIONS = {"max_pixels": str(limits.PIXELS)}
_TRUE_TIMES = ("mov", "matroska", "mpegts", "flv")  # these store when each frame is shown
_SKIPPING_CODECS = ("h264", "hevc")  # these can pass over frames that no other refers to
_REMEDY = 'Replace it, or leave such rows out with on_error="skip".'


@functools.cache
def _av() -> Any:
    return extras.load("av", "video", "jf.video")


class _Bytes(io.BytesIO):
    def seek(self, offset: int, whence: int = 0) -> int:
        """A damaged header may point anywhere, and an error in a callback would be printed."""
        try:
            return super().seek(offset, whence)
        except (ValueError, OverflowError):
            return -1


@contextlib.contextmanager
def opened(data: bytes) -> Iterator["Clip"]:
    """Yields the clip, and turns FFmpeg's errors into `DataError`s."""
    av = _av()
    if (stated := containers.stated_size(data)) > len(data):
        raise _damaged_error(f"it has {len(data)} of its {stated} bytes")
    try:
        container = av.open(
            _Bytes(data),
            "r",
            options=_DECODER_OPTIONS,
            container_options=_OPTIONS,
            metadata_errors="ignore",
        )
    except (av.FFmpegError, ValueError):
        raise DataError(
            "The video is no MP4, MOV, WebM, Matroska, AVI, MPEG, FLV, Ogg or GIF, or is damaged: "
            f"its {len(data)} bytes start with {data[:16]!r}. {_REMEDY}"
        ) from None
    with container:
        try:
            yield Clip(container)
        except av.FFmpegError as error:
            raise _damaged_error(error.strerror) from None


class Clip:
    """The first video stream of a file."""

    def __init__(self, container: Any) -> None:
        if not container.streams.video or container.streams.video[0].codec_context is None:
            raise DataError(f"The file has no video that FFmpeg can decode. {_REMEDY}")
        stream = container.streams.video[0]
        self._decoder = decoder = stream.codec_context
        decoder.thread_count = 1  # the executor's threads are the ones that work in parallel
        # H.264 marks the frames that it patches up, and would explode at the start of an open GOP.
        strict = {} if decoder.name == "h264" else {"err_detect": "explode"}
        decoder.options = _DECODER_OPTIONS | strict
        self.size: tuple[int, int] = decoder.height, decoder.width
        if not 0 < decoder.height * decoder.width <= limits.PIXELS:
            raise DataError(
                f"The video's header is damaged, or its frames are over the limit of "
                f"{limits.PIXELS} pixels. {_REMEDY}"
            )
        self._packets = [packet for packet in container.demux(stream) if packet.size]
        # A packet that an edit list hides is still needed to decode the others.
        self._shown = [n for n, packet in enumerate(self._packets) if not packet.is_discard]
        if decoder.name == "vp8":  # it also stores frames that are only referred to
            self._shown = [n for n in self._shown if memoryview(self._packets[n])[0] & 0x10]
        self.length = len(self._shown)
        times = {packet.pts for packet in self._packets} - {None}
        self._can_seek = len(times) == len(self._packets) and (
            container.format.name.split(",")[0] in _TRUE_TIMES or not decoder.has_b_frames
        )

    def frames(self, numbers: list[int]) -> Iterator[tuple[int, Array]]:
        """Yields the RGB pixels of the frames that have these rising numbers."""
        converter, missing = _av().video.reformatter.VideoReformatter(), set(numbers)
        options = {"threads": 1} if "threads" in (converter.reformat.__doc__ or "") else {}
        found = (
            self._by_time(numbers) if self._can_seek else enumerate(self._decoded(self._packets))
        )
        for number, frame in found:
            if frame.is_corrupt:
                raise _damaged_error("the decoder had to guess at a frame")
            if number in missing:
                yield number, converter.reformat(frame, format="rgb24", **options).to_ndarray()
                missing.remove(number)
                if not missing:
                    return
        raise _damaged_error(f"frame {min(missing)} cannot be decoded")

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
                raise _damaged_error("part of a frame is missing")
            if times and can_skip:
                self._decoder.skip_frame = "DEFAULT" if packet.pts in times else "NONREF"
            yield from self._decoder.decode(packet)
        yield from self._decoder.decode(None)


def _damaged_error(cause: str) -> DataError:
    return DataError(f"The video is cut short or damaged ({cause}). {_REMEDY}")
