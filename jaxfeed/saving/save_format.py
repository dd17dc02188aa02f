"""The files of a saved plan. `docs/reference/saving.md` describes them for others."""

import contextlib
import io
import json
import re
import struct
import zipfile
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxfeed.errors import DataError
from jaxfeed.rows import columns, flat, ragged
from jaxfeed.rows.columns import Column
from jaxfeed.rows.flat import INT
from jaxfeed.rows.spec import Array, Schema, Spec
from jaxfeed.storage import pages
from jaxfeed.storage.files import File

FORMAT_VERSION = 1
PLAN, ALL_SHARDS = "saved.json", "shards.json"
OWN_FILE = re.compile(r"\.?(saved\.json|shards\.json|shard-\d+-\d+\.(json|npz))(\.\w+\.partial)?")
_ALIGNMENT, _HEADER_BYTES = 64, 50  # a zip member's header, with its 64-bit sizes but not its name
_PADDING_FIELD = 0x4246  # any extra field will do, since readers pass over those they do not know


def stem(task: int, number: int) -> str:
    """Names a task's shard. Its rows are in a `.npz`, and its description in a `.json`."""
    return f"shard-{task:06d}-{number:06d}"


def sealed(value: dict[str, Any]) -> bytes:
    return json.dumps(value | {"checksum": zlib.crc32(json.dumps(value).encode())}).encode()


def unsealed(file: File) -> dict[str, Any]:
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        value: dict[str, Any] = json.loads(file.read(0, file.size))
        if value.pop("checksum") == zlib.crc32(json.dumps(value).encode()):
            return value
    raise DataError(f"{file.path!r} is damaged. Copy it again, or delete it and save again.")


def encode(schema: Schema, found: Sequence[Column]) -> tuple[bytes, dict[str, Any]]:
    """Returns a shard's `.npz`, and what a reader needs to know to fetch ranges of it."""
    arrays, shapes = dict[str, Array](), []
    for number, (field, column) in enumerate(zip(schema.fields, found, strict=True)):
        each = columns.shapes(column, len(field.spec.shape or ()))
        varies = (each != each[0]).any(axis=0)
        shapes.append([None if v else n for n, v in zip(each[0].tolist(), varies, strict=True)])
        arrays |= {f"{number}.{kind}": a for kind, a in _arrays(field.spec, column, each).items()}
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as archive:

        def add(name: str, array: Array) -> int:
            info = _aligned(f"{name}.npy", out.tell())
            with archive.open(info, "w", force_zip64=True) as member:
                header = np.lib.format.header_data_from_array_1_0(array)
                np.lib.format.write_array_header_1_0(member, header)
                start = out.tell()
                member.write(array.reshape(-1).view(np.uint8).data)
            return start

        places = {name: add(name, array) for name, array in arrays.items()}
        with out.getbuffer() as written:
            covered, sums = len(written), pages.checksums(written)
        checksums_at = add("checksums", sums)
    data = out.getvalue()
    described = {"rows": len(found[0]), "bytes": len(data), "shapes": shapes, "arrays": places}
    return data, described | {
        "covered": covered,
        "checksums_at": checksums_at,
        "seal": zlib.crc32(sums.data),
    }


def _aligned(name: str, start: int) -> zipfile.ZipInfo:
    """Pads a member's header, so that arrays in different shards can be indexed as one."""
    info = zipfile.ZipInfo(name)
    padding = -(start + _HEADER_BYTES + len(name) + 4) % _ALIGNMENT
    info.extra = struct.pack("<HH", _PADDING_FIELD, padding) + bytes(padding)
    return info


def _arrays(spec: Spec, column: Column, shapes: Array) -> dict[str, Array]:
    values = flat.flatten(column)
    arrays = {"values": values if values.dtype.kind != "V" else values.view(f"u{values.itemsize}")}
    if spec.is_text:
        text, arrays["values"] = flat.encode_text(values)
        arrays["text"] = np.frombuffer(text, np.uint8)
    if not spec.is_fixed:
        arrays["offsets"] = ragged.offsets_of(shapes.prod(axis=1)).astype(INT)
        if shapes.shape[1] > 1:
            arrays["shapes"] = shapes.astype(INT)
    return arrays
