"""Finds the live files of a Delta table. Its folder also holds those that it has since removed."""

import io
import itertools
import json
import logging
import os
import re
import urllib.parse
from typing import Any

from jaxfeed.errors import DataError, MissingFileError
from jaxfeed.storage import names, paths, urls
from jaxfeed.storage.files import File
from jaxfeed.storage.paths import Finder, Paths

_COMMIT = re.compile(r"(\d{20})\.(json|checkpoint\.parquet)")
_OTHER_TABLES = {".hoodie": "Hudi", "metadata": "Iceberg"}  # by the folder that holds their log


def live_files(finder: Finder, given: Paths) -> list[File]:
    """Returns the files named. A table's folder, or a pattern in it, gives only live ones."""
    entries = paths.entries(given, finder.reader)
    files = finder.files(entries)
    named = {file.path for file in files}
    for entry in entries:
        if entry in named or os.path.abspath(entry) in named or entry.startswith("http"):
            continue
        folder = entry if finder.is_folder(entry) else names.literal_folder(entry, finder.is_folder)
        folder = re.sub(r"(/[^/=]+=[^/]*)*/?$", "", folder) or "."  # above any partitions
        if finder.is_folder(log := f"{folder}/_delta_log"):
            root, live = _replay(finder, log)
            files = [f for f in files if not f.path.startswith(root) or f.path[len(root) :] in live]
        for name, kind in _OTHER_TABLES.items():
            if finder.is_folder(f"{folder}/{name}"):
                logging.getLogger("jaxfeed").warning(
                    "read_parquet: %r may be a table of %s, whose removed files would be read too. "
                    "If so, pass the list of live files that its own library gives.",
                    urls.redacted(folder),
                    kind,
                )
    if not files:
        raise MissingFileError("read_parquet: the Delta table has no live file. Check the path.")
    return files


def _replay(finder: Finder, log: str) -> tuple[str, set[str]]:
    """Returns the table's folder, and the live files' paths within it."""
    listed = dict(Finder(finder.reader, finder.options).list_folder(log))
    commits = [(int(m[1]), m[2], listed[m[0]]) for m in map(_COMMIT.fullmatch, listed) if m]
    start = max((number for number, kind, _ in commits if kind != "json"), default=-1)
    replayed = [c for c in commits if (c[0] > start if c[1] == "json" else c[0] == start)]
    live: dict[str, Any] = {}
    obstacle = None
    if not replayed or [c[0] for c in replayed] != list(range(max(start, 0), replayed[-1][0] + 1)):
        obstacle = "an incomplete log"
    for action in itertools.chain.from_iterable(_actions(kind, file) for _, kind, file in replayed):
        if added := action.get("add"):
            live[added["path"]] = added.get("deletionVector")
        elif (removed := action.get("remove")) and live.get(removed["path"]) == removed.get(
            "deletionVector"
        ):
            live.pop(removed["path"], None)
        elif action.get("sidecar"):
            obstacle = "sidecar files"
    if obstacle := "deletion vectors" if any(live.values()) else obstacle:
        raise DataError(
            f"read_parquet: {urls.redacted(log)!r} is the log of a Delta table with {obstacle}, so "
            "its live rows cannot be told. Export the table with Delta's own library."
        )
    return replayed[0][2].path.rpartition("_delta_log")[0], set(map(urllib.parse.unquote, live))


def _actions(kind: str, file: File) -> list[dict[str, Any]]:
    if kind == "json":
        return [json.loads(line) for line in file.read_all().splitlines() if line.strip()]
    from pyarrow import parquet

    return list(parquet.read_table(io.BytesIO(file.read_all())).to_pylist())
