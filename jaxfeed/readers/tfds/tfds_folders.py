"""Finds a dataset that TensorFlow Datasets has prepared, and the shards that a split string names.

TFDS lays out a data folder as `name/version` or `name/config/version`. The last of these holds
`dataset_info.json`, `features.json` and the shards.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import logging
import os
import re
from typing import Any, NamedTuple

from jaxfeed.errors import DataError, MissingFileError, SpecError
from jaxfeed.readers.tfds import tfds_splits
from jaxfeed.storage import limits, paths, urls
from jaxfeed.storage.files import File
from jaxfeed.storage.folders import Folder
from jaxfeed.storage.paths import Finder, Path

FORMATS = ("tfrecord", "array_record", "parquet")
_INFO, _FEATURES = "dataset_info.json", "features.json"
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"

_MOST_UNCHECKED = 1 << 24  # records in a shard; a file that is cut short may lack so many
_VERSION = re.compile(r"\d+\.\d+\.\d+")
_NO_DATASETS = ("downloads", "manual", "extracted")
_MOST_SEARCHED, _JSON_BYTES = 256, 1 << 28


class Shard(NamedTuple):
    """A file, how many records `dataset_info.json` says that it has, and those that are wanted."""

    file: File
    records: int
    rows: range


@dataclasses.dataclass(frozen=True)
class Prepared:
    """One version of one config of a dataset."""

    finder: Finder
    folder: str
    info: Any

    @classmethod
    def find(cls, finder: Finder, path: Path) -> Prepared:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"read_tfds takes the path or URL of one folder: not {path!r}.")
        (given,) = paths.entries(path, finder.reader)
        folder = given.rstrip("/") or given
        if (info := _json(finder, folder, _INFO)) is None:
            folder = _chosen(finder, folder)
            info = _json(finder, folder, _INFO)
        return cls(finder, folder, info)

    def path_of(self, name: str) -> str:
        return urls.redacted(f"{self.folder}/{name}")

    def features(self) -> tuple[Any, str]:
        """Returns the contents of `features.json`, and its path."""
        if (described := _json(self.finder, self.folder, _FEATURES)) is None:
            raise MissingFileError(
                f"read_tfds: {self.path_of(_FEATURES)!r} does not exist. Copy it too, or prepare "
                "the dataset with TFDS 4 or later. Without it, use read_tfrecord or "
                "read_array_record."
            )
        return described, self.path_of(_FEATURES)

    def shards(self, split: str) -> tuple[str, list[Shard]]:
        """Returns the file format, and the records that `split` names."""
        try:
            name, splits = self.info["name"], {s["name"]: s for s in self.info.get("splits", ())}
            lengths = {key: list(map(int, s.get("shardLengths", ()))) for key, s in splits.items()}
            formats = [self.info.get("fileFormat", FORMATS[0])]
            formats += self.info.get("alternativeFileFormats", ())
            if any(count < 0 for counts in lengths.values() for count in counts):
                raise ValueError("a shard's length is negative")
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise self._malformed(error) from None
        if (form := next((each for each in formats if each in FORMATS), None)) is None:
            raise SpecError(
                f"read_tfds: {self.path_of(_INFO)!r} gives the file format {formats[0]!r}. Prepare "
                f"the dataset in one of {list(FORMATS)}."
            )

        def shard_path(piece: tfds_splits.Piece) -> str:
            count = len(lengths[piece.split])
            index, total = (f"{n:0{max(len(str(count)), 5)}}" for n in (piece.shard, count))
            words = {"DATASET": name, "SPLIT": piece.split, "FILEFORMAT": form}
            words |= {"SHARD_INDEX": index, "NUM_SHARDS": total}
            words["SHARD_X_OF_Y"] = f"{index}-of-{total}"
            try:
                template = splits[piece.split].get("filepathTemplate") or _TEMPLATE
                return f"{self.folder}/" + re.sub(r"{(\w+)}", lambda m: words[m[1]], template)
            except (LookupError, TypeError) as error:
                raise self._malformed(error) from None

        pieces = tfds_splits.pieces(split, lengths, urls.redacted(self.folder))
        named = list(map(shard_path, pieces))
        try:
            distinct = list(dict.fromkeys(named))
            files = dict(zip(distinct, self.finder.files(distinct), strict=True))
        except MissingFileError as error:
            cause = re.split(r"\. Check ", str(error))[0].rstrip(".")
            raise MissingFileError(
                f"{cause}, but it is a shard of split={split!r}. Prepare or copy the dataset again."
            ) from None
        shards = []
        for path, piece in zip(named, pieces, strict=True):
            file, count = files[path], lengths[piece.split][piece.shard]
            if count > max(_MOST_UNCHECKED, limits.UNPACKED_RATIO * file.size):
                why = f"{file.path!r} cannot hold {count:,} records in {file.size:,} bytes"
                raise self._malformed(ValueError(why))
            shards.append(Shard(file, count, piece.rows))
        return form, shards

    def _malformed(self, error: Exception) -> DataError:
        return DataError(
            f"read_tfds: {self.path_of(_INFO)!r} does not describe a dataset as TFDS does "
            f"({error!r}). Prepare or copy the dataset again."
        )


def _json(finder: Finder, folder: str, name: str) -> Any:
    """Returns the contents of a file, or `None` if it does not exist."""
    try:
        file, *others = finder.files(f"{folder}/{name}")
    except MissingFileError:
        return None
    if others:
        raise SpecError(
            f"read_tfds: {urls.redacted(folder)!r} matches {len(others) + 1} folders, such as "
            f"{os.path.dirname(file.path)!r}. Pass one; to join several, use concatenate or mix."
        )
    try:
        if file.size > _JSON_BYTES:
            raise ValueError(f"its {file.size} bytes are over the limit of {_JSON_BYTES}")
        return json.loads(file.read_all()) or {}
    except (ValueError, RecursionError) as error:
        if isinstance(error, DataError):
            raise
        raise DataError(
            f"read_tfds: {file.path!r} is not JSON ({error}). Prepare or copy the dataset again."
        ) from None


def _children(finder: Finder, folder: str) -> list[str]:
    with contextlib.suppress(NotADirectoryError):
        if not urls.is_http(folder):
            return sorted(filter(None, Folder(folder, finder.options).sizes()))
    return []


def _versions(finder: Finder, folder: str, depth: int) -> list[str]:
    """Returns the folders of finished versions, down to `depth` folders below this one."""
    names = _children(finder, folder)
    found = [f"{folder}/{name}" for name in names if _VERSION.fullmatch(name)]
    found = [version for version in found if _INFO in _children(finder, version)]
    others = [n for n in names if not (_VERSION.fullmatch(n) or n[0] == "." or n in _NO_DATASETS)]
    for name in others[:_MOST_SEARCHED] if depth > 1 else ():
        found += _versions(finder, f"{folder}/{name}", depth - 1)
    return found


def _chosen(finder: Finder, folder: str) -> str:
    """Chooses as `tfds.load` does: the default config, and its highest version."""
    shown = urls.redacted(folder)
    metadata = _json(finder, folder, ".config/metadata.json")
    default = metadata.get("default_config_name") if isinstance(metadata, dict) else None
    versions = default and _versions(finder, f"{folder}/{default}", 1)
    if not (versions := versions or _versions(finder, folder, 1) or _versions(finder, folder, 3)):
        is_there = _children(finder, folder) or os.path.exists(folder) or urls.is_http(folder)
        why = f"holds no {_INFO}, at its top or in a version's folder" if is_there else ""
        raise MissingFileError(
            f"read_tfds: {shown!r} {why or 'does not exist'}. Pass the folder of a dataset that "
            "TFDS has prepared, such as '~/tensorflow_datasets/mnist'."
        )
    if len(parents := sorted(set(map(os.path.dirname, versions)))) > 1:
        choices = [parent[len(folder) + 1 :] for parent in parents]
        raise SpecError(
            f"read_tfds: {shown!r} holds several datasets or configs: {choices[:100]}. Pass one, "
            f"such as {f'{shown}/{choices[0]}'!r}."
        )
    newest = max(versions, key=lambda path: tuple(map(int, os.path.basename(path).split("."))))
    logging.getLogger("jaxfeed").info("read_tfds: reading %r.", urls.redacted(newest))
    return newest
