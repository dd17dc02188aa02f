"""The one validator of batches, which also lays them out in staging memory."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental.layout import Format
from jax.sharding import Sharding

from jaxfeed.errors import SpecError
from jaxfeed.execution.arena import Arena
from jaxfeed.infeed import HOST, shardings
from jaxfeed.infeed.shardings import Shardings
from jaxfeed.plan.stage import Form
from jaxfeed.rows import leaves
from jaxfeed.rows.spec import Array, Shape, Spec, dtype_name

_WIDER = "Cast it in a map, leave it on the host with jf.HOST, or turn on jax_enable_x64."


class Pieces(NamedTuple):
    """A leaf whose shards are not runs of its memory, with each shard laid out by itself."""

    shape: tuple[int, ...]
    by_index: dict[tuple[Any, ...], Array]


def index_key(index: Any, shape: tuple[int, ...]) -> tuple[Any, ...]:
    return tuple(part.indices(size) for part, size in zip(index, shape, strict=True))


@dataclasses.dataclass
class Leaf:
    """Where one leaf goes. `sharding` is `None` for one that stays on the host."""

    name: str
    path: shardings.KeyPath
    dtype: Any
    device_dtype: Any = None
    sharding: Sharding | None = None
    format: Format | None = None
    # For each shape seen, the shards that need laying out one by one; most often none.
    splits: dict[tuple[int, ...], list[Any]] = dataclasses.field(default_factory=dict)


class Placement:
    """The forms that a feed's batches may take, and where their leaves go.

    Args:
        specs: The tree of one batch, with a `Spec` for each leaf. Only the dtypes are read.
        forms: Each combination of leaf shapes that may occur, with `None` for a free axis.
    """

    def __init__(self, specs: Any, forms: list[Form], given: Shardings, row_axis: int = 0) -> None:
        self.treedef: Any
        pairs, self.treedef = jax.tree.flatten_with_path(specs)
        self.forms, self.row_axis = forms, row_axis
        self.leaves = [
            Leaf("batch" + shardings.path_text(path), path, spec.dtype) for path, spec in pairs
        ]
        entries = given.entries_for([leaf.path for leaf in self.leaves])
        for number, (leaf, entry) in enumerate(zip(self.leaves, entries, strict=True)):
            if entry is not HOST:
                shapes = [form[number] for form in forms] or [pairs[number][1].shape]
                self._place(leaf, entry, shapes, given)
        self._placed = [n for n, leaf in enumerate(self.leaves) if leaf.sharding is not None]

    def _place(self, leaf: Leaf, entry: Any, shapes: list[Shape | None], given: Shardings) -> None:
        leaf.device_dtype = _device_dtype(leaf, given.x64)
        ranks = {None if shape is None else len(shape) for shape in shapes}
        if len(ranks) > 1 or (rank := ranks.pop()) is None:
            raise SpecError(f"{leaf.name} has no single rank. Reshape it in a map.")
        leaf.sharding, leaf.format = given.resolve(entry, rank, self.row_axis)
        order = getattr(leaf.format and leaf.format.layout, "major_to_minor", range(rank))
        if leaf.format and (sorted(order) != list(range(rank)) or _is_auto(leaf.format)):
            raise SpecError(
                f"{leaf.name} has {rank} axes, which {leaf.format.layout} does not put in order. "
                "Give this field a Format of its own, whose Layout lists each axis once."
            )
        for shape in shapes if self.forms else ():
            assert shape is not None
            shardings.check_fits(leaf.name, shape, leaf.sharding, self.row_axis)

    def structs(self) -> list[list[Any]]:
        """Returns, for each form, what each leaf will be when it has been placed."""
        return [list(map(_struct, self.leaves, form)) for form in self.forms]

    def conform(self, values: Sequence[Any]) -> list[Any]:
        """Returns a batch's leaves as arrays, if they have the right dtypes."""
        found = list(values)
        for number in self._placed:
            leaf, value = self.leaves[number], values[number]
            if type(value) is not np.ndarray or value.dtype != leaf.dtype:
                found[number] = _with_dtype(value, leaf)
        return found

    def mismatch(self, arrays: Sequence[Any], forms: list[Form]) -> SpecError | None:
        """Returns the error for a batch that has none of the given forms."""
        fewest: list[int] | None = None
        for form in forms:
            wrong = [n for n in self._placed if not _admits(form[n], arrays[n].shape)]
            if not wrong:
                return None
            fewest = wrong if fewest is None or len(wrong) < len(fewest) else fewest
        number = (fewest or self._placed)[0]
        expected = " or ".join(dict.fromkeys(str(form[number]) for form in forms))
        return SpecError(
            f"{self.leaves[number].name} has shape {arrays[number].shape}, but {expected} is "
            "expected. Each new shape makes JAX compile again: pad to a fixed size, or, for an "
            "input that is not a plan, declare the free axes with Infeed(spec=...)."
        )

    def prepare(self, values: Sequence[Any], arena: Arena) -> list[Any]:
        """Checks a whole batch, and returns its leaves in memory that nothing else will write."""
        arrays = self.conform(values)
        if error := self.mismatch(arrays, self.forms):
            raise error
        return self.stage(arrays, arena)

    def stage(self, arrays: Sequence[Any], arena: Arena) -> list[Any]:
        return [self._staged(*pair, arena) for pair in zip(self.leaves, arrays, strict=True)]

    def _staged(self, leaf: Leaf, array: Any, arena: Arena) -> Any:
        if leaf.sharding is None:
            return array.copy() if isinstance(array, np.ndarray) else copy.deepcopy(array)
        split = leaf.splits.get(array.shape)
        if split is None:
            shardings.check_fits(leaf.name, array.shape, leaf.sharding, self.row_axis)
            split = leaf.splits[array.shape] = _split(array.shape, leaf.sharding)
        if not split:
            return _laid_out(array, leaf, arena)
        shape = array.shape
        return Pieces(shape, {index_key(i, shape): _laid_out(array[i], leaf, arena) for i in split})


