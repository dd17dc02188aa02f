"""The public functions of `jf.video`."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from jaxfeed import arguments, image
from jaxfeed.errors import DataError, SpecError
from jaxfeed.image import resampling
from jaxfeed.image.fields import check_clip
from jaxfeed.image.transforms import Size, checked_size
from jaxfeed.rows import named
from jaxfeed.rows.named import Name
from jaxfeed.rows.spec import Array
from jaxfeed.video import files

Video: TypeAlias = bytes | bytearray | memoryview | Array | Sequence[Any] | Mapping[str, Any]
Frames: TypeAlias = Sequence[int] | Array | slice | None


def decode(
    video: Video,
    frames: Frames = None,
    size: Size | None = None,
    *,
    field: Name = "video",
    interpolation: str = "bilinear",
) -> Any:
    """Decodes frames of a video to uint8 RGB, in the shape `(frames, height, width, 3)`.

    It starts from the keyframe before each frame that is wanted, and stops at the last. The video
    may also be a sequence of images, which is how TFDS stores one.

    Args:
        frames: Their indices, in any order and with repeats, or a slice. Negative ones count from
            the end. By default it decodes all.
        size: The size to resize each frame to: `(height, width)`, or one number for a square.
        field: The name of the video in a dict row. Name a nested field as `"clip/video"`.
        interpolation: As in `jf.image`.

    Raises:
        DataError: If the video is damaged, too large or in an unsupported format, or has no frame
            at one of the indices.
    """
    wanted = None if size is None else checked_size(size)
    arguments.choice("interpolation", interpolation, resampling.INTERPOLATIONS)
    frames, value = _checked_frames(frames), _video_in(video, field)
    if isinstance(value, bytes):
        pixels = _decode_file(value, frames, wanted, interpolation)
    else:
        chosen = [value[number] for number in _indices(frames, len(value))]
        pixels = image.decode(chosen, wanted, interpolation=interpolation)
    return named.replaced(video, field, pixels) if isinstance(video, Mapping) else pixels


def length(video: Video, *, field: Name = "video", into: str = "frames") -> Any:
    """Returns how many frames the video has, without decoding them.

    A dict row gets that as a new field, `into`, for `lengths_from=` or for choosing frames.
    """
    if isinstance(value := _video_in(video, field), bytes):
        with files.opened(value) as clip:
            count = clip.length
    else:
        count = len(value)
    return {**video, into: count} if isinstance(video, Mapping) else count


def _decode_file(
    data: bytes, frames: Array | slice, size: tuple[int, int] | None, interpolation: str
) -> Array:
    with files.opened(data) as clip:
        indices, (height, width) = _indices(frames, clip.length), size or clip.size
        check_clip(len(indices), height, width)
        places: dict[int, list[int]] = {}
        for place, number in enumerate(indices):
            places.setdefault(number, []).append(place)
        out = np.empty((len(indices), height, width, 3), np.uint8)
        for number, pixels in clip.frames(sorted(places)):
            if size is None and pixels.shape[:2] != clip.size:
                raise DataError(
                    f"Frame {number} has the height and width {pixels.shape[:2]}, but the video "
                    f"states {clip.size}. Give a size."
                )
            out[places[number]] = resampling.as_pillow_does(
                pixels, height, width, False, interpolation
            )
    return out


def _video_in(video: Video, field: Name) -> Any:
    """Returns a file's bytes, or a sequence of images."""
    value: Any = named.get(video, field) if isinstance(video, Mapping) else video
    is_array = isinstance(value, np.ndarray)
    if isinstance(value, bytes | bytearray | memoryview) or (
        is_array and value.ndim == 1 and value.dtype == np.uint8
    ):
        return bytes(value)
    if isinstance(value, list) or (is_array and value.ndim == (1 if value.dtype == object else 4)):
        return value
    found = f"an array of shape {value.shape}" if is_array else f"a {type(value).__name__}"
    raise TypeError(
        f"The video is {found}. Pass a file's bytes or a sequence of images; for a path, pass "
        "pathlib.Path(path).read_bytes()."
    )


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
