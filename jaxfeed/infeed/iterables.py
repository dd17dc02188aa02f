"""Reads batches from an iterable that is not a plan, such as another library's loader."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxfeed.contracts.block_op import ItemShapes
from jaxfeed.errors import ClosedError, NoRowsError, SpecError
from jaxfeed.execution.arena import Arena
from jaxfeed.infeed import HOST, shardings
from jaxfeed.infeed.placement import Placement
from jaxfeed.infeed.shardings import Shardings
from jaxfeed.iteration.reader import END, Delivery
from jaxfeed.metering import advice
from jaxfeed.metering.totals import Sampler, Totals
from jaxfeed.rows import leaves
from jaxfeed.rows.spec import Schema, Spec

Place: TypeAlias = Callable[
    [Any, list[ItemShapes], int], Placement
]  # of specs, forms and the row axis

_ANY = Spec(None, bytes)  # stands for what stays on the host and is not an array


def _is_leaf(value: Any) -> bool:
    """A list of numbers is one array, but PyTorch hands over a tuple of arrays as a list too."""
    if type(value) is tuple:
        return bool(value) and all(isinstance(entry, str | bytes) for entry in value)
    while type(value) is list and value:
        value = value[0]
        if isinstance(value, int | float | complex | str | bytes | np.generic):
            return True
    return False


def _flatten(batch: Any, given: Shardings) -> tuple[list[Any], Any]:
    """What stays on the host is one leaf, whatever it holds. Every mapping becomes a dict."""

    def is_leaf(path: shardings.KeyPath, value: Any) -> bool:
        return given.stays_on_host(path) or _is_leaf(value) or _is_odd_mapping(value)

    treedef: Any
    pairs, treedef = jax.tree.flatten_with_path(batch, is_leaf, is_leaf_takes_path=True)
    values = [value for _, value in pairs]
    if odd := [
        n for n, (p, v) in enumerate(pairs) if _is_odd_mapping(v) and not given.stays_on_host(p)
    ]:
        plain = [dict(value) if n in odd else value for n, value in enumerate(values)]
        return _flatten(treedef.unflatten(plain), given)
    return values, treedef


def _is_odd_mapping(value: Any) -> bool:
    return type(value) is not dict and isinstance(value, Mapping)


class IterableReader:
    """Checks and copies each batch before asking for the next, so the source may reuse buffers.

    The first batch decides the form, unless a spec does. Only the last may have fewer rows.
    """

    def __init__(
        self, iterable: Any, spec: Any, given: Shardings, place: Place, arena: Arena, totals: Totals
    ) -> None:
        self._given, self._make_placement, self._arena = given, place, arena
        self._placement: Placement | None = None
        self._next = Sampler(totals).stage(advice.ITERABLE, next)
        self._stage = Sampler(totals).stage(advice.STAGING, Placement.stage)
        self._declared = spec is not None
        if spec is not None:
            described, treedef = _flatten(Schema.of(spec).spec_tree(), given)
            self._placement = self._place(
                treedef, [s if isinstance(s, Spec) else _ANY for s in described]
            )
        self._iterator: Iterator[Any] | None = iter(iterable)
        self._owns_iterator = self._iterator is not iterable
        self._lock = threading.RLock()
        self._peeked: list[Any] = []
        self._error: Exception | None = None

    def placement(self) -> Placement:
        """Returns the placement, which may mean waiting for the first batch."""
        if self._placement is None:
            with self._lock:
                if self._placement is None:
                    self._placement = self._learn(self._peek())
        return self._placement

    def read(self) -> Delivery:
        with self._lock:
            if self._peek() is END:
                return END, None, None
            placement = self.placement()
            arrays = placement.conform(self._values(self._peeked.pop(), placement))
            error = placement.mismatch(arrays, placement.forms)
            if error and placement.mismatch(arrays, [self._shorter_form(arrays, placement)]):
                raise error
            staged = self._stage(placement, arrays, self._arena)
            if error and not self._is_last():
                raise error
        return (placement, staged), None, None

    def _is_last(self) -> bool:
        try:
            return self._peek() is END
        except Exception:
            return True  # the next read raises it

    def stop(self) -> None:
        """Nothing can interrupt another library's `next`."""

    def close(self, until: float) -> None:
        iterator, self._iterator, self._peeked = self._iterator, None, []
        if self._owns_iterator and iterator is not None and hasattr(iterator, "close"):
            with contextlib.suppress(ValueError):  # a generator that is still running
                iterator.close()

    def _peek(self) -> Any:
        if not self._peeked:
            if (iterator := self._iterator) is None:
                raise ClosedError(
                    "The infeed has let go of its input, after an error or close(). Make a new one."
                )
            if self._error is not None:
                raise self._error
            try:
                self._peeked.append(self._next(iterator, END))
            except Exception as error:
                self._error = error
                raise
        return self._peeked[0]

    def _learn(self, first: Any) -> Placement:
        if first is END:
            raise NoRowsError("The input has no batches to take a spec from. Pass spec=.")
        values, treedef = _flatten(first, self._given)
        paths = _paths(treedef)
        specs = []
        for path, value, entry in zip(paths, values, self._given.entries_for(paths), strict=True):
            try:
                array, dtype = leaves.to_array(value, "batch" + shardings.path_text(path))
                specs.append(Spec(array.shape, dtype))
            except SpecError:
                if entry is not HOST:
                    raise
                specs.append(_ANY)
        return self._place(treedef, specs)

    def _place(self, treedef: Any, specs: list[Spec]) -> Placement:
        form = tuple(spec.shape for spec in specs)
        return self._make_placement(treedef.unflatten(specs), [form], 0)

    def _values(self, batch: Any, placement: Placement) -> list[Any]:
        values, treedef = _flatten(batch, self._given)
        if treedef != placement.treedef:
            found, expected = _names(treedef), _names(placement.treedef)
            if found != expected:
                raise SpecError(
                    f"The batch has the fields {found}, but {expected} are expected. Give every "
                    "batch the same fields."
                )
        return values

    def _shorter_form(self, arrays: list[Any], placement: Placement) -> ItemShapes:
        """Returns the usual form with as few rows as the first leaf that has fewer than usual."""
        (form,) = placement.forms
        for want, leaf, array in zip(form, placement.leaves, arrays, strict=True):
            if (
                leaf.sharding
                and want
                and array.ndim
                and len(array) < (want[0] or 0)
                and not self._declared
            ):
                return tuple((len(array), *s[1:]) if s and s[0] == want[0] else s for s in form)
        return form


def _paths(treedef: Any) -> list[shardings.KeyPath]:
    numbered = treedef.unflatten(range(treedef.num_leaves))
    return [path for path, _ in jax.tree.flatten_with_path(numbered)[0]]


def _names(treedef: Any) -> list[str]:
    return ["batch" + shardings.path_text(path) for path in _paths(treedef)]
