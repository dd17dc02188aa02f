"""Works out where each leaf of a batch goes, and whether its shape can go there."""

from __future__ import annotations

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
from jaxfeed.rows.spec import Shape

KeyPath: TypeAlias = tuple[Any, ...]


def key_of(entry: Any) -> Any:
    """Returns the dict key, position or attribute name in one entry of a JAX key path."""
    return next(getattr(entry, name) for name in ("key", "idx", "name") if hasattr(entry, name))


def path_text(path: KeyPath) -> str:
    attribute = jax.tree_util.GetAttrKey
    return "".join(str(e) if isinstance(e, attribute) else tree.subscript(key_of(e)) for e in path)


def _is_entry(value: Any) -> bool:
    kinds = (Sharding, Format, PartitionSpec, jax.Device)
    return value is None or value is HOST or isinstance(value, kinds)


class Shardings:
    """An `Infeed`'s `sharding` argument, with the thread's mesh and 64-bit mode at that moment."""

    def __init__(self, given: Any) -> None:
        self._given = given
        self.x64 = bool(jax.enable_x64.value)
        self._ambient = jax.sharding.get_mesh()
        self._entries = jax.tree.flatten_with_path(given, is_leaf=_is_entry)[0]
        self._host_paths = {tuple(map(key_of, p)) for p, entry in self._entries if entry is HOST}
        for path, entry in self._entries:
            if not _is_entry(entry):
                raise TypeError(
                    f"sharding{path_text(path)} is {entry!r}. Pass a Sharding, a Format, a Device "
                    "or jf.HOST, or a tree of them."
                )
            if isinstance(entry, PartitionSpec) and self._ambient.empty:
                raise SpecError(
                    f"sharding{path_text(path)} is {entry}, which names no mesh. Pass "
                    f"NamedSharding(mesh, {entry}), or call jax.set_mesh first."
                )

    def resolved(self, row_axis: int = 0) -> list[Sharding]:
        """Returns the shardings that were given, or stand for the default."""
        chosen = [entry for _, entry in self._entries if entry is not HOST]
        return [self.resolve(entry, row_axis + 1, row_axis)[0] for entry in chosen]

    def devices(self) -> list[Any]:
        """Returns the devices that batches go to, on all hosts."""
        found = set().union(*(sharding.device_set for sharding in self.resolved()))
        return sorted(found, key=lambda device: (device.platform == "cpu", device.id))

    def any_device(self) -> Any:
        """Returns a local device that batches will go to: an accelerator, if any is."""
        own = (device for device in self.devices() if device.process_index == jax.process_index())
        return next(own, jax.local_devices()[0])

    def stays_on_host(self, path: KeyPath) -> bool:
        """Whether `jf.HOST` was given for exactly this place."""
        return tuple(map(key_of, path)) in self._host_paths

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        """Brings back the 64-bit mode, and the mesh if there was one."""
        mesh = contextlib.nullcontext() if self._ambient.empty else jax.set_mesh(self._ambient)
        with jax.enable_x64(self.x64), mesh:
            yield

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """For our own programs, to which the caller's mesh and debugging checks do not apply."""
        with (
            jax.enable_x64(self.x64),
            jax.set_mesh(None),
            jax.debug_nans(False),
            jax.debug_infs(False),
            jax.no_tracing(False),
        ):
            yield

    def entries_for(self, paths: Sequence[KeyPath]) -> list[Any]:
        """Returns the entry that covers each leaf. Lists and tuples stand in for one another."""
        found, used = [], set()
        for path in paths:
            node, depth = self._given, 0
            while not _is_entry(node):
                try:
                    node = _child(node, path, depth)
                except (LookupError, AttributeError, TypeError):
                    raise SpecError(
                        f"sharding has no entry for batch{path_text(path)}. Add one (jf.HOST "
                        "leaves it on the host), or pass one sharding for the whole batch."
                    ) from None
                depth += 1
            found.append(node)
            used.add(path[:depth])
        if len(used) < sum(entry is not None for _, entry in self._entries):
            covered = {path_text(path) for path in used}
            spare = [path_text(p) for p, _ in self._entries if path_text(p) not in covered]
            raise SpecError(
                f"sharding{spare[-1]} matches no field of the batch, which has "
                f"{', '.join('batch' + path_text(path) for path in paths)}. Remove that entry."
            )
        return found

    def resolve(self, entry: Any, rank: int, row_axis: int) -> tuple[Sharding, Format | None]:
        """Returns a leaf's sharding, and the format to give it on the device if it has one."""
        if isinstance(entry, Format):
            sharding, _ = self.resolve(entry.sharding, rank, row_axis)
            return sharding, None if entry.layout is None else Format(entry.layout, sharding)
        if isinstance(entry, Sharding):
            return entry, None
        if isinstance(entry, PartitionSpec):
            return NamedSharding(self._ambient, entry), None
        if entry is not None:
            return jax.sharding.make_single_device_sharding(entry), None
        mesh = Mesh(np.array(jax.devices()), ("data",)) if self._ambient.empty else self._ambient
        axes = [*[None] * row_axis, mesh.axis_names] if rank > row_axis else []
        return NamedSharding(mesh, PartitionSpec(*axes)), None


def _child(node: Any, path: KeyPath, depth: int) -> Any:
    key = key_of(path[depth])
    if isinstance(node, Mapping) or isinstance(key, int):
        return node[key]
    return getattr(node, key)


def describe(sharding: Any) -> str:
    """Returns text that is the same on all hosts if and only if the sharding is."""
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
    if len(sharding.spec) > len(shape):
        what = f"has shape {shape}, too few axes" if shape else "is a scalar, with no axis"
        raise SpecError(
            f"{name} {what} for {sharding.spec}. Give this field a sharding of its own, such as "
            "NamedSharding(mesh, P()) to replicate it."
        )
    for axis, (size, entry) in enumerate(zip(shape, sharding.spec, strict=False)):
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
