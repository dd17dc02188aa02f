"""What an Infeed refuses."""

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxfeed as jf
from tests.cures.following import follow, refused
from tests.support import listed

MESH = Mesh(np.array(jax.devices()[:2]), ("data",))
SPLIT, WHOLE = NamedSharding(MESH, P("data")), NamedSharding(MESH, P())
ROWS = jf.from_arrays({"x": np.arange(4)})
BATCHES, PAIRS = ROWS.batch(2), [{"x": [0, 1]}, {"x": [2, 3]}]
WORDS = jf.from_arrays({"x": ["a", "b"]}).batch(2)
UNEVEN = jf.from_arrays([[1], [2, 3]])
GROWING = [np.zeros((2, 1), "f4"), np.zeros((2, 2), "f4")]


def feed(batches=BATCHES, sharding=SPLIT, **options):
    return lambda: jf.Infeed(batches, sharding, **options)


def shapes(batches):
    return lambda: [spec.shape for spec in jf.Infeed(batches, SPLIT).specs]


def with_key(batch, key):
    return batch


# Each is the advice, what is refused, what it says to write, and the batches of that.
CASES = [
    ("Call .batch(size) on it", feed(ROWS), feed(), PAIRS),
    ("pass iter(rows)", feed(jf.from_source(PAIRS)), feed(iter(jf.from_source(PAIRS))), PAIRS),
    ("jf.from_arrays(arrays).batch(size)", feed({"x": np.arange(4)}), feed(), PAIRS),
    ("Pass seed=", feed(on_device=with_key), feed(on_device=with_key, seed=0), PAIRS),
    ("Pass NamedSharding(mesh", feed(sharding=P("data")), feed(), PAIRS),
    ("Remove that entry", feed(sharding={"x": SPLIT, "y": SPLIT}), feed(), PAIRS),
    ("jf.HOST leaves it", feed(sharding={"y": SPLIT}), feed(sharding={"x": jf.HOST}), PAIRS),
    ("giving jf.HOST", feed(WORDS, {"x": SPLIT}), feed(WORDS, {"x": jf.HOST}), [{"x": ["a", "b"]}]),
    (
        'remainder="drop" or "pad"',
        feed(ROWS.take(3).batch(2)),
        feed(ROWS.take(3).batch(2, "drop")),
        PAIRS[:1],
    ),
    (
        "pass multiple_of=2",
        feed(UNEVEN.bucket([2], max_tokens=6, remainder="drop").repeat(2)),
        feed(UNEVEN.bucket([2], max_tokens=6, remainder="drop", multiple_of=2).map(np.sort)),
        [[[0, 1], [2, 3]]],
    ),
    (
        "or leave it unsharded",
        feed(UNEVEN.padded_batch(2, 3), NamedSharding(MESH, P(None, "data"))),
        feed(UNEVEN.padded_batch(2, 3)),
        [[[1, 0, 0], [2, 3, 0]]],
    ),
    (
        "a PartitionSpec with at most 0 entries",
        feed(BATCHES.map(lambda batch: {"x": batch["x"][0]}), {"x": SPLIT}),
        feed(BATCHES.map(lambda batch: {"x": batch["x"][0]}), {"x": WHOLE}),
        [{"x": 0}, {"x": 2}],
    ),
    (
        "declare the free axes with Infeed(spec=...)",
        feed(GROWING),
        feed(GROWING, spec=jf.Spec((2, None), "f4")),
        listed(GROWING),
    ),
    (
        "Cast it with astype",
        feed([GROWING[0], GROWING[0].astype("f2")]),
        feed([GROWING[0], GROWING[0].astype("f2").astype("f4")]),
        listed(GROWING[:1] * 2),
    ),
    (
        "Give pad_to or widths",
        shapes(UNEVEN.padded_batch(2)),
        shapes(UNEVEN.padded_batch(2, 2)),
        [(2, 2)],
    ),
]


@pytest.mark.parametrize(("words", "wrong", "cured", "rows"), CASES, ids=[c[0] for c in CASES])
def test_the_advice_gives_the_batches(words, wrong, cured, rows):
    follow(words, lambda make: make(), wrong, cured, rows)


def test_a_mesh_that_is_set_serves_a_bare_spec():
    refused("call jax.set_mesh first", feed(sharding=P("data")))
    with jax.set_mesh(MESH):
        assert listed(feed(sharding=P("data"))()) == PAIRS


def test_x64_keeps_a_wide_value():
    wide = feed(jf.from_arrays([1, 1 << 40]).batch(2))
    refused("turn on jax_enable_x64", wide)
    jax.config.update("jax_enable_x64", True)
    try:
        assert listed(wide()) == [[1, 1 << 40]]
    finally:
        jax.config.update("jax_enable_x64", False)


def test_a_batch_size_is_made_to_divide_among_shares():
    def share(size):
        return ROWS.take(3).batch(size, "drop").iterate(share=(1, 3))

    follow("Make the batch size a multiple of 3", share, 2, 3, [{"x": [1]}])
