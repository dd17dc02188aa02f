"""Starts a script as several JAX processes on this machine, as if each were a host.

    python scripts/launch.py --processes=2 -- scripts/train.py --cpu_devices=2

Each gets `--coordinator`, `--processes` and `--process_id`. When one fails, the others are ended.
"""

import os
import signal
import socket
import subprocess
import sys
import time

from absl import app, flags

_PROCESSES = flags.DEFINE_integer("processes", 2, "How many to start.", lower_bound=1)
_GPUS = flags.DEFINE_integer("gpus", None, "Give each process this many GPUs.", lower_bound=1)

_GRACE_SECONDS = 3


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def start(command: list[str], address: str, number: int) -> subprocess.Popen[bytes]:
    environment = dict(os.environ)
    if each := _GPUS.value:
        own = range(number * each, (number + 1) * each)
        environment["JAX_LOCAL_DEVICE_IDS"] = ",".join(map(str, own))
    place = [
        f"--coordinator={address}",
        f"--processes={_PROCESSES.value}",
        f"--process_id={number}",
    ]
    return subprocess.Popen([sys.executable, *command, *place], env=environment)


def end(children: list[subprocess.Popen[bytes]]) -> None:
    """JAX takes SIGTERM for notice of a preemption and runs on, so this ends with SIGKILL."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    until = time.monotonic() + _GRACE_SECONDS
    for child in children:
        try:
            child.wait(max(until - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            child.kill()
            child.wait()


def main(argv: list[str]) -> int:
    if len(argv) < 2 or not os.path.isfile(argv[1]):
        raise app.UsageError(f"Name a script after --, as in: -- scripts/train.py. Got {argv[1:]}.")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    address = free_address()
    children: list[subprocess.Popen[bytes]] = []
    try:
        children.extend(start(argv[1:], address, number) for number in range(_PROCESSES.value))
        for _ in children:
            pid, status = os.wait()
            if code := os.waitstatus_to_exitcode(status):
                number = [child.pid for child in children].index(pid)
                print(f"Process {number} ended with status {code}.", file=sys.stderr)
                return code if code > 0 else 128 - code
        return 0
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    finally:
        end(children)


if __name__ == "__main__":
    app.run(main)
