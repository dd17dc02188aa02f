"""Reads a sound file with libsndfile, and notices the damage that it would pass over."""

import contextlib
import functools
import io
import re
from typing import Any, Self

import numpy as np

from jaxfeed import extras
from jaxfeed.audio import mp3, ogg
from jaxfeed.errors import DataError
from jaxfeed.rows.spec import Array
from jaxfeed.storage import limits

# libsndfile reads what there is of a file that is cut short, and only says so in its log.
_SIZES = re.compile(r"(?:data|SSND|riff|(?:Data|Riff) [Ss]ize) +: (\d+) \(should be (\d+)\)")
_STREAMED_SIZES = range(0x7F00_0000, 1 << 32)  # what a program writes when it cannot seek back
_UNKNOWN_LENGTH = (1 << 63) - 1
_UNRECOGNISED = 1  # libsndfile's error code
_BLOCK = 1 << 16
_REMEDY = 'Replace it, or leave such rows out with on_error="skip".'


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


class Clip:
    """A sound file whose header has been read."""

    def __init__(self, data: bytes) -> None:
        if (stated := ogg.stated_size(data)) > len(data):
            raise _damaged_error(f"it has {len(data)} of its {stated} bytes")
        try:
            self._file = file = _reader()(_Bytes(mp3.with_true_length(data)))
        except ValueError as error:
            raise _damaged_error(error) from None
        except library("soundfile").LibsndfileError as error:
            if error.code != _UNRECOGNISED:
                raise _damaged_error(error.error_string) from None
            raise DataError(
                "The audio is no WAV, FLAC, Ogg, MP3 or other file that libsndfile reads, or is "
                f"damaged: its {len(data)} bytes start with {data[:16]!r}. {_REMEDY}"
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
            raise _damaged_error(f"it has {len(samples)} of its {self.length} samples")
        return samples

    def _next(self, count: int) -> Array:
        # libsndfile converts 8 KB at a time, and takes the GIL to fetch each piece.
        dtype = "int16" if self._file.subtype == "PCM_16" else "float32"
        try:
            samples: Array = self._file.read(count, dtype, always_2d=True)
        except library("soundfile").LibsndfileError as error:
            raise _damaged_error(error.error_string or f"error {error.code}") from None
        return samples * np.float32(2**-15) if dtype == "int16" else samples


def check_samples(count: int) -> None:
    if count > limits.SAMPLES:
        raise DataError(
            f"The audio has {count} samples, over the limit of {limits.SAMPLES}. {_REMEDY}"
        )


def _check_whole(log: str) -> None:
    for stated, found in _SIZES.findall(log) if "(should be" in log else ():
        if int(stated) > int(found) + 1 and int(stated) not in _STREAMED_SIZES:
            raise _damaged_error(f"it has {found} of its {stated} bytes")


def _damaged_error(error: Exception | str) -> DataError:
    return DataError(f"The audio is cut short or damaged ({str(error).rstrip('.')}). {_REMEDY}")
