"""Image files, labelled by the folders that they lie in."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxfeed import image
from jaxfeed.errors import DataError, MissingFileError, SpecError
from jaxfeed.lazy import lazy
from jaxfeed.plan.contracts.column_source import ReadRequest
from jaxfeed.readers import nested
from jaxfeed.readers.files import FileSource
from jaxfeed.readers.framing import BadRecordError
from jaxfeed.rows.columns import Column
from jaxfeed.rows.spec import Array, Schema, Spec
from jaxfeed.runtime.jobs import thread_map
from jaxfeed.storage import files, index, limits, names, paths, shard_sets, stores, urls
from jaxfeed.storage.files import File
from jaxfeed.storage.paths import Finder, Paths

_EXTENSIONS = "jpg jpeg jpe jfif png ppm pgm pbm pnm tif tiff webp avif bmp gif"
SUFFIXES = tuple(f".{extension}" for extension in _EXTENSIONS.split())
_COLUMNS = {"image": bytes, "label": np.int64, "class_name": str, "path": str}
_FILES_IN_A_SCAN = 1024


class _Files(Sequence[File]):
    """Holds millions of files in a few arrays."""

    def __init__(self, found: Sequence[File]) -> None:
        self._stores = list({id(file.store): file.store for file in found}.values())
        places = {id(store): number for number, store in enumerate(self._stores)}
        self._store_of = np.array([places[id(file.store)] for file in found], np.int32)
        self._sizes = np.array([file.size for file in found], np.int64)
        texts = [os.fsencode(f"{file.path}\0{file.stamp}\0{file.name}") for file in found]
        self._text, self._ends = b"".join(texts), np.cumsum(list(map(len, texts)))

    def __len__(self) -> int:
        return len(self._sizes)

    def __getitem__(self, number: Any) -> Any:
        start = self._ends[number - 1] if number else 0
        path, stamp, name = os.fsdecode(self._text[start : self._ends[number]]).split("\0")
        return File(
            path, int(self._sizes[number]), stamp, self._stores[self._store_of[number]], name
        )


def _labelled(
    finder: Finder, given: Paths, has_classes: bool, needs_classes: bool
) -> tuple[list[tuple[str, File]], set[str]]:
    """Returns each image with its class, and the classes that have a folder."""
    found, classes = [], set()
    for entry in paths.entries(given, finder.reader):
        if not finder.is_folder(entry):
            named = finder.files(entry)
            folders = {os.path.dirname(file.path) for file in named}
            if needs_classes and len(folders) > 1 == len(set(map(os.path.basename, folders))):
                raise DataError(
                    f"read_images: {min(folders)!r} and {max(folders)!r} have the same name, so "
                    "there is one label. Pass the folder that holds the classes, or pass classes=."
                )
            found += [(os.path.basename(os.path.dirname(file.path)), file) for file in named]
            continue
        listed, shown = finder.list_folder(entry), urls.redacted(entry)
        above_classes = {name.partition("/")[0] for name, _ in listed if name.count("/") > 1}
        if not has_classes and (splits := sorted(filter(names.is_split, above_classes))):
            raise DataError(
                f"read_images: the folders {splits} in {shown!r} look like splits, not classes. "
                f"Pass one, such as {os.path.join(shown, splits[-1])!r}; or list them in classes=."
            )
        tops = {name.partition("/")[0] for name, _ in listed if "/" in name}
        if not has_classes:  # a class may have such a word in its name, but not most of them
            splits = list(filter(names.splits_in, tops))
            splits = splits if 2 * len(splits) > len(tops) else list(filter(names.is_split, tops))
            shard_sets.refuse_splits(f"read_images: {shown!r}", splits)
        loose = [name for name, _ in listed if "/" not in name]
        if not listed:
            raise MissingFileError(f"read_images: {shown!r} holds no file that ends in {SUFFIXES}.")
        if loose and len(loose) < len(listed):
            raise DataError(
                f"read_images: {loose[0]!r} lies beside the class folders of {shown!r}, so it has "
                f"no class. Move it, or pass {os.path.join(shown, '*', '*')!r}."
            )
        own = os.path.basename(entry.rstrip("/"))
        found += [(own if loose else name.partition("/")[0], file) for name, file in listed]
        if not loose and "://" not in entry:
            classes |= {
                e.name for e in os.scandir(entry) if e.is_dir() and not names.is_junk(e.name)
            }
    return found, classes | {name for name, _ in found}


def _refuse_other_classes(finder: Finder, given: list[str], present: set[str]) -> None:
    """A split that lacks a class of the others beside it would number its classes differently."""
    for entry in given:
        own = names.literal_folder(entry.rstrip("/") + "/", lambda _: False).rstrip("/")
        parent, _, split = (own if "://" in own else os.path.abspath(own)).rpartition("/")
        if not names.splits_in(split):
            continue
        others = (n for n in finder.folders_in(parent) if _is_other_split(n, split))
        for other in sorted(others):
            theirs = set(finder.folders_in(f"{parent}/{other}"))
            if present & theirs and sorted(present | theirs)[: len(present)] != sorted(present):
                raise DataError(
                    f"read_images: {urls.redacted(own)!r} lacks the class {min(theirs - present)!r}"
                    f", which {other!r} beside it has, so their labels would differ. Give both the "
                    "same classes=, such as sorted(os.listdir(training_folder))."
                )


def _is_other_split(name: str, own: str) -> bool:
    return names.splits_in(name) not in (set(), names.splits_in(own))


@dataclasses.dataclass(frozen=True, eq=False)
class ImageFolders(FileSource):
    """Each row is one file, which is read whole and left encoded."""

    name = "read_images"
    images: _Files
    labels: Array
    classes: tuple[str, ...]
    columns: tuple[str, ...]

    @classmethod
    def of(cls, finder: Finder, given: Paths, classes: Any, columns: Any) -> ImageFolders:
        wanted = nested.chosen(
            cls.name, ("image", "label") if columns is None else columns, list(_COLUMNS), "its rows"
        )
        given = paths.entries(given, finder.reader)
        needs_classes = classes is None and "label" in wanted
        found, present = _labelled(finder, given, classes is not None, needs_classes)
        if classes is None and (empty := present - {name for name, _ in found}):
            raise DataError(
                f"read_images: the folder {min(empty)!r} holds no image, so it may or may not be a "
                "class. Remove it, or list the classes in classes=."
            )
        if needs_classes:
            _refuse_other_classes(finder, given, present)
        classes = sorted(present) if classes is None else list(classes)
        numbers = {name: number for number, name in enumerate(classes)}
        for name, file in found:
            if name not in numbers:
                raise SpecError(
                    f"read_images: {file.path!r} is of the class {name!r}, which classes= lacks. "
                    "Add it, or pass a pattern that leaves it out."
                )
        labels = np.array([numbers[name] for name, _ in found], np.int64)
        return cls(
            _Files([file for _, file in found]), labels, tuple(classes), tuple(sorted(wanted))
        )

    @lazy
    def length(self) -> int:
        return len(self.images)

    @lazy
    def schema(self) -> Schema:
        return Schema.of({name: Spec((), _COLUMNS[name]) for name in self.columns})

    def describe(self, row: int) -> str:
        return repr(self.images[row].path)

    def place_of(self, row: int) -> tuple[str, int]:
        return self.images[row].path, 0

    @lazy
    def _identity(self) -> dict[str, Any]:
        listing = json.dumps([files.identity(self.images), self.classes])
        return {
            "files": hashlib.blake2b(listing.encode()).hexdigest(),
            "data": files.sample(self.images),
        }

    def value_key(self, is_portable: bool) -> Any:
        stamps = json.dumps([file.stamp for file in self.images]).encode()
        return self.columns if is_portable else [self.columns, hashlib.blake2b(stamps).hexdigest()]

    def parse(self, request: ReadRequest) -> list[Column]:
        labels, found = self.labels[request.index], []
        for number in request.wanted(len(self.columns)):
            if (name := self.columns[number]) == "label":
                found.append(labels)
            elif name == "class_name":
                found.append(nested.objects(map(self.classes.__getitem__, labels), len(labels)))
            else:
                own = (
                    self._contents(request)
                    if name == "image"
                    else [self.images[n].path for n in request.index]
                )
                found.append(nested.objects(own, len(labels)))
        return list(found)

    def _contents(self, request: ReadRequest) -> list[bytes]:
        found = [self.images[number] for number in request.index.tolist()]
        for row, file in enumerate(found):
            if file.size > limits.RECORD_BYTES:
                raise BadRecordError(
                    row, f"its {file.size} bytes are over the limit of {limits.RECORD_BYTES}"
                )

        def read(file: File) -> bytes:
            request.context.check_open()
            return file.read_all()

        return thread_map(read, found, stores.CONNECTIONS if found[0].store else 1)

    def verify(self, request: ReadRequest) -> None:
        for row, data in enumerate(self._contents(request)):
            try:
                image.decode(data)
            except DataError as error:
                raise BadRecordError(row, str(error).rstrip(".")) from None

    def scans(self) -> Iterator[tuple[int, index.Job]]:
        for start in range(0, self.length, _FILES_IN_A_SCAN):
            rows = range(start, min(start + _FILES_IN_A_SCAN, self.length))
            found = [self.images[row] for row in rows]
            version, size = [(f.path, f.size, f.stamp) for f in found], sum(f.size for f in found)
            yield (
                start,
                index.Job([found[0].path, "bad images"], version, size, self.scan(rows, size)),
            )
