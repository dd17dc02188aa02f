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
from jaxfeed.runtime.jobs import thread_map
from jaxfeed.storage import paths, stores, urls
from jaxfeed.storage.files import File
from jaxfeed.storage.paths import Finder, Paths

_COMMIT = re.compile(r"(\d{20})\.(json|checkpoint(\.\d{10}\.\d{10})?\.parquet)")
_PARTITIONS = re.compile(r"(/[^/=]+=[^/]*)*$")
_MOST_FOLDERS = 64  # that are asked whether they are tables


def live_files(finder: Finder, given: Paths) -> list[File]:
    """Returns the files named. A table's folder, or a pattern in it, gives only live ones."""
    entries = paths.entries(given, finder.reader)
    files = finder.files(entries)
    named = {urls.redacted(e) if "://" in e else os.path.abspath(e) for e in entries}
    listed_whole = set(finder.delta_tables)
    found = (file.path for file in files if file.path not in named and "::" not in file.path)
    folders = dict.fromkeys(_PARTITIONS.sub("", os.path.dirname(path)) for path in found)
    if len(origins := {e.rpartition("/")[0] for e in entries if "@" in e}) == 0:
        logs = [f"{folder}/_delta_log" for folder in itertools.islice(folders, _MOST_FOLDERS)]
    else:  # the files' own URLs have lost the password
        logs = [f"{_PARTITIONS.sub('', origin)}/_delta_log" for origin in origins]
    are_logs = thread_map(finder.is_folder, logs, stores.CONNECTIONS)
    tables = listed_whole | {os.path.dirname(log) for log in itertools.compress(logs, are_logs)}
    for table in sorted(tables):
        root, live = _replay(finder, f"{table}/_delta_log")
        if table in listed_whole and (missing := live - {file.path for file in files}):
            raise MissingFileError(
                f"read_parquet: {min(missing)!r} is a live file of the Delta table {root!r}, but "
                "is not in its folder. Copy it there, or pass the list of files."
            )
        files = [
            f for f in files if f.path in live or f.path in named or not f.path.startswith(root)
        ]
    if logs_of_others := [
        p for p in finder.passed_over if re.search(r"\.metadata\.json$|\.hoodie", p)
    ]:
        logging.getLogger("jaxfeed").warning(
            "read_parquet: %r belongs to an Iceberg or Hudi table, whose removed files are read "
            "too. Pass the list of live files that its own library gives.",
            logs_of_others[0],
        )
    if not files:
        raise MissingFileError("read_parquet: the Delta table has no live file. Check the path.")
    return files


def _replay(finder: Finder, log: str) -> tuple[str, set[str]]:
    """Returns the table's folder, and the live files' paths."""
    listed = dict(Finder(finder.reader, finder.options).list_folder(log))
    commits = [(int(m[1]), m[2], listed[m[0]]) for m in map(_COMMIT.fullmatch, listed) if m]
    start = max((number for number, kind, _ in commits if kind != "json"), default=-1)
    replayed = [c for c in commits if (c[0] > start if c[1] == "json" else c[0] == start)]
    live: dict[str, Any] = {}
    obstacle = None
    if not replayed or sorted({c[0] for c in replayed}) != list(
        range(max(start, 0), replayed[-1][0] + 1)
    ):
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
    root = replayed[0][2].path.rpartition("_delta_log")[0]
    named = (urllib.parse.unquote(path).removeprefix("file://") for path in live)
    return root, {path if "://" in path else os.path.join(root, path) for path in named}


def _actions(kind: str, file: File) -> list[dict[str, Any]]:
    if kind == "json":
        try:
            return [json.loads(line) for line in file.read_all().splitlines() if line.strip()]
        except ValueError as error:
            raise DataError(f"{file.path!r} is damaged ({error}). Copy the table again.") from None
    from pyarrow import parquet

    return list(parquet.read_table(io.BytesIO(file.read_all())).to_pylist())
