"""What the tests share."""

import concurrent.futures
import itertools
import json
import os
import pathlib
import shutil
import subprocess
import sys
import textwrap
import threading

import numpy as np
import pytest

import jaxfeed as jf
from jaxfeed.algorithms.share import Share
from jaxfeed.api.plan import node_of
from jaxfeed.iteration.iterator import Iterator

ROOT = pathlib.Path(__file__).parent.parent
PUBLIC = ROOT.parent / "shared" / "data"  # files by other projects' tools, where they are at hand
WAIT = 30  # seconds; only a failing test waits this long


def plain(value):
    """Returns a tree as plain Python, so that == compares it."""
    if isinstance(value, dict):
        return {key: plain(entry) for key, entry in value.items()}
    if isinstance(value, tuple):
        return tuple(map(plain, value))
    if isinstance(value, list):
        return list(map(plain, value))
    return np.asarray(value).tolist() if hasattr(value, "__array__") else value


def listed(items):
    return [plain(item) for item in items]


def as_host(batches, host, hosts, threads=0):
    """Returns the iterator over one host's rows, which the plan must be able to give."""
    node = node_of(batches)
    assert node.can_share
    shares = (Share.of(hosts, [host]),) * len(node.schema.fields)
    return Iterator(node, jf.Threads(threads), shares)


def counts(iterator):
    """Returns the statistics that depend on the data alone, and that workers tell too."""
    measured = ("wait_seconds", "threads", "stages", "lane_epochs")
    return {name: count for name, count in iterator.stats().items() if name not in measured}


def through_json(state):
    return json.loads(json.dumps(state))


def until_error(iterator):
    """Returns the items before the first error, and the error."""
    items = []
    try:
        for item in iterator:
            items.append(plain(item))
    except Exception as error:
        return items, error
    raise AssertionError("Nothing was raised.")


def described(error):
    return "\n".join([str(error), *getattr(error, "__notes__", ())])


def library_threads():
    return [thread.name for thread in threading.enumerate() if thread.name.startswith("jaxfeed")]


def in_thread(function, *args, **kwargs):
    """Starts a call on a thread of its own, and returns its future."""
    future = concurrent.futures.Future()

    def run():
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def run_python(*args, code=None):
    command = [sys.executable, *(["-c", textwrap.dedent(code)] if code else []), *map(str, args)]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.run(
        command, capture_output=True, text=True, timeout=400, cwd=ROOT, env=environment
    )


_RAY_START = """
import fcntl, socket, struct, ray

fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 0x41))  # brings loopback up
ray.init(num_cpus=2, include_dashboard=False, object_store_memory=100 << 20)
"""


def run_with_ray(code, home):
    """Ray asks cloud metadata servers where it runs, so it gets a network with loopback alone."""
    alone = ["unshare", "-rn"]
    if not shutil.which("unshare") or subprocess.run([*alone, "true"]).returncode:
        pytest.skip("no network namespaces here")
    quiet = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    command = [*alone, sys.executable, "-c", _RAY_START + code]
    environment = os.environ | quiet | {"HOME": str(home)}
    return subprocess.run(
        command, capture_output=True, text=True, cwd=ROOT, timeout=400, env=environment
    )


class Recorded:
    """A source of the rows 0 to n - 1 that notes what is read."""

    def __init__(self, n):
        self.n, self.reads = n, []
        self.changed = threading.Condition()

    def __len__(self):
        return self.n

    def __getitem__(self, index):
        with self.changed:
            self.reads.append(index)
            self.changed.notify_all()
        return index

    def wait_for_row(self, index):
        with self.changed:
            assert self.changed.wait_for(lambda: index in self.reads, WAIT)


def take(iterator, count):
    return listed(itertools.islice(iterator, count))


def resumed(plan, state, **options):
    iterator = iter(plan)
    iterator.set_state(through_json(state), **options)
    return iterator
