"""What workers and their clients refuse."""

import shutil
import ssl
import subprocess
import threading

import numpy as np
import pytest
import trustme

import jaxfeed as jf
from jaxfeed.remote import client, in_order, service
from tests.cures.following import checkpoint, failure, follow, refused, rest
from tests.remote.test_serving import remote, serving
from tests.support import WAIT, in_thread, listed, resumed, run_with_ray

FOUR, ROWS = jf.arange(4), [0, 1, 2, 3]
IN_ORDER = jf.from_shards([0, 2], lambda n: (n, n + 1))
INT = jf.Spec((), "i8")


def through_a_worker(plan):
    with remote(plan, over_grpc=False) as far:
        return listed(far)


def test_a_part_that_is_read_in_order_comes_through_connect():
    with serving(IN_ORDER) as worker, jf.WorkerClient(worker.address) as near:
        refused("Use jf.connect", lambda: near.fetch(window=0))
        assert listed(jf.connect(worker.address)) == ROWS


@pytest.mark.parametrize(
    ("plan", "words", "wanted"),
    [
        (FOUR, "a list of indices", {"index": [1, 2, 3]}),
        (FOUR.filter(bool), "window=NUMBER", {"window": 0}),
    ],
)
def test_a_part_is_fetched_by_what_the_error_names(plan, words, wanted):
    with serving(plan) as worker, jf.WorkerClient(worker.address) as near:
        both = {"index": [0], "window": 0}
        follow(f"{words}. Pass that alone", lambda own: near.fetch(**own), both, wanted, [1, 2, 3])


def test_a_cancelled_client_is_replaced():
    with serving(FOUR) as worker, jf.WorkerClient(worker.address) as new:
        (old := jf.WorkerClient(worker.address)).cancel()
        follow("Make a new one", lambda near: near.fetch(ROWS), old, new, ROWS)


def test_a_client_of_the_workers_release_understands_it(monkeypatch):
    with serving(FOUR) as worker:
        with monkeypatch.context() as earlier:
            earlier.setattr(client.description, "joined", lambda *_: {}["a later kind of join"])
            refused("Upgrade jaxfeed here", lambda: jf.connect(worker.address))
        assert listed(jf.connect(worker.address)) == ROWS


def test_a_structured_field_is_split_up():
    rows = jf.from_arrays(np.array([(1, 2)], [("a", "i8"), ("b", "i8")]))
    split = rows.map(lambda row: {name: row[name] for name in "ab"})
    follow("Split it up in a map", through_a_worker, rows, split, [{"a": 1, "b": 2}])


def test_a_workers_plan_with_no_rows_is_given_its_spec():
    with remote(jf.from_source([])) as bare, remote(jf.from_source([], INT)) as declared:
        refused("Pass spec= there", lambda: bare.spec)
        assert declared.spec == INT and listed(declared) == []


def test_workers_are_made_alike_or_connected_apart():
    with serving(FOUR[:2]) as one, serving(FOUR[:2]) as same, serving(FOUR[2:]) as other:
        unlike, alike = [one.address, other.address], [one.address, same.address]
        follow("Give them the same code, config and data", jf.connect, unlike, alike, [0, 1])
        refused("connect to each apart, and concatenate or mix", lambda: jf.connect(unlike))
        parts = list(map(jf.connect, unlike))
        assert listed(jf.concatenate(parts)) == ROWS
        assert sorted(jf.mix(parts, [1, 1], on_exhausted="continue")) == ROWS


def test_lanes_are_moved_into_the_workers_plan():
    def in_lanes(rows):
        return rows.repeat().batch(2, lanes=2).take(2)

    with remote(IN_ORDER) as far:
        refused("Move the batch with lanes= into the workers' plan", lambda: in_lanes(far))
    assert sorted(np.ravel(through_a_worker(in_lanes(IN_ORDER)))) == ROWS


def test_a_worker_whose_marks_are_wrong_is_restarted(monkeypatch):
    with jf.Worker(IN_ORDER) as worker:
        far = jf.connect(worker.address)
        (stretches,) = service.BY_ADDRESS[worker.address]._in_order.values()
        answer = stretches.answer
        monkeypatch.setattr(stretches, "answer", lambda *asked: (answer(*asked)[0], []))
        before, state = failure("do not fit its items. Restart it", far)
    with jf.Worker(IN_ORDER, worker.address):
        assert before + rest(far, state) == ROWS


class Held:
    """Row 3 of `rows` is not computed until `release` is set."""

    def __init__(self):
        self.entered, self.release = threading.Event(), threading.Event()
        self.rows = FOUR.map(self._row, spec=INT, version=1)

    def _row(self, n):
        if n == 3:
            self.entered.set()
            assert self.release.wait(WAIT)
        return n


def test_a_stuck_worker_is_restarted(monkeypatch):
    monkeypatch.setattr(service, "STUCK_SECONDS", -1)
    held = Held()
    with jf.Worker(held.rows, executor=jf.Threads(1)) as worker:
        with jf.WorkerClient(worker.address) as near:
            call = in_thread(near.fetch, [3])
            assert held.entered.wait(WAIT)
        assert isinstance(call.exception(WAIT), jf.ClosedError)
        with jf.WorkerClient(worker.address) as near:
            refused("stuck in abandoned calls. Restart it", near.describe)
        held.release.set()
    with jf.Worker(held.rows, worker.address):
        assert listed(jf.connect(worker.address)) == ROWS


