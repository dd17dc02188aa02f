"""Moves host batches to devices. The modules of this package are the only ones that import JAX."""

import enum


class _Host(enum.Enum):
    """The type of `HOST`. It is an enum so that a copied or unpickled `HOST` is still `HOST`."""

    HOST = enum.auto()

    def __repr__(self) -> str:
        return "jf.HOST"


HOST = _Host.HOST
"""Pass this in place of a field's sharding to keep that field on the host."""
