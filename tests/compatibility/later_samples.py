"""The plans behind the samples of state version 2 and of the `save` format.

`python -m tests.compatibility.later_samples FOLDER` writes a set. One that has been released is
never changed.
"""

import json
import pathlib
import sys

import numpy as np

import jaxfeed as jf
from tests.compatibility import samples
from tests.support import take

EVERYTHING = {"weights", "sources", "batch_size", "row_length"}


def shard(number):
    return ({"ids": samples.row(np.int64(30 * number + n))["ids"]} for n in range(30))


def recipe(weights, length, size, lanes):
    streamed = jf.from_shards(range(5), shard).shuffle(0, window=8, shards=2).repeat()
    parts = {"a": samples.ids(), "b": streamed, "c": samples.kept()}
    rows = jf.mix({name: parts[name] for name in weights}, weights)
    if length is None:
        return rows.padded_batch(size, 7, lanes=lanes)
    return rows.pack(length, split=True, window=16).batch(size, lanes=lanes)


# Each is a plan, and the plan that it changes to.
CHANGES = {
    "dataset": lambda: (recipe({"a": 1}, None, 2, None), recipe({"a": 1, "c": 2}, None, 4, None)),
    "dropped": lambda: (recipe({"a": 1, "b": 2}, None, 2, 2), recipe({"a": 1}, None, 4, 2)),
    "repacked": lambda: (recipe({"a": 1, "b": 2}, 9, 2, 2), recipe({"a": 2, "b": 1}, 5, 2, 2)),
}


def saved_rows():
    return jf.from_generator(samples.cached_rows, version=1)


def _states(name):
    old, new = CHANGES[name]()
    with iter(old) as before, iter(new) as after:
        take(before, 5)
        after.set_state(state := before.get_state(), EVERYTHING)
        first = samples.following(after, 1)
        return {
            "before": state,
            "after": after.get_state(),
            "batches": first + samples.following(after, 20),
        }


if __name__ == "__main__":
    folder = pathlib.Path(sys.argv[1])
    saved_rows().save(folder / "saved")
    (folder / "states.json").write_text(
        json.dumps({name: _states(name) for name in CHANGES}) + "\n"
    )
