"""A config whose pipeline has a chosen bottleneck, between stages that are harmless."""

import io
import time

import ml_collections
import numpy as np

import jaxfeed as jf


class SlowDisk:
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        time.sleep(0.004)
        return np.full(8, index)


def tokenize(row):
    return row + sum(n * n % 7 for n in range(4000))


def tidy(row):
    return row


def photos():
    from PIL import Image

    pixels = np.random.default_rng(0).integers(256, size=(700, 700, 3), dtype="u1")
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=90)
    return jf.from_arrays([file.getvalue()] * 8).repeat()


def remote(pauses):
    def served(pause):
        def load(row):
            time.sleep(pause)
            return row

        return jf.arange(10**6).map(load).batch(4)

    workers = [jf.Worker(served(pause), executor=jf.Threads(1)) for pause in pauses]
    KEPT.extend(workers)
    print("last:", workers[-1].address)
    return jf.connect([worker.address for worker in workers])


KEPT = []
PLANS = {
    "storage": lambda: jf.from_source(SlowDisk()).shuffle(0).map(tidy).batch(4),
    "gil": lambda: jf.arange(10**9).map(tokenize).map(tidy).batch(16),
    "decode": lambda: photos().map(jf.image.decode).map(tidy).batch(2),
    "one worker": lambda: remote([0.001, 0.001, 0.01]),
    "all workers": lambda: remote([0.002]),
    "generator": lambda: jf.from_generator(lambda: map(tokenize, range(10**9))).batch(4),
    "empty": lambda: jf.arange(0).batch(4),
    "short": lambda: jf.mix([jf.arange(6), jf.arange(100)[50:56]], [1, 1]).batch(4),
}


def get_config():
    return ml_collections.ConfigDict({"plan": "", "make_batches": lambda c, _: PLANS[c.plan]()})
