"""Sends Ctrl-C to processes at random moments. As a script, it is one of those processes."""

import itertools
import os
import pathlib
import random
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import jaxfeed as jf
from soaking import plans

# Python discards an exception that is raised in a collector's callback.
_JAX_HOOK = "<function _xla_gc_callback"


def _drain(*feeds: Any) -> None:
    for _ in zip(*feeds, strict=False):
        pass


def _stuck(row: Any) -> Any:
    time.sleep(600 * (row > 20))
    return row


def _stuck_batches() -> jf.Batches:
    return jf.arange(999).map(_stuck).batch(8)


def _remote(batches: jf.Batches) -> None:
    with jf.Worker(batches) as worker:
        _drain(jf.connect(worker.address))


def _index(folder: pathlib.Path) -> None:
    for number in itertools.count():
        os.environ["JAXFEED_CACHE"] = str(folder / f"indexes-{os.getpid()}-{number}")
        jf.read_jsonl(folder / "*.gz")


SCENES: dict[str, Callable[[pathlib.Path], object]] = {
    "infeed": lambda f: _drain(jf.Infeed(plans.tokens(f, 0))),
    "stream": lambda f: _drain(jf.Infeed(plans.packed(f, 0))),
    "processes": lambda f: _drain(jf.Infeed(plans.bucketed(f, 0), executor=jf.Processes(2))),
    "remote": lambda f: _remote(plans.packed(f, 0)),
    "index": _index,
    "cache": lambda f: jf.arange(10**12).map(int).cache(f / "endless"),
    "empty queue": lambda f: _drain(jf.Infeed(jf.PaddingQueue(8, jf.Spec((), int)).batches(8))),
    "stuck feeds": lambda f: _drain(*(jf.Infeed(_stuck_batches()) for _ in range(3))),
    "stuck process": lambda f: _drain(_stuck_batches().iterate(jf.Processes(1))),
    "stuck worker": lambda f: _remote(jf.arange(999).map(_stuck).batch(1)),
}


def measure(folder: pathlib.Path, count: int, rng: random.Random) -> list[float]:
    """Returns the seconds from each signal to its process's end."""
    found = []
    scripts = pathlib.Path(__file__).parent.parent
    for scene in itertools.islice(itertools.cycle(SCENES), count):
        command = [sys.executable, "-m", "soaking.interrupts", scene, str(folder)]
        pipes: Any = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(command, cwd=scripts, **pipes) as popen:
            try:
                assert popen.stdout is not None and popen.stdout.readline()
                time.sleep(rng.uniform(0, 3))
                seconds, said = _interrupted(popen)
            finally:
                popen.kill()
        if _JAX_HOOK in said:
            print(f"{scene}: JAX's garbage-collection hook swallowed the first Ctrl-C.")
            continue
        if "KeyboardInterrupt" not in said or seconds > 2:
            print(f"{scene}: ended after {seconds:.2f} s, saying:\n{said}")
        found.append(seconds)
    return found


def _interrupted(popen: subprocess.Popen[bytes]) -> tuple[float, str]:
    sent = time.monotonic()
    popen.send_signal(signal.SIGINT)
    try:
        said = popen.communicate(timeout=5)[1]
    except subprocess.TimeoutExpired:
        popen.send_signal(signal.SIGINT)
        said = popen.communicate(timeout=30)[1]
    return time.monotonic() - sent, said.decode()


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    print("Ready.", flush=True)
    SCENES[sys.argv[1]](pathlib.Path(sys.argv[2]))
