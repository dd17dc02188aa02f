import collections
import gc
import itertools
import os
import signal
import subprocess
import sys
import textwrap
import threading

import numpy as np
import psutil
import pytest

import jaxfeed as jf
from jaxfeed.algorithms.share import Share
from jaxfeed.api.plan import node_of
from jaxfeed.iteration.iterator import Iterator
from tests.iteration.test_shares import PLANS
from tests.support import ROOT, WAIT, counts, described, listed, plain, run_python, until_error
from tests.test_laws import CASES

TWO = jf.Processes(2)


def workers(parent=None):
    found = psutil.Process(parent).children()
    return [
        p for p in found if p.status() != "zombie" and "jaxfeed.plan.processes.child" in p.cmdline()
    ]


@pytest.fixture(autouse=True)
def no_worker_is_left():
    yield
    assert not workers()


def test_every_operation_gives_the_same():
    parts = [make() for make, _ in CASES.values()]
    plan = jf.concatenate(
        [p.map(lambda row: repr(plain(row))) for p in parts if not isinstance(p, jf.Batches)]
    )
    with plan.batch(7).iterate(TWO) as found, iter(plan.batch(7)) as expected:
        assert listed(found) == listed(expected) and found.get_state() == expected.get_state()
        assert counts(found) == counts(expected)


@pytest.mark.parametrize(
    "name", ["filtered", "a budget", "a mix of packs", "stacks", "promised in a stream"]
)
@pytest.mark.parametrize("share", [None, Share.of(2, [1])])
def test_shapes_and_shares(name, share):
    node = node_of(PLANS[name]())
    shares = share and (share,) * len(node.schema.fields)
    assert listed(Iterator(node, TWO, shares)) == listed(Iterator(node, jf.Threads(0), shares))


@pytest.mark.parametrize(
    "staged",
    [
        lambda f: jf.arange(4000).map(f).batch(8),
        lambda f: jf.arange(4000).filter(bool).repeat(1).map(f).batch(8),
        lambda f: jf.from_generator(lambda: range(4000)).map(f, batched=False).batch(8),
    ],
)
def test_functions_run_in_all_the_workers(staged):
    with staged(lambda _: os.getpid()).iterate(TWO) as batches:
        found = set(np.concatenate(list(itertools.islice(batches, 400))).tolist())
        assert found and found <= {p.pid for p in workers()}


@pytest.mark.slow
def test_random_draws_differ_and_repeat_over_workers_hosts_and_epochs():
    plan = jf.arange(64).random_map(lambda _, rng: rng.integers(2**62), 0).repeat(2).batch(8)

    def draws(executor):
        hosts = [Iterator(node_of(plan), executor, (Share.of(2, [host]),)) for host in range(2)]
        return np.concatenate(
            [np.concatenate(parts) for parts in zip(*hosts, strict=True)]
        ).tolist()

    assert len(set(found := draws(jf.Processes(4)))) == 128
    assert found == draws(jf.Processes(1)) == np.concatenate(list(plan)).tolist()


def mapping_of(array):
    for line in open("/proc/self/maps"):  # noqa: SIM115
        start, stop = (int(edge, 16) for edge in line.split()[0].split("-"))
        if start <= array.ctypes.data < stop:
            return line


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_results_and_the_plans_arrays_lie_in_shared_memory(tmp_path):
    table = np.arange(4_000_000).reshape(200, -1)
    np.save(tmp_path / "a.npy", table)
    mapped, odd = np.load(tmp_path / "a.npy", mmap_mode="r")[::-1], table.astype("bfloat16").T

    def row(i):
        return table[i] + mapped[i] + odd[0, i].astype(int), mapping_of(table), mapping_of(mapped)

    files, plan = psutil.Process().num_fds(), jf.arange(200).map(row).batch(2)
    held = list(plan.iterate(TWO))
    assert all((found[0] == expected[0]).all() for found, expected in zip(held, plan, strict=True))
    assert "memfd:jaxfeed" in mapping_of(held[0][0]) and "memfd:jaxfeed" in held[0][1][0]
    assert "a.npy" in held[0][2][0] and psutil.Process().num_fds() <= files
    del held
    gc.collect()
    assert "memfd:jaxfeed" not in open("/proc/self/maps").read()  # noqa: SIM115


def test_a_killed_worker_is_replaced_and_its_units_redone(caplog):
    plan = jf.arange(20_000).shuffle(0).map(lambda i: np.full(2000, i)).batch(10)
    with plan.iterate(jf.Processes(2, memory=1 << 22)) as batches:
        for step, (found, expected) in enumerate(zip(batches, plan, strict=True)):
            assert (found == expected).all()
            if step % 500 == 0:
                workers()[0].kill()
    assert "another takes over" in caplog.text


@pytest.mark.parametrize("stream", [False, True])
def test_a_row_that_kills_every_worker_names_its_unit(stream):
    rows = jf.arange(9).map(
        lambda i: os.kill(os.getpid(), signal.SIGKILL) if i == 4 and os.getpid() != parent else i
    )
    parent = os.getpid()
    plan = (rows.filter(lambda _: True, window=2) if stream else rows).batch(2)
    with plan.iterate(jf.Processes(1)) as batches, iter(plan) as local:
        before, error = until_error(batches)
        assert (
            isinstance(error, jf.WorkerError)
            and "Killed" in str(error)
            and "of arange" in str(error)
        )
        local.set_state(batches.get_state())
        assert before + listed(local) == listed(plan)


class OwnError(Exception):
    def __init__(self, row, why):
        super().__init__(f"{row} is {why}")


