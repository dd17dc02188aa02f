"""Turns the `paths` argument of a reader into files, and notes what it passes over."""

import collections
import contextlib
import dataclasses
import functools
import glob
import itertools
import json
import logging
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from jaxfeed.errors import DataError, MissingFileError
from jaxfeed.runtime.jobs import thread_map
from jaxfeed.storage import names, shard_sets, stores, urls
from jaxfeed.storage.files import File
from jaxfeed.storage.stores import Store

Path: TypeAlias = str | os.PathLike[str]
Paths: TypeAlias = Path | Iterable[Path]
StorageOptions: TypeAlias = Mapping[str, Any] | None

# Git LFS and git-annex leave a few lines of text in place of a file that has not been fetched.
_POINTERS = (b"version https://git-lfs.github.com/spec/", b"/annex/objects/")
_POINTER_SIZES = range(60, 400)
_SAVED_SHARD = re.compile(r"(|.*/)(data-\d+-of-\d+\.arrow)")
_FEWEST_TO_LIST = 32  # fewer files of one folder are looked up one by one, in parallel


def refuse_pointer(reader: str, file: File) -> None:
    if file.size in _POINTER_SIZES and file.read(0, file.size).startswith(_POINTERS):
        raise DataError(
            f"{reader}: {file.path!r} is a Git LFS or git-annex pointer file, not the data. Fetch "
            "that with git lfs pull, or git annex get."
        )


def entries(paths: Paths, reader: str) -> list[str]:
    """Returns the `paths` argument as a list of strings. `reader` names the caller in errors."""
    if not isinstance(paths, str | bytes | os.PathLike | Iterable):
        raise TypeError(
            f"{reader} takes a path, a pattern, a URL or a list of them: not {paths!r}."
        )
    listed = [paths] if isinstance(paths, str | bytes | os.PathLike) else list(paths)
    if isinstance(paths, set | frozenset):  # its own order differs between processes
        listed.sort(key=os.fsdecode)
    if not listed:
        raise MissingFileError(f"{reader} was given an empty list. Pass at least one path.")
    return [os.path.expanduser(os.fsdecode(entry).removeprefix("file://")) for entry in listed]


