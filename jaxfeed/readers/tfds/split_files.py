"""Finds the shards of one split in a directory that TensorFlow Datasets has prepared."""

import itertools
import os
import re

from jaxfeed.errors import DataError, MissingFileError, SpecError
from jaxfeed.storage import names, paths, urls
from jaxfeed.storage.files import File
from jaxfeed.storage.paths import Finder, Paths

_SHARD = re.compile(r"((?:.*/)?([^-/]+-[^/]+)\.(?:tfrecord|array_record))-(\d{5,})-of-(\d{5,})")


def files(finder: Finder, given: Paths, split: str | None) -> list[File]:
    """Returns the files that `given` names, taking each folder of such shards for one of TFDS's."""
    entries = paths.entries(given, finder.reader)
    if split is None and (len(entries) > 1 or not finder.is_folder(entries[0])):
        return finder.files(entries)
    return [file for entry in entries for file in _shards(finder, entry, split)]


def _shards(finder: Finder, folder: str, split: str | None) -> list[File]:
    where = f"{finder.reader}: {urls.redacted(folder)!r}"
    if not finder.is_folder(folder):
        raise SpecError(f"{where} is not a directory, so split={split!r} means nothing. Omit it.")
    listed = Finder(finder.reader, finder.options).list_folder(folder)
    found = [(match, file) for name, file in listed if (match := _SHARD.fullmatch(name))]
    if not found and split is None:
        return finder.files(folder)
    for name, _ in listed:
        if names.has_suffix(name, finder.suffixes) and not _SHARD.fullmatch(name):
            finder.pass_over(folder, name)
    split_of = _splits({match[2] for match, _ in found}, split)
    splits = sorted(set(split_of.values()))
    if split not in splits and (split is not None or len(splits) > 1):
        raise SpecError(
            f"{where} holds the splits {splits}, and split is {split!r}. Name one. For a slice of "
            "a split that TFDS prepared, use read_tfds."
        )
    found = [(match, file) for match, file in found if split in (None, split_of[match[2]])]
    if len(sets := sorted({f"{match[1]}-*-of-{match[4]}" for match, _ in found})) > 1:
        raise DataError(
            f"{where} holds several versions or configs: {sets[:8]}. Pass one, without split=, "
            f"such as {os.path.join(urls.redacted(folder), sets[0])!r}."
        )
    (first, _), *_ = found
    present = {int(match[3]) for match, _ in found}
    if (missing := next(n for n in itertools.count() if n not in present)) < int(first[4]):
        raise MissingFileError(
            f"{where} lacks shard {missing} of {int(first[4])}. Prepare or copy it again; to read "
            "the others, pass a list of them."
        )
    return [file for _, file in found]


def _splits(stems: set[str], wanted: str | None) -> dict[str, str]:
    """Returns the split in each `name-split`. Both may have hyphens, but all share the name."""
    words = {stem: stem.split("-") for stem in stems}
    places = zip(*(each[:-1] for each in words.values()), strict=False)
    shared = max(len(list(itertools.takewhile(lambda place: len(set(place)) == 1, places))), 1)
    for count in range(shared, 0, -1):
        splits = {stem: "-".join(each[count:]) for stem, each in words.items()}
        if wanted in splits.values():
            return splits
    return {stem: "-".join(each[shared:]) for stem, each in words.items()}
