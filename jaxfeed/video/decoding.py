"""The public functions of `jf.video`."""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, cast

import numpy as np

from jaxfeed import arguments, image
from jaxfeed.errors import DataError, SpecError
from jaxfeed.image import resampling
from jaxfeed.image.fields import Fields, check_clip
from jaxfeed.image.transforms import Size, checked_size
from jaxfeed.rows import named
from jaxfeed.rows.named import Name
from jaxfeed.rows.spec import Array
from jaxfeed.storage import references
from jaxfeed.storage.files import File
from jaxfeed.storage.references import Root
from jaxfeed.video import files
from jaxfeed.video.indexed import Indexed
from jaxfeed.video.scanned import Scanned
from jaxfeed.video.track import UndecodedError

Video: TypeAlias = str | bytes | bytearray | memoryview | Array | Sequence[Any] | Mapping[str, Any]
Frames: TypeAlias = Sequence[int] | Array | slice | None


def decode(
    video: Video,
    frames: Frames = None,
    size: Size | None = None,
    *,
    field: Fields = "video",
    interpolation: str = "bilinear",
    rotate: bool = True,
    seconds: Sequence[float] | Array | None = None,
    root: Root = None,
) -> Any:
    """Decodes frames of a video to uint8 RGB, in the shape `(frames, height, width, 3)`.

    It starts from the keyframe before each frame that is wanted, and stops at the last. The video
    may also be a sequence of images, which is how TFDS stores one.

    Args:
        frames: Their indices, in any order and with repeats, or a slice. Negative ones count from
            the end. By default it decodes all.
        size: The size to resize each frame to: `(height, width)`, or one number for a square.
        field: The name of the video in a dict row, or `{name: interpolation}` for several. Name a
            nested field as `"clip/video"`.
        interpolation: As in `jf.image`.
        rotate: Whether to turn the frames of a file as it says, as players do.
        seconds: In place of `frames`, the times at which the frames are on show.
        root: A folder or a URL. The video is then a path below it, and is read by range.

    Raises:
        DataError: If the video is damaged, too large or in an unsupported format, or has no frame
            at one of the indices or times.
    """
    wanted = None if size is None else checked_size(size)
    if seconds is not None and frames is not None:
        raise SpecError(f"Both frames={frames!r} and seconds={seconds!r} are given. Omit one.")
    frames = _checked_frames(frames) if seconds is None else _checked_seconds(seconds)
    several = isinstance(field, Mapping)
    if several and not (field and isinstance(video, Mapping)):
        raise SpecError(f"field is {field!r}. Give a dict row, and name at least one field.")
    names: Any = field if several else {_checked_name(field): None}
    result: Any = video
    for name, own in names.items():
        own = arguments.choice("interpolation", own or interpolation, resampling.INTERPOLATIONS)
        if isinstance(value := _video_in(video, name, root), bytes | File):
            pixels = _decode_file(value, frames, wanted, own, rotate, seconds is not None)
        elif seconds is not None:
            raise SpecError(f"{name!r} is a sequence of images, which has no times. Pass frames=.")
        else:
            pixels = _decode_images(value, frames, wanted, own, name, several)
        result = named.replaced(result, name, pixels) if isinstance(video, Mapping) else pixels
    return result


def length(video: Video, *, field: Name = "video", into: str = "frames", root: Root = None) -> Any:
    """Returns how many frames the video has, without decoding them.

    A dict row gets that as a new field, `into`, for `lengths_from=` or for choosing frames.
    """
    if isinstance(value := _video_in(video, _checked_name(field), root), bytes | File):
        with files.opened(value) as clip:
            count = clip.length
    else:
        count = len(value)
    if not isinstance(video, Mapping):
        return count
    if into in video:
        raise SpecError(f"The row already has a field {into!r}. Name another with into=.")
    return {**video, into: count}


def info(video: Video, *, field: Name = "video", rotate: bool = True, root: Root = None) -> Any:
    """Returns a dict of `height`, `width`, `rate` (frames per second) and `seconds`.

    It decodes only the first frame, which tells whether the video is turned.
    """
    if not isinstance(file := _video_in(video, _checked_name(field), root), bytes | File):
        return image.info({"frames": file}, field="frames")
    height, width = _decode_file(file, np.zeros(1), None, "bilinear", rotate, True).shape[1:3]
    with files.opened(file, by_time=True) as track:
        return {"height": height, "width": width, "rate": track.rate, "seconds": track.seconds}


