"""Reads batches from an iterable that is not a plan, such as another library's loader."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxfeed.errors import ClosedError, NoRowsError, SpecError
from jaxfeed.infeed.placement import Placement
from jaxfeed.infeed.shardings import KeyPath, Shardings, path_text
from jaxfeed.iteration.reader import END, Delivery
from jaxfeed.plan.node import ItemShapes
from jaxfeed.rows import leaves
from jaxfeed.rows.spec import Schema, Spec
from jaxfeed.runtime import advice
from jaxfeed.runtime.arena import Arena
from jaxfeed.runtime.totals import Sampler, Totals

# Takes a tree of specs, the shapes that a batch may have, and the row axis.
MakePlacement: TypeAlias = Callable[[Any, list[ItemShapes], int], Placement]

_OPAQUE = Spec(None, bytes)  # the spec of a value that stays on the host and is not an array


def _is_leaf(value: Any) -> bool:
    """Whether a list or tuple is one leaf: a list of scalars, or a tuple of strings.

    A list of arrays is a container, because PyTorch turns a tuple of arrays into one.
    """
    if type(value) is tuple:
        return bool(value) and all(isinstance(entry, str | bytes) for entry in value)
    while type(value) is list and value:
        value = value[0]
        if isinstance(value, int | float | complex | str | bytes | np.generic):
            return True
    return False


def _flatten(batch: Any, shardings: Shardings) -> tuple[list[Any], Any]:
    """Flattens a batch, turning each mapping into a dict. A `jf.HOST` subtree is one leaf."""

    def is_leaf(path: KeyPath, value: Any) -> bool:
        return shardings.stays_on_host(path) or _is_leaf(value) or _is_custom_mapping(value)

    treedef: Any
    pairs, treedef = jax.tree.flatten_with_path(batch, is_leaf, is_leaf_takes_path=True)
    values = [value for _, value in pairs]
    is_custom = [_is_custom_mapping(v) and not shardings.stays_on_host(p) for p, v in pairs]
    if any(is_custom):
        plain = [dict(v) if custom else v for v, custom in zip(values, is_custom, strict=True)]
        return _flatten(treedef.unflatten(plain), shardings)
    return values, treedef


def _is_custom_mapping(value: Any) -> bool:
    return type(value) is not dict and isinstance(value, Mapping)


class IterableReader:
    """Checks and copies each batch before asking for the next, so the source may reuse buffers.

    Without a spec, the first batch sets the shapes, and only the last batch may have fewer rows.
    """

    def __init__(
        self,
        iterable: Any,
        spec: Any,
        shardings: Shardings,
        make_placement: MakePlacement,
        arena: Arena,
        totals: Totals,
    ) -> None:
        self._shardings, self._make_placement, self._arena = shardings, make_placement, arena
        self._placement: Placement | None = None
        self._next = Sampler(totals).stage(advice.ITERABLE, next)
        self._stage = Sampler(totals).stage(advice.STAGING, Placement.stage)
        self._has_spec = spec is not None
        if spec is not None:
            described, treedef = _flatten(Schema.of(spec).spec_tree(), shardings)
            self._placement = self._placement_of(
                treedef, [s if isinstance(s, Spec) else _OPAQUE for s in described]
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
                    self._placement = self._infer_placement(self._peek())
        return self._placement

    def read(self) -> Delivery:
        with self._lock:
            if self._peek() is END:
                return END, None, None
            placement = self.placement()
            arrays = placement.conform(self._values(self._peeked.pop(), placement))
            error = placement.mismatch(arrays, placement.batch_shapes)
            if error and placement.mismatch(arrays, [self._short_batch_shapes(arrays, placement)]):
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
        """Does nothing, because another library's `next` cannot be interrupted."""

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

    def _infer_placement(self, first: Any) -> Placement:
        if first is END:
            raise NoRowsError("The input has no batches to take a spec from.")
        values, treedef = _flatten(first, self._shardings)
        paths = _paths(treedef)
        specs = []
        for path, value in zip(paths, values, strict=True):
            try:
                array, dtype = leaves.to_array(value, "batch" + path_text(path))
                specs.append(Spec(array.shape, dtype))
            except SpecError:
                if not any(self._shardings.stays_on_host(path[:n]) for n in range(len(path) + 1)):
                    raise
                specs.append(_OPAQUE)
        return self._placement_of(treedef, specs)

    def _placement_of(self, treedef: Any, specs: list[Spec]) -> Placement:
        return self._make_placement(treedef.unflatten(specs), [tuple(s.shape for s in specs)], 0)

    def _values(self, batch: Any, placement: Placement) -> list[Any]:
        values, treedef = _flatten(batch, self._shardings)
        if treedef != placement.treedef:
            actual, expected = _names(treedef), _names(placement.treedef)
            if actual != expected:
                raise SpecError(
                    f"The batch has the fields {actual}, but {expected} are expected. Give every "
                    "batch the same fields."
                )
        return values

    def _short_batch_shapes(self, arrays: list[Any], placement: Placement) -> ItemShapes:
        """Returns the expected shapes, with the batch size of the first leaf that is short."""
        (shapes,) = placement.batch_shapes
        if self._has_spec:
            return shapes
        for shape, leaf, array in zip(shapes, placement.leaves, arrays, strict=True):
            if leaf.sharding and shape and array.ndim and len(array) < (shape[0] or 0):
                return tuple((len(array), *s[1:]) if s and s[0] == shape[0] else s for s in shapes)
        return shapes


def _paths(treedef: Any) -> list[KeyPath]:
    numbered = treedef.unflatten(range(treedef.num_leaves))
    return [path for path, _ in jax.tree.flatten_with_path(numbered)[0]]


def _names(treedef: Any) -> list[str]:
    return ["batch" + path_text(path) for path in _paths(treedef)]
