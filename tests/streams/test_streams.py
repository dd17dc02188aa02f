import itertools
import json
import math
import threading

import numpy as np
import pytest

import jaxfeed as jf
from tests.support import WAIT, Recorded, described, library_threads, listed, until_error


def everything(_):
    return True


@pytest.mark.parametrize(
    "plan",
    [
        jf.arange(9).filter(lambda _: False).repeat(),
        jf.arange(9).repeat().filter(lambda _: False),
        jf.arange(9).repeat().flat_map(lambda _: [], spec=jf.Spec((), int)).batch(2),
        jf.mix([jf.arange(9).repeat()] * 2, [1, 1]).filter(lambda _: False),
        jf.from_generator(lambda: range(999)).repeat().filter(lambda _: False, window=999),
        jf.mix([jf.arange(999).filter(everything).repeat()] * 2, [1, 2]).filter(lambda _: False),
        jf.arange(9).filter(everything).batch(10, "drop").repeat(),
    ],
)
def test_keeping_nothing_under_repeat_raises(plan):
    with pytest.raises(jf.DataError, match="repeat"):
        next(iter(plan))


def test_a_rare_row_is_still_waited_for():
    rare = jf.arange(70_000).repeat().filter(lambda x: x == 69_999)
    assert listed(rare.take(2)) == [69_999] * 2
    many = jf.arange(140).flat_map(lambda x: [x] * 1000).repeat()
    assert next(iter(many.filter(lambda x: x == 139))) == 139


def test_cardinality():
    unknown, endless = jf.arange(9).filter(everything), jf.arange(9).repeat()
    assert (
        unknown.cardinality is unknown.take(3).cardinality is unknown.batch(2).cardinality is None
    )
    for parts in ([unknown, endless], [unknown.repeat()]):
        assert jf.concatenate(parts).cardinality == math.inf
    assert len(endless.filter(everything).take(7).batch(2)) == 4
    with pytest.raises(TypeError, match="in order"):
        unknown.batch(2)[0]


def test_windows_are_computed_in_parallel():
    meeting = threading.Barrier(2, timeout=WAIT)

    def keep(value):
        return value not in (10, 20) or meeting.wait() >= 0

    assert len(list(jf.arange(40).filter(keep, window=10).batch(1).iterate(jf.Threads(2)))) == 40


def test_a_later_part_is_opened_only_when_it_is_due():
    later = Recorded(5)
    second = jf.from_source(later, jf.Spec((), int), version=1)
    with iter(jf.concatenate([jf.arange(3).filter(everything), second])) as rows:
        assert listed(itertools.islice(rows, 3)) == [0, 1, 2] and not later.reads


@pytest.mark.parametrize("threads", [0, 2])
@pytest.mark.parametrize(
    "stage",
    [
        lambda ds, fn: ds.filter(fn),
        lambda ds, fn: ds.flat_map(lambda x: [x] * fn(x)),
        lambda ds, fn: ds.map(lambda x: x * fn(x)).filter(everything),
        lambda ds, fn: ds.filter(everything).map(lambda x: x * fn(x)),
        lambda ds, fn: ds.filter(everything).map(lambda x: x * fn(x), batched=True),
        lambda ds, fn: jf.mix([ds[::2].filter(everything), ds[1::2].filter(fn)], [1, 1], 0, "stop"),
    ],
)
def test_an_error_follows_the_good_batches_and_the_state_survives_it(stage, threads):
    broken = [True]

    def check(value):
        if broken and np.any(value == 777):
            raise KeyError("bad row")
        return 1

    plan = stage(jf.arange(2000), check).batch(10)
    batches = plan.iterate(jf.Threads(threads))
    good, error = until_error(batches)
    assert len(good) == 77 and type(error) is KeyError and "of arange" in described(error)
    assert not library_threads()
    with pytest.raises(KeyError):
        next(batches)
    broken.clear()
    assert good + listed(batches) == listed(plan)


def test_a_failed_window_yields_nothing_that_a_retry_would_change():
    faults = [OSError()]

    def read(value):
        if value == 150 and faults:
            raise faults.pop()
        return value

    plan = jf.arange(300).map(read).filter(everything).shuffle(0, window=100).batch(10)
    good, _ = until_error(batches := iter(plan))
    assert len(good) == 10 and good + listed(batches) == listed(plan)


def test_draws_differ_by_row_and_epoch_and_ignore_the_window():
    def draws(window):
        twice = jf.arange(50).flat_map(lambda x: [x, x], window=window)
        return listed(twice.random_map(lambda _, rng: rng.random(), 0).repeat(2))

    assert draws(3) == draws(None) and len(set(draws(3))) == 200


def test_take_keeps_its_rows_in_every_epoch():
    stream = jf.arange(99).shuffle(0).filter(everything).shuffle(1)
    assert listed(stream.take(9).repeat(2)) == listed(stream.take(9)) * 2
    assert listed(stream.repeat(2)) != listed(stream) * 2


