import gc
import itertools
import json
import threading

import numpy as np
import psutil
import pytest

import jaxfeed as jf
from jaxfeed.runtime import lifetime
from jaxfeed.runtime.arena import Arena
from tests.support import (
    WAIT,
    Recorded,
    described,
    in_thread,
    library_threads,
    listed,
    run_python,
    until_error,
)

executors = pytest.mark.parametrize("executor", [jf.Threads(0), jf.Threads(3), None])


class OwnError(Exception):
    pass


def fail_at(*bad):
    def check(value):
        if np.isin(value, bad).any():
            raise OwnError("bad row")
        return value

    return check


@executors
@pytest.mark.parametrize("stage", ["row", "batched", "batches"])
def test_an_error_arrives_in_order_and_stops_the_threads(executor, stage):
    ds, check = jf.arange(4000), fail_at(1234, 1300)
    plan = (
        ds.batch(10).map(check)
        if stage == "batches"
        else ds.map(check, stage == "batched").batch(10)
    )
    batches = plan.iterate(executor)
    good, error = until_error(batches)
    assert good == np.arange(1230).reshape(-1, 10).tolist()
    assert type(error) is OwnError and "map(check)" in described(error)
    assert f"row {1234 if stage == 'row' else 1230} of arange" in described(error)
    assert not library_threads() and batches.step == batches.get_state()["step"] == 123


