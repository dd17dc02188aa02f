"""Shards of documents whose tokens say which document they are from, and where in it."""

import collections
import itertools
import json

import numpy as np

from jaxfeed.storage.compression import zstd

PER_DOCUMENT = 100  # token `n` of document `d` is `d * PER_DOCUMENT + n`, with `n` from 1


def shard_bytes(ids, **extra):
    return zstd.compress("".join(json.dumps({"id": i, **extra}) + "\n" for i in ids).encode())


def write(folder, sizes, first=0):
    """Writes shards of consecutive ids, and returns the pattern that names them."""
    folder.mkdir(parents=True, exist_ok=True)
    edges = np.cumsum([first, *sizes]).tolist()
    for number, (start, stop) in enumerate(itertools.pairwise(edges)):
        (folder / f"{number:05d}.jsonl.zst").write_bytes(shard_bytes(range(start, stop)))
    return f"{folder}/*.jsonl.zst"


def tokens_of(document):
    return np.arange(1, 2 + document * 7 % 23, dtype="i4") + document * PER_DOCUMENT


def tokenise(row):
    return {"tokens": tokens_of(int(row["id"]))}


def documents(batches):
    """Returns how often each document has come, and checks that each came whole."""
    tokens = collections.Counter(t for batch in batches for t in np.ravel(batch["tokens"]) if t)
    found = {token // PER_DOCUMENT: count for token, count in tokens.items()}
    assert tokens == {t: count for n, count in found.items() for t in tokens_of(n).tolist()}
    return found


def ids(batches):
    """Returns the ids of the real rows."""
    kept = (np.asarray(b["id"])[np.asarray(b.get("valid", True))].ravel() for b in batches)
    return [i for each in kept for i in each.tolist()]
