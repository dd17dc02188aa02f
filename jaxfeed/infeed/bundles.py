"""Sends several small batches in one transfer, because each transfer has a fixed cost.

The batches are stacked into a bundle on the host, and a jitted function unstacks them on the
devices. Hosts would have to agree on when to call it, so only batches whose devices are all local
are bundled. It takes time to compile, so bundling starts only once the loop proves to be fast.
"""

import collections
import copy
import functools
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax.sharding import NamedSharding, Sharding

from jaxfeed.infeed.placement import Placement
from jaxfeed.infeed.shardings import Shardings
from jaxfeed.iteration.reader import END, Delivery, Reader
from jaxfeed.rows.spec import Array
from jaxfeed.runtime.arena import Arena

_MIN_BATCHES, _MAX_BATCHES, _MAX_BYTES = 4, 32, 16 << 20  # in one bundle
_REALIGN_EVERY = 64  # bundles; realigning sends some batches alone, and may not help
_TRIAL_BATCHES, _FAST_SECONDS = 256, 1.5e-3  # a loop is fast if its mean step in a trial is shorter


class _Stacking:
    """Describes how `count` batches of the same shapes are stacked, placed and unstacked."""

    def __init__(self, placement: Placement, leaves: list[Any], count: int) -> None:
        self.count, self.placement = count, copy.copy(placement)
        self.numbers = [n for n, leaf in enumerate(placement.leaves) if leaf.sharding is not None]
        self._shapes = [leaves[number].shape for number in self.numbers]
        sent = [placement.leaves[number] for number in self.numbers]
        self.placement.leaves = [replace(leaf, sharding=_stacked(leaf.sharding)) for leaf in sent]
        self.unstack: Callable[..., Any] = jax.jit(
            functools.partial(_unstack, count), out_shardings=[[p.sharding for p in sent]] * count
        )

    @classmethod
    def of(cls, placement: Placement, leaves: list[Any]) -> Self | None:
        """Returns the stacking for batches like this one, or `None` if they cannot be bundled."""
        pairs = zip(placement.leaves, leaves, strict=True)
        sent = [(leaf.sharding, value) for leaf, value in pairs if leaf.sharding]
        meshes = {getattr(s, "mesh", None) or frozenset(s.device_set) for s, _ in sent}
        if len(meshes) != 1 or not all(type(v) is np.ndarray and _stacked(s) for s, v in sent):
            return None
        count = min(_MAX_BYTES // max(sum(value.nbytes for _, value in sent), 1), _MAX_BATCHES)
        if count < _MIN_BATCHES:
            return None
        return cls(placement, leaves, 1 << (count.bit_length() - 1))  # a power of two

    def admits(self, leaves: list[Any]) -> bool:
        shapes = [leaves[n].shape for n in self.numbers if type(leaves[n]) is np.ndarray]
        return shapes == self._shapes


class _Bundle(NamedTuple):
    """The batches that one transfer carries."""

    stacking: _Stacking
    members: list[Delivery]


class Bundler:
    """Reads staged batches. While `is_enabled`, it yields them stacked, with their `_Bundle`."""

    def __init__(self, staged: Reader, arena: Arena) -> None:
        self._staged, self._arena = staged, arena
        self.stop, self.close = staged.stop, staged.close
        self.is_enabled = self._saw_first_batch = False
        self._until_realign = 0  # in bundles
        self._stacking: _Stacking | None = None
        self._lookahead: collections.deque[Delivery | Exception] = collections.deque()
        self._send_alone = 0  # how many batches of the lookahead to send unbundled

    def read(self) -> Delivery:
        if self.is_enabled and not self._send_alone and (bundle := self._gather()):
            stacks = [
                _stack([member[0][1][number] for member in bundle.members], self._arena)
                for number in bundle.stacking.numbers
            ]
            return (bundle.stacking.placement, stacks), bundle, None
        self._send_alone = max(self._send_alone - 1, 0)
        delivery = self._lookahead.popleft() if self._lookahead else self._staged.read()
        if isinstance(delivery, Exception):
            raise delivery
        return delivery

    def _gather(self) -> _Bundle | None:
        """Returns a full bundle, or `None` with the batches to send alone left in the lookahead."""
        members: list[Delivery] = []
        while self._stacking is None or len(members) < self._stacking.count:
            if len(members) == len(self._lookahead):
                try:
                    self._lookahead.append(self._staged.read())
                except Exception as error:
                    self._lookahead.append(error)
            delivery = self._lookahead[len(members)]
            if isinstance(delivery, Exception) or delivery[0] is END:
                break
            if not self._saw_first_batch:
                self._saw_first_batch, self._stacking = True, _Stacking.of(*delivery[0])
            if self._stacking is None or not self._stacking.admits(delivery[0][1]):
                break
            members.append(delivery)
            if not self._until_realign and len(members) > 1:
                # A unit's batches are adjacent in memory, so a bundle within one needs no copy.
                # At a gap, send the batches before it alone, and start the next bundle there.
                pair = [member[0][1][self._stacking.numbers[0]] for member in members[-2:]]
                if not _are_consecutive(pair):
                    self._until_realign, self._send_alone = _REALIGN_EVERY, len(members) - 1
                    return None
        else:
            self._lookahead.clear()
            self._until_realign = (self._until_realign or _REALIGN_EVERY) - 1
            return _Bundle(self._stacking, members)
        self._send_alone = len(self._lookahead)
        return None


class Unbundler:
    """Yields transferred batches one at a time, and turns bundling on while the loop is fast."""

    def __init__(self, transfers: Reader, bundler: Bundler, shardings: Shardings) -> None:
        self._transfers, self._bundler, self._shardings = transfers, bundler, shardings
        self.stop = transfers.stop
        self._ready: collections.deque[Delivery] = collections.deque()
        self._count, self._began = 0, time.perf_counter()

    def read(self) -> Delivery:
        self._count += 1
        if self._count % _TRIAL_BATCHES == 0:
            began, self._began = self._began, time.perf_counter()
            self._bundler.is_enabled = self._began - began < _TRIAL_BATCHES * _FAST_SECONDS
        if not self._ready:
            stacks, bundle, _ = delivery = self._transfers.read()
            if not isinstance(bundle, _Bundle):
                return delivery
            with self._shardings.internal_settings():
                unstacked = bundle.stacking.unstack(stacks)
            for member, arrays in zip(bundle.members, unstacked, strict=True):
                (_, leaves), position, counts = member
                for number, array in zip(bundle.stacking.numbers, arrays, strict=True):
                    leaves[number] = array
                self._ready.append((leaves, position, counts))
        return self._ready.popleft()

    def close(self, until: float) -> None:
        self._transfers.close(until)
        self._ready.clear()


def _stacked(sharding: Any) -> Sharding | None:
    """Returns the sharding for a stack of such arrays, or `None` if they cannot be bundled."""
    default_kind = next(iter(sharding.addressable_devices)).default_memory().kind
    if not sharding.is_fully_addressable or sharding.memory_kind != default_kind:
        return None
    if isinstance(sharding, NamedSharding):
        return sharding.update(
            spec=sharding.spec.update(partitions=(None, *sharding.spec.partitions))
        )
    return sharding if sharding.num_devices == 1 else None


def _unstack(count: int, stacks: list[Any]) -> list[list[Any]]:
    return [[stack[number] for stack in stacks] for number in range(count)]


def _are_consecutive(arrays: list[Array]) -> bool:
    first = arrays[0]
    if first.base is None or any(array.base is not first.base for array in arrays):
        return False
    starts = [array.__array_interface__["data"][0] for array in arrays]
    return starts == [starts[0] + number * first.nbytes for number in range(len(arrays))]


def _stack(arrays: list[Array], arena: Arena) -> Array:
    """Stacks row-major arrays. Adjacent ones become one view, which keeps their memory alive."""
    first, shape = arrays[0], (len(arrays), *arrays[0].shape)
    if _are_consecutive(arrays):
        base: Any = first.base
        return np.ndarray(shape, first.dtype, base, first.ctypes.data - base.ctypes.data)
    return np.stack(arrays, out=arena.empty(shape, first.dtype))
