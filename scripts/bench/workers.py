"""Workloads for worker processes and remote workers."""

import dataclasses
import functools
import multiprocessing
import pathlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import jaxfeed as jf
from bench import peers
from bench.cells import Cell, Goal, Workload, throughput

ROWS, BATCH = 50_000, 64
_SLEEP_SECONDS = 0.01


def churn(number: Any) -> tuple[Any]:
    """Pure Python, which holds the GIL for about a third of a millisecond."""
    number = int(number)
    for step in range(5000):
        number = (number * 31 + step) & 0xFFFF
    return (np.int32(number),)


class Churned:
    batch_size = BATCH

    def __len__(self) -> int:
        return ROWS

    def __getitem__(self, index: Any) -> tuple[Any, ...]:
        return (np.array([churn(row)[0] for row in index]),) if np.ndim(index) else churn(index)


def _pymap(folder: pathlib.Path) -> Iterator[Any]:
    return jf.arange(ROWS).shuffle(0).repeat().map(churn).batch(BATCH).iterate(jf.Processes(2))


def _pymap_grain(folder: pathlib.Path) -> Any:
    import grain

    return peers.grain_numpy_order(Churned()).mp_prefetch(grain.MultiprocessingOptions(2, 4))


def _payload(kibibytes: int) -> Any:
    return np.random.default_rng(0).integers(256, size=(1, kibibytes << 10), dtype=np.uint8)


def _copies(kibibytes: int) -> jf.Batches:
    return jf.from_arrays((_payload(kibibytes),)).repeat().batch(1)


def _sleepy() -> jf.Batches:
    def load(number: Any) -> tuple[Any]:
        time.sleep(_SLEEP_SECONDS)
        return (number,)

    return jf.arange(10**9).map(load).batch(1)


def _serve(make: Callable[[], jf.Batches], threads: int | None, pipe: Any) -> None:
    worker = jf.Worker(make(), executor=jf.Threads(threads))
    pipe.send(worker.address)
    worker.wait()


def _serve_tf(pipe: Any) -> None:
    from tensorflow.data.experimental import service

    dispatcher = service.DispatchServer()
    address = f"127.0.0.1:{dispatcher.target.rpartition(':')[2]}"
    pipe.send(address)
    service.WorkerServer(service.WorkerConfig(address, "127.0.0.1:%port%")).join()


def _started(count: int, serve: Callable[..., None], *arguments: Any) -> list[str]:
    """Returns the addresses of servers in processes of their own, which end with this one."""
    pipes, spawn = (
        [multiprocessing.Pipe() for _ in range(count)],
        multiprocessing.get_context("spawn"),
    )
    for _, theirs in pipes:
        spawn.Process(target=serve, args=(*arguments, theirs), daemon=True).start()
    return [ours.recv() for ours, _ in pipes]


def _remote(kibibytes: int, folder: pathlib.Path) -> Any:
    return jf.connect(_started(1, _serve, functools.partial(_copies, kibibytes), None))


def _fleet(count: int, folder: pathlib.Path) -> Any:
    return jf.connect(_started(count, _serve, _sleepy, 1))


def _remote_tf(kibibytes: int, requests: int | None, jobs: int, folder: pathlib.Path) -> Any:
    import tensorflow as tf

    read = tf.data.experimental.service.distribute(
        "parallel_epochs",
        f"grpc://{_started(1, _serve_tf)[0]}",
        compression=None,
        data_transfer_protocol="grpc",
        max_outstanding_requests=requests,
    )
    rows = tf.data.Dataset.from_tensors((_payload(kibibytes),)).repeat()
    streams = [rows.apply(read) for _ in range(jobs)]
    return peers.tf_run(tf.data.Dataset.sample_from_datasets(streams))


def _transport(kibibytes: int, goal: float) -> Workload:
    def peer(setting: str, requests: int | None, jobs: int) -> Cell:
        pipeline = functools.partial(_remote_tf, kibibytes, requests, jobs)
        return dataclasses.replace(
            throughput("tf.data service", setting, "tensorflow", pipeline), listens=True
        )

    return Workload(
        f"batches of {kibibytes} KiB from one worker process, over loopback",
        "batches/s",
        [
            throughput("jaxfeed", "defaults", "jaxfeed", functools.partial(_remote, kibibytes)),
            peer("uncompressed", None, 1),
            peer("uncompressed, 4 jobs, 16 requests each", 16, 4),
        ],
        [Goal(goal, "tf.data service")],
    )


WORKLOADS = {
    "pymap": Workload(
        "a function of pure Python on each row, in batches of 64",
        "rows/s",
        [
            throughput("jaxfeed", "Processes(2)", "jaxfeed", _pymap),
            throughput("limit", "one core", "numpy", lambda _: peers.numpy_limit(Churned())),
            throughput("Grain", "NumPy order, 2 processes", "grain", _pymap_grain),
            throughput(
                "PyTorch", "2 workers", "torch", lambda _: peers.torch_default(Churned(), 2)
            ),
        ],
        [Goal(1.9, "limit")],
    ),
    "remote": _transport(8192, 1.3),
    "remote-small": _transport(32, 6),
    "fleet": Workload(
        "a function that sleeps for 10 ms, on workers of one thread each",
        "rows/s",
        [
            throughput("jaxfeed", f"{n} worker(s)", "jaxfeed", functools.partial(_fleet, n))
            for n in (8, 1)
        ],
        [Goal(7, "jaxfeed: 1 worker")],
    ),
}