def test_an_exception_keeps_its_type_order_and_traceback():
    def faulty(i):
        if i == 37:
            raise OwnError(i, "odd")
        return i

    before, error = until_error(jf.arange(99).map(faulty).batch(4).iterate(TWO))
    assert len(before) == 9 and type(error) is OwnError and str(error) == "37 is odd"
    assert "row 37 of arange" in described(error) and "in faulty" in described(error)


def test_a_function_may_name_one_of_jaxs_dtypes():
    plan = jf.arange(4).map(lambda i: i.astype("bfloat16").astype(int)).batch(4)
    assert listed(plan.iterate(jf.Processes(1))) == [[0, 1, 2, 3]]


def test_workers_get_the_very_arrays_that_the_trainer_has(tmp_path):
    weights = np.random.default_rng(0).normal(size=(256, 256)).astype("f4").T
    np.save(tmp_path / "a.npy", weights)
    replaced = np.load(tmp_path / "a.npy", mmap_mode="r")
    np.save(tmp_path / "b.npy", -weights)
    os.replace(tmp_path / "b.npy", tmp_path / "a.npy")
    plan = jf.arange(4).map(lambda i: weights.sum(axis=0) + replaced[i]).batch(2)
    assert listed(plan.iterate(jf.Processes(1))) == listed(plan)


def test_what_cannot_be_sent_is_named():
    lock = threading.Lock()

    def guarded(i):
        with lock:
            return i

    with pytest.raises(jf.SpecError, match=r"map\(guarded\) cannot be sent.*lock"):
        next(jf.arange(4).map(guarded).batch(2).iterate(TWO))


def test_an_infeed_takes_processes_and_namedtuples():
    pair = collections.namedtuple("Pair", "x y")
    plan = jf.arange(64).map(lambda i: pair(np.full(9000, i, "i4"), i)).batch(8)
    assert listed(jf.Infeed(plan, executor=TWO)) == listed(plan)


SCRIPT = """
import os
os.environ.pop("JAX_PLATFORMS")
import jax, jax.numpy as jnp, jaxfeed as jf
jax.config.update("jax_platforms", "cpu")
print("started")
jax.jit(jnp.sum)(jnp.ones(3))
scale = 3

def main(_=None):
    def row(i):
        return int(jnp.multiply(i, scale)), jax.default_backend(), os.getenv("JAX_PLATFORMS", "")
    batch = next(jf.arange(2).map(row).batch(2).iterate(jf.Processes(1)))
    print(*[part.tolist() for part in batch])
"""
ENDINGS = {
    "script": "main()",
    "absl": "from absl import app; app.run(main)",
}


@pytest.mark.parametrize("how", [*ENDINGS, "notebook"])
def test_a_script_needs_no_guard_and_workers_see_only_the_cpu(how, tmp_path):
    (path := tmp_path / "script.py").write_text(SCRIPT + ENDINGS.get(how, "main()"))
    cell = f"""
        from IPython.core.interactiveshell import InteractiveShell
        InteractiveShell.instance().run_cell({path.read_text()!r}).raise_error()
    """
    done = run_python(path) if how in ENDINGS else run_python(code=cell)
    assert (done.stdout, done.stderr) == ("started\n[0, 3] ['cpu', 'cpu'] ['cpu', 'cpu']\n", "")


TRAINER = """
import os, re, signal, subprocess, sys, numpy as np, jaxfeed as jf

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it

def row(i):
    if i > 1:  # starts a process of its own, and then keeps the GIL for good
        subprocess.Popen(["sleep", "1000"])
        re.match("(a+)+$", "a" * 99 + "b")
    return np.zeros(100_000)

for batch in jf.arange(999).map(row).batch(2).iterate(jf.Processes(2)):
    print(flush=True)
    exec(sys.stdin.readline())
    break
"""


@pytest.mark.slow
def test_nothing_outlives_a_trainer_however_it_ends():
    endings = {
        "pass": 0,
        "1 / 0": 1,
        signal.SIGINT: -signal.SIGINT,
        signal.SIGKILL: -signal.SIGKILL,
    }
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command, segments = [sys.executable, "-c", textwrap.dedent(TRAINER)], os.listdir("/dev/shm")
    jobs = [subprocess.Popen(command, cwd=ROOT, text=True, **pipes) for _ in endings]
    for job, (ending, status) in zip(jobs, endings.items()):
        job.stdout.readline()
        children = workers(job.pid)
        if not isinstance(ending, str):
            job.send_signal(ending)
            job.wait(WAIT)
        errors = job.communicate(f"{ending}\n", WAIT)[1]  # the workers hold these pipes too
        assert len(children) == 2 and job.returncode == status
        assert errors.count("Traceback") == (status in (1, -signal.SIGINT))
    assert not [name for name in set(os.listdir("/dev/shm")) - set(segments) if "jaxfeed" in name]


def test_batches_larger_than_dev_shm():
    code = """
        import numpy as np, jaxfeed as jf
        batches = jf.arange(200).map(lambda i: np.full(1_000_000, i, "u1")).batch(100)
        print([int(batch[-1, -1]) for batch in batches.iterate(jf.Processes(1))])
    """
    small = [
        "unshare",
        "-rm",
        "sh",
        "-c",
        'mount -t tmpfs -o size=64m none /dev/shm && exec "$@"',
        "-",
    ]
    if sys.platform != "linux" or subprocess.run([*small, "true"], capture_output=True).returncode:
        pytest.skip("no private mounts here")
    command = [*small, sys.executable, "-c", textwrap.dedent(code)]
    assert subprocess.check_output(command, cwd=ROOT, text=True, timeout=100) == "[99, 199]\n"
