import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxfeed as jf
from jaxfeed.ops import long_rows
from tests.support import as_host, counts, described, listed, plain, resumed, take, until_error

options = {"length": st.integers(1, 5), "stride": st.integers(1, 6), "pad": st.booleans()}


def starts(steps, length, stride, pad):
    return range(0, steps if pad else steps - length + 1, stride)


def run_of(steps, start, length):
    if isinstance(steps, dict):
        return {key: run_of(value, start, length) for key, value in steps.items()}
    zero = type(steps.flat[0])() if steps.dtype == object and steps.size else 0
    filling = np.full((length, *steps.shape[1:]), zero, steps.dtype)
    return np.concatenate([steps[start:], filling])[:length].tolist()


def runs_within(rows, length, stride, pad):
    """The model of `sliding(within="steps")`, for steps that have an `action`."""
    return [
        plain(row)
        | {"steps": run_of(row["steps"], start, length)}
        | ({"step_valid": [start + n < steps for n in range(length)]} if pad else {})
        for row in rows
        for steps in [len(row["steps"]["action"])]
        for start in starts(steps, length, stride, pad)
    ]


def left_out(sizes, length, stride, pad):
    runs = [starts(size, length, stride, pad) for size in sizes]
    used = [{s + n for s in each for n in range(length)} for each in runs]
    unused = [len(set(range(size)) - seen) for size, seen in zip(sizes, used, strict=True) if seen]
    return sum(not each for each in runs), sum(unused)


def episodes(sizes):
    offsets = np.cumsum([0, *sizes])
    steps = {
        "action": jf.Ragged(np.arange(2 * offsets[-1]).reshape(-1, 2) + 1, offsets),
        "word": jf.Ragged(np.arange(offsets[-1]).astype(str), offsets),
    }
    tags = jf.Ragged(np.arange(offsets[-1]), offsets)
    return jf.from_arrays({"id": np.arange(len(sizes)), "tags": tags, "steps": steps})


@given(count=st.integers(0, 12), mapped=st.booleans(), **options)
def test_runs_of_rows(count, mapped, length, stride, pad):
    table = {"x": np.arange(2 * count).reshape(-1, 2) + 1}
    rows = jf.from_arrays(table)
    runs = (rows.map(dict, spec=rows.spec) if mapped else rows).sliding(length, stride, pad=pad)
    expected = [
        run_of(table, start, length)
        | ({"step_valid": [start + n < count for n in range(length)]} if pad else {})
        for start in starts(count, length, stride, pad)
    ]
    with iter(runs) as found:
        assert listed(found) == expected
        unused = left_out([count], length, stride, pad)[1] if expected else count
        assert counts(found).get("unused_steps", 0) == unused
    assert runs.spec["x"] == jf.Spec((length, 2), "int64")


@given(sizes=st.lists(st.integers(0, 9), min_size=1, max_size=6), mapped=st.booleans(), **options)
def test_runs_within_rows(sizes, mapped, length, stride, pad):
    rows = episodes(sizes)
    source = rows.map(dict, spec=rows.spec) if mapped else rows
    runs = source.sliding(length, stride, within="steps", pad=pad)
    expected = runs_within(rows, length, stride, pad)
    with iter(runs) as found:
        assert listed(found) == expected
        stats = counts(found)
        assert (stats["dropped_rows"], stats.get("unused_steps", 0)) == left_out(
            sizes, length, stride, pad
        )
    order = listed(jf.arange(len(runs)).shuffle(0).repeat(2))
    assert listed(runs.shuffle(0).repeat(2)) == [expected[n] for n in order]
    assert runs.spec["steps"]["action"] == jf.Spec((length, 2), "int64")


@given(steps=st.integers(0, 7), layout=st.sampled_from("CF"), **options)
def test_runs_within_dense_arrays(steps, layout, length, stride, pad):
    actions = np.arange(1, 1 + 40 * steps * 2, dtype=">i4").reshape(40, steps, 2).copy(layout)
    rows = jf.from_arrays({"id": np.arange(40), "steps": {"action": actions}}).shuffle(0)
    runs = rows.sliding(length, stride, within="steps", pad=pad)
    assert listed(runs) == runs_within(rows, length, stride, pad)


def test_within_takes_a_path_and_carries_the_rest():
    rows = episodes([3, 2])
    for within in ("steps/action", ("steps", "action"), '["steps"]["action"]'):
        steps = rows.sliding(2, within=within)[1]["steps"]
        assert plain(steps) == {"action": [[3, 4], [5, 6]], "word": ["0", "1", "2"]}
    pairs = jf.from_arrays((np.arange(2), np.arange(6).reshape(2, 3)))
    assert listed(pairs.sliding(2, 2, within=1)) == [(0, [0, 1]), (1, [3, 4])]


@pytest.mark.parametrize("within", [None, "x"])
def test_earlier_shuffles_are_fixed_and_random_functions_are_not(within):
    def noisy(row, rng):
        return {"x": row["x"], "noise": rng.random()}

    rows = jf.from_arrays({"x": np.arange(30).reshape(10, 3)}).shuffle(0).random_map(noisy, 0)
    runs = rows.sliding(2, within=within)
    first, second = listed(runs.repeat(2).batch(len(runs)))
    assert first["x"] == second["x"] and first["noise"] != second["noise"]
    assert (
        plain(runs.repeat(2).batch(2 * len(runs))[0])["noise"] == first["noise"] + second["noise"]
    )


