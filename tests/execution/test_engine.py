"""The flagship's work reaches every thread, within the budget, and the advice on it is true."""

import functools
import itertools
import json
import logging
import math
import signal
import threading

import numpy as np
import pytest

import jaxfeed as jf
from jaxfeed.api.plan import node_of
from jaxfeed.plan.run import Prefetcher, Run
from jaxfeed.plan.streams.open_shard import OpenShard
from jaxfeed.runtime import advice, lifetime
from jaxfeed.runtime.context import Context
from jaxfeed.runtime.jobs import Job, Workers
from jaxfeed.runtime.pace import Pace
from jaxfeed.runtime.totals import JobTimes, StageTotal, Totals
from tests.support import listed, until_error


@pytest.fixture
def shards(tmp_path):
    for shard in range(4):
        lines = (json.dumps({"id": shard * 500 + n}) + "\n" for n in range(500))
        (tmp_path / f"{shard}.jsonl").write_text("".join(lines))
    return jf.read_jsonl(tmp_path / "*.jsonl", stream=True).shuffle(0)


class Crowd:
    """A function that waits, as on a store, until `count` calls have been in it at once."""

    def __init__(self, count):
        self.count, self.inside, self.is_full = count, set(), threading.Event()

    def __call__(self, row):
        self.inside.add(threading.get_ident())
        if len(self.inside) >= self.count:
            self.is_full.set()
        self.is_full.wait(0.05)
        self.inside.discard(threading.get_ident())
        return row


@pytest.mark.parametrize("lanes", [None, 1, 4])
def test_one_batch_of_a_stream_uses_every_thread(shards, lanes):
    def plan(fn):
        return shards.repeat().map(fn).batch(128, lanes=lanes)

    with plan(crowd := Crowd(8)).iterate(jf.Threads(8)) as batches:
        first = listed([next(batches)])
    assert crowd.is_full.is_set() and first == listed(itertools.islice(plan(dict), 1))


def test_a_dataset_of_one_batch_uses_every_thread():
    batches = jf.arange(128).map(crowd := Crowd(8)).batch(128)
    assert listed(batches.iterate(jf.Threads(8))) == [list(range(128))]
    assert crowd.is_full.is_set()


def test_the_default_executor_adds_threads_for_rows_that_wait(shards):
    with iter(shards.repeat().map(crowd := Crowd(8)).batch(32, lanes=2)) as batches:
        assert any(crowd.is_full.is_set() for _ in itertools.islice(batches, 100))


@pytest.mark.parametrize(
    ("is_awaited", "is_root", "more"), [(True, True, 0), (True, False, 1), (False, True, 10)]
)
def test_a_result_that_is_awaited_comes_before_further_planning(is_awaited, is_root, more):
    class Counted:
        planned = 0

        def expected_bytes(self):
            return 0

        def next_job(self):
            self.planned += 1
            return int

    run = Run(jf.Threads(32), node_of(jf.arange(1)))
    try:
        (prefetcher := Prefetcher(run, jobs := Counted(), is_root=is_root)).look_ahead(1)
        prefetcher._submitted[0].wait(run.context)
        run.pool.is_awaited = is_awaited
        prefetcher.look_ahead(10)
    finally:
        run.close(lifetime.deadline())
    assert jobs.planned == 1 + more


def test_a_job_that_is_hurried_starts_first():
    workers, order = Workers("worker", 0), []
    for job in (jobs := [Job(functools.partial(order.append, n)) for n in range(3)]):
        workers.start(job)
    workers.hurry(jobs[2])
    workers.resize(1)
    jobs[1].wait(Context())
    workers.stop()
    workers.join(lifetime.deadline())
    assert order == [2, 0, 1]


def test_slices_that_were_merged_do_not_make_later_ones_longer():
    pace = Pace(1, math.inf)
    for _ in range(20):
        pace.note(rows := 8 * pace.size, 0.004 * rows, 0.05)
    assert pace.size == 8


def test_a_shard_of_large_rows_is_read_a_few_rows_at_a_time():
    rows = jf.from_shards([0], lambda _: (np.full(1 << 18, n, "i4") for n in range(6)))
    blocks = rows._node.op.scan(0, None, Context())
    assert [block.columns[0].shape[0] for block in blocks] == [1] * 6


@pytest.mark.parametrize(("megabytes", "warnings"), [(8, 1), (1024, 0)])
def test_windows_that_exceed_the_budget_are_reported_once(caplog, megabytes, warnings):
    rows = jf.from_shards(range(4), lambda _: itertools.repeat(np.zeros(1 << 16, "u1"), 900))
    batches = rows.shuffle(0, window=256).batch(64, "drop", lanes=4)
    with caplog.at_level(logging.WARNING, "jaxfeed"):
        assert sum(1 for _ in batches.iterate(jf.Threads(2, memory=megabytes << 20))) > 50
    assert caplog.text.count("more than memory=8 MiB") == warnings


