"""The config that the tests give to `jaxfeed worker`."""

import os
import signal
import sys
import time

import ml_collections

import jaxfeed as jf


def get_config():
    return ml_collections.ConfigDict({"plan": "rows", "pause": 0.0, "make_batches": make_batches})


def make_batches(config, scratch=None):
    pause = config.pause

    def row(i, rng):
        time.sleep(pause)
        return {"x": rng.integers(99, size=1 + i % 50, dtype="i4")}

    def fatal(i):
        return os.kill(os.getpid(), signal.SIGKILL) if i == 500 else i

    def held(i):
        if i == 5:
            print("Holding.", flush=True)
            sys.stdin.readline()
        return i

    rows = jf.arange(1000).shuffle(0).repeat().random_map(row, 0)
    return {
        "rows": rows.padded_batch(4, 50),
        "packed": rows.filter(lambda r: r["x"][0] % 3).pack(64, window=16).batch(2),
        "fatal": jf.arange(1000).map(fatal).batch(10),
        "held": jf.arange(9).map(held),
    }[config.plan]