@pytest.mark.slow
def test_a_slow_row_comes_under_a_longer_deadline():
    held = Held()
    with serving(held.rows, executor=jf.Threads(8)) as worker:
        refused(
            "longer than connect's deadline=", lambda: jf.connect(worker.address, deadline=0.3)[3]
        )
        held.entered.clear()
        call = in_thread(listed, jf.connect(worker.address, deadline=WAIT))
        assert held.entered.wait(WAIT)
        held.release.set()
        assert call.result(WAIT) == ROWS


@pytest.mark.skipif(not shutil.which("openssl"), reason="It needs openssl.")
def test_a_der_certificate_is_converted(tmp_path):
    leaf = (authority := trustme.CA()).issue_cert("127.0.0.1")
    certificate, key, der, pem = (tmp_path / name for name in ("cert", "key", "der", "pem"))
    leaf.cert_chain_pems[0].write_to_path(certificate)
    leaf.private_key_pem.write_to_path(key)
    der.write_bytes(ssl.PEM_cert_to_DER_cert(authority.cert_pem.bytes().decode()))
    subprocess.run(["openssl", "x509", "-inform", "der", "-in", der, "-out", pem], check=True)
    with jf.Worker(FOUR, credentials=jf.Credentials(certificate=certificate, key=key)) as worker:

        def trusting(path):
            return jf.connect(worker.address, credentials=jf.Credentials(authority=path))

        follow("Convert it with openssl", trusting, der, pem, ROWS)


ON_RAY = """
import jaxfeed as jf

for cpus, timeout in (64, 1), (1, 300):
    try:
        options = {"actor_options": {"num_cpus": cpus}, "timeout": timeout}
        with jf.ray_workers(lambda: jf.arange(4).batch(4), 1, **options) as plan:
            print([batch.tolist() for batch in plan])
    except jf.WorkerError as error:
        print(error)
"""


@pytest.mark.slow
def test_ray_is_asked_for_what_the_cluster_has_room_for(tmp_path):
    done = run_with_ray(ON_RAY, tmp_path)
    assert "Check that the cluster has room" in done.stdout, done.stderr
    assert str([ROWS]) in done.stdout, done.stderr


@pytest.mark.parametrize("plan", [IN_ORDER, IN_ORDER.repeat(2).filter(np.isfinite)])
def test_a_state_from_within_an_answer_is_restored_through_a_worker(plan, monkeypatch):
    expect = in_order._StretchCursor.expect
    with remote(plan, over_grpc=False) as far:
        with monkeypatch.context() as larger_answers:
            larger_answers.setattr(in_order._StretchCursor, "expect", lambda own, _: expect(own, 3))
            before, state = checkpoint(far, 1)
        refused("Restore it through a jf.Worker", lambda: rest(plan, state))
        assert before + rest(far, state) == listed(plan)


def _through_workers_after(words, old, new, allow, steps):
    """Workers refuse the state of a change, and take one from so many steps later."""
    state = checkpoint(new, 0, checkpoint(old, 1)[1], allow)[1]
    later = checkpoint(new, steps, state)[1]
    with remote(new, over_grpc=False) as far:
        refused(words, lambda: checkpoint(far, 1, state))
        assert checkpoint(far, 30, later)[0] == checkpoint(new, 30, later)[0]
        with resumed(far, later) as batches:
            assert "lane_epochs" not in batches.stats()


def _rows_of(count):
    rows = jf.from_shards(range(count), lambda n: (np.full(1 + k % 7, n) for k in range(20)))
    return rows.repeat()


def test_added_shards_are_served_from_their_first_epoch_on():
    old, new = (_rows_of(count).padded_batch(8, 8, lanes=2) for count in (4, 5))
    _through_workers_after("until every lane has reached", old, new, "shards", 10)


def test_a_change_within_a_window_of_buckets_is_served_after_that_window():
    def plan(weight):
        rows = jf.mix({"a": _rows_of(2), "b": _rows_of(3)}, {"a": weight, "b": 1})
        return rows.bucket([3, 8], batch_size=4, lanes=2, window=16)

    _through_workers_after("Go on without workers for 4 steps", plan(1), plan(3), "weights", 4)


def test_shards_are_added_to_a_part_beside_one_that_workers_compute():
    with remote(FOUR.repeat(), over_grpc=False) as far:

        def plan(count):
            own = jf.from_shards(range(count), lambda n: range(10 * n + 10, 10 * n + 20)).repeat()
            return jf.mix({"far": far, "own": own}, {"far": 1, "own": 1}).batch(2)

        state = checkpoint(plan(1), 1)[1]
        expected, _ = checkpoint(plan(2), 41, state, "shards")
        assert (
            checkpoint(plan(2), 40, checkpoint(plan(2), 1, state, "shards")[1])[0] == expected[1:]
        )


@pytest.mark.parametrize("lanes", [None, 1])
def test_a_stage_that_workers_compute_is_cured_by_way_of_a_local_restore(lanes):
    def plan(rows):
        return rows.map(lambda n: 6 // (int(n) - 2), spec=INT).batch(1, "drop", lanes=lanes)

    with remote(plan(IN_ORDER)) as far:
        before, state = failure("restore into their new plan locally", far)
    cured = plan(IN_ORDER.filter(lambda n: n != 2))
    _, state = checkpoint(cured, 0, state, {"functions"})
    with remote(cured) as far:
        assert before + rest(far, state) == [[-3], [-6], [6]]
