"""Finds the sharding of each leaf of a batch, and checks that the leaf's shape divides evenly."""

import contextlib
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.experimental.layout import Format
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from jaxfeed.errors import SpecError
from jaxfeed.infeed import HOST
from jaxfeed.rows import tree
from jaxfeed.rows.spec import Shape, Spec

KeyPath: TypeAlias = tuple[Any, ...]


def key_of(entry: Any) -> Any:
    """Returns the dict key, position or attribute name in one entry of a JAX key path."""
    return next(getattr(entry, name) for name in ("key", "idx", "name") if hasattr(entry, name))


def path_text(path: KeyPath) -> str:
    """Returns a JAX key path as Python would spell it, such as `["image"][0]`."""
    attribute = jax.tree_util.GetAttrKey
    return "".join(str(e) if isinstance(e, attribute) else tree.subscript(key_of(e)) for e in path)


def _is_entry(value: Any) -> bool:
    """Whether `value` is a leaf of the `sharding` argument. `None` asks for the default."""
    kinds = (Sharding, Format, PartitionSpec, jax.Device)
    return value is None or value is HOST or isinstance(value, kinds)


class Shardings:
    """An `Infeed`'s `sharding` argument, with the mesh and 64-bit mode that it was built under."""

    def __init__(self, sharding: Any) -> None:
        self._tree = sharding
        self.x64 = bool(jax.enable_x64.value)
        self._mesh = jax.sharding.get_mesh()
        self._entries = jax.tree.flatten_with_path(sharding, is_leaf=_is_entry)[0]
        self._host_paths = {tuple(map(key_of, p)) for p, entry in self._entries if entry is HOST}
        for path, entry in self._entries:
            if not _is_entry(entry):
                raise TypeError(
                    f"sharding{path_text(path)} is {entry!r}. Pass a Sharding, a Format, a Device "
                    "or jf.HOST, or a tree of them."
                )
            if isinstance(entry, PartitionSpec) and self._mesh.empty:
                raise SpecError(
                    f"sharding{path_text(path)} is {entry}, which names no mesh. Pass "
                    f"NamedSharding(mesh, {entry}), or call jax.set_mesh first."
                )

    def resolved(self, row_axis: int = 0) -> list[Sharding]:
        """Returns a `Sharding` for each entry other than `jf.HOST`."""
        entries = [entry for _, entry in self._entries if entry is not HOST]
        return [self.resolve(entry, row_axis + 1, row_axis)[0] for entry in entries]

    def devices(self) -> list[Any]:
        """Returns the devices that batches go to, on all hosts, with accelerators first."""
        devices = set().union(*(sharding.device_set for sharding in self.resolved()))
        return sorted(devices, key=lambda device: (device.platform == "cpu", device.id))

    def local_device(self) -> Any:
        """Returns a local device that batches go to, preferring an accelerator."""
        local = (d for d in self.devices() if d.process_index == jax.process_index())
        return next(local, jax.local_devices()[0])

    def stays_on_host(self, path: KeyPath) -> bool:
        """Whether the entry at exactly this path is `jf.HOST`."""
        return tuple(map(key_of, path)) in self._host_paths

    @contextlib.contextmanager
    def user_settings(self) -> Iterator[None]:
        """Enters the 64-bit mode and the mesh, if any, that the `Infeed` was built under."""
        mesh = contextlib.nullcontext() if self._mesh.empty else jax.set_mesh(self._mesh)
        with jax.enable_x64(self.x64), mesh:
            yield

    @contextlib.contextmanager
    def internal_settings(self) -> Iterator[None]:
        """Turns off the caller's mesh and debugging checks, for jaxfeed's own device programs."""
        with (
            jax.enable_x64(self.x64),
            jax.set_mesh(None),
            jax.debug_nans(False),
            jax.debug_infs(False),
            jax.no_tracing(False),
        ):
            yield

    def entries_for(self, paths: Sequence[KeyPath], specs: Sequence[Spec]) -> list[Any]:
        """Returns the entry that covers each leaf. A list matches a tuple, and the reverse.

        An entry for several leaves is fitted to each: it is cut to the leaf's rank, and it leaves
        text on the host.
        """
        entries, used = list[Any](), set()
        for path, spec in zip(paths, specs, strict=True):
            node, depth = self._tree, 0
            while not _is_entry(node):
                try:
                    key = key_of(path[depth])
                    is_indexed = isinstance(node, Mapping) or isinstance(key, int)
                    node = node[key] if is_indexed else getattr(node, key)
                except (LookupError, AttributeError, TypeError):
                    if spec.is_text:
                        break
                    raise SpecError(
                        f"sharding has no entry for batch{path_text(path)}. Add one (jf.HOST "
                        "leaves it on the host), or pass one sharding for the whole batch."
                    ) from None
                depth += 1
            used |= {path[:depth]} if _is_entry(node) else set()
            is_own = (
                depth == len(path) and _is_entry(node) and (node is not None or not spec.is_text)
            )
            entries.append(node if is_own else _fitted(node, spec))
        if len(used) < sum(entry is not None for _, entry in self._entries):
            covered = {path_text(path) for path in used}
            unused = [path_text(p) for p, _ in self._entries if path_text(p) not in covered]
            raise SpecError(
                f"sharding{unused[-1]} matches no field of the batch, which has "
                f"{', '.join('batch' + path_text(path) for path in paths)}. Remove that entry."
            )
        return entries

    def resolve(self, entry: Any, rank: int, row_axis: int) -> tuple[Sharding, Format | None]:
        """Returns a leaf's sharding, and the format to give it on the device if it has one."""
        if isinstance(entry, Format):
            sharding, _ = self.resolve(entry.sharding, rank, row_axis)
            return sharding, None if entry.layout is None else Format(entry.layout, sharding)
        if isinstance(entry, Sharding):
            return entry, None
        if isinstance(entry, PartitionSpec):
            return NamedSharding(self._mesh, entry), None
        if entry is not None:
            return jax.sharding.make_single_device_sharding(entry), None
        mesh = Mesh(np.array(jax.devices()), ("data",)) if self._mesh.empty else self._mesh
        axes = [*[None] * row_axis, mesh.axis_names] if rank > row_axis else []
        return NamedSharding(mesh, PartitionSpec(*axes)), None