def test_an_endless_dataset_has_endless_runs():
    assert take(jf.arange(3).repeat().sliding(2, 2), 3) == [[0, 1], [2, 0], [1, 2]]


def test_a_row_that_runs_share_is_computed_once():
    calls = []
    rows = jf.arange(50).map(lambda x: calls.append(x) or x, spec=jf.Spec((), "int64"))
    assert rows.sliding(8)[np.arange(10)].shape == (10, 8)
    assert calls == list(range(17))


def test_known_lengths_need_no_scan():
    calls = []
    sizes, spec = jf.from_arrays({"n": [3, 5, 4]}), {"x": jf.Spec((None,), "int64")}
    rows = sizes.map(
        lambda row: calls.append(1) or {"x": np.arange(row["n"])}, spec=spec, lengths_from="n"
    )
    assert len(rows.sliding(4, within="x")) == 3 and not calls


def test_long_rows_are_held_a_few_at_a_time(monkeypatch):
    monkeypatch.setattr(long_rows, "_WHOLE_BYTES", 1 << 20)
    rows = jf.arange(100).map(lambda n: {"x": np.full((500, 1000), n, "u1")})
    assert rows.spec and rows[:40].sliding(2, within="x")[np.arange(40)]  # loads the kernels
    tracemalloc.start()
    try:
        batch = rows.sliding(2, within="x").shuffle(0).batch(100)[0]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(np.unique(batch["x"])) > 50 and peak < 8e6  # the rows take 50 MB


def test_hosts_and_restores_see_the_same_batches():
    runs = episodes([4, 9, 2, 7]).sliding(3, within="steps", pad=True)
    batches = runs.shuffle(0).repeat(2).padded_batch(4)
    expected, iterator = listed(batches), iter(batches)
    halves = zip(*(listed(as_host(batches, host, 2)) for host in (0, 1)), strict=True)
    assert [a["tags"] + b["tags"] for a, b in halves] == [batch["tags"] for batch in expected]
    next(iterator)
    assert listed(resumed(batches, iterator.get_state())) == expected[1:]
    other = episodes([9, 4, 2, 7]).sliding(3, within="steps", pad=True)
    with pytest.raises(jf.StateError):
        resumed(other.shuffle(0).repeat(2).padded_batch(4), iterator.get_state())


def test_rows_of_other_shapes_fail_only_in_one_run():
    rows = jf.from_arrays(jf.Ragged(np.arange(7), [0, 1, 2, 4, 6, 7]))
    assert listed(rows.sliding(2, 2)) == [[[0], [1]], [[2, 3], [4, 5]]]
    found, error = until_error(iter(rows.sliding(2)))
    assert len(found) == 1 and "(1,) and (2,)" in str(error) and "row 1 of" in described(error)


def test_a_failure_comes_after_the_runs_before_it():
    def fail_at_five(x):
        return 1 // int(x - 5)

    found, error = until_error(iter(jf.arange(9).map(fail_at_five).sliding(3)))
    assert len(found) == 3 and isinstance(error, ZeroDivisionError)


def test_lengths_that_change_by_epoch_are_refused():
    rows = jf.arange(9).random_map(lambda _, rng: {"x": np.zeros(rng.integers(2, 99))}, 0)
    with pytest.raises(jf.DataError, match="when the plan was built"):
        list(rows.sliding(2, within="x").repeat(2))


def test_bad_arguments():
    rows = episodes([3, 2])
    for call, message in [
        (lambda: rows.sliding(0), "length"),
        (lambda: rows.sliding(2, 0), "stride"),
        (lambda: rows.sliding(2**70), "limit"),
        (lambda: rows.sliding(2, within="step"), "'step'.*steps"),
        (lambda: rows.sliding(2, within="id"), "no first axis"),
        (lambda: rows.repeat().sliding(2, within="steps"), "endless"),
        (lambda: jf.arange(3).sliding(2, pad=True), "dict rows"),
        (lambda: rows.sliding(2, pad=True).sliding(2, pad=True), "already have"),
    ]:
        with pytest.raises(jf.SpecError, match=message):
            call()
    uneven = jf.from_arrays({"steps": {"a": np.zeros((2, 3)), "b": np.zeros((2, 4))}})
    with pytest.raises(jf.DataError, match=r'"a"\] has 3 steps.*"b"\] has 4'):
        uneven.sliding(2, within="steps")


@pytest.mark.parametrize("name", ["sliding", "sample", "select", "with_index"])
def test_a_stream_says_how_to_get_a_dataset(name):
    rows = jf.arange(9).filter(bool)
    with pytest.raises(AttributeError, match=rf"{name} needs a Dataset.*cache\(path\)"):
        getattr(rows, name)
    with pytest.raises(AttributeError, match="no attribute 'slide'"):
        rows.slide(2)
