"""What the text of a CSV cell stands for."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxfeed.errors import DataError
from jaxfeed.rows.spec import Spec

_NULLS = frozenset({"", "na", "n/a", "#n/a", "null", "none", "-"})
_TRUTHS = {"true": True, "false": False}
_INTEGER = re.compile(r"[-+]?[0-9]{1,400}")
_FLOAT = r"[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?|nan|inf(inity)?)"
_FLOATS = {mark: re.compile(_FLOAT.replace(r"\.", re.escape(mark)), re.I) for mark in ".,"}
_CODE = re.compile(r"0[0-9]+|\+[0-9]{7,}|[0-9]{20,}")  # as numbers, these would lose something
_FORMATTED = re.compile(
    r"""[-+\u2212(]? \s? [$€£]? \s? -?
        ( [0-9]+ | [0-9]{1,3} ([.,'\s][0-9]{3})+ | [0-9]{1,2} (,[0-9]{2})+ ,[0-9]{3} ) ([.,][0-9]+)?
        \s? [%$€£)-]?""",
    re.VERBOSE,
)
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")


def value(cell: str, family: str, decimal: str, codes: bool = False) -> Any:
    """Returns a cell as a bool or a number, as `None`, or else as the text that it is.

    With `codes`, digits that would lose something as a number stay text.
    """
    text = cell.strip()
    if family == "b":
        if (truth := _TRUTHS.get(text.lower(), {"1": True, "0": False}.get(text))) is not None:
            return truth
    elif _INTEGER.fullmatch(text):
        return cell if codes and _CODE.fullmatch(text) else int(text)
    elif _FLOATS[decimal].fullmatch(text):
        return float(text.replace(decimal, "."))
    return None if text.lower() in _NULLS else cell


def has_value(cells: Iterable[str]) -> bool:
    return any(cell.strip().lower() not in _NULLS for cell in cells)


def decimal_mark(columns: Sequence[Sequence[str]], delimiters: set[str], where: str) -> str:
    """Returns the mark that the sampled columns use, if they leave no doubt."""
    marked: dict[str, list[str]] = {".": [], ",": []}
    for cells in columns:
        texts = [text for text in map(str.strip, cells) if text.lower() not in _NULLS]
        for mark, found in marked.items():
            if all(map(_FLOATS[mark].fullmatch, texts)):
                found += [text for text in texts if mark in text]
    sure = [m for m, found in marked.items() if not all(map(_THOUSANDS.fullmatch, found))]
    if sure == [","] and "," not in delimiters and not marked["."]:
        if ";" not in delimiters:
            raise DataError(
                f"{where} holds {marked[','][0]!r}, in which the comma may mark decimals or part a "
                'list. For numbers, pass decimal=","; for text, pass types={column: str}.'
            )
        return ","
    if "." not in sure and marked["."] and ";" in delimiters:
        raise DataError(
            f"{where} holds {marked['.'][0]!r}, in which the point may mark decimals or thousands. "
            'Pass decimal="." for the former; for the latter, read it as str through types=.'
        )
    return "."


def infer(name: str, cells: Sequence[str], decimal: str, where: str) -> Spec:
    """A column of mostly numbers is one of numbers, so that a stray cell is named, not absorbed."""
    texts = [text for text in map(str.strip, cells) if text.lower() not in _NULLS]
    if not texts or any(map(_CODE.fullmatch, texts)):
        return Spec((), str)
    if sum(text.lower() in _TRUTHS for text in texts) * 2 > len(texts):
        return Spec((), bool)
    kinds = [type(value(text, "f", decimal)) for text in texts]
    odd = [text for text, kind in zip(texts, kinds, strict=True) if kind is str]
    if odd and all(map(_FORMATTED.fullmatch, odd)):
        raise DataError(
            f"{where}: {name!r} holds {odd[0]!r}, which may be a formatted number or text. For "
            f'decimal commas pass decimal=","; otherwise pass types={{{name!r}: str}} and '
            "convert it in a map."
        )
    if len(odd) * 2 >= len(texts):
        return Spec((), str)
    return Spec((), np.float64 if float in kinds else np.int64)
