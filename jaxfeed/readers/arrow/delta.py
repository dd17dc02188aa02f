"""Finds the live files of a Delta table. Its folder also holds those that it has since removed."""

import collections
import io
import itertools
import json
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

_OTHER_LOG = re.compile(r"\.metadata\.json(\.gz)?$|/\.hoodie(/|$)")
_MOST_FOLDERS = 64  # that are asked whether they are tables


def live_files(finder: Finder, given: Paths) -> list[File]:
    """Returns the files named. A table's folder, or a pattern in it, gives only live ones."""
    entries = paths.entries(given, finder.reader)
    files = finder.files(entries)
    named = {urls.redacted(e) if "://" in e else os.path.abspath(e) for e in entries}
    listed_whole = set(finder.delta_tables)
    found = (file.path for file in files if file.path not in named and "::" not in file.path)
    folders = dict.fromkeys(_PARTITIONS.sub("", os.path.dirname(path)) for path in found)
    origins = {_PARTITIONS.sub("", e.rpartition("/")[0]) for e in entries if "@" in e}
    roots = list(origins or itertools.islice(folders, _MOST_FOLDERS))  # files lose any password
    _refuse_other_tables(finder, roots)
    logs = [f"{root}/_delta_log" for root in roots]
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
    if not files:
        raise MissingFileError("read_parquet: the Delta table has no live file. Check the path.")
    return files


def _refuse_other_tables(finder: Finder, roots: list[str]) -> None:
    """The folders of Iceberg and Hudi tables hold removed files too, and only their logs tell."""

    def log_beside(root: str) -> str | None:
        if root.endswith("/data") and finder.is_folder(
            log := root.removesuffix("data") + "metadata"
        ):
            listed = Finder(finder.reader, finder.options).list_folder(log)
            return next((file.path for _, file in listed if _OTHER_LOG.search(file.path)), None)
        return log if finder.is_folder(log := f"{root}/.hoodie") else None

    passed = filter(_OTHER_LOG.search, finder.passed_over)
    for log in filter(None, [*passed, *thread_map(log_beside, roots, stores.CONNECTIONS)]):
        raise DataError(
            f"read_parquet: {urls.redacted(log)!r} belongs to an Iceberg or Hudi table, whose "
            "folder also holds removed rows. Pass the list of live files that its library gives."
        )


def _replay(finder: Finder, log: str) -> tuple[str, set[str]]:
    """Returns the table's folder, and the live files' paths."""
    listed = dict(Finder(finder.reader, finder.options).list_folder(log))
    commits = [(int(m[1]), m[2], listed[m[0]]) for m in map(_COMMIT.fullmatch, listed) if m]
    checkpoints = collections.defaultdict(list)
    for commit in commits:
        if commit[1] != "json":
            parts = re.findall(r"\d+", commit[1])
            checkpoints[commit[0], int(parts[1]) if parts else 1].append(commit)
    whole = (key for key, parts in checkpoints.items() if len(parts) == key[1])
    start, count = max(whole, default=(-1, 0))
    replayed = checkpoints[start, count] + [c for c in commits if c[1] == "json" and c[0] > start]
    live: dict[str, Any] = {}
    obstacle = mapping = None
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
        elif described := action.get("metaData"):
            mapping = dict(described.get("configuration") or ()).get("delta.columnMapping.mode")
    obstacle = obstacle if mapping in (None, "none") else "column mapping"
    if obstacle := "deletion vectors" if any(live.values()) else obstacle:
        raise DataError(
            f"read_parquet: {urls.redacted(log)!r} is the log of a Delta table with {obstacle}, so "
            "its files alone do not give its rows. Export the table with Delta's own library."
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
