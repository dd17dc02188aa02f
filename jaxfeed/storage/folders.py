"""A local or remote folder of files that jaxfeed writes, each of which appears whole."""

import contextlib
import os
import pathlib
from collections.abc import Sequence
from typing import Any

from jaxfeed.runtime.jobs import thread_map
from jaxfeed.storage import stores, writing
from jaxfeed.storage.files import File
from jaxfeed.storage.paths import Path, StorageOptions
from jaxfeed.storage.stores import Store


class Folder:
    """A folder on a disk or in a bucket. It need not exist yet.

    Attributes:
        path: Its absolute path, or its URL without secrets.
    """

    def __init__(self, path: Path, options: StorageOptions) -> None:
        if isinstance(path, list | tuple):
            raise TypeError(
                f"The path is a list of {len(path)}, but rows are saved in one folder. To read "
                "several, load each, and join them with jf.concatenate."
            )
        path = os.path.expanduser(os.fspath(path).removeprefix("file://"))
        self._store = Store(path, options) if "://" in path else None
        self._root = self._store.root.rstrip("/") if self._store else os.path.abspath(path)
        self.path = self._store.url(self._root) if self._store else self._root

    def file(self, name: str, size: int) -> File:
        if self._store is None:
            return File(f"{self.path}/{name}", size)
        return File(f"{self.path}/{name}", size, "", self._store, f"{self._root}/{name}")

    def sizes(self) -> dict[str, int]:
        """Lists the files, with the size of each."""
        found = {}
        with contextlib.suppress(FileNotFoundError):
            if self._store is not None:
                self._store.refresh()
                listed = self._request("listing", "ls", "", detail=True)
                return {os.path.basename(info["name"]): info["size"] for info in listed}
            if os.path.isfile(self._root):
                raise NotADirectoryError(
                    f"{self.path!r} is a file, but saved rows are kept in a folder of shards. Pass "
                    "the path of a folder."
                )
            for entry in list(os.scandir(self._root)):
                with contextlib.suppress(FileNotFoundError):  # another part has just renamed it
                    found[entry.name] = entry.stat().st_size
        return found

    def head(self, name: str, count: int) -> bytes:
        """Returns the first bytes of a file, as it is now."""
        if self._store is None:
            with open(os.path.join(self._root, name), "rb") as file:
                return file.read(count)
        self._store.refresh()
        return bytes(self._request("read", "cat_file", name, start=0, end=count))

    def write(self, name: str, data: bytes) -> None:
        if self._store is not None:
            if not self._store.fs.async_impl:  # object stores have no folders to make
                self._request("creation", "makedirs", "", exist_ok=True)
            self._request("upload", "pipe_file", name, data, size=len(data))
            return
        with writing.explain_errors(f"writing {name} in {self.path!r}", "save to another path"):
            writing.replace_file(pathlib.Path(self._root, name), data)

    def delete(self, names: Sequence[str]) -> None:
        def delete_one(name: str) -> None:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                if self._store is None:
                    os.unlink(f"{self._root}/{name}")
                else:
                    self._request("deletion", "rm_file", name)

        thread_map(delete_one, names, stores.CONNECTIONS)

    def _request(self, what: str, method: str, name: str, *arguments: Any, **options: Any) -> Any:
        assert self._store is not None
        path = f"{self._root}/{name}".rstrip("/")
        what = f"the {what} of {self._store.url(path)!r}"
        return self._store.request(what, method, path, *arguments, **options)
