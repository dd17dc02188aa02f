"""Runs mixed work with faults, saves and restores, and checks every batch against a reference.

    python scripts/soak.py --minutes=20

It fails if a batch differs, if a change of recipe loses or repeats a token, if memory, threads,
open files or mappings grow, or if Ctrl-C takes over 2 s to end a process. It needs Linux, and the
`dev` extra.
"""

import collections
import contextlib
import functools
import gc
import json
import logging
import os
import pathlib
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import psutil
from absl import app, flags
from soaking import interrupts, plans, recipes

import jaxfeed as jf

_MINUTES = flags.DEFINE_float("minutes", 20, "How long to run the mixed work.", 0)
_CYCLES = flags.DEFINE_integer("cycles", 1000, "Infeeds to open and close afterwards.", 0)
_INTERRUPTS = flags.DEFINE_integer("interrupts", 60, "Processes to end by Ctrl-C.", 0)
_SEED = flags.DEFINE_integer("seed", 0, "Chooses the faults.")

_MOST_GROWTH = {"MB": 30, "threads": 1, "files": 2, "mappings": 100}


class Fleet:
    """Two workers in processes of their own, which serve the packed plan."""

    def __init__(self, folder: pathlib.Path) -> None:
        self._folder, self._popens = folder, dict[int, subprocess.Popen[str]]()
        self.addresses = ["127.0.0.1:0"] * 2
        for number in range(2):
            self.restart(number)

    def restart(self, number: int) -> None:
        self._end(number)
        command = [sys.executable, plans.__file__, str(self._folder), self.addresses[number]]
        self._popens[number] = popen = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        assert popen.stdout is not None
        self.addresses[number] = popen.stdout.readline().strip()

    def _end(self, number: int) -> None:
        if popen := self._popens.pop(number, None):
            popen.kill()
            popen.communicate()

    def close(self) -> None:
        for number in range(2):
            self._end(number)


class Trial:
    """One plan's feed, beside an iterator that computes the same on one thread, undisturbed."""

    def __init__(self, plan: jf.Batches, faulty: Callable[[], jf.Batches]) -> None:
        self._reference, self._faulty = plan.iterate(jf.Threads(0)), faulty
        self.feed: Any = None

    def reopen(self, rng: random.Random, may_use_processes: bool) -> None:
        state = json.dumps((self.feed or self._reference).get_state())
        self.close_feed()
        self.feed = _start(rng, self._faulty(), may_use_processes)
        self.feed.set_state(json.loads(state))

    def compare(self, count: int, tally: collections.Counter[str]) -> None:
        for _ in range(count):
            found, expected = self._retried(self.feed.__next__, tally), next(self._reference)
            if any(not np.array_equal(found[name], expected[name]) for name in expected):
                sys.exit(f"Step {self.feed.step} differs from the reference.")
        if _place(self.feed) != _place(self._reference):
            sys.exit(f"The state at step {self.feed.step} differs from the reference's.")
        tally["batches"] += count

    def _retried(self, call: Callable[[], Any], tally: collections.Counter[str]) -> Any:
        while True:
            try:
                return call()
            except plans.PassingError:
                tally["read errors"] += 1
                self.feed.set_state(self.feed.get_state())

    def skip(self, count: int, tally: collections.Counter[str]) -> None:
        self._retried(lambda: self.feed.skip(count), tally)
        self._reference.skip(count)

    def close_feed(self) -> None:
        if self.feed is not None:
            self.feed.close()
        self.feed = None


def _start(rng: random.Random, plan: jf.Batches, may_use_processes: bool = True) -> Any:
    choices: list[Any] = [None, None, jf.Threads(0), jf.Threads(3)]
    executor = rng.choice(choices + [jf.Processes(2)] * may_use_processes)
    return jf.Infeed(plan, executor=executor) if rng.random() < 0.6 else plan.iterate(executor)


def _place(iterator: Any) -> Any:
    """Returns the state, but for how far ahead a mix has been read, which an error cuts short."""
    state = iterator.get_state()
    return state["step"], state["digests"], json.loads(state.get("position", "[0]"))[0]


def _kill_a_worker_process(rng: random.Random) -> bool:
    for child in rng.sample(children := psutil.Process().children(), len(children)):
        with contextlib.suppress(psutil.Error):
            if "jaxfeed.plan.processes.child" in child.cmdline():
                child.send_signal(signal.SIGKILL)
                return True
    return False


