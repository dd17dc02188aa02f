"""Feeds mutated files and records to the compiled parsers, with Numba's bounds checks on.

PYTHONPATH=. python tests/formats/fuzz.py ROUNDS [SEED]
"""

import collections
import contextlib
import logging
import os
import pathlib
import random
import sys
import tempfile

import numpy as np
from google.protobuf.message import DecodeError

import jaxfeed as jf
from jaxfeed.plan.request import Request
from jaxfeed.readers.examples.examples import Parser
from jaxfeed.readers.framing import BadRecordError
from tests.formats.writing import RECORDS, example, framed, saved

FEATURES = {"i": jf.Spec((None,), "i8"), "f": jf.Spec((None,), "f4"), "b": jf.Spec((None,), bytes)}
SEQUENCES = {"s": jf.Spec((None, None), "i8"), "t": jf.Spec((None,), bytes)}


def record(rng):
    def integers():
        return [
            rng.randrange(-(2**63), 2**63) >> rng.randrange(64) for _ in range(rng.randrange(5))
        ]

    features = {"i": integers(), "f": [rng.random()] * rng.randrange(4), "b": [rng.randbytes(3)]}
    sequences = {"s": [integers() for _ in range(rng.randrange(3))], "t": [[b"x"]]}
    return example(features, sequences, packed=rng.random() < 0.5)


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data) + 1)
        new = rng.choice([b"", b"\0", b"\x80", b"\xff" * 9 + b"\1", b"\xff" * 11, rng.randbytes(1)])
        data[at : at + rng.choice([0, 1, 1, 1, len(new), 1000])] = new
    return bytes(data)


def parse(parser, data):
    """The record fills its array, so that any step past it is out of bounds."""
    array = np.frombuffer(bytearray(data), np.uint8)
    found = parser.parse(array, np.array([[0, len(data)]]), Request.of([0]))
    with contextlib.suppress(DecodeError):
        entries = RECORDS[True].FromString(data).features.entry
        expected = {entry.key: list(entry.value.ints.value) for entry in entries}
        assert parser.schema.structure.build(found)["i"][0].tolist() == expected.get(b"i", []), data


def main(folder, rounds, seed=0):
    rng, outcomes = random.Random(seed), collections.Counter()
    parser = Parser(FEATURES, SEQUENCES, {"s": 0})
    for number in range(rounds):
        try:
            parse(parser, mutated(record(rng), rng))
            outcomes["parsed"] += 1
        except BadRecordError:
            outcomes["refused"] += 1
        if number % 50 == 0:
            records = [record(rng) for _ in range(8)]
            path = saved(folder / str(number), mutated(framed(records), rng))
            with contextlib.suppress(jf.DataError):
                assert set(jf.read_tfrecord(path, on_error="skip")) <= set(records)
                outcomes["files"] += 1
    assert len(outcomes) == 3
    print(dict(outcomes))


if __name__ == "__main__":
    logging.disable()
    with tempfile.TemporaryDirectory() as scratch:
        # Numba's cache does not tell checked code from unchecked.
        os.environ |= {
            "NUMBA_BOUNDSCHECK": "1",
            "NUMBA_CACHE_DIR": scratch,
            "JAXFEED_CACHE": scratch,
        }
        assert "numba" not in sys.modules
        main(pathlib.Path(scratch), *map(int, sys.argv[1:]))
