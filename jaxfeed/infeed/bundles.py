"""Moves small batches several to a transfer, since a call costs the same whatever it carries.

A program on the devices parts them again. Several hosts would have to agree on when to run it, so
only batches that stay within this process are bundled. Compiling it takes a moment, so it is done
only for a loop that has shown itself to be very fast.
"""

from __future__ import annotations

import collections
import copy
import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jaxfeed.execution.arena import Arena
from jaxfeed.infeed.placement import Placement
from jaxfeed.infeed.shardings import Shardings
from jaxfeed.iteration.reader import END, Delivery, Reader
from jaxfeed.rows.spec import Array

_MOST_BATCHES, _FEWEST_BATCHES, _MOST_BYTES = 32, 4, 16 << 20
_BUNDLES_AN_ALIGNMENT = 64  # in case it is in vain: it sends some batches alone
_TRIAL_BATCHES, _FAST_SECONDS = 256, 1.5e-3  # a batch


class _Form:
    """How bundles of batches like one are stacked, placed and parted."""

    def __init__(self, placement: Placement, leaves: list[Any], count: int) -> None:
        self.count, self.placement = count, copy.copy(placement)
        self.numbers = [n for n, leaf in enumerate(placement.leaves) if leaf.sharding is not None]
        self._shapes = [leaves[number].shape for number in self.numbers]
        own = [placement.leaves[number] for number in self.numbers]
        self.placement.leaves = [dataclasses.replace(p, sharding=_stacked(p.sharding)) for p in own]
        self.part: Callable[..., Any] = jax.jit(
            functools.partial(_parted, count), out_shardings=[[p.sharding for p in own]] * count
        )

    @classmethod
    def of(cls, placement: Placement, leaves: list[Any]) -> _Form | None:
        placed = [
            (p.sharding, v) for p, v in zip(placement.leaves, leaves, strict=True) if p.sharding
        ]
        homes = {
            getattr(sharding, "mesh", None) or frozenset(sharding.device_set)
            for sharding, _ in placed
        }
        if len(homes) != 1 or not all(type(v) is np.ndarray and _stacked(s) for s, v in placed):
            return None
        most = min(_MOST_BYTES // max(sum(value.nbytes for _, value in placed), 1), _MOST_BATCHES)
        return (
            cls(placement, leaves, 1 << most.bit_length() - 1) if most >= _FEWEST_BATCHES else None
        )

    def admits(self, leaves: list[Any]) -> bool:
        return [getattr(leaves[n], "shape", None) for n in self.numbers] == self._shapes and all(
            type(leaves[n]) is np.ndarray for n in self.numbers
        )


class _Bundle(NamedTuple):
    form: _Form
    members: list[Delivery]


class Bundler:
    """Reads staged batches. While it `is_wanted`, it yields stacks, each with its `_Bundle`."""

    def __init__(self, staged: Reader, arena: Arena) -> None:
        self._staged, self._arena = staged, arena
        self.stop, self.close = staged.stop, staged.close
        self.is_wanted = self._has_looked = False
        self._until_aligning = 0  # in bundles
        self._form: _Form | None = None
        self._held: collections.deque[Delivery | Exception] = collections.deque()
        self._singles = 0  # of those held, to be sent alone

    def read(self) -> Delivery:
        if self.is_wanted and not self._singles and (bundle := self._gather()):
            stacks = [
                _joined([member[0][1][number] for member in bundle.members], self._arena)
                for number in bundle.form.numbers
            ]
            return (bundle.form.placement, stacks), bundle, None
        self._singles = max(self._singles - 1, 0)
        if isinstance(
            found := self._held.popleft() if self._held else self._staged.read(), Exception
        ):
            raise found
        return found

    def _gather(self) -> _Bundle | None:
        """Returns a whole bundle, or else leaves in `_held` what must be sent alone."""
        members: list[Delivery] = []
        while self._form is None or len(members) < self._form.count:
            if len(members) == len(self._held):
                try:
                    self._held.append(self._staged.read())
                except Exception as error:
                    self._held.append(error)
            if isinstance(found := self._held[len(members)], Exception) or found[0] is END:
                break
            if not self._has_looked:
                self._has_looked, self._form = True, _Form.of(*found[0])
            if self._form is None or not self._form.admits(found[0][1]):
                break
            members.append(found)
            if not self._until_aligning and len(members) > 1:
                # Once bundles start where units do, they need no copy.
                pair = [member[0][1][self._form.numbers[0]] for member in members[-2:]]
                if not _are_consecutive(pair):
                    self._until_aligning, self._singles = _BUNDLES_AN_ALIGNMENT, len(members) - 1
                    return None
        else:
            self._held.clear()
            self._until_aligning = (self._until_aligning or _BUNDLES_AN_ALIGNMENT) - 1
            return _Bundle(self._form, members)
        self._singles = len(self._held)
        return None


class Unbundler:
    """Reads what a `Bundler`'s transfers have moved, and yields one batch at a time."""

    def __init__(self, moved: Reader, bundler: Bundler, given: Shardings) -> None:
        self._moved, self._bundler, self._given = moved, bundler, given
        self.stop = moved.stop
        self._ready: collections.deque[Delivery] = collections.deque()
        self._count, self._began = 0, time.perf_counter()

    def read(self) -> Delivery:
        self._count += 1
        if self._count % _TRIAL_BATCHES == 0:
            began, self._began = self._began, time.perf_counter()
            self._bundler.is_wanted = self._began - began < _TRIAL_BATCHES * _FAST_SECONDS
        if not self._ready:
            stacks, bundle, _ = delivery = self._moved.read()
            if not isinstance(bundle, _Bundle):
                return delivery
            with self._given.set_aside():
                parts = bundle.form.part(stacks)
            for ((_, leaves), *notes), arrays in zip(bundle.members, parts, strict=True):
                for number, array in zip(bundle.form.numbers, arrays, strict=True):
                    leaves[number] = array
                self._ready.append((leaves, notes[0], notes[1]))
        return self._ready.popleft()

    def close(self, until: float) -> None:
        self._moved.close(until)
        self._ready.clear()


def _stacked(sharding: Any) -> Sharding | None:
    """Returns the sharding of a stack of arrays that each have this one, if it can be parted."""
    usual = next(iter(sharding.addressable_devices)).default_memory().kind
    if not sharding.is_fully_addressable or sharding.memory_kind != usual:
        return None
    if isinstance(sharding, NamedSharding):
        return sharding.update(spec=PartitionSpec(None, *sharding.spec))
    return sharding if sharding.num_devices == 1 else None


def _parted(count: int, stacks: list[Any]) -> list[list[Any]]:
    return [[stack[number] for stack in stacks] for number in range(count)]


def _are_consecutive(arrays: list[Array]) -> bool:
    first = arrays[0]
    if first.base is None or any(array.base is not first.base for array in arrays):
        return False
    starts = [array.__array_interface__["data"][0] for array in arrays]
    return starts == [starts[0] + number * first.nbytes for number in range(len(arrays))]


def _joined(arrays: list[Array], arena: Arena) -> Array:
    """Stacks row-major arrays. A view keeps their memory from being reused, as they do."""
    first, shape = arrays[0], (len(arrays), *arrays[0].shape)
    if _are_consecutive(arrays):
        base: Any = first.base
        return np.ndarray(shape, first.dtype, base, first.ctypes.data - base.ctypes.data)
    return np.stack(arrays, out=arena.empty(shape, first.dtype))
