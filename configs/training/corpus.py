"""Finds text files, and reads them as UTF-8 with Unix line ends however they were saved."""

import glob
import itertools
import json
import os
import pathlib
import re
import sysconfig
from collections.abc import Iterator
from typing import Any

import numpy as np

import jaxfeed as jf

_BLANK_LINES = re.compile(rb"\n[ \t]*\n")
_TEXT, _BYTES = {"text": jf.Spec((), str)}, {"tokens": jf.Spec((None,), "uint8")}


def files(data: str) -> list[pathlib.Path]:
    """Returns the files that `data` names: one file, those under a folder, or a pattern's."""
    if not data:
        return sorted(pathlib.Path(sysconfig.get_path("stdlib")).glob("*.py"))
    data = os.path.expanduser(data)
    if os.path.isfile(data):
        return [pathlib.Path(data)]
    pattern = os.path.join(glob.escape(data), "**") if os.path.isdir(data) else data
    matches = map(pathlib.Path, sorted(glob.glob(pattern, recursive=True)))  # skips dot files
    found = [path for path in matches if path.is_file()]
    if not found:
        raise jf.DataError(
            f"--config.data={data!r} names no file. Pass a text file, a folder of them, or a "
            "quoted pattern."
        )
    return found


def paragraphs(data: str) -> Iterator[str]:
    """Yields the runs of lines between blank ones. Each ends with a newline."""
    for path in files(data):
        rest = b""
        for chunk in itertools.chain(_read(path), [b"\n\n"]):
            *whole, rest = _BLANK_LINES.split(rest + chunk)
            yield from (text.strip(b"\n").decode() + "\n" for text in whole if text.strip())


def texts(data: str, scratch: pathlib.Path) -> jf.Dataset:
    """Returns the paragraphs as rows of `text`."""
    rows = jf.from_generator(lambda: ({"text": text} for text in paragraphs(data)), _TEXT)
    return _stored(rows, data, scratch)


def documents(data: str, scratch: pathlib.Path) -> jf.Dataset:
    """Returns the paragraphs' bytes as rows of `tokens`."""
    return _stored(jf.from_generator(lambda: map(_row, paragraphs(data)), _BYTES), data, scratch)


def _stored(rows: jf.Stream, data: str, scratch: pathlib.Path) -> jf.Dataset:
    if not (stored := rows.cache(scratch)):
        raise jf.DataError(f"--config.data={data!r} holds no text. Pass a file that does.")
    return stored


def _row(text: str) -> dict[str, Any]:
    return {"tokens": np.frombuffer(text.encode(), np.uint8)}


def _read(path: pathlib.Path) -> Iterator[bytes]:
    with path.open("rb") as raw:
        marked = json.detect_encoding(raw.read(4))  # without a mark, it adds "-le" or "-be"
    encoding = marked if marked in ("utf-16", "utf-32") else "utf-8-sig"
    cure = "Unpack it or save it as UTF-8, or pass a pattern that leaves it out."
    try:
        with path.open(encoding=encoding) as file:
            while text := file.read(1 << 20):
                if "\0" in text:
                    raise jf.DataError(f"{str(path)!r} holds zero bytes, so is not text. {cure}")
                yield text.encode()
    except UnicodeError as error:
        raise jf.DataError(f"{str(path)!r} is not Unicode text ({error}). {cure}") from None