@dataclasses.dataclass(frozen=True)
class Finder:
    """Expands paths, folders, patterns and URLs into the files that a reader will read.

    Attributes:
        reader: The name of the reader, for messages.
        suffixes: The suffixes of the files to take from a folder. If empty, a folder is refused.
        is_streaming: The files will be read front to back, so none is opened now.
        passed_over: The files and folders that were found and are not read, but for known markers.
        delta_tables: The folders in which it has come across a `_delta_log`.
    """

    reader: str
    options: StorageOptions = None
    suffixes: tuple[str, ...] = ()
    is_streaming: bool = False
    passed_over: list[str] = dataclasses.field(default_factory=list)
    delta_tables: set[str] = dataclasses.field(default_factory=set)
    _refreshed: set[int] = dataclasses.field(default_factory=set)

    def files(self, paths: Paths) -> list[File]:
        """Returns the files named, in the order given, with each pattern's matches sorted."""
        choices = [names.expand_braces(e, self._exists) for e in entries(paths, self.reader)]
        threads = stores.CONNECTIONS if "://" in choices[0][0] else 1
        jobs = [(name, len(each) > 1) for each in choices for name in each]
        listed = self._listed_together([name for name, _ in jobs])
        others = [job for job in jobs if job[0] not in listed]
        expanded = iter(thread_map(lambda job: self._expand_choice(*job), others, threads))
        found = ([listed[name]] if name in listed else next(expanded) for name, _ in jobs)
        files = []
        for each in choices:
            matched = list(itertools.chain(*itertools.islice(found, len(each))))
            files += matched or self._expand(each[0])  # which says that it matches nothing
        small = [file for file in files if file.size in _POINTER_SIZES and not self.is_streaming]
        thread_map(functools.partial(refuse_pointer, self.reader), small, threads)
        return files

    def _listed_together(self, named: list[str]) -> dict[str, File]:
        """Finds, by one listing of their folder, the files of a store that are named one by one."""
        by_folder = collections.defaultdict(list)
        for url in named:
            if "://" in url and not (urls.is_http(url) or re.search(r"[*?\[]|::", url)):
                by_folder[url.rpartition("/")[0]].append(url)
        found = {}
        for folder, members in by_folder.items():
            if len(members) >= _FEWEST_TO_LIST:
                store, what = self._store(folder), f"the listing of {urls.redacted(folder)!r}"
                with contextlib.suppress(PermissionError, FileNotFoundError):  # each is looked up
                    listing = store.request(what, "ls", store.root, detail=True)
                    infos = {os.path.basename(i["name"]): i for i in listing if i["type"] == "file"}
                    for url in members:
                        if info := infos.get(os.path.basename(url)):
                            found[url] = self._remote(store, info["name"], info)
        return found

    def _expand_choice(self, name: str, is_one_of_several: bool) -> list[File]:
        """Of `*.{a,b}`, one choice may match nothing."""
        try:
            return self._expand(name)
        except MissingFileError:
            if is_one_of_several and "*" in name.rpartition("/")[2]:
                return []
            raise

    def _exists(self, path: str) -> bool:
        if "://" not in path:
            return os.path.exists(path)
        with contextlib.suppress(FileNotFoundError, PermissionError):
            return not urls.is_http(path) and bool((store := self._store(path)).info(store.root))
        return False

    def pass_over(self, folder: str, relative: str) -> None:
        if log := re.match(r"(.*/)?_delta_log(/|$)", relative):
            self.delta_tables.add(os.path.join(folder, log[1] or "").rstrip("/"))
        if not names.is_well_known(relative):
            self.passed_over.append(urls.redacted(os.path.join(folder, relative)))

    def mention_passed_over(self) -> int:
        """Logs what has been passed over, and returns how many files and folders that is."""
        if passed := sorted(set(self.passed_over)):
            logging.getLogger("jaxfeed").info(
                "%s passes over %d file(s) or folder(s), such as %s. To read one, name it, or a "
                "pattern for the files in it.",
                self.reader,
                len(passed),
                ", ".join(map(repr, passed[:3])),
            )
        return len(passed)

    def is_folder(self, path: str) -> bool:
        if "://" not in path:
            return os.path.isdir(path)
        if urls.is_http(path) or "*" in path:
            return False
        store = self._store(path)
        try:
            what = f"the lookup of {urls.redacted(path)!r}"
            return bool(store.request(what, "isdir", store.root))
        except PermissionError:  # reading an object needs no leave to list its bucket
            return False

    def folders_in(self, folder: str) -> list[str]:
        """Returns the names of a folder's own folders, if it can be listed, but for hidden ones."""
        found = []
        with contextlib.suppress(PermissionError, FileNotFoundError, NotADirectoryError):
            if "://" not in folder:
                found = [entry.name for entry in os.scandir(folder or "/") if entry.is_dir()]
            elif not urls.is_http(folder):
                store, what = self._store(folder), f"the listing of {urls.redacted(folder)!r}"
                listed = store.request(what, "ls", store.root, detail=True)
                found = [
                    i["name"].rstrip("/").rpartition("/")[2] for i in listed if i["type"] != "file"
                ]
        return [name for name in found if not names.is_junk(name)]

    def list_folder(self, folder: str) -> list[tuple[str, File]]:
        """Returns the files below a folder that have one of the suffixes, by sorted path."""
        if "://" not in folder:
            files = list(self._walk(os.path.abspath(folder), "", ()))
        else:
            store = self._store(folder)
            what = f"the listing of {urls.redacted(folder)!r}"
            listed = store.request(what, "find", store.root, detail=True)
            folders = set(map(os.path.dirname, listed))
            prefix = len(root) + 1 if (root := store.root.rstrip("/")) else 0
            files = [
                (name[prefix:], self._remote(store, name, info))
                for name, info in listed.items()
                if not (
                    name.endswith("/") or (name in folders and not info["size"])
                )  # their markers
                and self._takes(folder, name[prefix:])
            ]
        self._refuse_doubtful(folder, [name for name, _ in files])
        return sorted(files, key=lambda pair: pair[0])

    def _takes(self, folder: str, relative: str) -> bool:
        """Whether a file is data, or may be."""
        if self.suffixes and not names.has_suffix(relative, self.suffixes):
            is_taken = names.may_be_shard(relative, self.suffixes)
        else:
            is_taken = not (
                names.is_junk(relative) or (self.suffixes and names.is_about_data(relative))
            )
        if not is_taken:
            self.pass_over(folder, relative)
        return is_taken

    def _refuse_doubtful(self, folder: str, relative: list[str]) -> None:
        if self.suffixes and (
            odd := [n for n in relative if not names.has_suffix(n, self.suffixes)]
        ):
            sure = names.patterns_for(shown := urls.redacted(folder), set(relative) - set(odd))
            raise DataError(
                f"{self.reader}: {min(odd)!r} in {shown!r} does not end in {self.suffixes[0]}, so "
                f"it may or may not be data. Pass a list of patterns: {sure} without such files, "
                f"and also {names.patterns_for(shown, odd)[:8]} with them."
            )

    def _walk(
        self, folder: str, prefix: str, ancestors: tuple[str, ...]
    ) -> Iterator[tuple[str, File]]:
        if (real := os.path.realpath(inner := os.path.join(folder, prefix))) in ancestors:
            return  # a symlink cycle
        with os.scandir(inner) as listing:
            children = list(listing)
        for entry in children:
            if entry.is_dir() and not names.is_junk(entry.name):
                yield from self._walk(folder, f"{prefix}{entry.name}/", (*ancestors, real))
            elif self._takes(folder, prefix + entry.name):
                yield prefix + entry.name, self._local(entry.path)

    def _store(self, url: str) -> Store:
        store = Store(url, self.options)
        if id(store.fs) not in self._refreshed:
            self._refreshed.add(id(store.fs))
            store.refresh()
        return store

    def _expand(self, path: str) -> list[File]:
        if self.is_folder(path):
            return self._in_folder(path)
        if "://" in path:
            return self._expand_url(path)
        if os.path.exists(path):  # an existing name is never a pattern, even with brackets
            return [self._local(path)]
        where = f"a relative one starts from {os.getcwd()!r}"
        folder = names.literal_folder(path, os.path.isdir)
        if glob.escape(pattern := path[len(folder) :]) == pattern:
            raise MissingFileError(
                f"{self.reader}: {path!r} does not exist. Check the path; {where}."
            )
        matches = glob.glob(glob.escape(folder) + names.any_case(pattern), recursive=True)
        is_folder = {match: os.path.isdir(match) for match in matches}
        if not (files := self._matched(folder, pattern, is_folder, self._local, str)):
            raise MissingFileError(
                f"{self.reader}: the pattern {path!r} matches no file. Check it; {where}."
            )
        return files

    def _expand_url(self, url: str) -> list[File]:
        store, shown = self._store(url), urls.redacted(url)
        is_http, root = urls.is_http(url), store.root
        is_pattern = re.search(r"^[^?]*[*\[]" if is_http else r"[*?\[]", root)
        if not is_pattern or "*" not in root:
            try:
                return [self._remote(store, root, store.info(root))]
            except FileNotFoundError:
                if not is_pattern:
                    message = f"{self.reader}: {shown!r} does not exist. Check it."
                    raise MissingFileError(message) from None
        what = f"the listing of {shown!r}"
        folder = names.literal_folder(root, lambda name: store.request(what, "isdir", name))
        pattern = root[len(folder) :]
        if glob.escape(folder) == folder:
            listed = store.request(what, "glob", folder + names.any_case(pattern), detail=True)
        else:  # fsspec's patterns have no escapes
            depth = None if "**" in pattern else pattern.count("/") + 1
            below = store.request(what, "find", folder, depth, withdirs=True, detail=True)
            from fsspec.utils import glob_translate

            wanted = re.compile(glob_translate(names.any_case(pattern)))
            listed = {
                name: info for name, info in below.items() if wanted.match(name[len(folder) :])
            }
        unsized = [n for n, info in listed.items() if info["type"] == "file" and not info["size"]]
        if is_http:  # a page of links gives no sizes
            infos = thread_map(store.info, unsized, stores.CONNECTIONS)
            listed |= dict(zip(unsized, infos, strict=True))
        is_folder = {name: info["type"] == "directory" for name, info in listed.items()}
        files = self._matched(
            folder, pattern, is_folder, lambda n: self._remote(store, n, listed[n]), store.url
        )
        if not files:
            raise MissingFileError(
                f"{self.reader}: the pattern {shown!r} matches no file. Check it."
            )
        return files

    def _matched(
        self,
        folder: str,
        pattern: str,
        is_folder: Mapping[str, bool],
        file_of: Callable[[str], File],
        path_of: Callable[[str], str],
    ) -> list[File]:
        """Returns the files that a pattern in `folder` matches, given which matches are folders.

        A folder that is named like a file, as Spark's `data.parquet` is, stands for its files.
        """
        wants_junk, files, taken = names.is_junk(pattern), list[File](), []
        last = pattern.rpartition("/")[2]
        wants_about = names.is_about_data(re.split(r"[*?\[]", last)[0].rstrip("-_."))
        for name in sorted(is_folder):
            relative = name[len(folder) :]
            is_cache = names.is_by_product(os.path.basename(name)) and "cache-" not in pattern
            is_about = not (wants_about or is_folder[name]) and names.is_about_data(name)
            if is_cache or is_about or (names.is_junk(relative) and not wants_junk):
                self.pass_over(path_of(folder), relative)
            elif not is_folder[name]:
                files.append(file_of(name))
                taken.append(relative)
            elif names.has_suffix(name, self.suffixes):
                files += self._in_folder(path_of(name), may_be_empty=True)
                taken.append(relative)
            elif "**" not in pattern:  # which matches the folder's files too
                self.pass_over(folder, relative)
        where = f"{self.reader}: {urls.redacted(path_of(folder)) + pattern!r}"
        shard_sets.check(where, taken, names.any_case(last))
        return list({file.path: file for file in files}.values()) if "**" in pattern else files

    def _in_folder(self, folder: str, may_be_empty: bool = False) -> list[File]:
        shown = urls.redacted(folder)
        pattern = os.path.join(shown, "*")
        if not self.suffixes:
            raise DataError(
                f"{self.reader}: {shown!r} is a directory. Pass a pattern such as {pattern!r}."
            )
        files = dict(self.list_folder(folder))
        for name in [name for name in files if names.is_by_product(name)] + self._stale(
            folder, files
        ):
            self.pass_over(folder, name)
            del files[name]
        if not (files or may_be_empty):
            raise MissingFileError(
                f"{self.reader}: {shown!r} holds no {self.suffixes[0]} file. For other names, "
                f"pass a pattern such as {pattern!r}."
            )
        shard_sets.check(f"{self.reader}: {shown!r}", files)
        return list(files.values())

    def _stale(self, folder: str, relative: Iterable[str]) -> list[str]:
        """Finds the shards that an earlier `save_to_disk` of Hugging Face Datasets left behind."""
        by_folder, stale = collections.defaultdict(list), []
        for match in filter(None, map(_SAVED_SHARD.fullmatch, relative)):
            by_folder[match[1]].append(match[2])
        if len(by_folder) > 1 and self._exists(f"{folder.rstrip('/')}/dataset_dict.json"):
            raise DataError(
                f"{self.reader}: {urls.redacted(folder)!r} has the splits {sorted(by_folder)}. "
                "Pass the folder of one, or a list of those to read together."
            )
        for inner, shards in by_folder.items():
            with contextlib.suppress(ValueError, LookupError, TypeError):  # it is missing, say
                (state,) = self._expand(f"{folder.rstrip('/')}/{inner}state.json")
                live = {each["filename"] for each in json.loads(state.read_all())["_data_files"]}
                stale += [inner + name for name in shards if name not in live]
        return [name for name in stale if not names.is_by_product(name)]

    def _local(self, path: str) -> File:
        try:
            status = os.stat(path)
        except FileNotFoundError:
            raise MissingFileError(
                f"{self.reader}: {path!r} links to nothing. Mend the link."
            ) from None
        if not stat.S_ISREG(status.st_mode):
            raise DataError(
                f"{self.reader}: {path!r} is a pipe or a device. Save its bytes to a file."
            )
        return File(
            os.path.abspath(path), status.st_size, str(status.st_mtime_ns), modified=status.st_mtime
        )

    def _remote(self, store: Store, name: str, info: Mapping[str, Any]) -> File:
        if info.get("size") is None:
            raise DataError(f"{self.reader}: {store.url(name)!r} has no known size. Download it.")
        if info.get("contentEncoding") == "gzip":
            raise DataError(
                f"{self.reader}: {store.url(name)!r} is stored with the encoding gzip, so it "
                "cannot be read by range. Upload it again, without --gzip-local or -Z."
            )
        return File(
            store.url(name),
            info["size"],
            store.stamp(name, info),
            store,
            name,
            stores.modified(info),
        )
