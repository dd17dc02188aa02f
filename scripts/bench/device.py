"""Workloads that end on the default JAX device. They are meant for a GPU, and run anywhere."""

import functools
import itertools
import os
import pathlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import jaxfeed as jf
from bench import peers
from bench.cells import Cell, Figures, Goal, Workload

IMAGES, BATCH, SHAPE = 4096, 256, (224, 224, 3)
STEP_SECONDS = 0.010
_CORES = os.cpu_count() or 2

Feed = Callable[[Any], Iterator[Any]]


def _images() -> Any:
    return np.random.default_rng(0).integers(256, size=(IMAGES, *SHAPE), dtype=np.uint8)


def _infeed(images: Any) -> Iterator[Any]:
    import jax

    rows = jf.from_arrays({"image": images, "row": np.arange(IMAGES, dtype=np.int32)})
    return jf.Infeed(rows.shuffle(0).repeat().batch(BATCH), jax.devices()[0])


def _device_put(images: Any) -> Iterator[Any]:
    import jax

    for index in peers.index_batches(IMAGES, BATCH):
        yield jax.device_put({"image": images.take(index, 0), "row": index.astype(np.int32)})


def _grain(images: Any, threads: int) -> Any:
    import grain
    import jax

    def fetch(step: int) -> Any:
        index = peers.epoch(IMAGES, BATCH, step // (IMAGES // BATCH))[step % (IMAGES // BATCH)]
        return {"image": images.take(index, 0), "row": index.astype(np.int32)}

    batches = grain.MapDataset.range(10**9).map(fetch)
    ahead = batches.to_iter_dataset(grain.ReadOptions(threads, threads + 2))
    return iter(grain.experimental.device_put(ahead, jax.devices()[0]))


def _torch(images: Any, workers: int) -> Iterator[Any]:
    import jax
    import torch

    class Rows:
        def __getitem__(self, index: Any) -> Any:
            return {"image": images.take(index, 0), "row": index.astype(np.int32)}

    order = peers.index_batches(IMAGES, BATCH)
    options = {"num_workers": workers, "multiprocessing_context": "fork"}
    for batch in torch.utils.data.DataLoader(Rows(), batch_size=None, sampler=order, **options):
        yield jax.device_put({name: leaf.numpy() for name, leaf in batch.items()})


def _resident(images: Any) -> Iterator[Any]:
    return itertools.cycle(list(itertools.islice(_device_put(images), 4)))


def _steps_per_second(
    batches: Iterator[Any], step: Callable[[Any, Any], Any], carry: Any, seconds: float
) -> tuple[float, Any]:
    """Runs at most two steps ahead of the device. The first of the two passes warms up."""
    for _ in range(2):
        count, start, older = 0, time.perf_counter(), carry
        while time.perf_counter() - start < seconds:
            oldest, older, carry = older, carry, step(carry, next(batches))
            oldest.block_until_ready()
            count += 1
        carry.block_until_ready()
        rate = count / (time.perf_counter() - start)
    return rate, carry


def _route(batches: Any) -> Figures:
    return (
        {"DMA": batches.stats()["route"] == "dma", "threads": batches.stats()["threads"]}
        if isinstance(batches, jf.Infeed)
        else {}
    )


def _transfer(feed: Feed) -> Callable[[pathlib.Path, float], Figures]:
    def measure(_: pathlib.Path, seconds: float) -> Figures:
        import jax

        images = _images()
        truth = jax.device_put(images.copy())

        @jax.jit
        def check(wrong: Any, batch: Any, truth: Any) -> Any:
            return wrong | (batch["image"] != truth[batch["row"]]).any()

        batches = feed(images)
        rate, wrong = _steps_per_second(
            batches, lambda wrong, batch: check(wrong, batch, truth), jax.device_put(False), seconds
        )
        if wrong:
            raise RuntimeError("A batch reached the device with wrong bytes.")
        return {"rate": rate * images[:BATCH].nbytes / 1e9, **_route(batches)}

    return measure


def _step(feed: Feed) -> Callable[[pathlib.Path, float], Figures]:
    def measure(folder: pathlib.Path, seconds: float) -> Figures:
        import jax

        step, carry = _busy_step(int((folder / "step_rounds").read_text()))
        batches = feed(_images())
        rate, _ = _steps_per_second(batches, step, jax.device_put(carry), seconds)
        return {"rate": rate, "step ms": 1e3 / rate, **_route(batches)}

    return measure


def _small_leaves(use_infeed: bool) -> Callable[[pathlib.Path, float], Figures]:
    def measure(_: pathlib.Path, seconds: float) -> Figures:
        import jax

        rows = np.random.default_rng(0).integers(1 << 30, size=(6, 4096, 256), dtype=np.int32)
        plan = jf.from_arrays(tuple(rows)).shuffle(0).repeat().batch(64)
        ready = itertools.cycle(list(plan.take(64)))  # device_put is spared the gathering
        batches = jf.Infeed(plan, jax.devices()[0]) if use_infeed else map(jax.device_put, ready)
        taken = 0
        for span in (max(seconds, 1.5), seconds):
            count, start = 0, time.perf_counter()
            while time.perf_counter() - start < span:
                batch, count = next(batches), count + 1
            jax.block_until_ready(batch)
            rate, taken = count / (time.perf_counter() - start), taken + count
        if not np.array_equal(batch, plan[taken - 1 if use_infeed else (taken - 1) % 64]):
            raise RuntimeError("A batch reached the device with wrong bytes.")
        return {"rate": rate, **_route(batches)}

    return measure


def _busy_step(rounds: int) -> tuple[Callable[[Any, Any], Any], Any]:
    """Returns a step of `rounds` matrix products that depends on its batch, and its first input."""
    import jax
    import jax.numpy as jnp

    width = 256 if jax.default_backend() == "cpu" else 4096

    @jax.jit
    def step(x: Any, batch: Any) -> Any:
        x = x + batch["image"][:, 0, 0, 0].mean() / 1e6
        return jax.lax.fori_loop(0, rounds, lambda _, y: jnp.tanh(y @ y), x)

    return step, jnp.eye(width)


def _calibrate(folder: pathlib.Path) -> None:
    """Finds the rounds that take `STEP_SECONDS` here, so that every cell runs the same step."""
    step, carry = _busy_step(20)
    rate, _ = _steps_per_second(_resident(_images()), step, carry, 0.5)
    (folder / "step_rounds").write_text(str(max(1, round(20 * rate * STEP_SECONDS))))


WORKLOADS = {
    "transfer": Workload(
        "shuffled 256x224x224x3 uint8 batches from RAM to the device, every byte compared there "
        "(the goal on a PCIe 5 GPU is 42 GB/s)",
        "GB/s",
        [
            Cell("jaxfeed", "defaults", "jax", _transfer(_infeed)),
            Cell("JAX", "NumPy gather, device_put", "jax", _transfer(_device_put)),
            Cell(
                "Grain",
                "NumPy order, its device_put",
                "grain",
                _transfer(functools.partial(_grain, threads=_CORES // 2)),
            ),
            Cell(
                "PyTorch",
                "NumPy order, workers",
                "torch",
                _transfer(functools.partial(_torch, workers=max(_CORES - 1, 1))),
            ),
            Cell("limit", "already on the device", "jax", _transfer(_resident)),
        ],
        [Goal(1, "Grain"), Goal(1, "PyTorch")],
    ),
    "leaves": Workload(
        "batches of 6 leaves of 64 KiB, to the device",
        "batches/s",
        [
            Cell("jaxfeed", "defaults", "jax", _small_leaves(True)),
            Cell("JAX", "device_put of ready batches", "jax", _small_leaves(False)),
        ],
        [Goal(2.5, "JAX")],
    ),
    "step": Workload(
        "the same batches under a 10 ms step (on the CPU backend they compete for its cores)",
        "steps/s",
        [
            Cell("jaxfeed", "defaults", "jax", _step(_infeed)),
            Cell("JAX", "NumPy gather, device_put", "jax", _step(_device_put)),
            Cell("limit", "already on the device", "jax", _step(_resident)),
        ],
        [Goal(1 / 1.02, "limit")],
        _calibrate,
    ),
}
