"""Refuses the files of a folder or a pattern, if they seem not to be one whole set of shards."""

import collections
import fnmatch
import itertools
import re
from collections.abc import Collection, Iterable

from jaxfeed.errors import DataError, MissingFileError
from jaxfeed.storage import names

# The start of a name, a shard's number, the count of all, and any hash before the extension.
_NUMBERED = re.compile(r"(.*?)(\d+)([-_]of[-_])(\d+)([^./]*)([^/]*)")
_MOST_TRIED = 1 << 16  # missing shards, in search of one that a pattern asks for
_BY_NAME = "pass a list of the files, such as sorted(glob.glob(pattern, recursive=True))"


def check(where: str, relative: Collection[str], pattern: str = "*") -> None:
    """`where` starts a message, and `pattern` is what the files' own names were matched with."""
    refuse_splits(where, relative)
    _refuse_copies(where, relative)
    _refuse_gaps(where, relative, pattern)


def refuse_splits(where: str, relative: Iterable[str]) -> None:
    found = set[str]().union(*map(names.splits_in, relative))
    if len(found) > 1 and found & {"train", "val"}:
        raise DataError(
            f"{where} has files of the splits {sorted(found)}. For one split, pass a pattern that "
            f"matches only its files; to read them together, {_BY_NAME}."
        )


def _refuse_copies(where: str, relative: Collection[str]) -> None:
    seen = {name: name for name in relative}
    for name in (name for name in relative if name.endswith(("z", "zst", "zstd", "bz2"))):
        if (twin := seen.setdefault(names.unpacked(name), name)) != name:
            raise DataError(
                f"{where} has both {twin!r} and {name!r}, so their rows would come twice. Remove "
                f"one copy, or pass a pattern for one kind; to read both, {_BY_NAME}."
            )


def _refuse_gaps(where: str, relative: Iterable[str], pattern: str) -> None:
    sets = collections.defaultdict(list)
    for match in filter(
        None, map(_NUMBERED.fullmatch, (name for name in relative if "of" in name))
    ):
        sets[match[1], names.unpacked(match[6])].append(match)
    for matches in sets.values():
        by_number: dict[int, re.Match[str]] = {}
        for match in matches:
            other = by_number.setdefault(int(match[2]), match)
            other = matches[0] if int(match[4]) != int(matches[0][4]) else other
            if other is not match and (other[4] != match[4] or _are_hashes(other[5], match[5])):
                raise DataError(
                    f"{where} has shards of two sets, such as {other[0]!r} and {match[0]!r}. "
                    f"Remove the older, or pass a pattern for one; to read both, {_BY_NAME}."
                )
        start, number, of, count, tail, extension = matches[0].groups()
        if len(by_number) >= int(count):
            continue
        first = int(0 not in by_number and int(count) in by_number)
        missing = (n for n in range(first, first + int(count)) if n not in by_number)
        for each in itertools.islice(missing, _MOST_TRIED):
            name = f"{start}{each:0{len(number)}}{of}{count}{tail}{extension}"
            if fnmatch.fnmatchcase(name.rpartition("/")[2], pattern):
                raise MissingFileError(
                    f"{where} has {len(by_number):,} of {int(count):,} shards, and lacks one like "
                    f"{name!r}. Fetch the rest; to read only these, {_BY_NAME}."
                )


def _are_hashes(*tails: str) -> bool:
    return all(re.fullmatch("-[0-9a-f]{16}", tail) for tail in tails)
