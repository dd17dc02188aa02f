"""What a worker's plan looks like from the trainer."""

import contextlib
import itertools
import sys
import threading

import numpy as np
import pytest

import jaxfeed as jf
from jaxfeed.remote import service
from tests.iteration.test_shares import PLANS, documents, is_kept, noisy, tokens
from tests.support import (
    WAIT,
    Recorded,
    as_host,
    counts,
    described,
    in_thread,
    listed,
    plain,
    until_error,
)
from tests.test_laws import CASES


@contextlib.contextmanager
def serving(plan, over_grpc=True, **options):
    with jf.Worker(plan, **options) as worker:
        if over_grpc:
            del service.BY_ADDRESS[worker.address]
        yield worker


@contextlib.contextmanager
def remote(plan, over_grpc=True, compress=False, **options):
    with serving(plan, over_grpc, **options) as worker:
        yield jf.connect(worker.address, compress=compress)


def check_alike(found, expected):
    """States must agree at every step, so either resumes the other."""
    with found, expected:
        for ours, theirs in zip(found, expected, strict=True):
            assert plain(ours) == plain(theirs) and found.get_state() == expected.get_state()
        assert counts(found) == counts(expected)


AFTER_THE_CURSOR = {"stream batches", "a chain of windows"}


@pytest.mark.parametrize("name", [name for name in CASES if name not in AFTER_THE_CURSOR])
def test_every_operation_is_served_as_it_is(name):
    plan = CASES[name][0]()
    with remote(plan, compress=len(name) % 2) as far:
        assert (type(far), far.cardinality, far.spec) == (type(plan), plan.cardinality, plan.spec)
        check_alike(iter(far), iter(plan))


@pytest.mark.parametrize("name", sorted(PLANS.keys() - {"a mix of packs", "stacks"}))
def test_each_host_pulls_its_rows(name):
    plan = PLANS[name]()
    with remote(plan, over_grpc=False) as far:
        assert listed(far) == listed(plan)
        check_alike(as_host(far, 1, 2), as_host(plan, 1, 2))


@pytest.mark.parametrize(
    "later",
    [
        lambda rows: rows.pack(32, window=50).batch(2),
        lambda rows: rows.random_map(noisy, 1).shuffle(0, window=9).repeat(2).padded_batch(4),
        lambda rows: rows.bucket([8, 24], 4, window=32).map(dict),
    ],
)
def test_the_trainers_stages_fuse_with_a_workers(later):
    rows = tokens().random_map(noisy, 0).flat_map(lambda row: [row, row]).filter(is_kept)
    with remote(rows) as far:
        check_alike(iter(later(far)), iter(later(rows)))


def test_state_moves_between_local_and_remote_under_a_schedule():
    parts = [jf.arange(50).shuffle(n).repeat() for n in range(2)]
    plan = jf.mix(parts, {0: [1, 1], 40: [1, 3], 4000: [0, 1]}).batch(8).take(600)
    with remote(plan) as far, iter(far) as there, iter(plan) as here:
        for count, (source, target) in zip((1, 2, 90, 450), [(here, there), (there, here)] * 2):
            source.skip(count)
            target.set_state(source.get_state())
            assert plain(next(target)) == plain(next(source))
        assert listed(jf.Infeed(far.take(2))) == listed(plan.take(2))
        assert listed(far.take(3).iterate(jf.Processes(1))) == listed(plan.take(3))


def test_three_shards_make_one_shuffled_epoch():
    with contextlib.ExitStack() as stack:
        shards = [stack.enter_context(remote(jf.arange(900)[n::3])) for n in range(3)]
        rows = np.concatenate(list(jf.concatenate(shards).shuffle(0).batch(64)))
    assert sorted(rows) == list(range(900)) and len(set(rows[:30] % 3)) == 3


def test_large_batches_travel_in_chunks_from_worker_processes():
    plan = jf.arange(12).map(lambda i: np.full((700, 700), i, "bfloat16")).batch(3)
    with remote(plan, executor=jf.Processes(1)) as far:
        for found, expected in zip(far, plan, strict=True):
            np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize(
    "batched",
    [
        lambda rows: rows.batch(8).map(np.negative),
        lambda rows: rows.filter(lambda row: row[0] % 3).batch(8, "drop"),
    ],
)
def test_hosts_share_one_computation_and_pull_only_their_rows(batched):
    source = Recorded(1024)
    plan = batched(jf.from_source(source).map(lambda i: np.full(500, i)))
    whole = np.stack(list(plan))
    with serving(plan) as worker:
        far = jf.connect(worker.address)
        source.reads.clear()
        runs = [in_thread(list, as_host(far, host, 4, 2)) for host in range(4)]
        assert (np.concatenate([run.result(WAIT) for run in runs], axis=1) == whole).all()
        assert len(source.reads) < 1024 + 300 and worker.stats()["sent_bytes"] < 1.1 * whole.nbytes


def test_the_cache_is_bounded_and_a_miss_is_computed_again():
    plan = jf.arange(400).map(lambda i: np.full(1000, i)).batch(4)
    with serving(plan, cache_bytes=200_000) as worker:
        assert (
            listed(jf.connect(worker.address)) == listed(jf.connect(worker.address)) == listed(plan)
        )
        assert 0 < worker.stats()["cache_bytes"] <= 200_000 and worker.stats()["cache_misses"] > 190


