"""Finds text files, and reads them as UTF-8 with Unix line ends however they were saved."""

import glob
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


def chunks(data: str) -> Iterator[bytes]:
    """Yields all the text, in pieces of bounded size. Each file ends with a newline."""
    for path in files(data):
        last = b"\n"
        for last in _read(path):
            yield last
        if not last.endswith(b"\n"):
            yield b"\n"


def documents(data: str, scratch: pathlib.Path) -> jf.Dataset:
    """Returns the text's paragraphs, which end at a blank line, as rows of `tokens`."""

    def paragraphs() -> Iterator[dict[str, Any]]:
        for path in files(data):
            rest = b""
            for chunk in _read(path):
                *whole, rest = _BLANK_LINES.split(rest + chunk)
                yield from (_row(text) for text in whole if text.strip())
            if rest.strip():
                yield _row(rest)

    rows = jf.from_generator(paragraphs, {"tokens": jf.Spec((None,), "uint8")}).cache(scratch)
    if not rows:
        raise jf.DataError(f"--config.data={data!r} holds no text. Pass a file that does.")
    return rows


def _row(text: bytes) -> dict[str, Any]:
    return {"tokens": np.frombuffer(text.strip(b"\n") + b"\n", np.uint8)}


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
