"""Reads the `features.json` of TensorFlow Datasets: the leaves of a row, and how each is stored.

TFDS has written that file in two forms. The present one is a protocol buffer as JSON, in which a
feature has a key that names its kind. The older one gives a class under `type`, and its `content`.
"""

import dataclasses
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxfeed.errors import DataError, SpecError
from jaxfeed.readers import nested
from jaxfeed.readers.nested import Leaf
from jaxfeed.rows.spec import Shape, Spec
from jaxfeed.storage import limits

# TFDS's classes, each with its kind. A subclass of the user's own has the kind of its base.
_KINDS = {
    "Audio": "audio",
    "BBoxFeature": "boundingbox",
    "ClassLabel": "classlabel",
    "Dataset": "sequence",
    "FeaturesDict": "featuresdict",
    "Image": "image",
    "LabeledImage": "image",
    "Scalar": "tensor",
    "Sequence": "sequence",
    "Tensor": "tensor",
    "Text": "text",
    "Translation": "translation",
    "TranslationVariableLanguages": "translation",
    "Video": "video",
}

_MOST_FILLED = 1 << 24  # entries of a feature that a record may lack
_ENCODINGS = ("none", "bytes", "zlib")
_BYTES, _TEXT, _INTEGERS = Spec((), bytes), Spec((), str), Spec((), np.int64)


@dataclasses.dataclass(frozen=True)
class Feature(Leaf):
    """A leaf of a TFDS row. Its spec has an axis for each sequence, and then those of one entry.

    Attributes:
        sequences: How many sequences it lies within.
        encoding: `"none"` for a list of values; `"bytes"` or `"zlib"` for one string per entry.
        default: What TFDS gives for an optional feature that a record lacks.
        complaint: Why it cannot be read, if so.
    """

    sequences: int = 0
    encoding: str = "none"
    default: Any = None
    complaint: str = ""

    def __str__(self) -> str:
        return repr("/".join(self.keys))

    @property
    def shape(self) -> Shape:
        return self.spec.shape or ()

    @property
    def entry_shape(self) -> Shape:
        return self.shape[self.sequences :]

    @property
    def stores_shapes(self) -> bool:
        """Whether each entry's shape is stored beside it, as its size alone would not tell it."""
        return self.entry_shape.count(None) > 1

    @property
    def is_ambiguous(self) -> bool:
        """Whether it is one list of values with several free axes, which TFDS cannot read back."""
        axes = self.shape if self.sequences < 2 else (None, *self.entry_shape)
        return self.encoding == "none" and axes.count(None) > 1

    def stored(self) -> dict[str, Spec]:
        """Returns its lists in an Example: the values, any shapes, then any sequences' lengths."""
        name = "/".join(self.keys)
        dtype = np.int64 if self.spec.dtype == np.dtype(np.uint64) else self.spec.dtype
        values = Spec((), dtype) if self.encoding == "none" else _BYTES
        lists = {f"{name}/value": values, f"{name}/shape": _INTEGERS}
        lists = lists if self.stores_shapes else {name: values}
        if self.sequences < 2:
            return lists
        levels = (f"{next(iter(lists))}/ragged_row_lengths_{n}" for n in range(self.sequences - 1))
        flat = {f"{key}/ragged_flat_values": spec for key, spec in lists.items()}
        return flat | dict.fromkeys(levels, _INTEGERS)


def features(described: Any, columns: Sequence[str] | None, where: str) -> list[Feature]:
    """Returns the leaves under `columns`, given the contents of the file `where`."""
    try:
        found = list(_walk(described, (), (), 0))
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise DataError(
            f"read_tfds: {where!r} does not describe features as TFDS does ({error!r}). Prepare or "
            "copy the dataset again."
        ) from None
    if not found or not found[0].keys:
        why = found[0].complaint if found else ""
        raise SpecError(
            f"read_tfds: the row of {where!r} {why or 'has no named feature'}. Read the shards "
            "with read_tfrecord or read_array_record."
        )
    if columns is not None:
        names = [_names(feature) for feature in found]
        known = list(dict.fromkeys(name for each in names for name in each))
        dotted = {name.replace("/", "."): name for name in known} | {name: name for name in known}
        given = [dotted.get(name, name) for name in columns]
        wanted = set(nested.chosen("read_tfds", given, known, repr(where)))
        found = [f for f, each in zip(found, names, strict=True) if wanted.intersection(each)]
    for feature in found:
        why = feature.complaint
        if feature.is_ambiguous:
            why = f"has the shape {feature.shape}, but was stored with no encoding= to keep that"
        if why:
            raise SpecError(f"read_tfds: {feature} in {where!r} {why}. Leave it out of columns=.")
    return found


def _names(feature: Feature) -> list[str]:
    return ["/".join(feature.keys[: count + 1]) for count in range(len(feature.keys))]


