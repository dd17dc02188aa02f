"""Reads batches from an iterable that is not a plan, such as another library's loader."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxfeed.errors import ClosedError, SpecError
from jaxfeed.execution.arena import Arena
from jaxfeed.execution.reader import Delivery
from jaxfeed.infeed import HOST, shardings
from jaxfeed.infeed.placement import Placement
from jaxfeed.infeed.shardings import Shardings
from jaxfeed.plan.stage import Form, NoRowsError
from jaxfeed.rows import leaves
from jaxfeed.rows.spec import Schema, Spec

_END = object()


def _is_leaf(value: Any) -> bool:
    """A list of numbers is one array, but PyTorch hands over a tuple of arrays as a list too."""
    if type(value) is tuple:
        return bool(value) and all(isinstance(entry, str | bytes) for entry in value)
    while type(value) is list and value:
        value = value[0]
        if isinstance(value, int | float | complex | str | bytes | np.generic):
            return True
    return False


def _flatten(batch: Any) -> tuple[list[Any], Any]:
    treedef: Any
    values, treedef = jax.tree.flatten(batch, is_leaf=_is_leaf)
    if any(isinstance(value, Mapping) for value in values):  # JAX knows only dicts
        plain = [dict(value) if isinstance(value, Mapping) else value for value in values]
        return _flatten(treedef.unflatten(plain))
    return values, treedef


class Foreign:
    """Checks and copies each batch before asking for the next, so the source may reuse buffers.

    The first batch decides the form, unless a spec does. Only the last may have fewer rows.
    """

    def __init__(self, iterable: Any, spec: Any, given: Shardings, arena: Arena) -> None:
        self._given, self._arena = given, arena
        self._placement: Placement | None = None
        self._declared = spec is not None
        if spec is not None:
            schema = Schema.of(spec)
            form = tuple(field.spec.shape for field in schema.fields)
            self._placement = Placement(schema.spec_tree(), [form], given)
        self._iterator: Iterator[Any] | None = iter(iterable)
        self._owns_iterator = self._iterator is not iterable
        self._lock = threading.RLock()
        self._peeked: list[Any] = []
        self._step = 0

    def placement(self) -> Placement:
        """Returns the placement, which may mean waiting for the first batch."""
        if self._placement is None:
            with self._lock:
                if self._placement is None:
                    self._placement = self._learn(self._peek())
        return self._placement

    def read(self) -> Delivery | None:
        with self._lock:
            if self._peek() is _END:
                return None
            placement = self.placement()
            arrays = placement.conform(self._values(self._peeked.pop(), placement))
            error = placement.mismatch(arrays, placement.forms)
            if error and placement.mismatch(arrays, [self._shorter_form(arrays, placement)]):
                raise error
            staged = placement.stage(arrays, self._arena)
            if error and self._peek() is not _END:
                raise error
        self._step += 1
        return (placement, staged), self._step, None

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
            self._peeked.append(next(iterator, _END))
        return self._peeked[0]

    def _learn(self, first: Any) -> Placement:
        if first is _END:
            raise NoRowsError("The input has no batches to take a spec from. Pass spec=.")
        values, treedef = _flatten(first)
        paths = _paths(treedef)
        specs = []
        for path, value, entry in zip(paths, values, self._given.entries_for(paths), strict=True):
            try:
                array, dtype = leaves.to_array(value, "batch" + shardings.path_text(path))
                specs.append(Spec(array.shape, dtype))
            except SpecError:
                if entry is not HOST:
                    raise
                specs.append(Spec(None, bytes))  # any object may stay on the host
        form = tuple(spec.shape for spec in specs)
        return Placement(treedef.unflatten(specs), [form], self._given)

    def _values(self, batch: Any, placement: Placement) -> list[Any]:
        values, treedef = _flatten(batch)
        if treedef != placement.treedef:
            found, expected = _names(treedef), _names(placement.treedef)
            if found != expected:
                raise SpecError(
                    f"The batch has the fields {found}, but {expected} are expected. Give every "
                    "batch the same fields."
                )
        return values

    def _shorter_form(self, arrays: list[Any], placement: Placement) -> Form:
        """Returns the usual form with this batch's number of rows, wherever that is fewer."""
        (form,) = placement.forms
        pairs = zip(form, (getattr(array, "shape", ()) for array in arrays), strict=True)
        return tuple(
            (min(want[0], shape[0]), *want[1:])
            if want and want[0] and shape and not self._declared
            else want
            for want, shape in pairs
        )


def _paths(treedef: Any) -> list[shardings.KeyPath]:
    numbered = treedef.unflatten(range(treedef.num_leaves))
    return [path for path, _ in jax.tree.flatten_with_path(numbered)[0]]


def _names(treedef: Any) -> list[str]:
    return ["batch" + shardings.path_text(path) for path in _paths(treedef)]