def _fitted(entry: Any, spec: Spec) -> Any:
    if spec.is_text:
        return HOST
    if spec.shape is None:
        return entry
    if isinstance(entry, NamedSharding):
        return entry.update(spec=_fitted(entry.spec, spec))
    if isinstance(entry, PartitionSpec) and len(entry.partitions) > len(spec.shape):
        return entry.update(partitions=entry.partitions[: len(spec.shape)])
    return entry


def describe_sharding(sharding: Any) -> str:
    """Returns a description that hosts can compare to check that they use the same sharding."""
    mesh = getattr(sharding, "mesh", None)
    if mesh is None or sharding.is_fully_addressable:
        return type(sharding).__name__
    order = zlib.crc32(mesh.device_ids.tobytes())
    return f"{sharding.spec} over {dict(mesh.shape)} in device order {order:08x}"


def check_fits(name: str, shape: Shape, sharding: Sharding, row_axis: int) -> None:
    """Raises unless `sharding` can split every known axis of `shape` evenly."""
    if not isinstance(sharding, NamedSharding):
        if None not in shape:
            try:
                sharding.shard_shape(tuple(size or 0 for size in shape))
            except (ValueError, AssertionError) as error:
                raise SpecError(f"{name}: {shape} cannot take {sharding}. {error}") from None
        return
    if len(sharding.spec.partitions) > len(shape):
        what = f"has shape {shape}, too few axes" if shape else "is a scalar, with no axis"
        raise SpecError(
            f"{name} {what} for {sharding.spec}. Give it a PartitionSpec with at most "
            f"{len(shape)} entries."
        )
    for axis, (size, entry) in enumerate(zip(shape, sharding.spec.partitions, strict=False)):
        names = () if entry is None else entry if isinstance(entry, tuple) else (entry,)
        parts = math.prod(sharding.mesh.shape[mesh_axis] for mesh_axis in names)
        if size is None or size % parts == 0:
            continue
        over = f"{parts} devices on axis " + " x ".join(f'"{mesh_axis}"' for mesh_axis in names)
        if axis == row_axis:
            raise SpecError(
                f"{name}: {size} rows do not divide over {over}. Use a batch size that is a "
                f'multiple of {parts}, and remainder="drop" or "pad" for a short last batch. '
                f"For bucket(max_tokens=), pass multiple_of={parts}; for a DataLoader, "
                "drop_last=True."
            )
        raise SpecError(
            f"{name}: the {size} entries of axis {axis} do not divide over {over}. Pad or crop "
            f"that axis to a multiple of {parts}, or leave it unsharded."
        )
