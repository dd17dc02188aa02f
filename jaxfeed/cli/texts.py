"""Shows a batch's tokens as text, with the learned ones marked."""

import itertools
import re
import reprlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxfeed.plan.contracts.rows_function import RowsFunction
from jaxfeed.plan.node import Node, function_of, stages_of
from jaxfeed.rows import tree
from jaxfeed.rows.spec import Array

_MOST_CHARACTERS = 300
OPEN, CLOSE = "⟦", "⟧"
# What a terminal would obey or a reader take for a mark. A line's end stays, and is indented.
_UNSAFE = re.compile(
    rf"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff{OPEN}{CLOSE}]"
)


def printable(text: str) -> str:
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def decoders(plan: Node) -> dict[str, Callable[[list[int]], str]]:
    """Returns a function for each field that the plan's tokenizers make, by its subscript."""
    found: dict[str, Callable[[list[int]], str]] = {}
    for stage in stages_of(plan):
        call = getattr(function_of(stage), "call", None)
        if isinstance(call, RowsFunction) and call.decode:
            made = (f for f in stage.schema.fields if f.tag is None and f.spec.dtype == np.int32)
            found |= dict.fromkeys((field.path for field in made), call.decode)
    return found


def lines(plan: Node, leaves: Mapping[str, Any], most_rows: int) -> Iterator[str]:
    """Yields the text of the first rows of each field of tokens. `leaves` are by their paths."""
    for (name, decode), path in itertools.product(decoders(plan).items(), leaves):
        if not path.endswith(name) or np.ndim(leaves[path]) != plan.traits.batch_axes + 1:
            continue
        tokens, siblings = np.asarray(leaves[path]), path.removesuffix(name)
        mask = leaves.get(siblings + tree.subscript("loss_mask"), False)
        segments = leaves.get(f'{path[:-2]}_segment_ids"]', 1)
        columns = [
            np.broadcast_to(each if np.shape(each) == tokens.shape else default, tokens.shape)
            for each, default in ((tokens, 0), (mask, False), (segments, 1))
        ]
        for row in itertools.islice(np.ndindex(tokens.shape[:-1]), most_rows):
            yield f"{path}{list(row) if row else ''}"
            for text in _segments(decode, *(column[row] for column in columns)):
                yield "  " + text.replace("\n", "\n  ")


def _segments(
    decode: Callable[[list[int]], str], tokens: Array, mask: Array, segments: Array
) -> Iterator[str]:
    """Yields each packed example, and says how much padding there is."""
    places = range(len(tokens))
    for segment, own in itertools.groupby(places, segments.item):
        if segment == 0:
            yield f"({len(list(own))} slots of padding)"
            continue
        runs = itertools.groupby(own, mask.item)
        texts = (
            (is_learned, printable(_text(decode, tokens[list(run)]))) for is_learned, run in runs
        )
        yield "".join(f"{OPEN}{text}{CLOSE}" if is_learned else text for is_learned, text in texts)


def _text(decode: Callable[[list[int]], str], tokens: Array) -> str:
    """A long run of one token is padding, and is shown by its count. So is a negative fill."""
    parts, waiting = [], list[int]()
    for token, run in itertools.groupby(tokens.tolist()):
        if (count := len(list(run))) < 8 and token >= 0:
            waiting += [token] * count
        else:
            parts += [decode(waiting), f"({count} x id {token})"]
            waiting = []
    return "".join([*parts, decode(waiting)])


def fields_of(row: Any) -> Iterator[str]:
    """Yields a line for each leaf of a row. Long text and large arrays are cut short."""
    structure, leaves = tree.flatten(row)
    for path, leaf in zip(structure.paths(), leaves, strict=True):
        if isinstance(leaf, str | bytes):
            most = _MOST_CHARACTERS if isinstance(leaf, str) else 24
            shown = repr(leaf[:most]) + f"... ({len(leaf):,} in all)" * (len(leaf) > most)
        elif isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
            shown = " ".join(
                np.array2string(leaf, threshold=12, edgeitems=2 + 2 * (leaf.ndim < 2)).split()
            )
        else:
            shown = reprlib.repr(
                leaf.tolist() if isinstance(leaf, np.ndarray | np.generic) else leaf
            )
        yield printable(f"row{path}: {shown}")
