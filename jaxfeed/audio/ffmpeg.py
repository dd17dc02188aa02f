"""Opens a file of sound or video with PyAV, and turns FFmpeg's errors into `DataError`s."""

import contextlib
import functools
import io
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxfeed import extras
from jaxfeed.audio import containers
from jaxfeed.errors import DataError, raise_if_out_of_memory
from jaxfeed.rows.spec import Array
from jaxfeed.storage import limits

REMEDY = 'Replace it, or leave such rows out with on_error="skip".'
DECODER_OPTIONS = {"max_pixels": str(limits.PIXELS)}
# Other formats, such as playlists, would have FFmpeg open the files and addresses that they name.
_FORMATS = {
    "video": (
        "mov,matroska,avi,mpegts,mpeg,mpegvideo,flv,ivf,ogg,gif,h264,hevc",
        "MP4, MOV, WebM, Matroska, AVI, MPEG, FLV, Ogg or GIF",
    ),
    "audio": ("mov,matroska,aac,ogg,wav", "M4A, AAC, WebM, Matroska, Ogg or WAV"),
}


@functools.cache
def library() -> Any:
    return extras.load("av", "video", "Decoding video, AAC or WebM")


class _Bytes(io.BytesIO):
    def seek(self, offset: int, whence: int = 0) -> int:
        """A damaged header may point anywhere, and an error in a callback would be printed."""
        try:
            return super().seek(offset, whence)
        except (ValueError, OverflowError):
            return -1


@contextlib.contextmanager
def opened(data: bytes, kind: str) -> Iterator[Any]:
    """Yields the container of a file of the kind "video" or "audio"."""
    av, (allowed, names) = library(), _FORMATS[kind]
    if (stated := containers.stated_size(data)) > len(data):
        raise damaged_error(kind, f"it has {len(data)} of its {stated} bytes")
    try:
        container = av.open(
            _Bytes(data),
            "r",
            options=DECODER_OPTIONS,
            container_options={"format_whitelist": allowed, "protocol_whitelist": "none"},
            metadata_errors="ignore",
        )
    except (av.FFmpegError, ValueError) as error:
        raise_if_out_of_memory(error)
        raise DataError(
            f"The {kind} is no {names}, or is damaged: its {len(data)} bytes start with "
            f"{data[:16]!r}. {REMEDY}"
        ) from None
    with container:
        try:
            yield container
        except av.FFmpegError as error:
            raise damaged_error(kind, error.strerror) from None


def sound(data: bytes) -> tuple[Array, int]:
    """Returns a file's first track, in the shape `(samples, channels)`, and its rate."""
    with opened(data, "audio") as container:
        if not container.streams.audio or container.streams.audio[0].codec_context is None:
            raise DataError(f"The file has no sound that FFmpeg can decode. {REMEDY}")
        converter, parts, forms, count = library().AudioResampler("flt"), [], set(), 0
        for frame in container.decode(audio=0):
            forms.add((frame.sample_rate, channels := len(frame.layout.channels)))
            check_one_form(forms)
            check_samples(count := count + frame.samples * channels)
            parts += [each.to_ndarray().reshape(-1, channels) for each in converter.resample(frame)]
    if not parts:
        raise damaged_error("audio", "it has no samples")
    return np.concatenate(parts), forms.pop()[0]


def check_one_form(forms: set[tuple[int, int]]) -> None:
    if len(forms) > 1:
        raise DataError(f"The audio changes its (rate, channels) among {sorted(forms)}. {REMEDY}")


def check_samples(count: int) -> None:
    if count > limits.SAMPLES:
        raise DataError(
            f"The audio has {count} samples, over the limit of {limits.SAMPLES}. {REMEDY}"
        )


def damaged_error(kind: str, cause: Exception | str) -> DataError:
    raise_if_out_of_memory(cause)
    return DataError(f"The {kind} is cut short or damaged ({str(cause).rstrip('.')}). {REMEDY}")