def advised(times, is_local=True, waited=0.0, threads=None, concurrency=2, reading=0.2):
    totals = Totals()
    totals.by_concurrency[concurrency], totals.waited_for_shards = times, waited
    totals._stages["read"] = StageTotal(seconds=30, cpu_seconds=reading, elapsed=30)
    totals._stages["map(f)"] = StageTotal(seconds=8, cpu_seconds=4, elapsed=4, is_pooled=True)
    return str(advice.advise(totals, False, threads, 2, {"read": is_local}))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"waited": 9}, "`map(f)` keeps the cores busy"),
        ({"is_local": False}, "`map(f)` keeps the cores busy"),
        ({"is_local": False, "waited": 9}, "`read` waits on the store"),
        ({"reading": 20, "waited": 9}, "`read` spends its time unpacking"),
    ],
)
def test_the_store_is_blamed_only_if_the_plan_waited_for_one(options, words):
    assert words in advised(JobTimes(8, 8, 15), **options)


@pytest.mark.parametrize("threads", [None, 1])
def test_the_default_executor_is_advised_only_to_those_who_have_another(threads):
    text = advised(JobTimes(8, 8, 8), threads=threads, concurrency=1)
    assert "computes on one core" in text and ("its default" in text) == bool(threads)


def test_shards_that_are_read_early_come_in_order_and_resume(monkeypatch):
    hurried, hurry = [], OpenShard.hurry
    monkeypatch.setattr(OpenShard, "hurry", lambda *given: hurried.append(hurry(*given)))

    def slow(shard):
        threading.Event().wait(0.02)
        yield from range(shard * 5000, (shard + 1) * 5000)

    batches = jf.from_shards(range(12), slow).batch(1000)
    with iter(batches) as first, iter(batches) as second:
        found = listed(itertools.islice(first, 37))
        second.set_state(first.get_state())
        found += listed(second)
    assert hurried and found == np.arange(60_000).reshape(-1, 1000).tolist()


def test_a_batched_function_skips_only_its_bad_rows_in_lanes(shards):
    def checked(rows):
        if (rows["id"] % 100 == 7).any():
            raise jf.DataError("bad")
        return rows

    batches = shards.map(checked, batched=True, on_error="skip").batch(16, "pad", lanes=2)
    with iter(batches) as items:
        found = np.concatenate([batch["id"][batch["valid"]] for batch in items])
        assert items.stats()["bad_records"] == 20
    assert sorted(found) == [n for n in range(2000) if n % 100 != 7]


@pytest.mark.parametrize("memory", [1 << 17, 1 << 30])
def test_the_batches_before_a_row_that_cannot_be_measured_do_not_depend_on_jobs(memory):
    class Rows(jf.Source):
        spec = {"x": jf.Spec((None,), "int32")}  # noqa: RUF012

        def __len__(self):
            return 200_000

        def read(self, indices, fields):
            return {"x": [np.ones(8, "int32")] * len(indices)}

        def lengths(self, indices, *_):
            if 60_000 in indices:
                raise OSError("bad")
            return {"x": np.full(len(indices), 8)}

    tail = jf.from_shards([0], lambda _: [{"x": np.ones(8, "int32")}], Rows.spec)
    batches = jf.concatenate([jf.from_source(Rows()), tail]).pack(32).batch(64, "drop", lanes=1)
    before, error = until_error(batches.iterate(jf.Threads(2, memory=memory)))
    assert (len(before), type(error)) == (235, OSError)


def test_a_worker_gives_every_batch_of_lanes_before_a_bad_row():
    def rows(shard):
        return (np.ones(2 + ((shard, n) == (0, 1501)), "int32") for n in range(2000))

    plan = jf.from_shards([0, 1], rows, jf.Spec((None,), "int32")).batch(4, "drop", lanes=2)
    with jf.Worker(plan.map(abs)) as worker:
        before, error = until_error(iter(jf.connect(worker.address)))
    assert (len(before), type(error)) == (750, jf.SpecError)


def with_live_tail(rows):
    return jf.concatenate([rows, jf.from_generator(lambda: range(100, 102), jf.Spec((), "i8"))])


def test_a_live_plan_goes_on_after_ctrl_c_while_it_waits_for_a_shard():
    is_due, was_interrupted = threading.Event(), threading.Event()

    def rows(shard):
        if shard:
            is_due.wait(10)
            threading.Event().wait(0.2)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            was_interrupted.wait(10)
        return [2 * shard, 2 * shard + 1]

    plan = with_live_tail(jf.from_shards([0, 1], rows, jf.Spec((), "i8"))).batch(2)
    with plan.iterate(jf.Threads(2)) as batches:
        assert next(batches).tolist() == [0, 1]
        with pytest.raises(KeyboardInterrupt):
            is_due.set()
            next(batches)
        was_interrupted.set()
        assert listed(batches) == [[2, 3], [100, 101]]


def test_a_job_that_failed_is_never_taken_for_the_end():
    def interrupted(n):
        if n == 600:
            raise KeyboardInterrupt
        return n

    with with_live_tail(jf.arange(2000).map(interrupted)).batch(4).iterate(jf.Threads(2)) as items:
        with pytest.raises(KeyboardInterrupt):
            list(items)
        with pytest.raises(jf.ClosedError, match="cut off by KeyboardInterrupt"):
            list(items)


def test_a_thread_whose_stream_was_closed_under_it_is_told_so(shards):
    with iter(shards.batch(2)) as batches:
        next(batches)
        reader = batches._reader
    with pytest.raises(jf.ClosedError):
        reader.read()
