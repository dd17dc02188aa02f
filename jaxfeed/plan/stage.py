"""What every step of a plan has: a size, a schema, and an identity that outlives the process."""

from __future__ import annotations

import collections
import contextlib
import hashlib
import json
from collections.abc import Sequence
from typing import Any, ClassVar, TypeAlias

from jaxfeed.errors import SpecError
from jaxfeed.lazy import lazy
from jaxfeed.rows.indices import ENDLESS
from jaxfeed.rows.spec import Schema, Shape

ItemShapes: TypeAlias = tuple[Shape | None, ...]
Digests: TypeAlias = dict[str, str | None]


# Stored in iterator state: neither the names nor the facts behind them may change.
DIGESTS = {
    "structure": "the operations, their order or their options",
    "seeds": "a seed",
    "lengths": "the number of rows in a source, or a size given to an operation",
    "weights": "the weights of a mix",
    "files": "the names or sizes of the files",
    "versions": "a version= tag",
    "data": "the values in a sample of a source's rows",
}
UNKNOWN = object()  # a fact that could not be established; its digest is None


class NoRowsError(SpecError):
    """A spec would have to come from the first row, and there is none."""


class Stage:
    """One step of a plan. Subclasses are frozen dataclasses."""

    name: ClassVar[str]
    is_portable: ClassVar[bool] = False  # even on a live input, it holds nothing of that input

    @property
    def parents(self) -> Sequence[Stage]:
        return ()

    @lazy
    def label(self) -> str:
        """What statistics call the stage. Stages with one label are counted together."""
        return str(getattr(getattr(self, "function", None), "label", self.name))

    @lazy
    def length(self) -> Any:
        """The number of items, `ENDLESS`, or for a stream `None` if it is unknown."""
        return self.find_length()

    def find_length(self) -> Any:
        return self.parents[0].length

    @lazy
    def schema(self) -> Schema:
        return self.find_schema()

    def find_schema(self) -> Schema:
        return self.parents[0].schema

    def check(self) -> None:
        """Raises now whatever is wrong with the schema, which is otherwise found on first use."""
        if not self.schema_must_wait:
            with contextlib.suppress(NoRowsError):
                _ = self.schema

    def prepare_for_workers(self) -> None:
        """Works out now all that is learned from the first rows, for workers that cannot."""
        _ = self.schema

    def item_shapes(self, start: int, stop: int) -> list[ItemShapes]:
        """Returns each combination of leaf shapes that items `start` to `stop` may have."""
        return [tuple(field.spec.shape for field in self.schema.fields)]

    def facts(self, reach: int) -> dict[str, Any]:
        """Returns what decides this stage's first `reach` items, as JSON values by digest name."""
        return {}

    def cache_key(self) -> Any:
        """Returns what else tells this stage's rows apart in a cache, as a JSON value."""
        return None

    def parent_rows_read(self, reach: int) -> Sequence[int]:
        """Bounds how many items of each parent the first `reach` items depend on."""
        return [reach] * len(self.parents)

    def knows_lengths(self, column: int) -> bool:
        """Whether a request for a field's lengths is answered without reading or computing it."""
        return bool(self.parents) and all(parent.knows_lengths(column) for parent in self.parents)

    @property
    def can_share(self) -> bool:
        """Whether the items are batches of which one host's rows can be computed alone."""
        return False

    def varies(self) -> bool:
        """Whether some source gives other values when it is read again. It is slow to find out."""
        return any(parent.varies() for parent in self.parents)

    def left_out(self) -> collections.Counter[str]:
        """Counts what never reaches any item, and so cannot be counted as items are read."""
        return sum((parent.left_out() for parent in self.parents), collections.Counter())

    @lazy
    def random_stages(self) -> int:
        """The most random functions on any path from a source to here."""
        return max((parent.random_stages for parent in self.parents), default=0)

    @lazy
    def batch_axes(self) -> int:
        """0 if the items are rows, 1 if they are batches, 2 if they are stacks of batches."""
        return max((parent.batch_axes for parent in self.parents), default=0)

    @lazy
    def is_live(self) -> bool:
        """Whether some input cannot be read twice."""
        return any(parent.is_live for parent in self.parents)

    @lazy
    def runs_users_code(self) -> bool:
        return hasattr(self, "function") or any(parent.runs_users_code for parent in self.parents)

    @lazy
    def may_block(self) -> bool:
        """Whether the rows come from other threads, which may not have started yet."""
        return any(parent.may_block for parent in self.parents)

    @property
    def schema_must_wait(self) -> bool:
        """Whether learning the schema or the forms means waiting for such rows."""
        return any(parent.schema_must_wait for parent in self.parents)

    @lazy
    def cycle(self) -> int:
        """For a random-access node, about how many items it takes to come to every source row."""
        if self.length != ENDLESS:
            return int(self.length)
        return sum(parent.cycle for parent in self.parents)

    @lazy
    def has_mix(self) -> bool:
        return any(parent.has_mix for parent in self.parents)

    @lazy
    def has_schedule(self) -> bool:
        """Whether the digests depend on how far the plan has been read."""
        return any(parent.has_schedule for parent in self.parents)

    def digests(self, reach: int) -> Digests:
        """Returns the identity of the first `reach` items."""
        return self._digests(reach) if self.has_schedule else self._constant_digests

    @lazy
    def _constant_digests(self) -> Digests:
        return self._digests(ENDLESS)

    def _digests(self, reach: int) -> Digests:
        facts = self.facts(reach)
        facts["structure"] = [self.name, facts.get("structure")]
        pairs = zip(self.parents, self.parent_rows_read(reach), strict=True)
        inherited = [parent.digests(parent_reach) for parent, parent_reach in pairs]
        return {name: _digest(facts.get(name), [d[name] for d in inherited]) for name in DIGESTS}


def static_shapes(forms: list[ItemShapes]) -> list[ItemShapes]:
    """Returns the forms that have no free axis."""
    return [form for form in forms if all(s is not None and None not in s for s in form)]


def _digest(fact: Any, inherited: list[str | None]) -> str | None:
    if fact is UNKNOWN or None in inherited:
        return None
    if fact is None and len(inherited) == 1:
        return inherited[0]  # so a new stage changes only the digests that it has a say in
    return hashlib.blake2b(json.dumps([fact, inherited]).encode(), digest_size=8).hexdigest()
