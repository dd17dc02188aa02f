import itertools
import threading

import numpy as np
import pytest

import jaxfeed as jf
from tests.support import described, listed, until_error


def test_each_pass_calls_the_function_again():
    stream = jf.from_generator(lambda: ({"x": [i] * i} for i in range(3)))
    assert stream.spec == {"x": jf.Spec((None,), int)} and stream.cardinality is None
    assert listed(stream.repeat(2)) == listed(stream) * 2 == [{"x": [i] * i} for i in range(3)] * 2


def test_learning_specs_loses_no_row_of_a_one_shot_input():
    once = iter(range(1, 41))
    stream = jf.from_generator(lambda: once).map(lambda i: {"x": [i] * 2}).pack(4, window=6)
    plan = stream.map(lambda row: row["x"], batched=True).batch(5).map(np.ravel)
    assert plan.spec.dtype == np.int64
    assert np.concatenate(list(plan)).tolist() == np.repeat(range(1, 41), 2).tolist()


@pytest.mark.parametrize("spec", [None, jf.Spec((3,), float)])
def test_a_generator_may_reuse_one_buffer(spec):
    def generate():
        buffer = np.zeros(3)
        for step in range(160):
            buffer[:] = step
            yield buffer

    held = list(jf.Infeed(jf.from_generator(generate, spec).batch(8)))
    assert np.concatenate(held)[:, 0].tolist() == list(range(160))


def test_no_row_is_drawn_before_it_is_needed():
    drawn = []

    def generate():
        for value in itertools.count():
            drawn.append(value)
            yield value

    with iter(jf.from_generator(generate).filter(lambda x: x % 2).batch(2)) as batches:
        assert listed(itertools.islice(batches, 2)) == [[1, 3], [5, 7]]
        assert len(drawn) == 8


def test_close_runs_the_generators_cleanup():
    ended = threading.Event()

    def generate():
        try:
            yield from itertools.count()
        finally:
            ended.set()

    plan = jf.from_generator(generate).batch(2)
    with iter(plan) as batches:
        next(batches)
    assert ended.is_set()


@pytest.mark.parametrize(
    ("bad", "kind"), [(lambda: 1 // 0, ZeroDivisionError), (str, jf.SpecError)]
)
def test_an_error_follows_the_good_batches_and_ends_the_iterator(bad, kind):
    batches = iter(jf.from_generator(lambda: (bad() if i == 7 else i for i in range(9))).batch(3))
    good, error = until_error(batches)
    assert good == [[0, 1, 2], [3, 4, 5]] and type(error) is kind and "row 7" in described(error)
    with pytest.raises(jf.ClosedError):
        next(batches)


@pytest.mark.parametrize(
    "batch", [lambda s: s.batch(8), lambda s: s.shuffle(0).batch(8), lambda s: s.bucket([1], 8)]
)
def test_rows_drawn_before_an_error_are_delivered_or_counted(batch):
    batches = iter(batch(jf.from_generator(lambda: ([1 // (99 - i)] for i in range(200)))))
    good, error = until_error(batches)
    assert (len(good), batches.stats()["dropped_rows"], type(error)) == (12, 3, ZeroDivisionError)


def test_ctrl_c_in_a_generator_does_not_pass_for_its_end():
    def generate():
        yield from range(2)
        raise KeyboardInterrupt

    batches = iter(jf.from_generator(generate).batch(4))
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    with pytest.raises(jf.DataError, match="interrupted"):
        next(batches)
    assert batches.stats()["dropped_rows"] == 2


def test_there_is_no_state():
    plan = jf.mix(
        [jf.from_generator(itertools.count), jf.arange(5)], [1, 1], on_exhausted="stop"
    ).batch(2)
    with pytest.raises(jf.StateError, match="live"):
        iter(plan).get_state()


def test_empty_and_mistaken_generators():
    assert list(jf.from_generator(list)) == list(jf.from_generator(list).batch(2)) == []
    with pytest.raises(TypeError, match="without calling it"):
        jf.from_generator(iter([1]))