def _decode_file(
    file: File | bytes,
    frames: Array | slice,
    size: tuple[int, int] | None,
    interpolation: str,
    rotate: bool,
    by_time: bool,
) -> Array:
    options = frames, size, interpolation, rotate, by_time
    with contextlib.suppress(UndecodedError):
        return _pixels(files.opened(file, by_time), *options)
    return _pixels(files.from_start(file), *options)


def _pixels(
    opening: contextlib.AbstractContextManager[Indexed | Scanned],
    frames: Array | slice,
    size: tuple[int, int] | None,
    interpolation: str,
    rotate: bool,
    by_time: bool,
) -> Array:
    with opening as clip:
        indices: list[Any] = (
            cast(Array, frames).tolist() if by_time else _indices(frames, clip.length)
        )
        check_clip(len(indices), *(size or clip.size))
        places: dict[Any, list[int]] = {}
        for place, number in enumerate(indices):
            places.setdefault(number, []).append(place)
        out, find = None, clip.at_times if by_time else clip.numbered
        for number, pixels in clip.pixels(find(sorted(places)), places, rotate):
            height, width = size or pixels.shape[:2]
            if size is None and sorted((height, width)) != sorted(clip.size):
                raise DataError(
                    f"Frame {number} has the height and width {pixels.shape[:2]}, but the video "
                    f"states {clip.size}. Give a size."
                )
            out = np.empty((len(indices), height, width, 3), np.uint8) if out is None else out
            out[places[number]] = resampling.as_pillow_does(
                pixels, height, width, False, interpolation
            )
    assert out is not None
    return out


def _decode_images(
    images: Any,
    frames: Array | slice,
    size: tuple[int, int] | None,
    interpolation: str,
    name: Name,
    several: bool,
) -> Array:
    chosen = [images[number] for number in _indices(frames, len(images))]
    count, field = len(chosen), {name: interpolation} if several else name
    if all(map(_is_padding, chosen)):  # a real frame tells their shape
        chosen += itertools.islice(itertools.filterfalse(_is_padding, images), 1)
    row: Any = {name: chosen}
    pixels: Array = image.decode(row, size, field=field, interpolation=interpolation)[name]
    return pixels[:count]


def _is_padding(frame: Any) -> bool:
    return isinstance(frame, bytes) and not frame


def _checked_name(field: Any) -> Any:
    if not isinstance(field, str | tuple | int):
        raise SpecError(f'field is {field!r}. Give one name, such as "video".')
    return field


def _video_in(video: Video, field: Name, root: Root) -> Any:
    """Returns a file or its bytes, or a sequence of images."""
    value: Any = named.get(video, field) if isinstance(video, Mapping) else video
    if root is not None:
        return references.locate(root, value)
    is_array = isinstance(value, np.ndarray)
    if isinstance(value, bytes | bytearray | memoryview) or (
        is_array and value.ndim == 1 and value.dtype == np.uint8
    ):
        return bytes(value)
    if isinstance(value, list) or (is_array and value.ndim == (1 if value.dtype == object else 4)):
        return value
    found = f"an array of shape {value.shape}" if is_array else f"a {type(value).__name__}"
    raise TypeError(
        f"The video is {found}. Pass a file's bytes, a sequence of images, or a path and root=."
    )


def _checked_seconds(seconds: Any) -> Array:
    times = np.asarray(seconds)
    if times.ndim != 1 or times.dtype.kind not in "iuf" or not times.size:
        raise SpecError(f"seconds is {seconds!r}. Give one or more times, as in [0, 0.5].")
    if (wrong := times[~((times >= 0) & (times < 1 << 32))]).size:
        raise DataError(f"The video has no frame at {wrong[0]} s. Give times from 0 to its end.")
    return times


def _checked_frames(frames: Any) -> Array | slice:
    if isinstance(frames, np.random.Generator):
        raise TypeError("This function is not random. Give it to map, not to random_map.")
    if frames is None or isinstance(frames, slice):
        return frames or slice(None)
    if isinstance(frames, range):
        check_clip(len(frames), 1, 1)
    indices = np.asarray(frames)
    if indices.ndim != 1 or indices.dtype.kind not in "iu" or not indices.size:
        raise SpecError(
            f"frames is {frames!r}. Give one or more integer indices, as in range(16), or a slice."
        )
    return indices


def _indices(frames: Array | slice, count: int) -> list[int]:
    indices: list[int] = (
        list(range(count)[frames]) if isinstance(frames, slice) else frames.tolist()
    )
    if not indices or min(indices) < -count or max(indices) >= count:
        missing = next((n for n in indices if not -count <= n < count), frames)
        raise DataError(
            f"The video has {count} frames, and none at {missing}. Choose them by jf.video.length, "
            'or leave such rows out with on_error="skip".'
        )
    return [number % count for number in indices]
