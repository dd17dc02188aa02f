"""Real worker processes, and faults to do to them.

PYTHONPATH=. python tests/remote/fleet.py FAULTS [SEED]
"""

import contextlib
import logging
import random
import select
import signal
import socket
import subprocess
import sys
import threading

import numpy as np

import jaxfeed as jf
from tests.remote import served
from tests.support import ROOT


def local(plan):
    config = served.get_config()
    config.plan = plan
    return served.make_batches(config)


class Process:
    def __init__(self, *flags, config="tests/remote/served.py"):
        self.flags, self.address = [f"--config={config}", *flags], "127.0.0.1:0"
        self.start()

    def start(self):
        self.popen = subprocess.Popen(
            [sys.executable, "-m", "jaxfeed", "worker", f"--address={self.address}", *self.flags],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=ROOT,
        )

    def ready(self):
        self.line = self.popen.stdout.readline()
        self.address = self.line.split()[2].rstrip(",")
        return self

    def kill(self):
        self.popen.kill()
        self.popen.communicate()


@contextlib.contextmanager
def processes(*each, **options):
    """Starts a worker for each list of flags."""
    with contextlib.ExitStack() as stack:
        started = []
        for flags in each:
            started.append(Process(*flags, **options))
            stack.callback(lambda p=started[-1]: p.popen.stdout.closed or p.kill())
        yield [process.ready() for process in started]


class Proxy:
    """Carries connections to a worker, until they are cut."""

    def __init__(self, address, host="127.0.0.1", port=0):
        self._target = ("127.0.0.1", int(address.rpartition(":")[2]))
        self._server, self._open, self.carried = socket.create_server((host, port)), [], 0
        self.port = self._server.getsockname()[1]
        self.address = f"{host}:{self.port}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(
                    target=self._carry, args=self._server.accept()[:1], daemon=True
                ).start()

    def _carry(self, near):
        with contextlib.suppress(OSError), near, socket.create_connection(self._target) as far:
            self._open.append(near)
            for each in (near, far):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := (source := select.select([near, far], [], [])[0][0]).recv(1 << 16):
                (far if source is near else near).sendall(data)
                self.carried += len(data)

    def cut(self):
        while self._open:
            with contextlib.suppress(OSError):
                self._open.pop().shutdown(socket.SHUT_RDWR)

    def close(self):
        with self._server, contextlib.suppress(OSError):
            self._server.shutdown(socket.SHUT_RDWR)
        self.cut()


def same(found, expected):
    return all(np.array_equal(found[key], expected[key]) for key in expected)


def torment(plan, faults, seed):
    """Compares every batch with a local run's, while up to two of three workers are out."""
    rng, done = random.Random(seed), []
    flags = [f"--config.plan={plan}", "--config.pause=0.0005", "--threads=1"]
    with processes(*[flags] * 3) as workers, contextlib.ExitStack() as stack:
        proxies = [stack.enter_context(contextlib.closing(Proxy(w.address))) for w in workers]
        found = stack.enter_context(iter(jf.connect([proxy.address for proxy in proxies], 8)))
        expected, out = stack.enter_context(iter(local(plan))), {}
        kinds = ["kill", "stop", "restart", "cut"]
        while len(done) < faults:
            for _ in range(rng.randrange(20, 120)):
                assert same(next(found), next(expected)), done
            if out and (len(out) == 2 or rng.random() < 0.5):
                out.pop(rng.choice(list(out)))()
            number = rng.choice([n for n in range(3) if n not in out])
            worker, kind = workers[number], kinds[len(done)] if len(done) < 4 else rng.choice(kinds)
            if kind == "cut":
                proxies[number].cut()
            elif kind == "stop":
                worker.popen.send_signal(signal.SIGSTOP)
                out[number] = lambda w=worker: w.popen.send_signal(signal.SIGCONT)
            else:
                worker.kill()
                out[number] = lambda w=worker: (w.start(), w.ready())
                if kind == "restart":
                    out.pop(number)()
            done.append(kind)
        for _ in range(200):
            assert same(next(found), next(expected)), done
        assert found.get_state() == expected.get_state()
        return found.step


if __name__ == "__main__":
    logging.disable()
    faults, seed = map(int, [*sys.argv[1:], 0][:2])
    for plan in ("rows", "packed"):
        print(f"{plan}: {torment(plan, faults // 2, seed)} batches alike over {faults // 2} faults")
