"""The one validator of batches, which also lays them out in staging memory."""

from __future__ import annotations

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
from jaxfeed.contracts.block_op import ItemShapes
from jaxfeed.errors import SpecError
from jaxfeed.execution.arena import Arena
from jaxfeed.infeed import HOST, shardings, shares
from jaxfeed.infeed.host_rows import HostRows
from jaxfeed.infeed.shardings import Shardings
from jaxfeed.rows import leaves
from jaxfeed.rows.spec import Array, Shape, Spec, dtype_name

_WIDER = "Cast it in a map, leave it on the host with jf.HOST, or turn on jax_enable_x64."


class Pieces(NamedTuple):
    """A leaf whose shards are not runs of its memory, with each shard laid out by itself."""

    shape: tuple[int, ...]
    by_index: dict[tuple[Any, ...], Any]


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
    share: Share = WHOLE
    # For each shape supplied whose shards need laying out one by one, their slices in it.
    splits: dict[tuple[int, ...], Pieces | None] = dataclasses.field(default_factory=dict)


class Placement:
    """The forms that a feed's batches may take, and where their leaves go.

    Args:
        specs: The tree of one batch, with a `Spec` for each leaf. Only the dtypes are read.
        forms: Each combination of leaf shapes that may occur, with `None` for a free axis.

    Attributes:
        forms: Those combinations, as this host supplies them.
        first_sums: With `sums`, a checksum of each leaf of the first batch, once it is staged.
    """

    def __init__(
        self,
        given: Shardings,
        supply: HostRows,
        sums: bool,
        specs: Any,
        forms: list[ItemShapes],
        row_axis: int,
    ) -> None:
        self.treedef: Any
        pairs, self.treedef = jax.tree.flatten_with_path(specs)
        self.row_axis, self._host_rows = row_axis, supply
        self.first_sums: dict[str, int] | None = {} if sums else None
        self.leaves = [
            Leaf("batch" + shardings.path_text(path), path, spec.dtype) for path, spec in pairs
        ]
        entries = given.entries_for([leaf.path for leaf in self.leaves])
        for number, (leaf, entry) in enumerate(zip(self.leaves, entries, strict=True)):
            if entry is not HOST:
                shapes = [form[number] for form in forms] or [pairs[number][1].shape]
                self._place(leaf, entry, shapes, given, check=bool(forms))
        self._placed = [n for n, leaf in enumerate(self.leaves) if leaf.sharding is not None]
        self._guide = next((n for n in self._placed if self.leaves[n].share != WHOLE), None)
        if self._guide is not None and supply in (HostRows.SHARE, HostRows.COMPUTED_WHOLE):
            for number, leaf in enumerate(self.leaves):
                if leaf.sharding is None and all(self._has_rows(f, number) for f in forms):
                    leaf.share = self.leaves[self._guide].share
        self._given_forms = forms
        self.forms = list(map(self._narrowed, forms)) if supply is HostRows.SHARE else forms

    def _place(
        self, leaf: Leaf, entry: Any, shapes: list[Shape | None], given: Shardings, check: bool
    ) -> None:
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
        if len(getattr(leaf.sharding, "spec", ())) <= rank:  # or else `check_fits` says so
            leaf.share = shares.own_share(leaf.sharding, rank, self.row_axis)
        for shape in shapes if check else ():
            assert shape is not None
            shardings.check_fits(leaf.name, self._global(leaf, shape), leaf.sharding, self.row_axis)

    def _has_rows(self, shapes: Sequence[Any], number: int) -> bool:
        """Whether a host field has an entry for each row."""
        assert self._guide is not None
        own, axis = shapes[number] or (), self.row_axis
        return len(own) > axis and own[axis] == shapes[self._guide][axis]

    def _global(self, leaf: Leaf, shape: Shape) -> Shape:
        """Returns the whole shape of a leaf that one of the given forms describes."""
        local = self._host_rows is HostRows.LOCAL
        return leaf.share.widened(shape, self.row_axis, leaf.name) if local else shape

    def _narrowed(self, form: ItemShapes) -> ItemShapes:
        pairs = zip(self.leaves, form, strict=True)
        return tuple(shape and leaf.share.narrowed(shape, self.row_axis) for leaf, shape in pairs)

    def structs(self) -> list[list[Any]]:
        """Returns, for each form, what each leaf will be when it has been placed."""
        return [list(map(self._struct, self.leaves, form)) for form in self._given_forms]

    def _struct(self, leaf: Leaf, shape: Shape | None) -> Any:
        if leaf.sharding is None:
            return Spec(shape and leaf.share.narrowed(shape, self.row_axis), leaf.dtype)
        if shape is None or None in shape:
            raise SpecError(
                f"{leaf.name} has the shape {shape}, with a free axis, so its forms cannot be "
                'listed. Give pad_to or widths and, if a Stream can end, remainder="drop" or "pad".'
            )
        where = leaf.format or leaf.sharding
        return jax.ShapeDtypeStruct(self._global(leaf, shape), leaf.device_dtype, sharding=where)

    def describe(self) -> dict[str, str]:
        """Returns what all hosts must agree on about each leaf."""
        found = {"the fields": ", ".join(leaf.name for leaf in self.leaves)}
        for number in self._placed:
            leaf = self.leaves[number]
            shapes = [self._global(leaf, form[number] or ()) for form in self._given_forms]
            found[f"the type of {leaf.name}"] = f"{leaf.device_dtype} {shapes}"
            found[f"the sharding of {leaf.name}"] = shardings.describe(leaf.sharding)
        return found

    def conform(self, values: Sequence[Any]) -> list[Any]:
        """Returns a batch's leaves as arrays, if they have the right dtypes."""
        found = list(values)
        for number in self._placed:
            leaf, value = self.leaves[number], values[number]
            if type(value) is not np.ndarray or value.dtype != leaf.dtype:
                found[number] = _with_dtype(value, leaf)
        return found

    def mismatch(self, arrays: Sequence[Any], forms: list[ItemShapes]) -> SpecError | None:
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
        if self.first_sums == {}:
            self.first_sums = dict(self._checksum(self.leaves[n], arrays[n]) for n in self._placed)
        return [
            self._kept(arrays, number)
            if leaf.sharding is None
            else self._staged(leaf, array, arena)
            for number, (leaf, array) in enumerate(zip(self.leaves, arrays, strict=True))
        ]

    def _checksum(self, leaf: Leaf, array: Array) -> tuple[str, int]:
        """Hosts that supply the same rows give the same name."""
        name = f"the first batch's values of {leaf.name}, which each must supply whole"
        if self._host_rows is HostRows.LOCAL and leaf.share != WHOLE:
            name = f"the first batch's values of {leaf.name}, of which they hold part {leaf.share}"
        return name, zlib.crc32(array.tobytes())

    def _kept(self, arrays: Sequence[Any], number: int) -> Any:
        value, share = arrays[number], self.leaves[number].share
        whole = share != WHOLE and self._host_rows is HostRows.COMPUTED_WHOLE
        if whole and self._has_rows(list(map(np.shape, arrays)), number):
            return value.take(share.rows(value.shape[self.row_axis]), self.row_axis)
        return value.copy() if isinstance(value, np.ndarray) else copy.deepcopy(value)

    def _staged(self, leaf: Leaf, array: Array, arena: Arena) -> Any:
        if array.shape not in leaf.splits:
            leaf.splits[array.shape] = self._split(leaf, array.shape)
        if (split := leaf.splits[array.shape]) is None:
            return _laid_out(array, leaf, arena)
        pieces = split.by_index.items()
        return Pieces(split.shape, {k: _laid_out(array[(*i, ...)], leaf, arena) for k, i in pieces})

    def _split(self, leaf: Leaf, supplied: tuple[int, ...]) -> Pieces | None:
        """Returns the distinct local shards, or nothing if JAX can take them as views of the whole.

        JAX copies a strided shard through a buffer of its own, which forgoes DMA.
        """
        sharding, axis = leaf.sharding, self.row_axis
        assert sharding is not None
        held = leaf.share if self._host_rows in (HostRows.SHARE, HostRows.LOCAL) else WHOLE
        shape: Any = held.widened(supplied, axis, leaf.name)
        shardings.check_fits(leaf.name, shape, sharding, axis)
        shard = sharding.shard_shape(shape)
        leading = next((number for number, size in enumerate(shard) if size != 1), len(shard))
        if sharding.is_fully_addressable and shard[leading + 1 :] == shape[leading + 1 :]:
            return None
        slices = {}
        for index in sharding.addressable_devices_indices_map(shape).values():
            own = list(index or ())
            if held != WHOLE:
                start = held.place(own[axis].start or 0, shape[axis])
                own[axis] = slice(start, start + shard[axis])
            slices[index_key(index, shape)] = own
        return Pieces(shape, slices)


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
