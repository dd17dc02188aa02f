"""A cheap fingerprint of a source's values, which tells apart sources of the same size."""

from __future__ import annotations

import contextlib
import hashlib
from typing import Any

import numpy as np

from jaxfeed.plan.node import Node
from jaxfeed.plan.request import Context, Request
from jaxfeed.plan.stage import UNKNOWN
from jaxfeed.rows import columns

_BYTES_PER_LEAF = 1 << 16


def fingerprint(source: Node, rows: int) -> object:
    """Hashes the start of up to `rows` evenly spaced rows, from the first to the last.

    A row that cannot be read must not stop a checkpoint: its error arrives when it is due.
    """
    digest = hashlib.blake2b(digest_size=8)
    last, count = source.length - 1, min(rows, source.length)
    with contextlib.closing(Context()) as context:
        for number in range(count):
            request = Request.of([last * number // max(count - 1, 1)], context)
            try:
                found = source.read(request)
            except Exception:
                return UNKNOWN
            for column in found:
                digest.update(_bytes(columns.arrays(column)[0]))
    return digest.hexdigest()


def _bytes(leaf: Any) -> bytes:
    if leaf.dtype.kind == "O":
        texts = (t.encode(errors="surrogatepass") if isinstance(t, str) else t for t in leaf.flat)
        return b"\0".join(texts)[:_BYTES_PER_LEAF]
    return np.ravel(leaf)[: _BYTES_PER_LEAF // max(leaf.itemsize, 1)].tobytes()
