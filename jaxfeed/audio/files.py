"""Reads a sound file, mostly with libsndfile, and notices the damage that it would pass over."""

import contextlib
import functools
import io
import re
from collections.abc import Iterator
from typing import Any, Self, TypeAlias

import numpy as np

from jaxfeed import extras
from jaxfeed.audio import ffmpeg, mp3, ogg, wav
from jaxfeed.audio.ffmpeg import REMEDY, check_samples, damaged_error
from jaxfeed.audio.tracks import Track
from jaxfeed.errors import DataError
from jaxfeed.rows.spec import Array
from jaxfeed.storage import limits, references
from jaxfeed.storage.files import File
from jaxfeed.storage.references import Reader

# libsndfile reads what there is of a file that is cut short, and only says so in its log.
_SIZES = re.compile(r"(?:data|SSND|riff|(?:Data|Riff) [Ss]ize) +: (\d+) \(should be (\d+)\)")
_LATE_START = re.compile(r"Granule pos offset +: [1-9]")
_STREAMED_SIZES = range(0x7F00_0000, 1 << 32)  # what a program writes when it cannot seek back
_UNKNOWN_LENGTH = (1 << 63) - 1
_GUESSED_LENGTHS = ("MPEG_LAYER_I", "MPEG_LAYER_II")  # from the size of the first frame
_UNRECOGNISED, _UNSUPPORTED = 1, 4  # libsndfile's error codes
_BLOCK = 1 << 16
SLACK_SECONDS = 0.01  # by which a stretch may pass the end, since manifests round their times
# MP4, Matroska, bare AAC, FLAC in Ogg, MP3 in WAV, and the sound of AVI, FLV and MPEG.
_FOR_FFMPEG = re.compile(
    rb"....ftyp|\x1aE\xdf\xa3|\xff[\xf0\xf1\xf8\xf9]|OggS.{24}\x7fFLAC|RIFF....WAVEfmt ....U\0"
    rb"|RIFF....AVI |FLV\x01|G.{187}G.{187}G|....G.{191}G.{191}G|\0\0\x01\xba",
    re.DOTALL,
)
_BY_RANGE = re.compile(rb"fLaC|RIFF|RF64|FORM|OggS")  # libsndfile can seek in these
_HEAD_BYTES = 512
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


class Decoded:
    """A sound file whose length is only known once all of it has been decoded."""

    def __init__(self, samples: Array, rate: int) -> None:
        self.samples, self.rate = samples, rate
        self.length: int = len(samples)
        self.channels: int = samples.shape[1]
        self.seconds = self.length / rate

    def read(self) -> Array:
        return self.samples

    def stretch(self, first: int, count: int) -> Array:
        return self.samples[first : first + count]


Sound: TypeAlias = "Clip | Decoded | Track"


@contextlib.contextmanager
def opened(file: File | bytes, until: float | None = None) -> Iterator[Sound]:
    """Opens a file. Given the second `until` which it is needed, it reads by range if it can.

    A header may leave samples out, as where files were joined. Only the whole file tells of those.
    """
    start = b"" if until is None else references.head(file, _HEAD_BYTES)
    if until is not None and _BY_RANGE.match(start) and not _FOR_FFMPEG.match(start):
        with Reader(file) as reader, Clip(file, reader) as clip:
            if (
                until < (clip.seconds or 0) + SLACK_SECONDS * bool(clip.length)
                or reader.size > limits.RECORD_BYTES
            ):
                yield clip
                return
    if not _FOR_FFMPEG.match(start):
        start = file = references.whole(file)
    if _FOR_FFMPEG.match(start, mp3.after_tags(start, 0, over_zeros=False)):
        with ffmpeg.opened(file, "audio") as container:
            yield Track(container)
    else:
        with _whole(start) as sound:
            yield sound


def _whole(data: bytes) -> "contextlib.AbstractContextManager[Clip | Decoded]":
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
    """A sound file whose header has been read. With a `reader`, the header is taken as it is."""

    def __init__(self, data: Any, reader: Reader | None = None) -> None:
        self._data, self._reader = data, reader
        is_local = isinstance(data, File) and data.store is None
        if reader is None and (stated := ogg.stated_size(data)) > len(data):
            raise damaged_error("audio", f"it has {len(data)} of its {stated} bytes")
        try:
            given = reader or _Bytes(mp3.with_true_length(wav.with_true_size(data)))
            self._file = file = _reader()(data.path if is_local else given)
        except ValueError as error:
            raise damaged_error("audio", error) from None
        except library("soundfile").LibsndfileError as error:
            if error.code == _UNSUPPORTED:
                why = "The audio has an encoding that libsndfile cannot decode, or is damaged."
                raise DataError(f"{why} {REMEDY}") from None
            if error.code != _UNRECOGNISED or reader:
                raise damaged_error("audio", error.error_string) from None
            raise DataError(
                "The audio is no WAV, FLAC, Ogg, MP3, AAC or other known kind of file, or is "
                f"damaged: its {len(data)} bytes start with {data[:16]!r}. {REMEDY}"
            ) from None
        self.rate: int = file.samplerate
        self.channels: int = file.channels
        is_known = file.frames != _UNKNOWN_LENGTH and file.subtype not in _GUESSED_LENGTHS
        self.length: int | None = file.frames if is_known else None
        self.seconds = self.length and self.length / self.rate
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(file.close)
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
        check_samples(self.length * self.channels)
        return self.stretch(0, self.length)

    def stretch(self, first: int, count: int) -> Array:
        """Returns `count` samples, or fewer at the file's end. It may be called once."""
        if self.length is None:
            return self.read()[first : first + count]
        count = max(min(count, self.length - first), 0)
        if self._reader:
            self._reader.expect(0)
        lead = min(first, self._lead(first, self.length)) if first and count else 0
        check_samples((lead + count) * self.channels)
        try:
            if count and (first > lead or self._starts_late()):
                self._file.seek(first - lead)
        except library("soundfile").LibsndfileError as error:
            raise damaged_error("audio", error.error_string) from None
        if self._reader:
            self._reader.expect(self._reader.size * count // max(self.length, 1))
        if len(samples := self._next(lead + count)[lead:]) < count:
            found = first + len(samples)
            raise damaged_error("audio", f"it has {found} of its {self.length} samples")
        return samples

    def _starts_late(self) -> bool:
        """Of such an Opus file, libsndfile keeps the encoder's padding until it seeks."""
        return self._file.subtype == "OPUS" and bool(_LATE_START.search(self._file.extra_info))

    def _lead(self, first: int, length: int) -> int:
        """Returns how many samples before `first` must be decoded too, for want of a true seek."""
        if self._file.format == "MP3":  # a frame borrows bits from those before it
            return self.rate
        if self._file.subtype == "VORBIS" and length - first <= ogg.MOST_VORBIS_SAMPLES:
            # libsndfile lands too late within the last page, whose end is trimmed.
            tail = references.tail(self._data, 2 * ogg.LONGEST_PAGE)
            return max(first - length + ogg.samples_in_last_page(tail) + 1, 0)
        can_seek = library("soundfile").SoundFile.seekable(self._file)
        return 0 if can_seek and not self._file.subtype.startswith("DWVW") else first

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
