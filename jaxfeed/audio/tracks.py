"""Reads the first track of sound in a file with FFmpeg: M4A, WebM, or that of a video."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jaxfeed.audio import ffmpeg
from jaxfeed.errors import DataError
from jaxfeed.lazy import lazy
from jaxfeed.rows.spec import Array

_ROUNDING_SECONDS = 0.0015
_GAP_SECONDS = 0.015  # a frame that starts so much later than the last one ended follows silence
# A seek gives wrong times in an Ogg file's last page, and lands within a frame of an MPEG stream.
_NO_TRUE_SEEK = ("ogg", "mpeg")
_LEAD_SECONDS = 0.3  # a lossy decoder needs the sound before a stretch to get that right


class Track:
    """Its first frame tells the rate and the channels, of which a header may be wrong.

    Attributes:
        length: It is `None`, since only decoding tells exactly.
    """

    length = None

    def __init__(self, container: Any) -> None:
        if not container.streams.audio or container.streams.audio[0].codec_context is None:
            raise DataError(f"The file has no sound that FFmpeg can decode. {ffmpeg.REMEDY}")
        self._container, self._stream = container, container.streams.audio[0]
        ffmpeg.only(container, self._stream)
        self._frames = container.decode(self._stream)
        if (first := next(self._frames, None)) is None:
            raise ffmpeg.damaged_error("audio", "it has no samples")
        self._first, self.rate, self.channels = first, first.sample_rate, len(first.layout.channels)
        self._delay = self._samples_after_first_picture()
        self._can_seek = first.pts is not None and container.format.name not in _NO_TRUE_SEEK

    @lazy
    def seconds(self) -> float | None:
        """Decodes the end, since a header may count padding, a late start or a longer video."""
        stated = ffmpeg.seconds_of(self._container, self._stream) or 0
        is_guessed = self._container.format.name == "aac"  # from the bit rate
        if is_guessed or not self._can_seek or stated <= _LEAD_SECONDS:
            return None
        at, frames = self._before(stated)
        return float((at + sum(map(len, self._samples(frames, at))) + self._delay) / self.rate)

    def _samples_after_first_picture(self) -> int:
        """In a video, times count from the first frame, which the sound need not start with."""
        cover = ffmpeg.library().stream.Disposition.attached_pic
        video = next((s for s in self._container.streams.video if not s.disposition & cover), None)
        if video is None or None in (video.start_time, self._first.pts):
            return 0
        delay = self._first.pts * self._stream.time_base - video.start_time * video.time_base
        return round(delay * self.rate) if abs(delay) > _ROUNDING_SECONDS else 0

    def read(self) -> Array:
        """Returns all the samples, in the shape `(samples, channels)`."""
        parts, count = [], 0
        for samples in self._samples(itertools.chain([self._first], self._frames), 0):
            ffmpeg.check_samples(count := count + samples.size)
            parts.append(samples)
        return np.concatenate(parts)

    def stretch(self, first: int, count: int) -> Array:
        """Returns `count` samples, or fewer at the file's end."""
        first -= self._delay
        at, frames = self._before(first / self.rate)
        parts = [np.zeros((min(max(-first, 0), count), self.channels), np.float32)]
        for samples in self._samples(frames, at):
            if at + len(samples) > first:
                parts.append(samples[max(first - at, 0) : max(first + count - at, 0)])
            if (at := at + len(samples)) >= first + count:
                break
        return np.concatenate(parts)

    def _before(self, second: float) -> tuple[int, Iterable[Any]]:
        """Returns the frames from some way before a time, and the number of their first sample."""
        lead, origin, unit = _LEAD_SECONDS, self._first.pts, self._stream.time_base
        if second <= lead or not self._can_seek:
            return 0, itertools.chain([self._first], self._frames)
        while True:
            self._container.seek(origin + int(max(second - lead, 0) / unit), stream=self._stream)
            frames = self._container.decode(self._stream)
            frame = next(frames, None)
            if (
                frame is not None
                and frame.pts is not None
                and (frame.pts - origin) * unit <= second
            ):
                return self._place_of(frame), itertools.chain([frame], frames)
            if lead >= second:
                raise ffmpeg.damaged_error("audio", f"second {second} cannot be found")
            lead *= 4

    def _place_of(self, frame: Any) -> int:
        """Matroska rounds times to 1 ms. If frames are equally long, they tell the true place."""
        unit, start = self._stream.time_base, self._first.samples
        stated: int = round((frame.pts - self._first.pts) * unit * self.rate)
        place: int = start + round((stated - start) / frame.samples) * frame.samples
        is_rounded = unit * self.rate > 1 and abs(place - stated) <= _ROUNDING_SECONDS * self.rate
        return place if is_rounded else stated

    def _samples(self, frames: Iterable[Any], at: int) -> Iterator[Array]:
        """Yields the samples from number `at` on, with silence where the frames' times skip."""
        converter = ffmpeg.library().AudioResampler("flt")
        for frame in frames:
            forms = {(self.rate, self.channels), (frame.sample_rate, len(frame.layout.channels))}
            ffmpeg.check_one_form(forms)
            due = self._place_of(frame) if self._can_seek and frame.pts is not None else at
            if due - at > _GAP_SECONDS * self.rate:
                ffmpeg.check_samples(due - at)
                yield np.broadcast_to(np.float32(0), (due - at, self.channels))
                at = due
            for own in converter.resample(frame):
                at += own.samples
                yield own.to_ndarray().reshape(-1, self.channels)
