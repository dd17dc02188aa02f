"""Opens a file of sound or video with PyAV, and turns FFmpeg's errors into `DataError`s."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from jaxfeed import extras
from jaxfeed.audio import containers
from jaxfeed.errors import DataError, raise_if_out_of_memory
from jaxfeed.storage import limits
from jaxfeed.storage.files import File
from jaxfeed.storage.references import Reader

REMEDY = 'Replace it, or leave such rows out with on_error="skip".'
DECODER_OPTIONS = {"max_pixels": str(limits.PIXELS)}
# Other formats, such as playlists, would have FFmpeg open the files and addresses that they name.
_FORMATS = {
    "video": (
        "mov,matroska,avi,mpegts,mpeg,mpegvideo,flv,ivf,ogg,gif,h264,hevc",
        "MP4, MOV, WebM, Matroska, AVI, MPEG, FLV, Ogg or GIF",
    ),
    "audio": (
        "mov,matroska,aac,ogg,wav,avi,mpegts,mpeg,flv",
        "M4A, AAC, WebM, Matroska, Ogg or WAV",
    ),
}


@functools.cache
def library() -> Any:
    return extras.load("av", "video", "Decoding video, AAC or WebM")


def container_of(reader: Reader, kind: str) -> Any:
    """Opens a file of the kind "video" or "audio"."""
    av, (allowed, names) = library(), _FORMATS[kind]
    try:
        return av.open(
            reader,
            "r",
            options=DECODER_OPTIONS,
            container_options={"format_whitelist": allowed, "protocol_whitelist": "none"},
            **({"metadata_errors": "ignore"} if av.__version__.startswith("18.") else {}),
        )
    except (av.FFmpegError, ValueError) as error:
        raise_if_out_of_memory(error)
        reader.seek(0)
        raise DataError(
            f"The {kind} is no {names}, or is damaged: its {reader.size} bytes start with "
            f"{reader.read(16)!r}. {REMEDY}"
        ) from None


@contextlib.contextmanager
def reading(reader: Reader, kind: str) -> Iterator[None]:
    with reader:
        try:
            yield
        except library().FFmpegError as error:
            raise damaged_error(kind, error.strerror) from None


def check_size(file: File | bytes, kind: str) -> None:
    """Of a file that is read by range, a cut is noticed only by the reads that reach it."""
    if isinstance(file, bytes) and (stated := containers.stated_size(file)) > len(file):
        raise damaged_error(kind, f"it has {len(file)} of its {stated} bytes")


@contextlib.contextmanager
def opened(file: File | bytes, kind: str) -> Iterator[Any]:
    check_size(file, kind)
    with reading(reader := Reader(file), kind), container_of(reader, kind) as container:
        reader.expect(0)
        yield container


def only(container: Any, stream: Any) -> None:
    """Lets FFmpeg pass over the packets of the other streams."""
    for other in container.streams:
        if other.index != stream.index:
            other.discard = library().stream.Discard.all


def seconds_of(container: Any, stream: Any) -> float | None:
    if stream.duration:
        return float(stream.duration * stream.time_base)
    return container.duration / library().time_base if container.duration else None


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
