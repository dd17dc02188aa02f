"""A run over streaming shards and lanes, whose recipe changes as it goes. Each token is unique."""

import collections
import contextlib
import itertools
import json
import pathlib
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

import jaxfeed as jf
from jaxfeed.storage.compression import zstd
from soaking import plans

_NAMES, _SHARD_SIZES = ("books", "code", "web"), (250, 0, 80, 15, 150, 300, 40, 120)
_LONGEST = 128  # token `n` of document `d` is `d * _LONGEST + n`
_DOCUMENTS = len(_NAMES) * sum(_SHARD_SIZES)
_FIRST_SHARDS = 6  # the others are added during the run
_LANES, _CHANGES, _BLOCKED, _EXCLUDED = 4, 8, 97, 2
_ALLOWED: Any = {
    "weights",
    "sources",
    "batch_size",
    "row_length",
    "duration",
    "functions",
    "shards",
}


def write(folder: pathlib.Path) -> None:
    numbers = itertools.count()
    for name in _NAMES:
        (folder / name).mkdir()
        for shard, size in enumerate(_SHARD_SIZES):
            lines = "".join(f'{{"id": {n}}}\n' for n in itertools.islice(numbers, size))
            (folder / name / f"{shard}.jsonl.zst").write_bytes(zstd.compress(lines.encode()))


def _tokenise(row: Any) -> dict[str, Any]:
    number = int(row["id"])
    return {"x": np.arange(1 + number * 37 % _LONGEST, dtype=np.int32) + number * _LONGEST}


class _Recipe(NamedTuple):
    packs_first: bool
    weights: dict[str, int]
    size: int = 16
    length: int = 128
    epochs: int = 2
    on_error: Any = "raise"
    blocklists: int = 0  # the first blocks every 97th document, the next those after them
    shards: int = _FIRST_SHARDS
    exclude: tuple[str, ...] = ()

    def changed(self, rng: random.Random) -> "_Recipe":
        first, *others = rng.sample(_NAMES, rng.randint(1, len(_NAMES)))
        choices: dict[str, Any] = {
            "weights": {first: rng.randint(1, 9)} | {name: rng.randint(0, 9) for name in others},
            "size": rng.choice([8, 16, 32]),
            "length": rng.choice([64, 128, 200]),
            "epochs": 3,
            "on_error": "skip",
            "blocklists": self.blocklists + 1,
            "shards": min(self.shards + rng.randrange(2), len(_SHARD_SIZES)),
            "exclude": rng.choice([(), (f"{_EXCLUDED}.jsonl.zst",)]),
        }
        return self._replace(**{name: v for name, v in choices.items() if rng.random() < 0.5})

    def plan(self, folder: pathlib.Path, chance: float) -> jf.Batches:
        def part(name: str) -> Any:
            paths = sorted((folder / name).iterdir())[: self.shards]
            rows = jf.read_jsonl(paths, stream=True, exclude=self.exclude)
            rows = plans.unreliable(rows.shuffle(0).repeat(self.epochs), chance)
            for n in range(self.blocklists):
                rows = rows.filter(lambda row, n=n: row["id"] % _BLOCKED != n, version=str(n))
            return rows.map(_tokenise, on_error=self.on_error)

        def packed(rows: Any) -> Any:
            return rows.pack(self.length, split=True)

        parts = {
            name: packed(part(name)) if self.packs_first else part(name) for name in self.weights
        }
        rows = jf.mix(parts, self.weights, on_exhausted="continue")
        mixed: jf.Stream = rows if self.packs_first else packed(rows)
        return mixed.batch(self.size, "pad", lanes=_LANES)


def run(
    folder: pathlib.Path,
    rng: random.Random,
    tally: collections.Counter[str],
    start: Callable[[jf.Batches], Any],
    disturb: Callable[[], None],
) -> None:
    """Reads all the data, and exits unless each token that should come did so once an epoch.

    Args:
        start: Returns an iterator of a plan, on any executor.
        disturb: Injects a fault while the iterator is running.
    """
    recipe = _Recipe(rng.random() < 0.5, {"books": 1, "web": 3})
    seen, has_excluded = np.zeros(_DOCUMENTS * _LONGEST, np.int64), False
    with iter(recipe.plan(folder, 0)) as first:
        state = json.dumps(first.get_state())
    for leg in range(_CHANGES + 1):
        is_last, wanted = leg == _CHANGES, recipe.changed(rng)
        wanted = wanted._replace(weights=dict.fromkeys(_NAMES, 1)) if is_last else wanted
        with contextlib.ExitStack() as stack:
            reference = stack.enter_context(wanted.plan(folder, 0).iterate(jf.Threads(0)))
            try:
                reference.set_state(json.loads(state), _ALLOWED)
            except jf.StateError as error:
                if is_last or "cannot be dropped yet" not in str(error):
                    raise
                tally["refused changes"] += 1
                continue
            tally["changes of recipe"] += wanted != recipe
            tally["added shards"] += wanted.shards - recipe.shards
            has_excluded |= bool(wanted.exclude)
            recipe, feed = wanted, stack.enter_context(start(wanted.plan(folder, 1e-4)))
            _restore(feed, json.loads(state), tally)
            expected = itertools.islice(reference, None if is_last else rng.randrange(12))
            for number, (right, found) in enumerate(zip(expected, _retrying(feed, tally))):  # noqa: B905
                if any(not np.array_equal(found[name], right[name]) for name in right):
                    sys.exit(f"Step {feed.step} of {recipe} differs from the reference.")
                np.add.at(seen, right["x"][right["x_segment_ids"] > 0], 1)
                tally["batches"] += 1
                if number == 3:
                    disturb()
            if feed.step != reference.step:
                sys.exit(f"{recipe} ended at step {feed.step}, before the reference did.")
            state = json.dumps(feed.get_state())
    _check_counts(seen, recipe, has_excluded)


def _check_counts(seen: Any, recipe: _Recipe, has_excluded: bool) -> None:
    """An added shard misses the epochs that had begun, so all its documents come as often."""
    documents = iter(range(_DOCUMENTS))
    for _, (shard, size) in itertools.product(_NAMES, enumerate(_SHARD_SIZES)):
        own, due = list(itertools.islice(documents, size)), recipe.epochs * (shard < recipe.shards)
        if shard >= _FIRST_SHARDS:
            due = min(max(seen[document * _LONGEST] for document in own), due)
        for document in own:
            tokens = _tokenise({"id": document})["x"]
            may_lack = document % _BLOCKED < recipe.blocklists or (
                has_excluded and shard == _EXCLUDED
            )
            seen[tokens] -= min(seen[tokens[0]], due) if may_lack else due
    if seen.any():
        sys.exit(f"{seen[seen > 0].sum()} tokens repeated, and {-seen[seen < 0].sum()} were lost.")


def _restore(feed: Any, state: Any, tally: collections.Counter[str]) -> None:
    """Some changes are checked by reading the open windows, and such a read may fail too."""
    while True:
        try:
            feed.set_state(state, _ALLOWED)
            return
        except plans.PassingError:
            tally["read errors"] += 1


def _retrying(feed: Any, tally: collections.Counter[str]) -> Iterator[Any]:
    while True:
        try:
            for batch in feed:  # noqa: UP028  (`yield from` would close the feed with the generator)
                yield batch
            return
        except plans.PassingError:
            tally["read errors"] += 1
            feed.set_state(feed.get_state())
