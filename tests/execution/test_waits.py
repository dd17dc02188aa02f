"""No wait is both endless and silent, and no piece of work is without a bound."""

import functools
import logging
import re
import subprocess
import sys
import threading

import grpc
import jax
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import jaxfeed as jf
from jaxfeed import watchdog
from jaxfeed.algorithms import mixing
from jaxfeed.remote import service
from tests.support import WAIT, listed, run_python


@pytest.fixture
def logged(monkeypatch):
    """Makes the watchdog impatient. The event is set at its first message."""
    monkeypatch.setattr(watchdog, "PATIENCE_SECONDS", 0.3)
    event = threading.Event()
    monkeypatch.setattr(
        logging.getLogger("jaxfeed"), "filters", [lambda record: event.set() or True]
    )
    return event


@pytest.mark.parametrize("threads", [0, 2])
def test_a_slow_function_is_named(threads, logged, caplog):
    def dawdle(row):
        return row < 1 or logged.wait(WAIT)

    plan = jf.arange(2).map(dawdle, spec=jf.Spec((), bool)).batch(1)
    assert listed(plan.iterate(jf.Threads(threads))) == [[True], [True]]
    assert re.search("Still waiting.*dawdle at .*test_waits.py", caplog.text)
    assert "watchdog" not in str(threading.enumerate())


def test_a_slow_store_is_named(logged, caplog, tmp_path, monkeypatch):
    import fsspec

    (store := fsspec.filesystem("memory")).pipe(url := f"memory://{tmp_path}/a", b"a")
    read = type(store).cat_file
    monkeypatch.setattr(
        type(store), "cat_file", lambda *a, **k: logged.wait(WAIT) and read(*a, **k)
    )
    assert list(jf.read_text(url)) == ["a"]
    assert re.search("Still waiting for the read of bytes .*/a'", caplog.text)


def test_a_stuck_worker_is_not_serving_and_its_client_gives_up(monkeypatch):
    monkeypatch.setattr(service, "STUCK_SECONDS", 0)
    release = threading.Event()
    plan = jf.arange(9).map(lambda n: n < 5 or release.wait(WAIT), spec=jf.Spec((), bool)).batch(1)
    with (
        jf.Worker(plan, executor=jf.Threads(1)) as worker,
        grpc.insecure_channel(worker.address) as channel,
    ):
        check = functools.partial(
            health_pb2_grpc.HealthStub(channel).Check, health_pb2.HealthCheckRequest()
        )
        monkeypatch.delitem(service.BY_ADDRESS, worker.address)  # so that the calls use gRPC
        batches = jf.connect(worker.address, timeout=1, deadline=0.3)
        assert check().status == health_pb2.HealthCheckResponse.SERVING
        with pytest.raises(jf.WorkerError, match="stuck|deadline="):
            batches[7]
        assert check().status == health_pb2.HealthCheckResponse.NOT_SERVING
        release.set()


def test_a_worker_does_not_start_on_a_passing_error():
    def read(row):
        raise TimeoutError("no disk")

    with pytest.raises(TimeoutError, match="no disk"):
        jf.Worker(jf.arange(9).map(read, spec=jf.Spec((), "i8")).batch(2))


def test_a_worker_reads_many_batches_in_slices():
    sizes = []
    plan = jf.arange(10**6).map(lambda n: sizes.append(len(n)) or n, batched=True).batch(2)
    with jf.Worker(plan) as worker, jf.WorkerClient(worker.address) as client:
        assert listed(client.fetch(range(5000))) == np.arange(10**4).reshape(-1, 2).tolist()
    assert max(sizes) == 2048


def test_a_mix_that_continues_works_out_only_the_phases_that_it_reaches(monkeypatch):
    made, init = [], mixing.Phase.__init__
    monkeypatch.setattr(mixing.Phase, "__init__", lambda *a: made.append(a) or init(*a))
    parts = [jf.arange(50 + n) for n in range(40)]
    mixed = jf.mix(parts, range(1, 41), on_exhausted="continue").batch(8)
    assert len(mixed) == 348 and len(mixed[0]) == 8 and iter(mixed).stats()["unmixed_rows"] == 0
    assert len(made) == 1
    streams = [part.filter(lambda _: True) for part in parts]
    assert len(list(jf.mix(streams, range(1, 41), on_exhausted="continue"))) == 2780
    assert len(made) <= 1 + 2 * len(parts) + 1


def test_units_grow_when_their_cost_is_all_overhead():
    calls = []

    def slow_to_call(rows):
        calls.append(len(rows))
        threading.Event().wait(0.02)
        return rows

    batches = jf.arange(4000).map(slow_to_call, batched=True).batch(4)
    assert len(list(batches.iterate(jf.Threads(0)))) == 1000 and len(calls) < 100


def test_a_users_transfer_guard_does_not_stop_the_infeed():
    feed = jf.Infeed(jf.arange(16).batch(8), on_device=lambda x, key: x + 1, seed=0)
    with feed, jax.transfer_guard("disallow"):
        batches = list(feed)
    assert listed(batches) == [list(range(1, 9)), list(range(9, 17))]


def test_kernels_work_with_no_room_for_their_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    code = """
        import resource, jaxfeed as jf
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        print(len(list(jf.from_arrays({"x": [[1], [2, 3]]}).pack(3))))
    """
    assert run_python(code=code).stdout == "1\n"


@pytest.mark.parametrize("step", [np.array([3]), 3.0, "3", True])
def test_a_step_that_is_no_integer_is_refused(step):
    with iter(jf.arange(9)) as rows, pytest.raises(jf.StateError, match="not a count"):
        rows.set_state(rows.get_state() | {"step": step})


def test_a_skip_that_is_stuck_says_so(logged, caplog):
    with iter(jf.arange(2000).filter(lambda n: n != 700 or logged.wait(WAIT)).batch(9)) as batches:
        batches.skip(99)
    assert "an iterator to skip" in caplog.text


def test_ctrl_c_is_not_lost_while_numba_is_imported():
    code = """
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)

class Presses:
    def find_spec(self, name, *details):
        if name == "numba._devicearray":  # C code imports it, and would only print the error
            signal.raise_signal(signal.SIGINT)

sys.meta_path.insert(0, Presses())
import jaxfeed as jf
rows = jf.from_arrays({"x": [[1], [2, 3]]})
try:
    list(rows.pack(4))
except KeyboardInterrupt:
    print("stopped", len(list(rows.pack(4))))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert (done.stdout, done.stderr) == ("stopped 1\n", "")
