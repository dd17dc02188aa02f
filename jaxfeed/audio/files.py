"""Reads a sound file, mostly with libsndfile, and notices the damage that it would pass over."""

import contextlib
import functools
import io
import re
from typing import Any, NamedTuple, Self

import numpy as np

from jaxfeed import extras
from jaxfeed.audio import ffmpeg, mp3, ogg, wav
from jaxfeed.audio.ffmpeg import REMEDY, check_samples, damaged_error
from jaxfeed.errors import DataError
from jaxfeed.rows.spec import Array

# libsndfile reads what there is of a file that is cut short, and only says so in its log.
_SIZES = re.compile(r"(?:data|SSND|riff|(?:Data|Riff) [Ss]ize) +: (\d+) \(should be (\d+)\)")
_STREAMED_SIZES = range(0x7F00_0000, 1 << 32)  # what a program writes when it cannot seek back
_UNKNOWN_LENGTH = (1 << 63) - 1
_UNRECOGNISED = 1  # libsndfile's error code
_BLOCK = 1 << 16
# MP4, Matroska, bare AAC, FLAC in Ogg, and MP3 in WAV.
_FOR_FFMPEG = re.compile(
    rb"....ftyp|\x1aE\xdf\xa3|\xff[\xf0\xf1\xf8\xf9]|OggS.{24}\x7fFLAC|RIFF....WAVEfmt ....U\0",
    re.DOTALL,
)
_FLAC = b"fLaC\0\0\0\x22"  # with the header of its first block


@functools.cache
def library(name: str) -> Any:
    return extras.load(name, "audio", "jf.audio")


class _Bytes(io.BytesIO):
    def seek(self, offset: int, whence: int = 0) -> int:
        """A damaged header may point anywhere, and an error in a callback would be printed."""
        try:
            return super().seek(offset, whence)
        except (ValueError, OverflowError):
            return super().seek(0, io.SEEK_END)


@functools.cache
def _reader() -> Any:
    """Returns a `SoundFile` that does not seek after a read, which is slow and can fail."""
    return type("Reader", (library("soundfile").SoundFile,), {"seekable": lambda self: False})


class Decoded(NamedTuple):
    """A sound file whose length is only known once all of it has been decoded."""

    samples: Array
    rate: int

    @property
    def channels(self) -> int:
        return int(self.samples.shape[1])

    @property
    def length(self) -> int:
        return len(self.samples)

    def read(self) -> Array:
        return self.samples


def opened(data: bytes) -> "contextlib.AbstractContextManager[Clip | Decoded]":
    if _FOR_FFMPEG.match(data, mp3.after_tags(data, 0, over_zeros=False)):
        return contextlib.nullcontext(Decoded(*ffmpeg.sound(data)))
    links = ogg.links(data) if data.startswith(b"OggS") else [data]
    if data.startswith(_FLAC) and data.find(_FLAC, 1) > 0:  # files that were joined end to end
        links = [_FLAC + link for link in data.split(_FLAC)[1:]]
    if len(links) == 1:
        return Clip(data)
    parts, forms, count = [], set(), 0
    for link in links:
        with Clip(link) as clip:
            forms.add((clip.rate, clip.channels))
            ffmpeg.check_one_form(forms)
            parts.append(clip.read())
            check_samples(count := count + parts[-1].size)
    return contextlib.nullcontext(Decoded(np.concatenate(parts), clip.rate))


class Clip:
    """A sound file whose header has been read."""

    def __init__(self, data: bytes) -> None:
        if (stated := ogg.stated_size(data)) > len(data):
            raise damaged_error("audio", f"it has {len(data)} of its {stated} bytes")
        try:
            self._file = file = _reader()(_Bytes(mp3.with_true_length(wav.with_true_size(data))))
        except ValueError as error:
            raise damaged_error("audio", error) from None
        except library("soundfile").LibsndfileError as error:
            if error.code != _UNRECOGNISED:
                raise damaged_error("audio", error.error_string) from None
            raise DataError(
                "The audio is no WAV, FLAC, Ogg, MP3, AAC or other known kind of file, or is "
                f"damaged: its {len(data)} bytes start with {data[:16]!r}. {REMEDY}"
            ) from None
        self.rate: int = file.samplerate
        self.channels: int = file.channels
        self.length: int | None = None if file.frames == _UNKNOWN_LENGTH else file.frames
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(file.close)
            check_samples((self.length or 0) * self.channels)
            _check_whole(file.extra_info)
            on_failure.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self._file.close()

    def read(self) -> Array:
        """Returns all the samples, in the shape `(samples, channels)`."""
        if self.length is None:
            blocks = [self._next(_BLOCK)]
            while len(blocks[-1]) == _BLOCK:
                check_samples(len(blocks) * _BLOCK * self.channels)
                blocks.append(self._next(_BLOCK))
            return np.concatenate(blocks)
        if len(samples := self._next(self.length)) < self.length:
            raise damaged_error("audio", f"it has {len(samples)} of its {self.length} samples")
        return samples

    def _next(self, count: int) -> Array:
        # libsndfile converts 8 KB at a time, and takes the GIL to fetch each piece.
        dtype = "int16" if self._file.subtype == "PCM_16" else "float32"
        try:
            samples: Array = self._file.read(count, dtype, always_2d=True)
        except library("soundfile").LibsndfileError as error:
            raise damaged_error("audio", error.error_string or f"error {error.code}") from None
        return samples * np.float32(2**-15) if dtype == "int16" else samples


def _check_whole(log: str) -> None:
    for stated, found in _SIZES.findall(log) if "(should be" in log else ():
        if int(stated) > int(found) + 1 and int(stated) not in _STREAMED_SIZES:
            raise damaged_error("audio", f"it has {found} of its {stated} bytes")
