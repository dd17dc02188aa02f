"""Checks the dtypes and shapes of each batch, and lays its leaves out in staging memory."""

import copy
import dataclasses
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental.layout import Format
from jax.sharding import Sharding

from jaxfeed.algorithms.share import WHOLE, Share
from jaxfeed.errors import SpecError
from jaxfeed.infeed import HOST, shares
from jaxfeed.infeed.host_rows import HostRows
from jaxfeed.infeed.shardings import KeyPath, Shardings, check_fits, describe_sharding, path_text
from jaxfeed.plan.node import ItemShapes
from jaxfeed.rows import leaves
from jaxfeed.rows.spec import Array, Shape, Spec, dtype_name
from jaxfeed.runtime.arena import Arena

_OVERFLOW_ADVICE = "Cast it in a map, leave it on the host with jf.HOST, or turn on jax_enable_x64."


class Shards(NamedTuple):
    """A leaf whose shards are strided, split into one array (or list of slices) for each shard."""

    shape: tuple[int, ...]
    by_index: dict[tuple[Any, ...], Any]


def index_key(index: Any, shape: tuple[int, ...]) -> tuple[Any, ...]:
    """Returns a hashable key for a shard's slices, the same however they were spelled."""
    return tuple(part.indices(size) for part, size in zip(index, shape, strict=True))


@dataclasses.dataclass
class Leaf:
    """Describes where one leaf goes. `sharding` is `None` if it stays on the host."""

    name: str
    path: KeyPath
    dtype: Any
    device_dtype: Any = None
    sharding: Sharding | None = None
    format: Format | None = None
    share: Share = WHOLE
    # Caches `Placement._slice_shards` for each shape that this leaf has had.
    shard_slices: dict[tuple[int, ...], Shards | None] = dataclasses.field(default_factory=dict)


