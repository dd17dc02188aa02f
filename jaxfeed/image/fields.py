"""Finds the images in a row, with the options of each, and puts the results back."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jaxfeed import arguments
from jaxfeed.errors import DataError, SpecError
from jaxfeed.image.codecs import Source
from jaxfeed.image.resampling import INTERPOLATIONS
from jaxfeed.rows import named
from jaxfeed.rows.marked_arrays import WHOLE_BATCH
from jaxfeed.rows.named import Name
from jaxfeed.rows.spec import Array
from jaxfeed.storage import limits, references
from jaxfeed.storage.references import Root

Image: TypeAlias = str | bytes | bytearray | memoryview | Array | Sequence[Any] | Mapping[str, Any]
Fields: TypeAlias = Name | Mapping[Any, str | None]
Modes: TypeAlias = str | Mapping[Any, str] | None
Fills: TypeAlias = float | Sequence[float] | Mapping[Any, float | Sequence[float]]

_MODES = ("RGB", "L", "native")
_ONE_BAND = ("1", "L", "P", "I", "I;16", "F")  # Pillow's modes


class _Default(str):
    """A name that the caller did not give."""


IMAGE = _Default("image")


class Field(NamedTuple):
    """One image, or the frames of a clip."""

    name: Name
    sources: list[Source | None]  # `None` is a frame of padding
    interpolation: str | None
    mode: str
    has_frames: bool
    is_flat: bool  # it is an array with no axis of channels, and stays so
    is_batch: bool = False
    blanks: int | None = None  # if it has only frames of padding, how many; `sources` has a pixel

    def computed(self, compute: Callable[[Source, "Field"], Array]) -> Array:
        if not self.has_frames:
            pixels = compute(self.sources[0], self)  # type: ignore[arg-type]
            return pixels[..., 0] if self.is_flat else pixels
        if self.blanks is not None:
            pixels = compute(self.sources[0], self)  # type: ignore[arg-type]
            if pixels.shape[:2] == (1, 1):
                raise DataError(
                    f"{self.name!r} has no frames, or only empty ones, so their size is unknown. "
                    "Use a function that takes a size, such as jf.image.resize."
                )
            return np.zeros((self.blanks, *pixels.shape), pixels.dtype)
        out = None
        for number, source in enumerate(self.sources):
            if source is None:
                continue
            pixels = compute(source, self)
            if out is None:
                check_clip(len(self.sources), *pixels.shape[:2])
                out = np.zeros((len(self.sources), *pixels.shape), pixels.dtype)
            if (pixels.shape, pixels.dtype) != (out.shape[1:], out.dtype):
                raise DataError(
                    f"Frame {number} of {self.name!r} gives {pixels.dtype} {pixels.shape}, "
                    f"but the first gives {out.dtype} {out.shape[1:]}. Give a size and a "
                    "mode that suit them all."
                )
            out[number] = pixels
        assert out is not None
        return out[..., 0] if self.is_flat else out

    def fill(self, fills: Fills, pixels: Array) -> Array:
        """Returns the pixel with which to pad this field."""
        value = fills.get(self.name, 0) if isinstance(fills, Mapping) else fills
        if np.asarray(value).dtype.kind not in "biuf":
            raise SpecError(f"fill is {value!r}. Give a number, or one for each channel.")
        with np.errstate(invalid="ignore"):
            fill = np.asarray(value).astype(pixels.dtype)
        is_exact = pixels.dtype.kind == "f" or np.array_equal(fill, value)
        if fill.shape not in ((), pixels.shape[2:]) or not is_exact:
            raise SpecError(
                f"fill is {value!r}, but {self.name!r} has {pixels.shape[2]} channel(s) of "
                f"{pixels.dtype}. Give a value that fits, or one for each field: {{name: fill}}."
            )
        return np.broadcast_to(fill, pixels.shape[2:])


class Images(NamedTuple):
    """What one call works on."""

    row: Any
    fields: list[Field]

    @classmethod
    def of(
        cls,
        image: Image,
        field: Fields,
        interpolation: str | None,
        mode: Modes,
        exif: bool,
        root: Root = None,
    ) -> "Images":
        if isinstance(field, str) and interpolation is None and mode is None and root is None:
            row = image if type(image) is dict else None
            if type(file := image if row is None else row.get(field)) is bytes:  # the usual call
                return cls(row, [Field(field, [Source.of(file, exif)], None, "RGB", False, False)])
        is_row, several = isinstance(image, Mapping), not isinstance(field, str | tuple | int)
        if several and not (is_row and isinstance(field, Mapping) and field):
            raise SpecError(
                f"field is {field!r}, and the image is a {type(image).__name__}. Give one name, "
                'or a dict row and {name: interpolation}, such as {"image": "bilinear", "mask": '
                '"nearest"}.'
            )
        wanted: Any = field if several else {field: interpolation}
        if mode is not None:
            check_names("mode", mode, wanted)
        found = []
        for name, own in wanted.items():
            if (own := interpolation if own is None else own) is not None:
                arguments.choice("interpolation", own, INTERPOLATIONS)
            own_mode = mode.get(name) if isinstance(mode, Mapping) else mode
            value: Any = named.get(image, name) if is_row else image  # type: ignore[arg-type]
            if name is IMAGE and is_row and _holds_files(value) and not _is_batch(value):
                raise SpecError(
                    f"{name!r} is an array of {len(value)} files, which may be a batch. Call this "
                    'function before batch; if they are the frames of a clip, pass field="image".'
                )
            value = value if root is None else _files_at(root, value)
            found.append(_opened(name, value, own, own_mode, exif, several, is_row))
        return cls(image if is_row else None, _with_flat_frames(found) if several else found)

    def size(self) -> tuple[int, int]:
        """Returns the height and width that all the images share."""
        first = self.fields[0].sources[0]
        if first is not None and len(self.fields) == 1 and not self.fields[0].has_frames:
            return first.height, first.width
        real = [field for field in self.fields if field.blanks is None] or self.fields
        sizes = {s[:2]: field.name for field in real for s in field.sources if s is not None}
        if len(sizes) > 1:
            (one, name), (other, other_name), *_ = sizes.items()
            raise DataError(
                f"An image of {name!r} has the height and width {one}, but one of {other_name!r} "
                f"has {other}, so one box cannot serve both. Resize them to one size first; if "
                "EXIF has turned only one of them, pass exif=False."
            )
        return next(iter(sizes))

    def draws(self, rng: np.random.Generator, shape: int | tuple[int, int]) -> Any:
        """Returns lists of random numbers from 0 to 1, which all the fields and frames share."""
        if not hasattr(rng, "random"):
            raise TypeError(
                f"rng is {rng!r}, which is no numpy.random.Generator. Give this function to "
                "random_map, and pass on the generator that it supplies."
            )
        for field in self.fields:
            if field.is_batch:
                raise SpecError(
                    f"{field.name!r} is a whole batch, whose images would all get the same random "
                    "draw. Call random_map before batch; if the batch is one clip, pass a copy, "
                    "and name it with field=."
                )
        return rng.random(shape).tolist()

    def map(self, compute: Callable[[Source, Field], Array]) -> Any:
        """Returns the row or the bare image, with `compute` applied to each image or frame."""
        if (row := self.row) is None:
            return self.fields[0].computed(compute)
        for field in self.fields:
            row = named.replaced(row, field.name, field.computed(compute))
        return row


def check_names(option: str, value: Any, names: Any) -> None:
    """Refuses an option that is given for each field, if it names another field."""
    if isinstance(value, Mapping) and (strays := [name for name in value if name not in names]):
        raise SpecError(f"{option} names {strays[0]!r}, but the fields are {list(names)}.")


def _holds_files(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == object and value.ndim == 1


def _is_batch(value: Any) -> bool:
    return any(value is each for each in WHOLE_BATCH.get())


def _files_at(root: Any, paths: Any) -> Any:
    """Among frames, an empty path is padding."""
    if not (isinstance(paths, list) or np.ndim(paths)):
        return references.whole(references.locate(root, paths))
    check_clip(len(paths), 1, 1)
    return [_files_at(root, path) if path else b"" for path in paths]


def _opened(
    name: Name,
    value: Any,
    interpolation: str | None,
    mode: Any,
    exif: bool,
    several: bool,
    is_row: bool,
) -> Field:
    is_array = isinstance(value, np.ndarray)
    holds_files = is_row and _holds_files(value)
    has_frames = isinstance(value, list) or holds_files or (is_array and value.ndim == 4)
    if has_frames:
        check_clip(len(value), 1, 1)
        sources = [
            None if isinstance(frame, bytes) and not frame else Source.of(frame, exif)
            for frame in value
        ]
    else:
        sources = [Source.of(value, exif)]
    if (first := next(filter(None, sources), None)) is None:
        pixel = Source.of(np.zeros((1, 1, 1 if mode == "L" else 3), np.uint8))
        return Field(name, [pixel], interpolation, mode or "RGB", True, False, False, len(sources))
    if mode is None:
        mode = "native" if several and (interpolation == "nearest" or first.is_deep) else "RGB"
    if arguments.choice("mode", mode, _MODES) != "RGB":
        has_labels = mode == "native" and first.has_labels
        interpolation = "nearest" if has_labels else interpolation or "bilinear"
    is_plane = value.ndim == 2 if is_array else is_row and getattr(value, "mode", "") in _ONE_BAND
    is_batch = has_frames and _is_batch(value)
    is_flat = mode == "native" and is_plane
    return Field(name, sources, interpolation, mode, has_frames, is_flat, is_batch)


def _with_flat_frames(fields: list[Field]) -> list[Field]:
    """Beside a clip, an array of its `(frames, height, width)` is frames too, and no one image."""
    clips = {
        (len(field.sources), *source[:2])
        for field in fields
        if field.has_frames
        for source in filter(None, field.sources)
    }

    def framed(field: Field) -> Field:
        array = None if field.has_frames or field.is_flat else field.sources[0]
        if array is None or getattr(array.content, "shape", None) not in clips:
            return field
        sources: list[Source | None] = list(map(Source.of, array.content))
        return field._replace(sources=sources, has_frames=True, is_flat=field.mode == "native")

    return list(map(framed, fields)) if clips else fields


def check_clip(frames: int, height: int, width: int) -> None:
    if frames > limits.FRAMES or frames * height * width > limits.CLIP_PIXELS:
        raise DataError(
            f"There are {frames} frames, over the limit of {limits.FRAMES} frames and "
            f"{limits.CLIP_PIXELS} pixels in all. Take fewer frames, or a smaller size."
        )