def test_shuffle_stays_within_its_windows():
    found = np.array(listed(jf.arange(60).filter(everything).shuffle(0, window=20))).reshape(3, 20)
    assert (np.sort(found) == np.arange(60).reshape(3, 20)).all()
    assert len({tuple(window % 20) for window in found}) == 3


def test_what_is_left_out_is_counted():
    batches = iter(jf.arange(1000).filter(lambda x: x < 505).batch(10, "drop"))
    assert len(list(batches)) == 50
    assert (batches.stats()["filtered_rows"], batches.stats()["dropped_rows"]) == (495, 5)
    for rows in (jf.arange(24), jf.arange(24).filter(everything)):
        stacks = iter(rows.batch(4).stack(4, "drop"))
        mixture = iter(jf.mix([rows, jf.arange(100)], [1, 1], on_exhausted="stop"))
        assert len(list(stacks)) == 1 and stacks.stats()["dropped_batches"] == 2
        assert len(list(mixture)) + mixture.stats()["unmixed_rows"] == 124


def test_zip_drops_nothing_in_silence():
    good, error = until_error(iter(jf.zip((jf.arange(3).filter(everything), jf.arange(5)))))
    assert len(good) == 3 and "parts[1] has more rows" in str(error)


@pytest.mark.parametrize(
    ("stream", "words"),
    [
        (jf.from_arrays(np.ones((2, 2))).filter(lambda x: x > 0), "one True or False"),
        (jf.arange(2).filter(lambda _: None), "returned None"),
        (jf.arange(2).flat_map(lambda x: {"x": x}), "list of rows"),
        (jf.arange(2).flat_map(lambda _: jf.arange(2).repeat()), "endless"),
        (jf.arange(2).flat_map(lambda x: [0.5] if x else [1]), "has dtype float64"),
    ],
)
def test_a_function_that_returns_the_wrong_thing(stream, words):
    with pytest.raises(jf.SpecError, match=words):
        list(stream)


def mixed(weights):
    parts = [
        jf.arange(50).shuffle(n).filter(lambda x: x % 3).repeat() for n in range(len(weights[0]))
    ]
    rows = jf.mix(parts, weights).map(lambda x: {"x": [x] * (x % 7)})
    return iter(rows.pack(16, window=40).batch(128))


def test_state_is_small_and_checked():
    with mixed({0: [1] * 20}) as batches:
        batches.skip(5)
        state = batches.get_state()
        assert len(json.dumps(state | {"windows": ""})) < 400 + 20 * 30
        assert len(state["windows"]) <= 13 * 21  # one for each part, and the batch's
        for damage in ({"position": state["position"][:-3]}, {"step": 6}):
            with pytest.raises(jf.StateError, match="altered"):
                batches.set_state(state | damage)
        del state["position"]
        with pytest.raises(jf.StateError):
            batches.set_state(state)
        with pytest.raises(jf.StateError, match='"structure"'):
            batches.set_state(iter(jf.arange(3)).get_state())


def test_a_future_phase_keeps_a_streams_state_valid():
    with mixed({0: [3, 1]}) as before, mixed({0: [3, 1], 5000: [0, 1]}) as after:
        next(before)
        after.set_state(before.get_state())
        assert listed([next(after)]) == listed([next(before)])
        before.skip(10)
        with pytest.raises(jf.StateError, match='"weights"'):
            after.set_state(before.get_state())


def test_threads_do_not_grow_with_the_number_of_streams():
    parts = [jf.arange(999).filter(everything) for _ in range(60)]
    with jf.mix(parts, [1] * 60, on_exhausted="stop").batch(500).iterate(jf.Threads(2)) as batches:
        batches.skip(5)
        assert len(library_threads()) <= 2


def test_on_error_may_name_what_to_skip():
    texts = jf.from_arrays(["1", "x", "3"])
    assert listed(texts.map(int, on_error=ValueError)) == [1, 3]
    assert listed(texts.random_map(lambda s, _: int(s), 0, on_error=(OSError, ValueError))) == [
        1,
        3,
    ]
    found, error = until_error(iter(texts.map(int, on_error="skip")))
    assert found == [1] and "pass on_error=ValueError" in described(error)


def test_a_stand_in_for_a_bad_row_gets_a_packed_run_going_again():
    def plan(stand_in):
        def tokenise(n):
            return {"x": np.arange(stand_in() if n == 700 else 3)}

        return jf.arange(2000).map(tokenise).pack(16, window=256).batch(8)

    with iter(plan(lambda: 1 // 0)) as broken, iter(plan(lambda: 0)) as mended:
        found, error = until_error(broken)
        assert "add a map or a filter" in described(error)
        mended.set_state(broken.get_state())
        assert found + listed(mended) == listed(plan(lambda: 0))
