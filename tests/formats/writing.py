"""Writes test files with other projects' libraries."""

import io
import struct
import tarfile

import google_crc32c
import numpy as np
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from PIL import Image

from tests.support import PUBLIC


def public(pattern):
    if not PUBLIC.is_dir():
        pytest.skip("the public test files are absent")
    found = sorted(PUBLIC.glob(pattern))
    assert found
    return found


def _messages(packed):
    """Returns the classes of Example and SequenceExample, with each map as a list of entries."""
    field = descriptor_pb2.FieldDescriptorProto
    lists = {"Bytes": field.TYPE_BYTES, "Floats": field.TYPE_FLOAT, "Ints": field.TYPE_INT64}
    layout = {name: [("value*", kind)] for name, kind in lists.items()} | {
        "Feature": [(name.lower(), name) for name in lists],
        "Entry": [("key", field.TYPE_BYTES), ("value", "Feature")],
        "Features": [("entry*", "Entry")],
        "List": [("feature*", "Feature")],
        "ListEntry": [("key", field.TYPE_BYTES), ("value", "List")],
        "Lists": [("entry*", "ListEntry")],
        "Record": [("features", "Features"), ("lists", "Lists")],
    }
    file = descriptor_pb2.FileDescriptorProto(name="example.proto")
    for name, members in layout.items():
        message = file.message_type.add(name=name)
        for number, (member, kind) in enumerate(members, 1):
            label = field.LABEL_REPEATED if member.endswith("*") else field.LABEL_OPTIONAL
            added = message.field.add(name=member.rstrip("*"), number=number, label=label)
            if isinstance(kind, str):
                added.type, added.type_name = field.TYPE_MESSAGE, kind
            else:
                added.type = kind
            if name in ("Floats", "Ints"):
                added.options.packed = packed
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Record"))


RECORDS = {packed: _messages(packed) for packed in (False, True)}


def _feature(values):
    kind = {bytes: "bytes", float: "floats", int: "ints"}[type(values[0])] if values else None
    return {kind: {"value": values}} if kind else {}


def example(features, sequences=None, packed=True):
    entries = [{"key": k.encode(), "value": _feature(v)} for k, v in features.items()]
    lists = [
        {"key": name.encode(), "value": {"feature": list(map(_feature, steps))}}
        for name, steps in (sequences or {}).items()
    ]
    record = RECORDS[packed](features={"entry": entries}, lists={"entry": lists} if lists else None)
    return record.SerializeToString()


def crc(data):
    value = google_crc32c.value(data)
    return struct.pack("<I", ((value >> 15 | value << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def header(length):
    return struct.pack("<Q", length) + crc(struct.pack("<Q", length))


def framed(records):
    return b"".join(header(len(record)) + record + crc(record) for record in records)


def saved(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def tar(members):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w") as archive:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return out.getvalue()


def picture(height=48, width=64):
    """A smooth image, whose left and right differ."""
    down, across = np.mgrid[0 : 1 : height * 1j, 0 : 1 : width * 1j]
    return (np.stack([down, across, 1 - down * across], axis=-1) * 255).astype(np.uint8)


def encoded(pixels, format="JPEG", mode="RGB", **options):
    out = io.BytesIO()
    Image.fromarray(pixels).convert(mode).save(out, format, **options)
    return out.getvalue()


def array_record(path, records, options="group_size:1"):
    from array_record.python.array_record_module import ArrayRecordWriter

    writer = ArrayRecordWriter(str(path), options)
    for record in records:
        writer.write(record)
    writer.close()
    return path
