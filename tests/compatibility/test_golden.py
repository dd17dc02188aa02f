"""Order, membership, random bits and digests are promised to stay the same in every release.

If one of these fails, mend the code. The expected values never change.
"""

import hashlib
import itertools
import json

import numpy as np
import pytest

import jaxfeed as jf
from tests.support import listed


def sequences():
    lengths = np.arange(20_000) ** 2 % 61
    values = np.repeat(np.arange(20_000, dtype="i4"), lengths)
    return jf.from_arrays({"x": jf.Ragged(values, np.cumsum([0, *lengths]))})


def bits(_, rng):
    return rng.bit_generator.random_raw(2)


def streams():
    return [part.filter(lambda x: x % 4) for part in parts()]


def short_parts():
    return [part[:size] for part, size in zip(parts(), (30, 200, 99))]


def parts():
    return [jf.arange(10**6)[start::3] for start in range(3)]


def shards(count):
    return jf.from_shards(range(count), lambda shard: range(100 * shard, 100 * shard + 7 + shard))


def evens():
    return jf.arange(10**4).filter(lambda x: x % 2 == 0)


PLANS = {
    "shuffle, sorted": lambda: jf.arange(256).shuffle(0).repeat(),
    "shuffle": lambda: jf.arange(257).shuffle(1).repeat(),
    "shuffle, huge": lambda: jf.arange(10**12).shuffle(2),
    "shuffle, blocks": lambda: jf.arange(205).shuffle(3, block=2).repeat(),
    "random_map": lambda: jf.arange(9).random_map(bits, 4).random_map(bits, 4).repeat(),
    "mix": lambda: jf.mix(parts(), [0.5, 0.3, 0.2], 5, "stop"),
    "mix, rounded": lambda: jf.mix(parts(), {0: [2**0.5, 1, 3**0.5], 99: [1, 0, 2]}, 6, "stop"),
    "interleave": lambda: jf.interleave([part[:151] for part in parts()], 2, 3),
    "batches random_map": lambda: jf.arange(9).batch(2).random_map(bits, 7).repeat(),
    "stream shuffle": lambda: evens().shuffle(8).skip(2000),
    "stream random_map": lambda: evens().flat_map(lambda x: [x, x]).random_map(bits, 9),
    "pack": lambda: sequences().pack(64).skip(1900),
    "pack, split": lambda: sequences().pack(64, split=True).skip(1700),
    "bucket": lambda: sequences().bucket([8, 32, 64], 4, seed=10),
    "bucket, budget": lambda: sequences().bucket([8, 27, 60], max_tokens=200, seed=11),
    "slices": lambda: jf.arange(999).shuffle(0)[900:5:-3].skip(7).take(150).shuffle(1).repeat(),
    "nested repeats": lambda: jf.arange(7).shuffle(0).repeat(3).shuffle(1).repeat(),
    "with_index": lambda: jf.zip({"x": jf.arange(90).shuffle(0)}).with_index().repeat(),
    "concatenate": lambda: jf.concatenate(short_parts()).shuffle(2).repeat(),
    "zip": lambda: jf.zip((jf.arange(500).shuffle(0), jf.arange(7).shuffle(0).repeat())),
    "mix, continued": lambda: jf.mix(short_parts(), [3, 1, 2], 1, on_exhausted="continue"),
    "map": lambda: jf.arange(999).map(lambda x: 2 * x).map(np.negative, batched=True),
    "batch": lambda: jf.arange(50).shuffle(0).batch(8).repeat(),
    "batch, dropped": lambda: jf.arange(50).shuffle(0).batch(8, "drop").repeat(),
    "stack": lambda: jf.zip({"x": jf.arange(99)}).batch(4, "pad").stack(3, "pad"),
    "padded_batch": lambda: sequences().padded_batch(3, lengths=True, pad_multiple=4),
    "overlong, dropped": lambda: sequences().padded_batch(3, pad_to=20, overlong="drop"),
    "overlong, truncated": lambda: sequences().pack(20, overlong="truncate", window=99),
    "stream repeat": lambda: evens().take(70).shuffle(0, window=16).repeat(),
    "stream mix": lambda: jf.mix(streams(), {0: [1, 2, 3], 200: [1, 0, 1]}, 3, "stop"),
    "stream interleave": lambda: jf.interleave([s.take(170) for s in streams()], 2, 3),
    "stream concatenate": lambda: jf.concatenate([s.take(170) for s in streams()]),
    "stream zip": lambda: jf.zip((evens(), jf.arange(9).shuffle(0).repeat())).batch(3).stack(2),
    "mix, named": lambda: jf.mix(dict(zip("cab", parts())), {"a": 5, "b": 3, "c": 2}, 5, "stop"),
    "mix, many": lambda: jf.mix([evens().skip(n).repeat() for n in range(40)], range(1, 41)),
    "batch, scheduled": lambda: jf.arange(999).shuffle(0).batch({0: 2, 7: 5}),
    "pack, best": lambda: sequences().pack(64, fit="best", max_segments=4).skip(1900),
    "pack, overlong split": lambda: sequences().pack(20, overlong="split", window=99),
    "pack, split and limited": lambda: sequences().pack(64, split=True, max_segments=2),
    "padded_batch, left": lambda: sequences().padded_batch(3, side="left"),
    "sliding": lambda: sequences().sliding(3, 2, within="x", pad=True).shuffle(0),
    "sample": lambda: jf.arange(6).sample([1, 0, 2, 3, 0, 4], 0).repeat(),
    "shards": lambda: shards(20).shuffle(0, window=16).repeat(),
    "lanes": lambda: shards(20).shuffle(0).repeat().batch(8, lanes=4),
    "lanes, few shards": lambda: shards(3).repeat().batch(8, lanes=8),
    "lanes, packed": lambda: (
        jf.mix({"a": sequences().repeat(), "b": sequences().shuffle(0).repeat()}, {"a": 1, "b": 2})
        .pack(128, split=True)
        .batch(4, lanes=2)
    ),
    "bucket, in lanes": lambda: sequences().repeat().bucket([8, 27, 60], max_tokens=250, lanes=4),
    "mix of batches": lambda: jf.mix(
        {"a": shards(9).repeat().batch(4, lanes=2), "b": evens().repeat().batch(3)},
        {"a": 2, "b": 1},
    ),
    "sliding, offsets": lambda: (
        jf.from_arrays({"x": np.arange(999), "e": np.arange(999) // 7})
        .sliding({"x": [-2, 0, 3]}, 2, by="e", pad="edge")
        .shuffle(0)
    ),
    "filter, batched": lambda: jf.arange(9999).filter(lambda x: x % 3 > 0, True).shuffle(0),
    "lanes, long rows": lambda: sequences().repeat().pack(2048, split=True).batch(2, lanes=2),
}


def fingerprint(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def as_version_1(iterator):
    """Later versions of state only add entries."""
    entries = iterator.get_state().items()
    return {k: v for k, v in entries if k in ("step", "digests", "position", "check")} | {
        "version": 1
    }


def observed(name, version=2):
    """Returns fingerprints of a plan's first 400 items, and of the state after them."""
    with iter(PLANS[name]()) as items:
        if version == 2:
            items.set_state(items.get_state() | {"version": 2})
        return fingerprint(listed(itertools.islice(items, 400))), fingerprint(as_version_1(items))


GOLDEN = {
    "bucket, in lanes": ("e6ecb56c6614a6cd", "f89a1923f72b033d"),
    "mix of batches": ("276642bc4f1eff15", "e0a3298a432ab115"),
    "sliding, offsets": ("992a5d8cc36f4e8b", "a62157d5b3024d8c"),
    "filter, batched": ("7409ac2ecc01a5f3", "24ac1cf530f5dfab"),
    "shuffle, sorted": ("0635475ed5b809d5", "81b8db880ca4d3cf"),
    "shuffle": ("861cf9191bdbdc89", "69dc8704c87ada4c"),
    "shuffle, huge": ("dcfa70a2f8b7d729", "7dd49ec4bfdb6c95"),
    "shuffle, blocks": ("af15fae6190eb7f2", "ed4ecbfab79ed150"),
    "random_map": ("69f36f91d590d4d1", "5eeb3015a5d00e11"),
    "mix": ("dec26f12e4808f58", "ce701250517216be"),
    "mix, rounded": ("bb1d2aff607ac2e6", "ea31c356e3f02730"),
    "interleave": ("d772a3a2ab901227", "3175ebbb3e82a86b"),
    "batches random_map": ("d6aaeba41bdc97cb", "7f20693ae1134734"),
    "stream shuffle": ("5e27fa4f8e8b8bd8", "d32fd48f8f2dde5c"),
    "stream random_map": ("c7ab20ae103e4c6c", "45a99043ce87b351"),
    "pack": ("a06231bc0af81f96", "899fc9f37f7f0681"),
    "pack, split": ("051aa17f2f0140a5", "ea29692c96a65dd5"),
    "bucket": ("eb3993f9bc8c8a19", "0b5f0577cf0fa646"),
    "bucket, budget": ("392f5f6219604b88", "baa3c88f89c3a5d3"),
    "slices": ("9f259d5c7493b9b8", "c8d0bc61aa2f1934"),
    "nested repeats": ("d3863d22c6a8a0c4", "105d4f399948aa91"),
    "with_index": ("829bcf0abc7ac88c", "10495e16558177d6"),
    "concatenate": ("cda9f9fbe6ce9334", "f0a876adfd52bd62"),
    "zip": ("03e59291799db353", "f887ace78d40cc22"),
    "mix, continued": ("ed9252d0bc12bd24", "5a94aabe2c372cb8"),
    "map": ("d63a9dd7b23c0154", "084a0ffda12afdbc"),
    "batch": ("9312c935a03dd179", "c2538e84f6977efc"),
    "batch, dropped": ("0d6446924bb0cdd9", "acda451650761dc9"),
    "stack": ("f038ddcc55e9edac", "c07794b14dd2d3f5"),
    "padded_batch": ("e3689d14bde34506", "cd69de5010773e14"),
    "overlong, dropped": ("12d8ce7fc3a8f47c", "ff75ac4b498f719b"),
    "overlong, truncated": ("7f722b02cc67ab2a", "542df830558554ef"),
    "stream repeat": ("dfb99ca7505e98ef", "aa9bb36e76884b1d"),
    "stream mix": ("040b620730a41e5a", "44806ad2a415ec40"),
    "stream interleave": ("7574a4762f59f793", "1d920aaf36be70fe"),
    "stream concatenate": ("7311fb67eaf0191b", "feee90fbb65697f4"),
    "stream zip": ("4b25c864f5f5c5f7", "fd45224d4d8692ea"),
    "mix, named": ("59f47734d20f29d8", "8bf03031f9b4a31c"),
    "mix, many": ("d06e50c69f32a2b1", "90b3db5492c3b064"),
    "batch, scheduled": ("bdb8f0f57241024c", "8ef3eb0369e30c5f"),
    "pack, best": ("127bfea09f985ad2", "e36abeac1dd2e883"),
    "pack, overlong split": ("ee566747f469530d", "d7c87af3ac7913cb"),
    "pack, split and limited": ("3a9ccddfc825c732", "33e9962fe3c750cc"),
    "padded_batch, left": ("2d5bbcc61f9ab111", "cd69de5010773e14"),
    "sliding": ("cb492c3f2e3c4aa3", "9d8cd7c8595f40d3"),
    "sample": ("8e15176ccd77ce09", "ee12a6c406adbcfd"),
    "shards": ("eee740853eee3951", "4859e89f5fb7dd66"),
    "lanes": ("456d5fdd1cc623aa", "d43278b1696c26a8"),
    "lanes, few shards": ("579e793e663f0bd9", "c18d486bf7215b6a"),
    "lanes, packed": ("a31ec76b8bb2257e", "2a30763b0c49ad8a"),
    "lanes, long rows": ("7882a1c0f7df6a4a", "fe41f9d328c0353d"),
}

EQUAL_STRETCHES = {
    "lanes": ("0a7fa74b9b9017da", "1dafbdee035f01b4"),
    "lanes, few shards": ("7af709e75883ba3f", "585f2829a1858cfe"),
}


@pytest.mark.parametrize("name", PLANS)
def test_items_and_state(name):
    assert observed(name) == GOLDEN[name]


@pytest.mark.parametrize("name", EQUAL_STRETCHES)
def test_lanes_that_get_equal_stretches_of_the_shards(name):
    assert iter(PLANS[name]()).get_state()["version"] == 3
    assert observed(name, 3) == EQUAL_STRETCHES[name]


def test_select():
    with iter(jf.arange(10).shuffle(0).select([9, 0, 0]).repeat()) as rows:
        assert listed(itertools.islice(rows, 6)) == [9, 8, 8] * 2
        assert rows.get_state()["digests"]["structure"] == "5d0d32e2400e8cda"


def test_a_small_shuffle():
    assert listed(jf.arange(10).shuffle(0)) == [8, 3, 4, 0, 7, 2, 1, 6, 5, 9]


def test_stored_state_of_format_1_resumes():
    state = {
        "version": 1,
        "step": 100,
        "digests": {
            "structure": "55008f2251fa985c",
            "seeds": "be9f0ce8e8127bdc",
            "lengths": "fb034b1692511a5e",
            "weights": "be9f0ce8e8127bdc",
            "files": "be9f0ce8e8127bdc",
            "versions": "be9f0ce8e8127bdc",
            "data": "be9f0ce8e8127bdc",
        },
        "position": "[[1,15,[1,127,null]],0]",
        "check": "e301d6fe",
    }
    with iter(evens().batch(3)) as batches:
        batches.set_state(state)
        assert next(batches).tolist() == [600, 602, 604]
