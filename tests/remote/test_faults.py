"""Real worker processes, which die, pause and come back."""

import contextlib
import itertools
import logging
import signal
import socket
import urllib.request

import grpc
import kubernetes_validate
import pytest
import yaml
from grpc_health.v1 import health_pb2, health_pb2_grpc

import jaxfeed as jf
from jaxfeed.remote import cluster
from tests.remote import fleet
from tests.remote.fleet import Proxy, local, processes, same
from tests.remote.test_serving import serving
from tests.scripts.test_resuming import TRAIN, checksums
from tests.support import ROOT, WAIT, in_thread, listed, run_python, run_with_ray, until_error

SLOW = ["--config.pause=0.0005", "--threads=1"]


@pytest.mark.parametrize("plan", ["rows", "packed"])
@pytest.mark.slow
def test_random_faults_change_no_batch(plan):
    assert fleet.torment(plan, faults=6, seed=1) > 300


def read_until(found, expected, condition):
    for ours, theirs in zip(found, expected):
        assert same(ours, theirs)
        if condition():
            return


@pytest.mark.slow
def test_a_killed_and_a_paused_worker_are_logged_and_used_again(caplog):
    caplog.set_level(logging.INFO, "jaxfeed")
    with processes(SLOW, SLOW, SLOW) as (killed, paused, last), iter(local("rows")) as expected:
        with iter(jf.connect([w.address for w in (killed, paused, last)])) as found:
            read_until(found, expected, lambda: found.step > 50)
            killed.kill()
            paused.popen.send_signal(signal.SIGSTOP)
            for words in ("without the worker", "Using the worker"):
                wanted = [f"{words} {worker.address}" for worker in (killed, paused)]
                read_until(found, expected, lambda w=wanted: all(map(caplog.text.__contains__, w)))
                if words.startswith("without"):
                    paused.popen.send_signal(signal.SIGCONT)
                    killed.start(), killed.ready()
            last.kill()
            assert listed(itertools.islice(found, 300)) == listed(itertools.islice(expected, 300))


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_losing_all_workers_leaves_state_that_resumes(fault):
    with processes(["--config.plan=packed"]) as (worker,), iter(local("packed")) as expected:
        with iter(jf.connect(worker.address, timeout=1)) as found:
            first = next(found)
            worker.popen.send_signal(fault)
            before, error = until_error(found)
        assert isinstance(error, jf.WorkerError) and worker.address in str(error)
        with iter(local("packed")) as resumed:
            resumed.set_state(found.get_state())
            batches = listed([first]) + before + listed([next(resumed)])
        assert batches == listed(itertools.islice(expected, len(batches)))


def test_a_row_that_kills_every_worker_names_its_unit():
    # A worker can die before its word that it has started is sent. That loss is not counted, so
    # more than four may die.
    with processes(*[["--config.plan=fatal"]] * 7) as workers:
        far = jf.connect([worker.address for worker in workers])
        with pytest.raises(
            jf.WorkerError, match="4 workers in turn were lost while computing batch 50"
        ):
            far[50]
        assert far[49].tolist() == list(range(490, 500))


def test_a_worker_that_returns_with_other_data_is_not_used():
    with serving(jf.arange(9)) as worker:
        far = jf.connect(worker.address, timeout=1)
    with serving(jf.arange(9).map(abs), address=worker.address):
        with pytest.raises(jf.WorkerError, match="another plan or other data"):
            far[0]


def test_a_wrong_address_is_named():
    with (
        socket.socket() as closed,
        socket.create_server(("127.0.0.1", 0)) as silent,
        serving(jf.arange(3)) as worker,
    ):
        closed.bind(("127.0.0.1", 0))
        for wrong in (f"127.0.0.1:{each.getsockname()[1]}" for each in (closed, silent)):
            with pytest.raises(jf.WorkerError, match=f"within 0.5 s, and none at .'{wrong}'"):
                jf.connect([worker.address, wrong], 0.5)
            assert list(jf.connect([wrong, worker.address], min_workers=1)) == [0, 1, 2]


