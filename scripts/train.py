"""Trains a small model through jaxfeed.

python scripts/train.py --config=configs/text.py --config.batch_size=64 --config.data=book.txt
"""

import contextlib
import functools
import hashlib
import itertools
import math
import os
import pathlib
import signal
import sys
import tempfile
import time
from typing import Any

import checkpoints
import jax
import numpy as np
import optax
from absl import app, flags, logging
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from ml_collections import config_flags

import jaxfeed as jf

_DEFAULT_CONFIG = pathlib.Path(__file__).resolve().parent.parent / "configs" / "text.py"
sys.path.append(str(_DEFAULT_CONFIG.parent))  # for what the configs share
_CONFIG = config_flags.DEFINE_config_file("config", str(_DEFAULT_CONFIG), "The config file.")
_CPU_DEVICES = flags.DEFINE_integer(
    "cpu_devices", None, "Train on this many simulated CPU devices.", lower_bound=1
)
_LOG_EVERY = flags.DEFINE_integer("log_every", 25, "Steps between reports.", lower_bound=1)
_LOG_BATCHES = flags.DEFINE_bool("log_batches", False, "Print a checksum of each global batch.")
_CHECKPOINT_DIR = flags.DEFINE_string("checkpoint_dir", None, "Save here, and resume from here.")
_CHECKPOINT_EVERY = flags.DEFINE_integer("checkpoint_every", 50, "Steps between saves.", 1)
_ALLOW = flags.DEFINE_list(
    "allow", [], "Resume although the recipe differs in these: sources,weights,batch_size,..."
)
_WORKERS = flags.DEFINE_list("workers", None, "Take the batches from these HOST:PORTs.")
_AUTHORITY = flags.DEFINE_string("tls_authority", None, "Signs the workers' certificates.")
_DISTRIBUTED = flags.DEFINE_bool("distributed", False, "Join the Slurm job or the TPU pod.")
_COORDINATOR = flags.DEFINE_string("coordinator", None, "Elsewhere: process 0's HOST:PORT.")
_PROCESSES = flags.DEFINE_integer("processes", None, "With --coordinator: how many there are.", 1)
_PROCESS_ID = flags.DEFINE_integer("process_id", None, "With --coordinator: which this is.", 0)


def say(line: str) -> None:
    if jax.process_index() == 0:
        print(line, flush=True)


def checksum(batch: Any) -> str:
    leaves = jax.tree.leaves(multihost_utils.process_allgather(batch, tiled=True))
    return hashlib.sha256(b"".join(leaf.tobytes() for leaf in leaves)).hexdigest()[:16]


def train(config: Any, batches: jf.Batches) -> None:
    mesh = Mesh(np.array(jax.devices()), ("data",))
    replicated = NamedSharding(mesh, PartitionSpec())
    schedule = optax.warmup_cosine_decay_schedule(
        0.0, config.learning_rate, config.steps // 10, config.steps, config.learning_rate / 10
    )
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule))

    @functools.partial(jax.jit, out_shardings=replicated)
    def init() -> Any:
        params = config.init(jax.random.key(config.seed), **config.model)
        return params, optimizer.init(params)

    @functools.partial(jax.jit, donate_argnums=0, out_shardings=replicated)
    def train_step(state: Any, batch: Any) -> Any:
        params, moments = state
        (loss, count), grads = jax.value_and_grad(config.loss, has_aux=True)(params, batch)
        updates, moments = optimizer.update(grads, moments, params)
        return (optax.apply_updates(params, updates), moments), (loss, count)

    with contextlib.ExitStack() as stack:
        by_rows = NamedSharding(mesh, PartitionSpec("data"))
        feed = stack.enter_context(jf.Infeed(batches, by_rows, on_device=config.get("on_device")))
        state, saver = init(), None
        if _CHECKPOINT_DIR.value:
            saver = checkpoints.Saver(_CHECKPOINT_DIR.value, _CHECKPOINT_EVERY.value, feed)
            state = stack.enter_context(contextlib.closing(saver)).restore(state, _ALLOW.value)
        if feed.step >= config.steps:
            return say(f"The checkpoint is at step {feed.step}. To go on, raise --config.steps.")
        if feed.step:
            say(f"Resuming after step {feed.step}.")
        shapes = [jax.tree.leaves(spec)[0].shape for spec in feed.specs]
        say(f"Compiling for {shapes} on {mesh.size} {jax.default_backend()} device(s).")
        for spec in feed.specs:
            train_step.lower(state, spec).compile()

        progress = Progress(feed.step, config.steps, config.unit)
        running = None
        for batch in itertools.islice(feed, config.steps - feed.step):
            if _LOG_BATCHES.value:
                say(f"batch {feed.step} {checksum(batch)}")
            state, latest = train_step(state, batch)
            if saver is not None and saver.is_due(last := feed.step == config.steps):
                check_loss(float(latest[0]), feed.step)  # or it would replace a sound checkpoint
                saver.save(state, last)
            # Staying one step ahead keeps the device busy, and makes the time that the loop waits
            # for input a true measure.
            if running is not None:
                progress.add(running, feed)
            running = latest
            progress.note_sources(feed)
        assert running is not None
        progress.add(running, feed)