def _is_auto(format: Format) -> bool:
    return not hasattr(format.layout, "major_to_minor")


def _admits(want: Shape | None, shape: tuple[int, ...]) -> bool:
    return want == shape or Spec(want, bool).admits(shape)


def _with_dtype(value: Any, leaf: Leaf) -> Array:
    if hasattr(value, "dtype"):
        array, dtype = leaves.to_array(value, leaf.name)
        if dtype != leaf.dtype:
            raise SpecError(
                f"{leaf.name} has dtype {dtype_name(dtype)}, but {leaf.dtype} is expected. Cast "
                "it with astype, so that every batch has the same dtype."
            )
        return array
    return leaves.conform(value, Spec(None, leaf.dtype), leaf.name)


def _device_dtype(leaf: Leaf, x64: bool) -> Any:
    try:
        with jax.enable_x64(x64):
            return jax.typeof(np.zeros((), leaf.dtype)).dtype
    except TypeError:
        raise SpecError(
            f"{leaf.name} has dtype {dtype_name(leaf.dtype)}, which a device cannot hold. Leave it "
            "on the host by giving jf.HOST as its sharding, or encode it as numbers."
        ) from None


def _struct(leaf: Leaf, shape: Shape | None) -> Any:
    if leaf.sharding is None:
        return Spec(shape, leaf.dtype)
    if shape is None or None in shape:
        raise SpecError(
            f"{leaf.name} has the shape {shape}, with a free axis, so its forms cannot be listed. "
            'Give pad_to or widths and, if a Stream can end, remainder="drop" or "pad".'
        )
    return jax.ShapeDtypeStruct(shape, leaf.device_dtype, sharding=leaf.format or leaf.sharding)


def _split(shape: tuple[int, ...], sharding: Sharding) -> list[Any]:
    """Returns the distinct local shards, or nothing if JAX can take them as views of the whole.

    JAX copies a strided shard through a buffer of its own, which forgoes DMA.
    """
    shard = sharding.shard_shape(shape)
    leading = next((axis for axis, size in enumerate(shard) if size != 1), len(shard))
    if sharding.is_fully_addressable and shard[leading + 1 :] == shape[leading + 1 :]:
        return []
    indices = sharding.addressable_devices_indices_map(shape).values()
    return list({index_key(index, shape): index for index in indices}.values())


def _laid_out(array: Array, leaf: Leaf, arena: Arena) -> Array:
    """Returns `array` row-major in the arena, as the device's dtype; often it is there already."""
    if array.dtype != leaf.device_dtype:
        return leaves.narrowed(
            array, arena.empty(array.shape, leaf.device_dtype), leaf.name, _WIDER
        )
    if arena.owns(array) and array.flags.c_contiguous:
        return array
    out = arena.empty(array.shape, array.dtype)
    out[...] = array
    return out