def test_a_name_is_followed_as_its_addresses_change(monkeypatch):
    hosts, look_up = ["127.0.0.2"], socket.getaddrinfo

    def answer(host, port, *args, **options):
        names = hosts if host == "workers.test" else [host]
        return [entry for name in names for entry in look_up(name, port, *args, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", answer)
    monkeypatch.setattr(cluster, "_LOOKUP_SECONDS", 0.05)
    with serving(local("rows")) as worker, iter(local("rows")) as expected:
        old = Proxy(worker.address, hosts[0])
        with contextlib.closing(Proxy(worker.address, "127.0.0.3", old.port)) as new:
            with iter(jf.connect(f"workers.test:{old.port}")) as found:
                read_until(found, expected, lambda: old.carried > 100_000)
                hosts[:] = ["127.0.0.3"]
                old.close()
                read_until(found, expected, lambda: new.carried > 100_000)


def test_the_command_drains_on_sigterm_and_serves_metrics(tmp_path):
    (token := tmp_path / "token").write_text("secret\r\n")
    flags = ["--config.plan=held", f"--token_file={token}", "--metrics_address=127.0.0.1:0"]
    with processes(flags) as (worker,), grpc.insecure_channel(worker.address) as channel:
        with jf.WorkerClient(worker.address, credentials=jf.Credentials(token="secret")) as client:
            assert client.fetch([1]) == [1]
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with direct.open(f"http://{worker.line.split()[-1]}/metrics") as page:
                assert b"jaxfeed_worker_requests_total 1.0" in page.read()
            health = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
            assert next(health).status == health_pb2.HealthCheckResponse.SERVING
            held = in_thread(client.fetch, [5])
            assert worker.popen.stdout.readline() == "Holding.\n"
            worker.popen.terminate()
            assert next(health).status == health_pb2.HealthCheckResponse.NOT_SERVING
            health.cancel()
            worker.popen.communicate("\n", WAIT)
            assert held.result(WAIT) == [5] and worker.popen.returncode == 0


def test_closing_an_endless_remote_stream_leaves_nothing_to_wait_for():
    code = """
        import itertools, sys, threading, jaxfeed as jf
        with iter(jf.connect(sys.argv[1])) as batches:
            print(len(list(itertools.islice(batches, 10))))
        print([thread.name for thread in threading.enumerate() if not thread.daemon])
    """
    with processes(["--config.plan=packed", "--config.pause=0.005"]) as (worker,):
        done = run_python(worker.address, code=code)
    assert (done.stdout, done.stderr, done.returncode) == ("10\n['MainThread']\n", "", 0)


@pytest.mark.slow
def test_the_training_script_runs_from_workers():
    data = [flag for flag in TRAIN if flag.startswith("--config.")]
    with processes(data, config="configs/packed.py") as (worker,):
        flags = *TRAIN, "--config.steps=10", "--cpu_devices=2"
        far = run_python(*flags, f"--workers={worker.address}", "--config.data=nowhere")
    assert far.returncode == 0, far.stderr
    assert len(checksums(far.stdout)) == 10 and checksums(far.stdout) == checksums(
        run_python(*flags).stdout
    )


def test_the_manifests_match_kubernetes_schemas():
    paths = (ROOT / "configs/kubernetes").glob("*.yaml")
    found = {each["kind"]: each for path in paths for each in yaml.safe_load_all(path.read_text())}
    for manifest in found.values():
        kubernetes_validate.validate(
            manifest, kubernetes_validate.utils.latest_version(), strict=True
        )
    assert found["Service"]["spec"]["clusterIP"] == "None" and len(found) == 3


RAY = """
import os, pathlib, signal, threading, jaxfeed as jf

rows, seen = jf.arange(10**6).shuffle(0), pathlib.Path.home() / "seen"
seen.mkdir()

def noting(i):
    assert os.environ["JAX_PLATFORMS"] == "cpu" and os.environ.get("CUDA_VISIBLE_DEVICES", "") == ""
    if threading.current_thread().name.startswith("jaxfeed"):  # it is serving, not starting
        (seen / str(os.getpid())).touch()
    return i

with jf.ray_workers(lambda: rows.map(noting).batch(4), 2) as plan, iter(plan) as batches:
    killed = set()
    for found, expected in zip(batches, rows.batch(4)):
        assert (found == expected).all()
        if batches.step % 50 == 0 and (fresh := set(os.listdir(seen)) - killed):
            if len(killed) == 2:
                break
            killed.add(pid := fresh.pop())
            os.kill(int(pid), signal.SIGKILL)
print("a restarted actor has served")
"""


@pytest.mark.slow
def test_ray_restarts_a_killed_actor(tmp_path):
    done = run_with_ray(RAY, tmp_path)
    assert "a restarted actor has served" in done.stdout, done.stderr
