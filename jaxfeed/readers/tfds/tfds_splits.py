"""The split strings of TensorFlow Datasets, such as `"train[:90%]+test"`, rounded as it does."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from jaxfeed.errors import SpecError

_BOUND = r"(?:(-?[\d_.]+)(%|shard)?)?"
_PART = re.compile(rf"([\w-]+)(?:\[{_BOUND}(:{_BOUND})?\])?")
_EXAMPLES = '"train", "train[:90%]", "train[5:17]", "train[2shard]", "train+test" or "all"'


class Piece(NamedTuple):
    """Some consecutive records of one shard of a split."""

    split: str
    shard: int
    rows: range


def pieces(split: str, shard_lengths: Mapping[str, Sequence[int]], where: str) -> list[Piece]:
    """Returns the records that `split` names, in order. `where` names the dataset in errors."""
    if not isinstance(split, str):
        raise TypeError(f"read_tfds: split is {split!r}. Pass one string, such as {_EXAMPLES}.")
    found = []
    for name, rows in _ranges(split, shard_lengths, where):
        edges = itertools.accumulate(shard_lengths[name], initial=0)
        for shard, (start, stop) in enumerate(itertools.pairwise(edges)):
            if own := range(max(rows.start, start) - start, min(rows.stop, stop) - start):
                found.append(Piece(name, shard, own))
    if not found:
        sizes = {name: sum(lengths) for name, lengths in shard_lengths.items()}
        raise SpecError(
            f"read_tfds: split={split!r} selects no row of {where!r}, whose splits have {sizes} "
            "rows. Widen it."
        )
    return found


def _ranges(
    split: str, shard_lengths: Mapping[str, Sequence[int]], where: str
) -> Iterator[tuple[str, range]]:
    for part in [split] if split in shard_lengths else map(str.strip, split.split("+")):
        if part in shard_lengths or part == "all":
            names = [part] if part in shard_lengths else shard_lengths
            yield from ((name, range(sum(shard_lengths[name]))) for name in names)
            continue
        match = _PART.fullmatch(part)
        if match and match[1] not in shard_lengths and match[1] != "all":
            raise SpecError(
                f"read_tfds: there is no split {match[1]!r} in {where!r}. Choose among "
                f"{list(shard_lengths)}."
            )
        try:
            if not match or match[1] not in shard_lengths:
                raise ValueError(part)
            rows = _sliced(match, shard_lengths[match[1]])
        except SpecError:
            raise
        except ValueError:
            raise SpecError(
                f"read_tfds: {part!r} is not a split as TFDS writes them. Write one like "
                f"{_EXAMPLES}. The splits are {list(shard_lengths)}."
            ) from None
        yield match[1], rows


def _sliced(match: re.Match[str], lengths: Sequence[int]) -> range:
    name, low, low_unit, colon, high, high_unit = match.groups()
    total, unit = sum(lengths), low_unit or high_unit
    if (low is None and high is None) or not (colon or unit == "shard"):
        raise ValueError(match[0])
    if unit == "shard":
        last = int(low) + 1 if not colon else None if high is None else int(high)
        start, stop = sum(lengths[: int(low or 0)]), sum(lengths[: last or None])
    elif unit == "%":
        percents = float(low or 0), float(high or 100)
        if max(map(abs, percents)) > 100:
            raise SpecError(f"read_tfds: {match[0]!r} reaches past 100%. Stay within it.")
        start, stop = (round(percent * total / 100) for percent in percents)
    else:
        start, stop = int(low or 0), int(high or total)
    if max(abs(start), abs(stop)) > total:
        raise SpecError(
            f"read_tfds: {match[0]!r} reaches past the {total} rows of {name!r}. Stay within them."
        )
    return range(start + total * (start < 0), stop + total * (stop < 0))
