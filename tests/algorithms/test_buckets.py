import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxfeed as jf
from tests.support import Recorded, listed, through_json


def sequences(lengths):
    """Row i is filled with i + 1."""
    values = np.repeat(np.arange(1, len(lengths) + 1, dtype="i4"), lengths)
    return jf.from_arrays(
        {"x": jf.Ragged(values, np.cumsum([0, *lengths])), "id": np.arange(len(lengths))}
    )


def log_normal(count):
    return np.random.default_rng(0).lognormal(4.9, 0.8, count).clip(1, 1024).astype(int)


@given(
    st.lists(st.integers(1, 40), min_size=1, max_size=4, unique=True).map(sorted),
    st.integers(0, 300),
    st.integers(1, 3),
    st.sampled_from(["keep", "drop", "pad"]),
    st.booleans(),
    st.data(),
)
def test_every_row_comes_once_in_a_listed_shape(widths, count, multiple, remainder, budget, data):
    lengths = np.random.default_rng(count).integers(widths[-1] + 1, size=count)
    size = data.draw(st.integers(1, 5)) * multiple
    tokens = size * widths[-1] + data.draw(st.integers(0, 30))
    option = {"max_tokens": tokens} if budget else {"batch_size": size}
    plan = sequences(lengths).bucket(
        widths, multiple_of=multiple, lengths=True, remainder=remainder, **option,
        window=data.draw(st.integers(1, 120)),
    )  # fmt: skip
    heights = {w: tokens // w // multiple * multiple if budget else size for w in widths}
    batches, seen = iter(plan), []
    found = list(batches)
    for batch in found:
        rows, width = batch["x"].shape
        assert rows == heights[width] or (remainder == "keep" and batch is found[-1])
        assert tuple(leaf.shape for leaf in batch.values()) in plan._node.item_shapes(
            0, float("inf")
        )
        valid = batch.get("valid", np.ones(rows, bool))
        assert valid.all() or batch is found[-1]
        ids = batch["id"][valid]
        assert (batch["x_length"][valid] == lengths[ids]).all() and not batch["x"][~valid].any()
        assert (
            batch["x"][valid] == (np.arange(width) < lengths[ids, None]) * (ids[:, None] + 1)
        ).all()
        seen += ids.tolist()
    dropped = count % heights[widths[-1]] * (remainder == "drop")
    assert sorted(seen) == list(range(count - dropped))
    assert batches.stats()["dropped_rows"] == dropped
    assert plan.cardinality in (None, len(found))


@pytest.mark.parametrize("option", [{"batch_size": 64}, {"max_tokens": 10_000, "multiple_of": 2}])
def test_padding_is_close_to_that_of_exact_buckets(option):
    lengths, widths = log_normal(40_000), np.array([64, 128, 256, 512, 1024])
    slots = sum(b["x"].size for b in sequences(lengths).bucket(widths, **option))
    assert (
        lengths.sum() / slots
        > lengths.sum() / widths[np.searchsorted(widths, lengths)].sum() - 0.02
    )


def test_a_filter_leaves_no_short_batch_inside_the_stream():
    kept = sequences(log_normal(3000)).filter(lambda row: row["id"] % 3)
    sizes = [len(batch["id"]) for batch in kept.bucket([128, 1024], 7, window=70)]
    assert sizes == [7] * (2000 // 7) + [2000 % 7]


def test_the_order_of_batches_varies_by_seed_and_epoch():
    def widths(seed):
        plan = sequences(log_normal(640)).bucket([64, 256, 1024], 8, seed=seed).repeat(2)
        return np.array([batch["x"].shape[1] for batch in plan]).reshape(2, -1)

    assert len({tuple(epoch) for seed in (0, 1) for epoch in widths(seed)}) == 4


def test_aligned_fields_share_a_width_unless_told_otherwise():
    ds = jf.from_arrays({"a": [[1], [1, 1, 1]], "b": [[1, 1, 1], [1]]})

    def shapes(**options):
        batches = ds.bucket([2, 4], 1, **options)
        return sorted((batch["a"].shape[1], batch["b"].shape[1]) for batch in batches)

    assert shapes() == shapes(by=["a", "b"]) == [(4, 4), (4, 4)]
    assert shapes(by="a") == [(2, 3), (4, 1)]
    assert shapes(by="a", pad_to=5) == shapes(pad_to={"b": 5}) == [(2, 5), (4, 5)]


def test_resuming_with_half_used_buckets_reads_one_window():
    def batches(source):
        rows = jf.from_source(source).shuffle(0).repeat().map(lambda i: [i] * (i % 29))
        return rows.bucket([8, 16, 32], 4, window=64).iterate(jf.Threads(0))

    reads = []
    for step in (5, 805):
        with batches(Recorded(500)) as unbroken, batches(source := Recorded(500)) as restored:
            unbroken.skip(step)
            restored.set_state(through_json(unbroken.get_state()))
            first = next(restored)
            reads.append(len(source.reads))
            rest = [first, *(next(restored) for _ in range(40))]
            assert listed(rest) == listed(next(unbroken) for _ in range(41))
    assert reads[0] == reads[1] < 2 * 64


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"widths": [8, 4], "batch_size": 2}, r"\[8, 4\].*rising"),
        ({"widths": [4, 4], "batch_size": 2}, "no repeats"),
        ({"widths": [], "batch_size": 2}, "at least one"),
        ({"widths": [4]}, "one of batch_size= and max_tokens="),
        ({"widths": [4], "batch_size": 2, "max_tokens": 8}, "not both"),
        ({"widths": [4, 16], "max_tokens": 24, "multiple_of": 2}, "Raise it to 32"),
        ({"widths": [4], "batch_size": 3, "multiple_of": 2}, "multiple"),
        ({"widths": [4], "batch_size": 2, "by": "y"}, "by is 'y'"),
        ({"widths": [4], "batch_size": 2, "by": "id"}, r'row\["id"\]'),
        ({"widths": [4], "batch_size": 2, "by": "x", "pad_to": {"x": 4}}, "cannot also"),
    ],
)
def test_bad_options_fail_when_built(options, words):
    with pytest.raises(jf.SpecError, match=words):
        sequences([1, 2]).bucket(**options)
