"""Turns transcripts into tokens and loss masks, with tokenizers that report no offsets."""

import bisect
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxfeed.algorithms.batching import RowError
from jaxfeed.errors import DataError
from jaxfeed.rows.spec import Array
from jaxfeed.text.documents import encoded
from jaxfeed.text.libraries import Library
from jaxfeed.text.markers import Markers
from jaxfeed.text.messages import CURE
from jaxfeed.text.transcripts import Transcript

_LETTER = "a"  # put before the rest of a text that has been cut, so that no space is added there


class _Stretch(NamedTuple):
    """A text that is tokenised whole: a transcript, unless that spells a guarded marker.

    Attributes:
        edges: The starts and stops of the learned spans, by turns.
        is_rest: It starts with `_LETTER`, whose tokens are to be dropped.
    """

    row: int
    text: str
    edges: list[int]
    is_rest: bool


class Masker:
    """Tokenises transcripts."""

    def __init__(self, library: Library, markers: Markers) -> None:
        self._library, self._markers = library, markers
        # A tokenizer also gives its token for unknown text where nobody has spelled it.
        self._ids = {text: n for text, n in markers.ids.items() if "unk" not in text.lower()}
        self._is_marker = np.zeros(max(self._ids.values(), default=0) + 2, bool)
        self._is_marker[list(self._ids.values())] = True

    def tokens_and_masks(
        self, transcripts: Sequence[Transcript], guarded: Sequence[set[str]]
    ) -> tuple[list[Array], list[Array]]:
        """A mask is true on every token that has a character in a learned span.

        Where a row's own text spells one of its `guarded` markers, that stays ordinary text.
        """
        stretches = [
            stretch
            for row, pair in enumerate(zip(transcripts, guarded, strict=True))
            for stretch in self._stretches(row, *pair)
        ]
        try:
            found = encoded(self._library, [each.text for each in stretches], True)
        except RowError as wrapper:
            raise RowError(stretches[wrapper.row].row, wrapper.error) from None
        tokens = [np.asarray(ids, np.int32) for ids in found]
        places = [self._places(*each, guarded) for each in zip(stretches, tokens, strict=True)]
        heads = iter(
            self._library.encode([head for own in places for _, head in own if head], True)
        )
        rows: list[tuple[list[Array], list[Array]]] = [([], []) for _ in transcripts]
        for stretch, ids, own in zip(stretches, tokens, places, strict=True):
            edges = [
                first + self._length(next(heads), ids[first:], n % 2 == 1) if head else first
                for n, (first, head) in enumerate(own)
            ]
            mask = np.zeros(len(ids), bool)
            for start, stop in zip(edges[::2], edges[1::2], strict=True):
                mask[start:stop] = True
            dropped = self._letter_tokens(stretch, ids) if stretch.is_rest else 0
            rows[stretch.row][0].append(ids[dropped:])
            rows[stretch.row][1].append(mask[dropped:])
        return [_joined(row[0]) for row in rows], [_joined(row[1]) for row in rows]

    def _stretches(self, row: int, transcript: Transcript, guarded: set[str]) -> Iterator[_Stretch]:
        """Cuts the text within each marker that the row spells, after its last letter or digit.

        Most tokenizers cut ordinary text there anyway.
        """
        text, learned, quoted = transcript
        cuts, edges = [0], [edge for span in learned for edge in span]
        for found in self._markers.pattern.finditer(text) if guarded else ():
            nearest = bisect.bisect_left(quoted, (found.end(),)) - 1
            if nearest >= 0 and quoted[nearest][1] > found.start() and found[0] in guarded:
                cuts.append(found.start() + _cut_in(found[0]))
        if len(cuts) == 1:
            yield _Stretch(row, text, edges, False)
            return
        for start, stop in zip(cuts, [*cuts[1:], len(text)], strict=True):
            lead = _LETTER * (start > 0)
            own = [min(max(edge, start), stop) - start + len(lead) for edge in edges]
            yield _Stretch(row, lead + text[start:stop], own, start > 0)

    def _letter_tokens(self, stretch: _Stretch, ids: Array) -> int:
        letter = list(self._library.encode([_LETTER], True)[0])
        if ids[: len(letter)].tolist() != letter:
            raise _unspellable(stretch.row)
        return len(letter)

    def _places(self, stretch: _Stretch, ids: Array, guarded: Any) -> list[tuple[int, str]]:
        """For each edge, returns the last marker's place among the tokens, and the text from there.

        A tokenizer starts afresh at a marker, so only that text needs tokenising again.
        """
        text, at = stretch.text, np.flatnonzero(self._is_marker.take(ids, mode="clip"))
        found = [each for each in self._markers.pattern.finditer(text) if each[0] in self._ids]
        spelled, given = [self._ids[each[0]] for each in found], ids[at].tolist()
        if given != spelled:  # the tokenizer normalises text, or has markers among its words
            special = (self._ids[each] for each in guarded[stretch.row] & self._ids.keys())
            if any(given.count(each) > spelled.count(each) for each in set(special) & set(given)):
                raise _unspellable(stretch.row)
            found = []
        ends, places = [each.end() for each in found], []
        for edge in stretch.edges:
            if (last := bisect.bisect_right(ends, edge) - 1) < 0:
                places.append((0, text[:edge]))
            elif ends[last] == edge:
                places.append((at.item(last) + 1, ""))
            else:
                places.append((at.item(last), text[found[last].start() : edge]))
        return places

    def _length(self, head: Any, ids: Array, is_stop: bool) -> int:
        """Returns how many of `ids` a text takes up, given the tokens of that text alone."""
        head = head if isinstance(head, list) else head.tolist()
        if (own := ids[: len(head)].tolist()) == head:
            return len(head)
        place = next(
            (n for n, pair in enumerate(zip(head, own, strict=False)) if pair[0] != pair[1]),
            len(own),
        )
        first, decode = max(place - 1, 0), self._library.decode  # a first token may lose its space
        room = len(decode(head[first:]))
        while place < len(ids) and len(decode(ids[first : place + 1].tolist())) <= room:
            place += 1
        return place + (is_stop and len(decode(ids[first:place].tolist())) < room)


def _cut_in(marker: str) -> int:
    found = re.search(r"[^\W_](?=[\W_]+$)", marker)
    return found.end() if found else 1


def _joined(parts: list[Array]) -> Array:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _unspellable(row: int) -> RowError:
    why = "A message spells a special token, which this tokenizer cannot write as ordinary text."
    return RowError(
        row, DataError(f"{why} To have the token, pass allow_special=True. Otherwise: {CURE}")
    )
