"""`jaxfeed inspect PATH`: says what a file, a folder or a URL holds, and how to read it."""

import itertools
import re
from typing import Any

import fsspec.core

import jaxfeed as jf
from jaxfeed.api.plan import Plan, node_of
from jaxfeed.cli import tables, texts
from jaxfeed.errors import DataError, SpecError
from jaxfeed.plan.node import stages_of
from jaxfeed.readers import image_folders
from jaxfeed.saving import save_format
from jaxfeed.storage import names, urls
from jaxfeed.storage.paths import Finder

_MOST_LISTED, _MOST_SHOWN = 2000, 3
# Each reader with its format, and the endings of its files. The last three cannot stream.
_FORMATS = {
    "read_parquet": ("Parquet", ".parquet", ".parq", ".pq"),
    "read_arrow": ("Arrow", ".arrow", ".arrows", ".feather"),
    "read_tfrecord": ("TFRecord", ".tfrecord", ".tfrecords", ".tfrec"),
    "read_array_record": ("ArrayRecord", ".array_record", ".arrayrecord"),
    "read_webdataset": ("WebDataset", ".tar", ".tgz"),
    "read_jsonl": ("JSON Lines", ".jsonl", ".ndjson", ".json"),
    "read_csv": ("CSV", ".csv", ".tsv"),
    "read_text": ("lines of text", ".txt"),
    "read_npy": ("NumPy arrays", ".npy"),
    "read_megatron": ("Megatron-LM's tokens", ".idx"),
    "read_images": ("images in folders", *image_folders.SUFFIXES),
}
_NEEDS_PATTERN = re.compile(r"\.(json|npy|idx)(\.\w+)?$")  # their readers take no folder of them
_STREAMING = list(_FORMATS)[:-3]


def show(path: str, most_rows: int) -> None:
    reader, what, given = _reader_for(path, _listed(path))
    options: dict[str, Any] = {"stream": True} if reader in (*_STREAMING, "read_tfds") else {}
    plan, options = _readable(getattr(jf, reader), given, options, most_rows)
    print(f"Format: {what}")
    source = None if reader == "read_images" else stages_of(node_of(plan))[0].op
    files = getattr(source, "files", None) or [
        s.file for s in getattr(source, "shards", ()) if hasattr(s, "file")
    ]
    if files:
        print(f"Shards: {len(files):,}, of {tables.size(sum(file.size for file in files))} in all")
        for file in itertools.islice(files, _MOST_SHOWN):
            print(f"  {texts.printable(file.path)}  {tables.size(file.size)}")
        print("  ...\n" * (len(files) > _MOST_SHOWN), end="")
    if isinstance(plan.cardinality, int):
        print(f"Rows: {plan.cardinality:,}")
    print()
    fields = node_of(plan).schema.fields
    tables.show(
        ["field", "spec"], [["row" + texts.printable(f.path), repr(f.spec)] for f in fields]
    )
    for number, row in enumerate(plan.take(most_rows)):
        print(f"\nRow {number}:", *texts.fields_of(row), sep="\n  ")
    written = "".join(f", {name}={value!r}" for name, value in options.items())
    shown = urls.redacted(given) if "://" in given else given
    print(f"\nTo read it:\n  jf.{reader}({shown!r}{written})")


def _readable(
    reader: Any, path: str, options: dict[str, Any], rows: int
) -> tuple[Plan, dict[str, Any]]:
    """Returns the plan, with the options that nulls or mixed values in its first rows call for."""
    plan = reader(path, **options)
    try:
        list(plan.take(max(rows, 1)))
    except DataError as error:
        cured = options | ({"nulls": "zero"} if 'nulls="zero"' in str(error) else {})
        if mixed := re.search(r"pass objects=\['([^'\\]+)'\]", str(error)):
            cured["objects"] = sorted({*options.get("objects", ()), mixed[1]})
        if cured == options:
            raise
        return _readable(reader, path, cured, rows)
    return plan, options


def _listed(path: str) -> list[str]:
    """Returns the first files in a folder, or those that a name or a pattern matches."""
    store, root = fsspec.core.url_to_fs(path)
    if not store.isdir(root):
        prefixed = path if store.exists(root) or not store.exists(f"{root}.idx") else f"{path}.idx"
        return [file.path for file in Finder("inspect", is_streaming=True).files(prefixed)]
    found = (f"{folder}/{name}" for folder, _, files in store.walk(root) for name in sorted(files))
    kept = (name for name in found if not names.is_junk(name.removeprefix(root)))
    return list(itertools.islice(kept, _MOST_LISTED))


def _reader_for(path: str, listed: list[str]) -> tuple[str, str, str]:
    """Returns the reader's name, the format, and the path to give it."""
    bare = [name.partition("?")[0].rpartition("/")[2].lower() for name in listed]
    if save_format.PLAN in bare:
        return "load", "a save of jaxfeed's", path
    if {"dataset_info.json", "features.json"} <= set(bare):
        return "read_tfds", "TensorFlow Datasets", path
    data = [name for name in bare if not names.is_about_data(name)] or bare
    endings = {
        reader: tuple(own + packed for own in suffixes for packed in names.COMPRESSED_SUFFIXES)
        for reader, (_, *suffixes) in _FORMATS.items()
    }
    counts = {r: sum(names.has_suffix(name, own) for name in data) for r, own in endings.items()}
    if not counts[reader := max(counts, key=counts.__getitem__)]:
        known = ", ".join(own[1] for own in _FORMATS.values())
        raise SpecError(
            f"The format of {path!r} is not known from its files' names, {bare[:3]}. "
            f"The known endings include {known}. For raw tokens, use "
            "jf.read_tokens with a dtype."
        )
    own = [name for name in data if names.has_suffix(name, endings[reader])]
    found = {match[0] if match else "" for match in map(_NEEDS_PATTERN.search, own)}
    if all(found) and fsspec.core.url_to_fs(path)[0].isdir(path):
        ending = min(found) if len(found) == 1 else f".{min(found).split('.')[1]}*"
        return reader, _FORMATS[reader][0], f"{path.rstrip('/')}/**/*{ending}"
    return reader, _FORMATS[reader][0], path.removesuffix(".idx")