def check_loss(loss: float, step: int) -> None:
    if not math.isfinite(loss):
        raise FloatingPointError(
            f"The loss at step {step} is {loss}. Check that the data's ids fit the model's "
            "vocabulary, or lower the learning rate."
        )


class Progress:
    """Prints a line every few steps, and a summary after the last."""

    def __init__(self, start: int, steps: int, unit: str) -> None:
        self._unit = unit
        self._steps, self._step, self._count = steps, start, 0
        self._start, self._first_loss = start, 0.0
        self._sources: dict[str, Any] = {}
        self._losses: list[float] = []
        self._began = time.perf_counter()

    def note_sources(self, feed: jf.Infeed) -> None:
        """Keeps the counts of the step that is running, which `add` prints a step later."""
        if self._is_printed(feed.step):
            self._sources = feed.stats().get("sources", {})

    def _is_printed(self, step: int) -> bool:
        return step in (self._start + 1, self._steps) or step % _LOG_EVERY.value == 0

    def add(self, result: tuple[jax.Array, jax.Array], feed: jf.Infeed) -> None:
        loss, count = result
        self._step += 1
        self._count += int(count)
        self._losses.append(float(loss))
        check_loss(self._losses[-1], self._step)
        self._first_loss = self._first_loss or self._losses[0]
        if not self._is_printed(self._step):
            return
        seconds, mean = time.perf_counter() - self._began, float(np.mean(self._losses))
        self._losses.clear()
        rates = (
            f"{self._count / seconds:,.0f} {self._unit}/s  "
            f"input wait {feed.stats()['wait_seconds'] / seconds:.2%}"
        )
        say(f"step {self._step:>5}/{self._steps}  loss {mean:.3f}  {rates}")
        if sources := self._sources:
            say(f"  sources: {', '.join(itertools.starmap(_taken, sources.items()))}")
        if self._step == self._steps:
            say(f"Done in {seconds:.1f} s: loss {self._first_loss:.3f} -> {mean:.3f}  {rates}")


def _taken(name: str, source: dict[str, Any]) -> str:
    epochs = "" if source["epochs"] is None else f" ({source['epochs']:.3g} epochs)"
    return f"{name} {source['rows']:,} rows{epochs}"


def make_batches(config: Any, scratch: pathlib.Path) -> Any:
    if not _WORKERS.value:
        return config.make_batches(config, scratch)
    credentials = jf.Credentials(token=os.environ.get("JAXFEED_TOKEN"), authority=_AUTHORITY.value)
    return jf.connect(_WORKERS.value, credentials=credentials)


def main(argv: list[str]) -> None:
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected argument {argv[1]!r}. For data, use --config.data=PATH.")
    if not flags.FLAGS["verbosity"].present:
        logging.set_verbosity(logging.WARNING)  # Orbax logs each step of each save
    config = _CONFIG.value
    for name in ("steps", "batch_size", "length"):
        if config[name] < 1:
            raise app.UsageError(f"--config.{name} is {config[name]}, but must be at least 1.")
    if _ALLOW.value and not _CHECKPOINT_DIR.value:
        raise app.UsageError("--allow is for resuming, so it needs --checkpoint_dir.")
    if _CPU_DEVICES.value:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", _CPU_DEVICES.value)
    if _DISTRIBUTED.value or _COORDINATOR.value:
        address = _COORDINATOR.value  # given as the bind address too, or JAX listens on every one
        jax.distributed.initialize(
            address, _PROCESSES.value, _PROCESS_ID.value, coordinator_bind_address=address
        )
    else:  # on several hosts, JAX takes SIGTERM for notice of a preemption
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(prefix="jaxfeed-") as scratch:
        try:
            train(config, make_batches(config, pathlib.Path(scratch)))
        except (jf.Error, OSError, FloatingPointError) as error:
            print(f"Error: {error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        else:
            return
    if jax.distributed.is_initialized():
        os._exit(1)  # a plain exit would wait for the other hosts, which wait for this one
    sys.exit(1)


if __name__ == "__main__":
    app.run(main)