class OwnError(KeyError):
    def __init__(self, row, why):
        super().__init__(f"{row} is {why}")


@pytest.mark.parametrize("staged", [lambda r: r, lambda r: r.filter(lambda _: True)])
def test_an_exception_arrives_in_order_with_its_traceback(staged):
    def faulty(i):
        if i == 37:
            raise OwnError(i, "odd")
        return i

    with remote(staged(jf.arange(99).map(faulty)).batch(4)) as far:
        before, error = until_error(iter(far))
    assert len(before) == 9 and type(error) is OwnError and error.args == ("37 is odd",)
    assert "row 37 of arange" in described(error) and "in faulty" in described(error)


def test_a_live_input_cannot_be_served():
    with pytest.raises(jf.SpecError, match="live input"):
        jf.Worker(jf.from_generator(lambda: range(3)))


@pytest.mark.parametrize(
    "plan",
    [
        jf.arange(9).filter(bool).batch(2).map(abs),
        jf.arange(9).filter(bool).repeat(3).map(abs),
        jf.arange(40).filter(bool).repeat(2).map(abs).batch(4, "drop", lanes=2).map(abs),
    ],
)
def test_a_plan_that_cannot_be_split_is_served_in_order(plan):
    expected = listed(plan)
    with remote(plan) as far, iter(far) as first, iter(far) as second, iter(plan) as local:
        assert listed(far) == expected
        first.skip(3)
        for items in (second, local):
            items.set_state(first.get_state())
            assert listed(items) == expected[3:]


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (jf.arange(9).shuffle(1).map(abs), "a seed"),
        (jf.arange(9).shuffle(0).map(np.negative), "values"),
    ],
)
def test_a_replica_with_other_data_is_refused(other, words):
    with serving(jf.arange(9).shuffle(0).map(abs)) as one, serving(other) as two:
        with pytest.raises(jf.WorkerError, match=f"not replicas: they differ in.* {words}"):
            jf.connect([one.address, two.address])


@pytest.mark.parametrize("over_grpc", [False, True])
def test_the_client_describes_and_fetches(over_grpc):
    rows = documents(9)
    with serving(rows, over_grpc) as worker, jf.WorkerClient(worker.address) as client:
        told = client.describe()
        assert (told["kind"], told["cardinality"], told["spec"]) == ("Dataset", 9, rows.spec)
        assert listed(client.fetch([4, 0])) == listed([rows[4], rows[0]])
        with pytest.raises(jf.WorkerError, match="INVALID_ARGUMENT.*not below 9"):
            client.fetch([9])
        worker.stop()
        with pytest.raises(jf.WorkerError, match="UNAVAILABLE" if over_grpc else "CANCELLED"):
            client.fetch([0])
    with (
        serving(jf.arange(9).filter(bool, window=5), over_grpc) as worker,
        jf.WorkerClient(worker.address) as client,
    ):
        assert [client.fetch(window=n) for n in range(3)] == [[1, 2, 3, 4], [5, 6, 7, 8], []]


@pytest.mark.parametrize("over_grpc", [False, True])
def test_cancelling_wakes_every_call(over_grpc):
    entered, release = threading.Semaphore(0), threading.Event()
    rows = jf.arange(9).map(lambda i: i if i < 5 else entered.release() or release.wait(WAIT) * i)
    with serving(rows, over_grpc, executor=jf.Threads(3)) as worker:
        client = jf.WorkerClient(worker.address)
        calls = [in_thread(client.fetch, [i]) for i in (5, 6, 7)]
        assert all(entered.acquire(timeout=WAIT) for _ in calls)
        client.cancel()
        for call in [*calls, in_thread(client.describe)]:
            assert isinstance(call.exception(WAIT), jf.ClosedError)
        release.set()


def test_a_function_that_exits_gives_an_error():
    with remote(jf.arange(9).map(lambda i: sys.exit("bad row") if i == 5 else i)) as far:
        with pytest.raises(RuntimeError, match="SystemExit: bad row"):
            far[5]


def test_a_request_past_its_deadline_counts_against_the_budget():
    release = threading.Event()
    rows = jf.arange(9).map(lambda i: i if i < 5 else release.wait(WAIT) * i)
    with serving(rows, executor=jf.Threads(8)) as worker:
        with pytest.raises(jf.WorkerError, match="4 workers in turn .* row 7 .*DEADLINE_EXCEEDED"):
            jf.connect(worker.address, deadline=0.3)[7]
        release.set()


def test_a_faster_worker_gets_more():
    def plan(pause):
        return jf.arange(10**6).map(lambda i: threading.Event().wait(pause) + i).batch(2)

    one = {"executor": jf.Threads(1)}
    with serving(plan(0.001), **one) as fast, serving(plan(0.012), **one) as slow:
        with iter(jf.connect([slow.address, fast.address])) as batches:
            assert len(list(itertools.islice(batches, 500))) == 500
        assert fast.stats()["cache_misses"] > 3 * slow.stats()["cache_misses"] > 0
