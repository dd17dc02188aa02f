"""Turns spans of characters into masks of tokens, for tokenizers that report no offsets."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from jaxfeed.rows.spec import Array
from jaxfeed.text.libraries import Library
from jaxfeed.text.turns import Span


def masks(
    library: Library, texts: Sequence[str], tokens: Sequence[Array], spans: Sequence[list[Span]]
) -> Iterator[Array]:
    """Yields each text's mask. It is true on every token that has a character in a span."""
    edges = [[0, *itertools.chain(*own), len(text)] for own, text in zip(spans, texts, strict=True)]
    cut = [
        text[start:stop]
        for text, own in zip(texts, edges, strict=True)
        for start, stop in itertools.pairwise(own)
    ]
    pieces = iter(library.encode(cut, True))
    for text, ids, own in zip(texts, tokens, edges, strict=True):
        parts = list(itertools.islice(pieces, len(own) - 1))
        if np.array_equal(np.concatenate(parts), ids):
            places = np.cumsum(list(map(len, parts)))[:-1].tolist()
        else:
            places = _token_places(library, text, ids.tolist(), own[1:-1])
        mask = np.zeros(len(ids), bool)
        for start, stop in zip(places[::2], places[1::2], strict=True):
            mask[start:stop] = True
        yield mask


def _token_places(library: Library, text: str, ids: list[int], edges: list[int]) -> list[int]:
    """For a text whose tokens change when it is cut at `edges`, which are starts and stops."""
    places, decode = [], library.decode
    for number, head in enumerate(library.encode([text[:edge] for edge in edges], True)):
        shared = min(len(head), len(ids))
        differing = np.flatnonzero(np.not_equal(head[:shared], ids[:shared]))
        place = int(differing[0]) if len(differing) else shared
        if place < len(head):
            first = max(place - 1, 0)  # decoders treat the first token's space differently
            room = len(decode(list(map(int, head[first:]))))
            while place < len(ids) and len(decode(ids[first : place + 1])) <= room:
                place += 1
            is_stop = number % 2 == 1
            place += is_stop and len(decode(ids[first:place])) < room
        places.append(place)
    return places