class Placement:
    """Knows the shapes that a feed's batches may have, and where each of their leaves goes.

    Args:
        specs: A tree like one batch, with a `Spec` for each leaf.
        batch_shapes: Each combination of leaf shapes that may occur. `None` is a free axis.

    Attributes:
        batch_shapes: The same combinations, for the rows that this host supplies.
        first_checksums: If `with_checksums`, the checksum of each leaf of the first staged batch.
    """

    def __init__(
        self,
        shardings: Shardings,
        host_rows: HostRows,
        with_checksums: bool,
        specs: Any,
        batch_shapes: list[ItemShapes],
        row_axis: int,
    ) -> None:
        self.treedef: Any
        pairs, self.treedef = jax.tree.flatten_with_path(specs)
        self.row_axis, self._host_rows = row_axis, host_rows
        self.first_checksums: dict[str, int] | None = {} if with_checksums else None
        self.leaves = [Leaf("batch" + path_text(path), path, spec.dtype) for path, spec in pairs]
        entries = shardings.entries_for([path for path, _ in pairs], [spec for _, spec in pairs])
        for number, (leaf, entry) in enumerate(zip(self.leaves, entries, strict=True)):
            if entry is not HOST:
                options = [shapes[number] for shapes in batch_shapes] or [pairs[number][1].shape]
                self._resolve_sharding(leaf, entry, options, shardings, check=bool(batch_shapes))
        self._placed = [n for n, leaf in enumerate(self.leaves) if leaf.sharding is not None]
        # Fields that stay on the host take the share of the first leaf that hosts divide.
        self._split_leaf = next((n for n in self._placed if self.leaves[n].share != WHOLE), None)
        if self._split_leaf is not None and host_rows in (HostRows.SHARE, HostRows.COMPUTED_WHOLE):
            for number, leaf in enumerate(self.leaves):
                if leaf.sharding is None and all(self._has_rows(s, number) for s in batch_shapes):
                    leaf.share = self.leaves[self._split_leaf].share
        self._declared_shapes = batch_shapes
        if host_rows is HostRows.SHARE:
            batch_shapes = list(map(self._share_shapes, batch_shapes))
        self.batch_shapes = batch_shapes

    def _resolve_sharding(
        self, leaf: Leaf, entry: Any, shapes: list[Shape | None], shardings: Shardings, check: bool
    ) -> None:
        leaf.device_dtype = _device_dtype(leaf, shardings.x64)
        ranks = {None if shape is None else len(shape) for shape in shapes}
        if len(ranks) > 1 or (rank := ranks.pop()) is None:
            raise SpecError(
                f"{leaf.name} has no single rank. Reshape it in a map, or give its shape in spec=."
            )
        leaf.sharding, leaf.format = shardings.resolve(entry, rank, self.row_axis)
        order = getattr(leaf.format and leaf.format.layout, "major_to_minor", None)  # AUTO has none
        if leaf.format and (order is None or sorted(order) != list(range(rank))):
            raise SpecError(
                f"{leaf.name} has {rank} axes, which {leaf.format.layout} does not put in order. "
                "Give this field a Format of its own, whose Layout lists each axis once."
            )
        if len(getattr(leaf.sharding, "spec", ())) <= rank:  # otherwise `check_fits` raises
            leaf.share = shares.own_share(leaf.sharding, rank, self.row_axis)
        for shape in shapes if check else ():
            assert shape is not None
            check_fits(leaf.name, self._global_shape(leaf, shape), leaf.sharding, self.row_axis)

    def _has_rows(self, shapes: Sequence[Any], number: int) -> bool:
        """Whether the field `number`, which stays on the host, has an entry for each row."""
        assert self._split_leaf is not None
        shape, axis = shapes[number] or (), self.row_axis
        return len(shape) > axis and shape[axis] == shapes[self._split_leaf][axis]

    def _global_shape(self, leaf: Leaf, shape: Shape) -> Shape:
        """Returns a leaf's shape over all hosts, given its declared shape."""
        local = self._host_rows is HostRows.LOCAL
        return leaf.share.global_shape(shape, self.row_axis, leaf.name) if local else shape

    def _share_shapes(self, shapes: ItemShapes) -> ItemShapes:
        pairs = zip(self.leaves, shapes, strict=True)
        return tuple(
            shape and leaf.share.local_shape(shape, self.row_axis) for leaf, shape in pairs
        )

    def advice_on_whole_fields(self, lanes: int) -> str | None:
        """Returns what to change, if a field with all rows makes this host compute every lane."""
        whole = [self.leaves[n].name for n in self._placed if self.leaves[n].share == WHOLE]
        if not (lanes and whole):
            return None
        return (
            f"Every host computes all {lanes} lanes, because each needs every row of {whole[0]}. "
            "Split that field's rows like the others'; one sharding for all fields is cut to "
            "each one's rank."
        )

    def structs(self) -> list[list[Any]]:
        """Returns, for each combination of shapes, the spec of each leaf after its transfer."""
        return [list(map(self._struct, self.leaves, shapes)) for shapes in self._declared_shapes]

    def _struct(self, leaf: Leaf, shape: Shape | None) -> Any:
        if leaf.sharding is None:
            return Spec(shape and leaf.share.local_shape(shape, self.row_axis), leaf.dtype)
        if shape is None or None in shape:
            raise SpecError(
                f"{leaf.name} has the shape {shape}, with a free axis, so its shapes cannot be "
                'listed. Give pad_to or widths and, if a Stream can end, remainder="drop" or "pad".'
            )
        where = leaf.format or leaf.sharding
        return jax.ShapeDtypeStruct(
            self._global_shape(leaf, shape), leaf.device_dtype, sharding=where
        )

    def describe(self) -> dict[str, str]:
        """Returns what all hosts must agree on about each leaf."""
        description = {"the fields": ", ".join(leaf.name for leaf in self.leaves)}
        for number in self._placed:
            leaf = self.leaves[number]
            shapes = [self._global_shape(leaf, s[number] or ()) for s in self._declared_shapes]
            description[f"the type of {leaf.name}"] = f"{leaf.device_dtype} {shapes}"
            description[f"the sharding of {leaf.name}"] = describe_sharding(leaf.sharding)
        return description

    def conform(self, values: Sequence[Any]) -> list[Any]:
        """Converts the leaves that go to devices into arrays. Raises if a dtype is wrong."""
        arrays = list(values)
        for number in self._placed:
            leaf, value = self.leaves[number], values[number]
            if type(value) is not np.ndarray or value.dtype != leaf.dtype:
                arrays[number] = _with_dtype(value, leaf)
        return arrays

    def mismatch(self, arrays: Sequence[Any], batch_shapes: list[ItemShapes]) -> SpecError | None:
        """Returns an error if the arrays match none of `batch_shapes`, or else `None`."""
        closest: list[int] | None = None
        for shapes in batch_shapes:
            wrong = [n for n in self._placed if not _admits(shapes[n], arrays[n].shape)]
            if not wrong:
                return None
            closest = wrong if closest is None or len(wrong) < len(closest) else closest
        number = (closest or self._placed)[0]
        expected = " or ".join(dict.fromkeys(str(shapes[number]) for shapes in batch_shapes))
        return SpecError(
            f"{self.leaves[number].name} has shape {arrays[number].shape}, but {expected} is "
            "expected. Each new shape makes JAX compile again: pad to a fixed size, or, for an "
            "input that is not a plan, declare the free axes with Infeed(spec=...)."
        )

    def prepare(self, values: Sequence[Any], arena: Arena) -> list[Any]:
        """Checks a whole batch, and returns its leaves in memory that nothing else will write."""
        arrays = self.conform(values)
        if error := self.mismatch(arrays, self.batch_shapes):
            raise error
        return self.stage(arrays, arena)

    def stage(self, arrays: Sequence[Any], arena: Arena) -> list[Any]:
        """Lays out checked leaves in the arena, and copies those that stay on the host."""
        if self.first_checksums == {}:
            self.first_checksums = dict(
                self._checksum(self.leaves[n], arrays[n]) for n in self._placed
            )
        return [
            self._host_copy(arrays, number)
            if leaf.sharding is None
            else self._stage_leaf(leaf, array, arena)
            for number, (leaf, array) in enumerate(zip(self.leaves, arrays, strict=True))
        ]

    def _checksum(self, leaf: Leaf, array: Array) -> tuple[str, int]:
        """Returns a label and a checksum. Hosts that supply the same rows use the same label."""
        name = f"the first batch's values of {leaf.name}, which each must supply whole"
        if self._host_rows is HostRows.LOCAL and leaf.share != WHOLE:
            name = f"the first batch's values of {leaf.name}, of which they hold part {leaf.share}"
        return name, zlib.crc32(array.tobytes())

    def _host_copy(self, arrays: Sequence[Any], number: int) -> Any:
        """Copies a field that stays on the host, keeping only this host's share of its rows."""
        value, share = arrays[number], self.leaves[number].share
        has_other_rows = share != WHOLE and self._host_rows is HostRows.COMPUTED_WHOLE
        if has_other_rows and self._has_rows(list(map(np.shape, arrays)), number):
            return value.take(share.rows(value.shape[self.row_axis]), self.row_axis)
        return value.copy() if isinstance(value, np.ndarray) else copy.deepcopy(value)

    def _stage_leaf(self, leaf: Leaf, array: Array, arena: Arena) -> Any:
        if array.shape not in leaf.shard_slices:
            leaf.shard_slices[array.shape] = self._slice_shards(leaf, array.shape)
        if (slices := leaf.shard_slices[array.shape]) is None:
            return _laid_out(array, leaf, arena)
        shards = {k: _laid_out(array[(*i, ...)], leaf, arena) for k, i in slices.by_index.items()}
        return Shards(slices.shape, shards)

    def _slice_shards(self, leaf: Leaf, supplied: tuple[int, ...]) -> Shards | None:
        """Returns the slices of each distinct local shard, or `None` if JAX can send views.

        JAX copies a strided shard through its own buffer, which cannot use DMA.
        """
        sharding, axis = leaf.sharding, self.row_axis
        assert sharding is not None
        share = leaf.share if self._host_rows in (HostRows.SHARE, HostRows.LOCAL) else WHOLE
        shape: Any = share.global_shape(supplied, axis, leaf.name)
        check_fits(leaf.name, shape, sharding, axis)
        shard = sharding.shard_shape(shape)
        leading = next((number for number, size in enumerate(shard) if size != 1), len(shard))
        if sharding.is_fully_addressable and shard[leading + 1 :] == shape[leading + 1 :]:
            return None
        slices = {}
        for index in sharding.addressable_devices_indices_map(shape).values():
            local_index = list(index or ())
            if share != WHOLE:
                start = share.place(local_index[axis].start or 0, shape[axis])
                local_index[axis] = slice(start, start + shard[axis])
            slices[index_key(index, shape)] = local_index
        return Shards(shape, slices)


def _admits(expected: Shape | None, shape: tuple[int, ...]) -> bool:
    return expected == shape or Spec(expected, bool).admits(shape)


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


def _laid_out(array: Array, leaf: Leaf, arena: Arena) -> Array:
    """Returns `array` in the arena, row-major and in the device's dtype. Copies only if needed."""
    if array.dtype != leaf.device_dtype:
        return leaves.narrowed(
            array, arena.empty(array.shape, leaf.device_dtype), leaf.name, _OVERFLOW_ADVICE
        )
    if arena.owns(array) and array.flags.c_contiguous:
        return array
    out = arena.empty(array.shape, array.dtype)
    out[...] = array
    return out