def test_the_earliest_row_fails_first_whichever_stage_it_fails_in():
    plan = jf.arange(4000).map(fail_at(905)).map(lambda x: 1 // (int(x) - 900)).batch(1)
    good, error = until_error(iter(plan))
    assert len(good) == 900 and isinstance(error, ZeroDivisionError)


def test_an_error_does_not_end_the_input():
    rows = iter(jf.concatenate([jf.arange(4)[1:].map(fail_at(2)), jf.arange(5)[4:]]))
    assert next(rows) == 1
    with pytest.raises(OwnError):
        next(rows)
    assert list(rows) == [3, 4] and rows.stats()["failed"] == 1


def test_a_bad_first_row_fails_when_it_is_due():
    ds = jf.arange(6).map(fail_at(0))
    assert listed(ds.skip(1).batch(5)) == [[1, 2, 3, 4, 5]]
    assert until_error(iter(ds[::-1].batch(2)))[0] == [[5, 4], [3, 2]]


@executors
def test_a_passing_fault_is_reported_and_its_batch_can_be_retried(executor):
    faults = [OSError("flaky")]

    def read(value):
        if value == 777 and faults:
            raise faults.pop()
        return value

    batches = jf.arange(1000).map(read).batch(10).iterate(executor)
    good, error = until_error(batches)
    assert len(good) == 77 and isinstance(error, OSError)
    batches.set_state(batches.get_state())
    assert np.concatenate([*good, *batches]).tolist() == list(range(1000))


@executors
def test_stop_iteration_in_a_function_is_not_the_end(executor):
    plan = jf.arange(50).map(lambda x: next(iter([] if x == 30 else [x]))).batch(1)
    good, error = until_error(plan.iterate(executor))
    assert len(good) == 30 and isinstance(error, RuntimeError)


def test_results_come_in_order_when_a_later_unit_finishes_first():
    later_done = threading.Event()

    def work(value):
        if value == 1:
            assert later_done.wait(WAIT)
        if value == 2:
            later_done.set()
        return np.full(17 << 20, value, "u1")  # too large to share a unit

    plan = jf.arange(4).map(work).batch(1)
    assert [batch[0, 0] for batch in plan.iterate(jf.Threads(2))] == [0, 1, 2, 3]


def test_no_threads_means_the_callers_thread():
    plan = jf.arange(100).map(lambda _: threading.get_ident()).batch(10)
    assert set(np.concatenate(list(plan.iterate(jf.Threads(0))))) == {threading.get_ident()}


def test_read_ahead_keeps_to_the_memory_budget():
    source = Recorded(1000)
    plan = jf.from_source(source).map(lambda _: np.zeros(17 << 20, "u1")).batch(1)
    with plan.iterate(jf.Threads(8, memory=40 << 20)) as batches:
        next(batches)
        source.wait_for_row(2)
    assert max(source.reads) == 2
    with plan.take(3).iterate(jf.Threads(2, memory=0)) as batches:
        assert len(list(batches)) == 3


def test_held_batches_are_never_overwritten():
    data = np.random.default_rng(0).integers(256, size=(64, 1 << 16), dtype="u1")
    batches = jf.from_arrays(data).repeat(50).batch(8)
    held = [(step, batch[3:5]) for step, batch in enumerate(batches) if step % 37 == 0]
    assert all((rows == data[step % 8 * 8 :][3:5]).all() for step, rows in held)


def test_the_arena_reuses_a_block_only_after_its_last_view():
    arena = Arena()

    def address():
        return arena.empty((1 << 20,), np.dtype("u1")).ctypes.data

    view = arena.empty((1 << 20,), np.dtype("u1"))[:8].view("i4")
    assert arena.owns(view) and address() != (first := view.ctypes.data)
    del view
    assert address() == first


def test_a_second_loop_warns_and_names_repeat():
    batches = iter(jf.arange(3).batch(2))
    assert len(list(batches)) == 2 and not library_threads()
    with pytest.warns(UserWarning, match="repeat"):
        assert list(batches) == []


def test_dropped_rows_are_counted_as_they_are_passed():
    batches = iter(jf.arange(7).batch(2, "drop").repeat(3))
    counts = [batches.stats()["dropped_rows"] for _ in batches]
    assert counts == [0, 0, 1, 1, 1, 2, 2, 2, 3]
    assert iter(jf.arange(7).batch(8, "drop")).stats()["dropped_rows"] == 7


def test_close_and_collection_end_the_threads():
    plan = jf.arange(100).repeat().batch(2)
    with plan.iterate(jf.Threads(3)) as batches:
        listed(itertools.islice(batches, 5))
        assert library_threads()
    assert not library_threads() and batches.get_state()["step"] == 5
    with pytest.raises(jf.ClosedError):
        next(batches)
    batches = iter(plan)
    next(batches)
    del batches
    gc.collect()
    assert not library_threads()


def test_close_wakes_a_consumer_on_another_thread():
    entered, release = threading.Event(), threading.Event()

    def stuck(value):
        entered.set()
        release.wait(WAIT)
        return value

    batches = iter(jf.arange(9).map(stuck, spec=jf.Spec((), int)).batch(2))
    consumer = in_thread(next, batches)
    assert entered.wait(WAIT)
    batches.close()
    assert isinstance(consumer.exception(WAIT), jf.ClosedError)
    release.set()


def test_restoring_reads_the_same_at_any_step():
    def reads_to_resume(step):
        def batches(source):
            return jf.from_source(source).shuffle(0).repeat().batch(8).iterate(jf.Threads(0))

        saved = batches(Recorded(1000))
        saved.skip(step)
        restored = batches(source := Recorded(1000))
        restored.set_state(saved.get_state())
        assert (next(restored) == next(saved)).all()
        return len(source.reads)

    assert reads_to_resume(10) == reads_to_resume(10**6) < 20


RESUME = """
    import json, sys
    import jaxfeed as jf

    class Source:  # its repr holds an address
        def __len__(self): return int(sys.argv[1])
        def __getitem__(self, i): return {"x": i + int(sys.argv[2]), "name": str(i)}

    batches = iter(jf.from_source(Source()).map(lambda row: row["x"]).shuffle(0).batch(4))
    if len(sys.argv) > 3:
        batches.set_state(json.loads(sys.argv[3]))
    else:
        next(batches)
    print(json.dumps(batches.get_state()))
    print(next(batches))
    assert "jax" not in sys.modules
"""


def test_state_moves_to_a_new_process_but_not_to_changed_data():
    first = run_python(20, 0, code=RESUME)
    state = first.stdout.splitlines()[0]
    again = run_python(20, 0, state, code=RESUME)
    assert (again.returncode, again.stdout, again.stderr) == (0, first.stdout, "")
    assert '"lengths" digest differs' in run_python(21, 0, state, code=RESUME).stderr
    assert '"data" digest differs' in run_python(20, 100, state, code=RESUME).stderr


def plan_with(values=(0, 1, 2), seed=0, version=None, size=1, remainder="keep"):
    ds = jf.from_arrays(np.array(values)).shuffle(seed).map(abs, version=version)
    return ds.batch(size, remainder)


@pytest.mark.parametrize(
    ("change", "digest"),
    [
        ({"values": (100, 101, 102)}, "data"),
        ({"seed": 1}, "seeds"),
        ({"version": 2}, "versions"),
        ({"size": 2}, "lengths"),
        ({"remainder": "drop"}, "structure"),
    ],
)
def test_another_plans_state_is_refused_by_name(change, digest):
    batches = iter(plan_with(**change))
    batches.skip(1)
    with pytest.raises(jf.StateError, match=f'plan: the "{digest}" digest differs [^;]*$'):
        batches.set_state(iter(plan_with()).get_state())
    assert batches.step == 1


def test_the_data_check_can_be_waived_and_spares_unsteady_sources():
    state = iter(plan_with()).get_state()
    state["digests"]["data"] = None
    iter(plan_with(values=(7, 1, 2))).set_state(state)

    class Augmenting(Recorded):
        def __getitem__(self, index):
            return np.random.random()

    iter(jf.from_source(Augmenting(3))).set_state(iter(jf.from_source(Augmenting(3))).get_state())


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (json.dumps, "parse it first"),
        (lambda s: {}, 'no "version"'),
        (lambda s: s | {"version": 4}, "format version 4"),
        (lambda s: s | {"step": -1}, "not a count"),
        (lambda s: s | {"step": 1.5}, "not a count"),
        (lambda s: s | {"step": 4}, "ends at 3"),
        (lambda s: s | {"digests": {}}, "cut short"),
    ],
)
def test_damaged_state_is_refused(damage, words):
    with pytest.raises(jf.StateError, match=words):
        iter(plan_with()).set_state(damage(iter(plan_with()).get_state()))


