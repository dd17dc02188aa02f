"""The public functions of `jf.audio`."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from jaxfeed import arguments
from jaxfeed.audio import files
from jaxfeed.audio.ffmpeg import check_samples
from jaxfeed.audio.files import Sound, library
from jaxfeed.errors import DataError, SpecError
from jaxfeed.rows import named
from jaxfeed.rows.named import Name
from jaxfeed.rows.spec import Array
from jaxfeed.storage import references
from jaxfeed.storage.files import File
from jaxfeed.storage.references import Root

Audio: TypeAlias = str | bytes | bytearray | memoryview | Array | Mapping[str, Any]
_NOT_GIVEN: Any = ...


def decode(
    audio: Audio,
    rate: int | None = _NOT_GIVEN,
    *,
    mono: bool = True,
    field: Name = "audio",
    seconds: Sequence[float] | None = None,
    root: Root = None,
) -> Any:
    """Decodes a WAV, FLAC, Ogg, MP3, AAC or other sound file to float32 samples.

    Full scale is -1 to 1.

    Args:
        rate: The samples per second to resample to. It must be given, since files may differ;
            `None` keeps each file's own.
        mono: Whether to average the channels, for the shape `(samples,)`. Otherwise the shape is
            `(samples, channels)`.
        field: The name of the file in a dict row. Name a nested field as `"audio/bytes"`.
        seconds: `(start, stop)`: decode only that stretch. It has `(stop - start) * rate` samples.
        root: A folder or a URL. The audio is then a path below it, and is read by range.

    Raises:
        DataError: If the file is damaged, too long, or in an unsupported format, or ends before
            `seconds` do.
    """
    file = _file_in(audio, field, root)
    if rate is _NOT_GIVEN:
        raise SpecError(
            "jf.audio.decode needs a rate, or clips of different rates would be mixed unnoticed. "
            "Pass one, as in functools.partial(jf.audio.decode, rate=16_000), or rate=None "
            "to keep each file's own."
        )
    rate, stretch = _checked_rate(rate), None if seconds is None else _checked_seconds(seconds)
    with references.naming(file), files.opened(file, stretch and stretch[1]) as clip:
        if stretch:
            samples, wanted = _stretch(clip, *stretch, rate or clip.rate)
        else:
            _resampled_length(clip.length or 0, clip, rate)
            samples = clip.read()
            wanted = _resampled_length(len(samples), clip, rate)
    if mono:
        samples = _averaged(samples)
    if rate not in (None, clip.rate):
        samples = library("soxr").resample(samples, clip.rate, rate)[:wanted]
        if len(samples) < wanted:  # soxr rounds a half either way
            samples = np.concatenate([samples, np.zeros((1, *samples.shape[1:]), np.float32)])
    return named.replaced(audio, field, samples) if isinstance(audio, Mapping) else samples


def length(
    audio: Audio,
    rate: int | None = None,
    *,
    field: Name = "audio",
    into: str = "samples",
    root: Root = None,
) -> Any:
    """Returns how many samples `decode` gives at this `rate`, from the file's header.

    A dict row gets that as a new field, `into`. Name it in `lengths_from=` of the map that decodes,
    and `bucket`, `pack` and `padded_batch` can then plan their batches without decoding.
    """
    rate = _checked_rate(rate)
    file = _file_in(audio, field, root)
    with references.naming(file), files.opened(file, None if root is None else 0) as clip:
        stored = len(clip.read()) if clip.length is None else clip.length
        samples = _resampled_length(stored, clip, rate)
    if not isinstance(audio, Mapping):
        return samples
    if into in audio:
        raise SpecError(f"The row already has a field {into!r}. Name another with into=.")
    return {**audio, into: samples}


def info(audio: Audio, *, field: Name = "audio", root: Root = None) -> dict[str, Any]:
    """Returns a dict of the file's own `rate`, and its length in `seconds`."""
    file = _file_in(audio, field, root)
    with references.naming(file), files.opened(file, 0) as clip:
        seconds = len(clip.read()) / clip.rate if clip.seconds is None else clip.seconds
    return {"rate": clip.rate, "seconds": float(seconds)}


def _stretch(clip: Sound, start: float, stop: float, rate: int) -> tuple[Array, int]:
    """Returns the stored samples between two times, and how many they make at `rate`."""
    wanted = round((stop - start) * rate)
    count = -(-wanted * clip.rate // rate)
    check_samples(max(wanted, count) * clip.channels)
    samples = clip.stretch(round(start * clip.rate), count)
    if (missing := count - len(samples)) > min(files.SLACK_SECONDS * clip.rate + 1, len(samples)):
        end = start + len(samples) / clip.rate if len(samples) else clip.seconds
        where = f", at {end:.6g}" if end else ""
        raise DataError(
            f"seconds is ({start}, {stop}), but the audio ends before that"
            f'{where}. Choose them by jf.audio.info, or pass on_error="skip".'
        )
    return np.pad(samples, ((0, missing), (0, 0))) if missing else samples, wanted


def _checked_seconds(seconds: Any) -> tuple[float, float]:
    times = np.asarray(seconds)
    if times.shape != (2,) or times.dtype.kind not in "iuf":
        raise SpecError(f"seconds is {seconds!r}. Give (start, stop), such as (0, 8.5).")
    start, stop = times.tolist()
    if not 0 <= start < stop < 1 << 32:
        raise DataError(f"seconds is ({start}, {stop}). Start at 0 or later, and stop after that.")
    return start, stop


def _checked_rate(rate: Any) -> int | None:
    if isinstance(rate, np.random.Generator):
        raise TypeError("This function is not random. Give it to map, not to random_map.")
    return None if rate is None else arguments.integer("rate", rate, 1)


def _file_in(audio: Audio, field: Name, root: Root) -> File | bytes:
    if not isinstance(field, str | tuple | int):
        raise SpecError(f"field is {field!r}. Give one name; for several, call this for each.")
    value = named.get(audio, field) if isinstance(audio, Mapping) else audio
    if root is not None:
        return references.locate(root, value)
    if isinstance(value, np.ndarray):
        if value.dtype != np.uint8 or value.ndim != 1:
            raise TypeError(
                f"The audio is an array of {value.dtype} with shape {value.shape}. Pass one file's "
                "bytes at a time. Samples need no decoding: resample them with soxr.resample."
            )
    elif not isinstance(value, bytes | bytearray | memoryview):
        raise TypeError(
            f"The audio is a {type(value).__name__}. Pass a file's bytes: for a path, "
            'root=; for a nested field, field="audio/bytes".'
        )
    return bytes(value)


def _resampled_length(stored: int, clip: Sound, rate: int | None) -> int:
    samples = stored if rate is None else (2 * stored * rate + clip.rate) // (2 * clip.rate)
    check_samples(samples * clip.channels)
    return samples


def _averaged(samples: Array) -> Array:
    """Adds up whole channels, which is many times faster than `mean` along a short axis."""
    channels = samples.shape[1]
    if channels == 1:
        return samples[:, 0]
    with np.errstate(all="ignore"):  # a float file may hold anything
        total: Array = samples[:, 0] + samples[:, 1]
        for channel in range(2, channels):
            total += samples[:, channel]
        total /= channels
    return total
