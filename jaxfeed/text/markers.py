"""Finds a tokenizer's markers, such as `<|im_end|>`, in text."""

import itertools
import re
from collections.abc import Iterable

TAG = r"<[^<>\s]+>|\[/?[A-Z][A-Z_ ]*\]|\[\|\w+\|\]"  # how markers look, tokens or not


def any_of(texts: Iterable[str]) -> str:
    """Returns a regular expression for the longest of `texts`.

    It is nested by their common starts, since a tokenizer may have thousands of markers.
    """
    ordered = sorted(set(texts))
    if len(ordered) < 2:
        return re.escape(ordered[0]) if ordered else "(?!)"
    groups = itertools.groupby(filter(None, ordered), lambda text: text[0])
    branches = (re.escape(first) + any_of(text[1:] for text in group) for first, group in groups)
    return f"(?:{'|'.join(branches)}){'?' * (ordered[0] == '')}"


class Markers:
    """The texts that always become one token.

    Attributes:
        ids: Each one's token.
        special: Those that no ordinary text should give.
        stops: Those that end the model's generation, as far as its files say.
        pattern: Finds them.
    """

    def __init__(self, ids: dict[str, int], special: Iterable[str], stops: Iterable[str]) -> None:
        self.ids = {text: n for text, n in ids.items() if not re.fullmatch(r"[\s▁]*", text)}
        self.special, self.stops = self.ids.keys() & set(special), set(filter(None, stops))
        self.pattern = re.compile(any_of(self.ids))
        self._tag = re.compile(f"{any_of([*self.ids, *self.stops])}|{TAG}")
        self._unit = re.compile(rf"{self._tag.pattern}|\w+|.", re.DOTALL)

    def units(self, text: str) -> list[str]:
        """Splits text into markers, tags, words and single characters."""
        return self._unit.findall(text)

    def tags(self, text: str) -> list[str]:
        return self._tag.findall(text)

    def common_start(self, one: str, other: str) -> str:
        """Returns the whole units that both texts start with."""
        pairs = zip(self._unit.finditer(one), self._unit.finditer(other), strict=False)
        return "".join(a[0] for a, _ in itertools.takewhile(lambda p: p[0][0] == p[1][0], pairs))
