"""`mix`: parts interleaved in exact proportions. `algorithms/mixing.py` decides the turns."""

import collections
import math
from collections.abc import Callable
from typing import Any, cast

from jaxfeed.algorithms import mixing
from jaxfeed.errors import SpecError
from jaxfeed.lazy import lazy
from jaxfeed.ops.mix_changes import MixChanges
from jaxfeed.ops.mix_cursors import BulkCursor, MixCursor
from jaxfeed.plan import sampling
from jaxfeed.plan.contracts.operation import Fingerprint
from jaxfeed.plan.node import ItemShapes, Node
from jaxfeed.plan.streams.cursor import Cursor, Traversal
from jaxfeed.plan.streams.window_node import WindowRows
from jaxfeed.plan.traits import Traits
from jaxfeed.rows.indices import ENDLESS
from jaxfeed.rows.spec import Array

# A stream of more parts leaves rows unread until they are needed, so that no part holds a window.
_MOST_PARTS_READ_AHEAD = 16
_BULK_ROWS_PER_PART, _BULK_BYTES, _BYTES_OF_TEXT = 64, 1 << 25, 2048


class Mix(MixChanges):
    """Takes each row from the part whose turn it is."""

    name = "mix"

    @lazy
    def own_traits(self) -> Traits:
        parts = [part.traits for part in self.parts]
        is_named = self.names is not None or any(part.has_named_mix for part in parts)
        may_end = not self.random_access and any(part.length != ENDLESS for part in self.parts)
        inherited = max(part.random_stages for part in parts)
        return Traits(
            random_stages=max(self.earlier_random_stages - inherited, 0),
            has_mix=True,
            mixes_batches=bool(parts[0].batch_axes),
            has_named_mix=is_named,
            has_named_stream_that_ends=is_named and may_end,
            has_schedule=len(self.schedule.phases) > 1,
            has_python_rows=self._has_python_rows,
        )

    def item_shapes(self, start: int, stop: int) -> list[ItemShapes]:
        if not self.traits.batch_axes:
            return super().item_shapes(start, stop)
        parts = (part for part in self.parts if part.length != 0)
        return list(dict.fromkeys(own for part in parts for own in part.item_shapes(0, ENDLESS)))

    @property
    def can_share(self) -> bool:
        """The turns depend on where parts end, which a host cannot tell from its own lanes."""
        parts = (part for part in self.parts if part.length != 0)
        return all(part.can_share for part in parts) and not self.traits.ends_by_lane

    def for_lanes(self, lanes: int) -> Node:
        self.refuse_leftovers(in_lanes=lanes > 1)
        return (
            super()
            .for_lanes(lanes)
            .with_options(schedule=self.schedule.for_lanes(lanes), is_stream=True)
        )

    def in_order(self, change: Callable[[Node], Node]) -> Node:
        node = cast(Mix, super().in_order(change))
        is_dataset = all(part.random_access for part in self.parts) and not node.is_stream
        return node.with_options(is_stream=True) if is_dataset else node

    @property
    def leaves_rows_unread(self) -> bool:
        """Whether its cursor hands out references to rows, if the consumer `takes_references`."""
        return (
            self.is_stream or len(self.parts) > _MOST_PARTS_READ_AHEAD
        ) and not self.traits.is_live

    @lazy
    def random_access(self) -> bool:
        return not self.is_stream and all(part.random_access for part in self.parts)

    @lazy
    def _timeline(self) -> mixing.Timeline:
        return mixing.Timeline(self.schedule, [part.length for part in self.parts])

    @lazy
    def cycle(self) -> int:
        return self.schedule.cycle([part.cycle for part in self.parts])

    def locate(self, index: Array) -> tuple[Array, Array]:
        return self._timeline.locate(index)

    @lazy
    def length(self) -> Any:
        lengths = [part.length for part in self.parts]
        if None not in lengths:
            return (
                self._timeline.length
                if not self.is_stream or self._timeline.length == ENDLESS
                else None
            )
        last = zip(lengths, self.schedule.phases[-1][1], strict=True)
        goes_on = self.schedule.on_exhausted == "continue"
        return ENDLESS if goes_on and any(n == ENDLESS and quota for n, quota in last) else None

    def fingerprint(self, rows_read: int) -> Fingerprint:
        ending, phases = self.schedule.on_exhausted, self.schedule.begun(rows_read)
        structure = ending if self.names is None else [ending, self.names]
        return Fingerprint(structure=structure, seeds=self.schedule.seed, weights=phases)

    def left_out(self) -> collections.Counter[str]:
        if not self.random_access:  # the cursor counts them when the mix ends
            return super().left_out()
        used = zip(self.parts, self._timeline.counts(self.length), strict=True)
        unused = sum(part.length - n for part, n in used if ENDLESS not in (part.length, n))
        return super().left_out() + collections.Counter(unmixed_rows=unused)

    def refuse_leftovers(self, in_lanes: bool) -> None:
        """Raises if the mix may end while a finite part still has rows that its weights ask for."""
        if self.may_leave_rows:
            return
        lengths, phases = [part.length for part in self.parts], self.schedule.phases
        finite = [n for n, length in enumerate(lengths) if length != ENDLESS]
        finite = [n for n in finite if any(quotas[n] for _, quotas in phases)]
        if None not in lengths and not in_lanes:  # a lane's parts need not be in proportion
            used, (start, quotas) = self._timeline.counts(self._timeline.length), phases[-1]
            left = [n for n in finite if used[n] < lengths[n] and (quotas[n] or sum(used) < start)]
            loss = f"would leave out {sum(lengths[n] - used[n] for n in left):,} row(s) of"
        else:
            left, loss = finite if len(finite) > 1 else [], "may leave out rows of"
        if named := [self.names[n] if self.names else n for n in left[:8]]:
            raise SpecError(
                f"mix {loss} the part(s) {named}, by ending with the first part that ends. Pass "
                'on_exhausted="continue" to get every row, or "stop" to keep the proportions; or '
                "repeat() each part."
            )

    def parent_rows_read(self, rows_read: int) -> list[int]:
        return self._timeline.counts(rows_read)

    def open(self, traversal: Traversal, position: Any) -> Cursor:
        is_plain = traversal.sampling or traversal.is_exact or traversal.lane or not self._bulk_rows
        if is_plain:
            return MixCursor(self, traversal, position)
        return BulkCursor(self, traversal, position, self._bulk_rows)

    @lazy
    def _bulk_rows(self) -> int:
        """How many rows to take from the parts at once, or 0. Saved positions depend on it."""
        are_endless = all(part.length == ENDLESS for part in self.parts)
        are_stored_rows = not (self.traits.is_live or self.traits.batch_axes)
        if len(self.parts) <= _MOST_PARTS_READ_AHEAD or not (are_endless and are_stored_rows):
            return 0
        row_bytes = 1
        try:
            specs = [field.spec for field in self.schema.fields]
            shapes = [spec.shape for spec in specs]
            if not all(spec.is_fixed for spec in specs):
                shapes = sampling.first_shapes(WindowRows(self.parts[0])) or shapes
        except Exception:  # it is raised when its row is due
            return 0
        for spec, shape in zip(specs, shapes, strict=True):
            entry_bytes = _BYTES_OF_TEXT if spec.is_text else spec.storage.itemsize
            row_bytes += entry_bytes * math.prod(size or 1 for size in shape or ())
        return max(min(_BULK_ROWS_PER_PART * len(self.parts), _BULK_BYTES // row_bytes), 1)