def test_a_source_that_varies_only_sometimes_is_never_refused():
    draws = np.random.default_rng(0)

    class Flipping(Recorded):
        def __getitem__(self, index):
            return draws.random() < 0.5

    for _ in range(50):
        iter(jf.from_source(Flipping(3))).set_state(iter(jf.from_source(Flipping(3))).get_state())


def test_saving_never_reads_a_source_beside_the_workers():
    readers = set()

    class Noting(Recorded):
        def __getitem__(self, index):
            readers.add(threading.current_thread())
            return index

    with jf.from_source(Noting(9)).repeat().batch(2).iterate(jf.Threads(1)) as batches:
        next(batches)
        readers.clear()
        batches.set_state(batches.get_state())
    assert threading.current_thread() not in readers


def test_state_stays_small():
    plan = jf.mix([jf.arange(9).shuffle(i).repeat() for i in range(200)], [1] * 200).batch(8)
    assert len(json.dumps(iter(plan).get_state())) < 400


@pytest.mark.slow
def test_a_thousand_iterators_leave_no_thread_file_or_mapping(tmp_path):
    np.arange(1 << 16, dtype="u2").tofile(tmp_path / "a.bin")
    rows = jf.read_tokens(tmp_path / "a.bin", dtype="uint16", length=2048).shuffle(0).repeat()
    plans = [rows.batch(32), rows.filter(np.any, window=32).batch(256)]
    next(iter(plans[0]))
    process = psutil.Process()
    before = process.num_fds()
    for number in range(1000):
        batches = plans[number % 20 == 0].iterate(jf.Threads(2))
        next(batches)
        if number % 3:
            batches.close()
        del batches
    assert not library_threads() and process.num_fds() <= before
    assert not [each for each in process.memory_maps() if "a.bin" in each.path]


def test_closing_many_stuck_iterators_waits_in_full_only_once(monkeypatch):
    monkeypatch.setattr(lifetime, "_gave_up_at", -1e9)
    monkeypatch.setattr(lifetime.time, "monotonic", lambda: 50.0)
    release = threading.Event()
    (stuck := lifetime.Thread("test", release.wait)).start()
    first = lifetime.deadline()
    lifetime.join([stuck], 0)
    assert (first, lifetime.deadline()) == (51, 50.1)
    release.set()