def _walk(described: Any, keys: tuple[str, ...], axes: Shape, depth: int) -> Iterator[Feature]:
    """Yields the leaves of one feature, which lies within sequences of the lengths `axes`."""
    if depth > limits.NESTING:
        raise ValueError(f"it nests deeper than the limit of {limits.NESTING}")
    name, kind, content = _opened(described)
    options = _options(content)

    def leaf(spec: Spec, inner: Shape = (), key: tuple[str, ...] = (), **rest: Any) -> Feature:
        whole = Spec((*axes, *inner, *(spec.shape or ())), spec.dtype)
        return Feature((*keys, *key), whole, sequences=len(axes) + len(inner), **rest)

    if kind == "featuresdict":
        members = content.get("features", {})
        is_old = not isinstance(members, dict) or isinstance(members.get("type"), str)
        for key, member in (members if members and not is_old else content).items():
            yield from _walk(member, (*keys, key), axes, depth + 1)
    elif kind == "sequence":
        length = _size(options.get("length"))
        yield from _walk(options["feature"], keys, (*axes, length), depth + 1)
    elif kind == "translation":
        if options.get("variablelanguagesperexample") or name == "TranslationVariableLanguages":
            yield from (leaf(_TEXT, (None,), (key,)) for key in ("language", "translation"))
        else:
            yield from (leaf(_TEXT, key=(language,)) for language in options["languages"])
    elif kind == "text":
        yield leaf(Spec((None,), np.int64) if options.get("useencoder") else _TEXT)
    elif kind == "classlabel":
        yield leaf(_INTEGERS)
    elif kind == "image" or (kind == "audio" and options.get("lazydecode")):
        yield leaf(_BYTES)
    elif kind == "video":
        yield leaf(_BYTES, _shape(options.get("shape"))[:1] or (None,))
    elif kind == "boundingbox":
        yield leaf(Spec((4,), options.get("dtype", "float32")))
    elif kind in ("tensor", "audio"):
        spec, encoding, complaint = _tensor(options)
        if options.get("optional") and math.prod(n or 1 for n in spec.shape or ()) > _MOST_FILLED:
            complaint = f"is optional, and its shape {spec.shape} has over {_MOST_FILLED:,} entries"
        default = _lowest(spec) if options.get("optional") and not complaint else None
        yield leaf(spec, encoding=encoding, default=default, complaint=complaint)
    else:
        yield leaf(_BYTES, complaint=f"is of the kind {name!r}, not one of {list(_KINDS)}")


def _opened(described: Mapping[str, Any]) -> tuple[str, str | None, Any]:
    """Returns the name of a feature's class, its kind, and its content."""
    fields = _options(described)
    name = str(fields.get("pythonclassname") or fields.get("type") or "").rpartition(".")[2]
    if kind := next((kind for kind in _KINDS.values() if kind in fields), None):
        return name, kind, fields[kind]
    if "type" not in fields and "jsonfeature" not in fields:
        if not name:
            raise ValueError(f"a feature has the keys {list(described)}, and so no kind")
        return name, None, {}
    content = fields["content"] if "type" in fields else fields["jsonfeature"].get("json", "{}")
    return name, _KINDS.get(name), json.loads(content) if isinstance(content, str) else content


def _options(content: Mapping[str, Any]) -> dict[str, Any]:
    """Spells `lazyDecode` and `lazy_decode` alike."""
    return {key.replace("_", "").lower(): value for key, value in content.items()}


def _size(size: Any) -> int | None:
    return None if size is None or int(size) < 0 else int(size)


def _shape(shape: Any) -> Shape:
    return tuple(
        map(_size, shape.get("dimensions", ()) if isinstance(shape, dict) else shape or ())
    )


def _tensor(options: Mapping[str, Any]) -> tuple[Spec, str, str]:
    """Returns a tensor's spec, its encoding, and any reason why it cannot be read."""
    dtype, encoding = options["dtype"], str(options.get("encoding") or "none").lower()
    shape = _shape(options.get("shape"))
    if encoding not in _ENCODINGS:
        return _BYTES, "none", f"has the encoding {encoding!r}, not one of {list(_ENCODINGS)}"
    if dtype in ("string", "object", "str"):
        return Spec(shape, bytes), "none", ""
    try:
        spec = Spec(shape, dtype)
    except TypeError:
        return _BYTES, "none", f"has the dtype {dtype!r}, which NumPy does not know"
    if spec.is_text or (encoding == "none" and not nested.is_real(spec)):
        return _BYTES, "none", f"has the dtype {dtype!r}, which an Example cannot hold"
    return spec, encoding, ""


def _lowest(spec: Spec) -> Any:
    kind = spec.storage.kind
    if kind in "iu":
        return np.iinfo(spec.storage).min
    return float(np.finfo(spec.storage).min) if kind == "f" else spec.zero
