"""The plans behind the samples of state version 3: fair lanes, mends, and groups of batches.

`python -m tests.compatibility.mended_samples FILE` writes a set. One that has been released is
never changed.
"""

import json
import pathlib
import sys

import jaxfeed as jf
from tests.compatibility import later_samples, samples
from tests.support import take

MENDS = {"functions", "shards", "weights"}
SIZES = [30, 10, 25, 5, 20, 15]


def shard(number):
    return (row for row, _ in zip(later_samples.shard(number), range(SIZES[number])))


def rows(shards=4, exclude=(), blocks=False):
    found = jf.from_shards(range(shards), shard, sizes=SIZES[:shards], exclude=exclude)
    found = found.shuffle(0, window=8).repeat()
    return found.filter(lambda row: len(row["ids"]) != 3) if blocks else found


def packed(**mends):
    parts = {"a": rows(**mends), "b": rows(3)}
    mixed = jf.mix(parts, {"a": 3, "b": 1}, label="source")
    return mixed.pack(9, split=True, window=16).batch(2, lanes=2)


def buckets(**mends):
    return rows(**mends).bucket([3, 7], 4, window=16, lanes=2)


def groups(weight):
    return jf.mix({"a": buckets(), "b": rows(3).padded_batch(2, 7, lanes=2)}, {"a": weight, "b": 1})


def filtered():
    numbers = jf.from_shards(range(3), lambda n: range(99 * n, 99 * n + 60)).shuffle(0, window=8)
    return numbers.filter(lambda own: own % 3 > 0, batched=True).repeat().batch(4, lanes=2)


# Each is a plan, and the plan that it changes to.
CHANGES = {
    "a blocklist": lambda: (packed(), packed(blocks=True)),
    "an excluded shard": lambda: (packed(), packed(exclude=[1])),
    "added shards": lambda: (packed(), packed(shards=6)),
    "buckets in lanes": lambda: (buckets(), buckets(blocks=True)),
    "a mix of batches": lambda: (groups(1), groups(3)),
    "a batched filter": lambda: (filtered(), filtered()),
}
COUNT = 60  # batches, which reach into later epochs


def _states(name):
    old, new = CHANGES[name]()
    with iter(old) as before, iter(new) as after:
        take(before, 5)
        after.set_state(state := before.get_state(), MENDS)
        first = samples.following(after, 1)
        later = after.get_state()
        return {"before": state, "after": later, "batches": first + samples.following(after, COUNT)}


if __name__ == "__main__":
    states = {name: _states(name) for name in CHANGES}
    pathlib.Path(sys.argv[1]).write_text(json.dumps(states) + "\n")
