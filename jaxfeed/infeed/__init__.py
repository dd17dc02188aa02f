"""Moves host batches to devices. The modules of this package are the only ones that import JAX."""

import enum


class _Host(enum.Enum):
    HOST = enum.auto()

    def __repr__(self) -> str:
        return "jf.HOST"


HOST = _Host.HOST
"""In place of a sharding, leaves that field on the host."""
