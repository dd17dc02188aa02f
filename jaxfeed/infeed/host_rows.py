"""Decides how much of each batch this host supplies."""

from __future__ import annotations

import contextlib
import enum

import jax

from jaxfeed.errors import NoRowsError, SpecError
from jaxfeed.plan.node import Node


class HostRows(enum.Enum):
    """What a host's batches hold, when there are several hosts."""

    WHOLE = enum.auto()  # every row, of a live input
    COMPUTED_WHOLE = enum.auto()  # every row, of a plan; host fields are cut to the share
    SHARE = enum.auto()  # this host's rows of a plan, whose shapes are those of whole batches
    LOCAL = enum.auto()  # this host's rows of a live input, whose shapes are those of these rows

    @classmethod
    def of(cls, plan: Node | None, processes: set[int], local: bool | None) -> HostRows:
        """`plan` is `None` for another library's loader, and `processes` hold the devices."""
        if processes <= {jax.process_index()}:
            return cls.WHOLE
        if plan is None or plan.traits.is_live:
            if local is None:
                raise SpecError(
                    f"A live input cannot be split among {len(processes)} hosts. Pass local=True "
                    "if each supplies its own rows (see jf.host_shard), or local=False if each "
                    "supplies every whole batch."
                )
            return cls.LOCAL if local else cls.WHOLE
        if local:
            raise SpecError(
                "local=True is for live inputs. A plan gives each host its own rows by itself: "
                "build the same one on every host, with the global batch size, and omit local."
            )
        with contextlib.suppress(NoRowsError):
            if plan.length != 0 and plan.can_share:
                return cls.SHARE
        return cls.COMPUTED_WHOLE