def _usage() -> dict[str, float]:
    gc.collect()
    own, status = psutil.Process(), pathlib.Path("/proc/self/status").read_text()
    kilobytes = (int(status.split(kind)[1].split()[0]) for kind in ("RssAnon:", "RssShmem:"))
    return {
        "MB": sum(kilobytes) / 1e3,
        "threads": own.num_threads(),
        "files": own.num_fds(),
        "mappings": len(pathlib.Path("/proc/self/maps").read_text().splitlines()),
    }


def _mixed_work(
    folder: pathlib.Path, fleet: Fleet, tally: collections.Counter[str]
) -> Iterator[dict[str, float]]:
    """Yields the usage after each round. One feed stays open throughout."""
    rng = random.Random(_SEED.value)
    trials = {
        name: Trial(make(folder, 0), functools.partial(make, folder, 1e-5))
        for name, make in plans.ALL.items()
    }
    trials["remote"] = Trial(plans.packed(folder, 0), lambda: jf.connect(fleet.addresses))
    lasting = Trial(plans.packed(folder, 0), lambda: plans.packed(folder, 0))
    lasting.feed = jf.Infeed(plans.packed(folder, 0))
    while True:
        for name, trial in trials.items():
            for _ in range(3):
                trial.reopen(rng, name != "remote")
                trial.compare(rng.randrange(1, 150), tally)
                tally["restores"] += 1
                tally["killed processes"] += _kill_a_worker_process(rng)
                if name == "remote" and rng.random() < 0.3:
                    fleet.restart(rng.randrange(2))
                    tally["killed remote workers"] += 1
                trial.compare(rng.randrange(1, 150), tally)
                if rng.random() < 0.3:
                    trial.skip(rng.randrange(50), tally)
                    tally["skips"] += 1
            trial.close_feed()
        recipes.run(
            folder,
            rng,
            tally,
            functools.partial(_start, rng),
            lambda: tally.update({"killed processes": int(_kill_a_worker_process(rng))}),
        )
        lasting.compare(1000, tally)
        yield _usage()


def _report(what: str, before: list[dict[str, float]], after: list[dict[str, float]]) -> bool:
    """Prints the medians of two lists of usage, and returns whether they are flat."""
    pairs = {
        k: [statistics.median(u[k] for u in some) for some in (before, after)] for k in _MOST_GROWTH
    }
    print(
        f"{what}: " + ", ".join(f"{a:.0f} to {b:.0f} {k}" for k, (a, b) in pairs.items()),
        flush=True,
    )
    return all(b - a <= _MOST_GROWTH[name] for name, (a, b) in pairs.items())


def _cycle(folder: pathlib.Path, count: int) -> dict[str, float]:
    made = [make(folder, 0) for make in plans.ALL.values()]
    for number in range(count):
        feed = jf.Infeed(
            made[number % len(made)], executor=jf.Processes(1) if number % 50 == 49 else None
        )
        next(feed)
        if number % 2:
            feed.close()
        del feed
    return _usage()


def main(argv: list[str]) -> None:
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected argument {argv[1]!r}.")
    logging.getLogger("jaxfeed").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory(prefix="jaxfeed-") as scratch:
        folder, tally = pathlib.Path(scratch), collections.Counter[str]()
        os.environ["JAXFEED_CACHE"] = str(folder / "indexes")
        plans.write(folder)
        recipes.write(folder)
        samples, until = [], time.monotonic() + 60 * _MINUTES.value
        with contextlib.closing(Fleet(folder)) as fleet:
            for usage in _mixed_work(folder, fleet, tally):
                samples.append(usage)
                logging.info("%s", usage)
                if time.monotonic() > until:
                    break
        print(", ".join(f"{count:,} {what}" for what, count in tally.items()))
        quarter = len(samples) // 4
        is_sound = _report(
            "From the second quarter to the last",
            samples[quarter : 2 * quarter + 1],
            samples[-quarter - 1 :],
        )
        before = _cycle(folder, min(_CYCLES.value, 50))
        is_sound &= _report(
            f"Over {_CYCLES.value:,} cycles", [before], [_cycle(folder, _CYCLES.value)]
        )
        if seconds := interrupts.measure(folder, _INTERRUPTS.value, random.Random(_SEED.value)):
            print(
                f"Ctrl-C, {len(seconds)} times: median {statistics.median(seconds):.2f} s, "
                f"longest {max(seconds):.2f} s"
            )
            is_sound &= max(seconds) <= 2
    sys.exit(None if is_sound else "Something grew, or was slow to end.")


if __name__ == "__main__":
    app.run(main)
