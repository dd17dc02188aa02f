"""The little that hosts say to one another. All of it runs on the consumer's thread."""

from __future__ import annotations

import collections
import functools
import json
import logging
import math
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import distributed
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxfeed.errors import DataError, SpecError, StateError
from jaxfeed.execution import cores
from jaxfeed.iteration.reader import END, Delivery, Reader

_REFUSED, _PLACE = "refused", "place"
_FAILED, _ENDED = -1, 0
_WAKE_MILLISECONDS = 1000  # a wait inside the runtime does not see Ctrl-C
_MOST_NAMED = 8
_ONE_DROPPED = collections.Counter({"dropped_batches": 1})

# Hosts start their feeds in the same order, as they do their programs; so they count alike.
_rounds: collections.Counter[tuple[int, ...]] = collections.Counter()


class Hosts:
    """The processes whose devices a feed uses, of which this is one of several."""

    def __init__(self, devices: Sequence[Any], timeout: float | None) -> None:
        self._devices, self._timeout = devices, timeout
        self.processes = tuple(sorted({device.process_index for device in devices}))
        # The coordination service has deadlines and carries text, which collectives do not.
        self._store: Any = distributed.global_state.client
        if self._store is None:
            raise SpecError(
                f"The sharding spans {len(self.processes)} hosts, which cannot reach one another. "
                "Call jax.distributed.initialize() first."
            )

    def check_alike(
        self, facts: Mapping[str, Any], excused: Callable[[str], bool] = lambda name: False
    ) -> None:
        """Raises on every host if two give a name different values, other than `None`.

        On the way, each host learns how many of the others draw on its cores.
        """
        number, facts = self._next_round(), {**facts, _PLACE: cores.place()}
        until = time.monotonic() + (math.inf if self._timeout is None else self._timeout)
        leader, *others = self.processes
        if jax.process_index() == leader:
            said = {leader: json.loads(json.dumps(facts))}
            for process in others:
                if (theirs := self._await(key := self._key(number, process), until)) is not None:
                    said[process] = theirs
                    self._store.key_value_delete(key)
            places = collections.Counter(str(each.pop(_PLACE, None)) for each in said.values())
            verdict: dict[str, Any] = {**self._verdict(said, excused), _PLACE: places}
            self._store.key_value_set(self._key(number, leader), json.dumps(verdict))
            if len(said) == len(self.processes) and number:  # then all have read the last verdict
                self._store.key_value_delete(self._key(number - 1, leader))
        else:
            self._store.key_value_set(self._key(number, jax.process_index()), json.dumps(facts))
            verdict = self._await(self._key(number, leader), until) or self._late([leader])
        cores.share_among(verdict.get(_PLACE, {}).get(str(facts[_PLACE]), 1))
        if verdict.get("late"):
            raise TimeoutError(verdict["late"])
        if verdict.get("differs"):
            raise StateError(verdict["differs"])

    def refuse(self, error: Exception) -> None:
        """Tells the hosts that are about to check that this one cannot start, without waiting."""
        process, said = jax.process_index(), {_REFUSED: f"{type(error).__name__}: {error}"}
        if process == self.processes[0]:
            said = self._verdict({process: said}, lambda name: False)
        self._store.key_value_set(self._key(self._next_round(), process), json.dumps(said))

    def votes(self, own: int) -> list[int]:
        """Returns every host's number, in the order of `processes`."""
        mesh, spread, gather, firsts = self._ballot
        with jax.set_mesh(mesh):
            cast = jax.make_array_from_callback(
                (mesh.size,), spread, lambda _: np.full(1, own, "i4")
            )
            found: list[int] = np.asarray(gather(cast).addressable_data(0))[firsts].tolist()
        return found

    @functools.cached_property
    def _ballot(self) -> tuple[Mesh, NamedSharding, Callable[..., Any], list[int]]:
        mesh = Mesh(np.array(self._devices), ("hosts",))
        gather = jax.jit(_unchanged, out_shardings=NamedSharding(mesh, PartitionSpec()))
        places = {device.process_index: place for place, device in enumerate(self._devices)}
        firsts = [places[process] for process in self.processes]
        return mesh, NamedSharding(mesh, PartitionSpec("hosts")), gather, firsts

    def _next_round(self) -> int:
        _rounds[self.processes] += 1
        return _rounds[self.processes] - 1

    def _key(self, number: int, process: int) -> str:
        return f"jaxfeed/{zlib.crc32(repr(self.processes).encode())}/{number}/{process}"

    def _await(self, key: str, until: float) -> Any:
        while True:
            try:
                return json.loads(self._store.blocking_key_value_get(key, _WAKE_MILLISECONDS))
            except jax.errors.JaxRuntimeError as error:
                if "DEADLINE_EXCEEDED" not in str(error):
                    raise
                if time.monotonic() >= until:
                    return None

    def _late(self, processes: list[int]) -> dict[str, str]:
        message = (
            f"{_named(processes)} did not start this Infeed within {self._timeout:g} s. Every host "
            "must start the same feeds, and call set_state and skip, in the same order. If a host "
            "is only slow, raise Infeed's timeout=."
        )
        return {"late": message}

    def _verdict(self, said: dict[int, Any], excused: Callable[[str], bool]) -> dict[str, str]:
        for process, facts in said.items():
            if _REFUSED in facts:
                return {"differs": f"Host {process} could not start. {facts[_REFUSED]}"}
        if late := [process for process in self.processes if process not in said]:
            return self._late(late)
        holders: dict[str, dict[str, list[int]]] = {}
        for process, facts in said.items():
            for name, value in facts.items():
                if value is not None:
                    holders.setdefault(name, {}).setdefault(str(value), []).append(process)
        differences = [
            f"{name}: " + ", but ".join(f"{v} on {_named(p)}" for v, p in list(values.items())[:2])
            for name, values in holders.items()
            if len(values) > 1 and not excused(name)
        ]
        message = (
            f"The hosts differ in {'; and in '.join(differences)}. Give every host the same "
            "script, flags, files and checkpoint; leave the splitting of rows to the Infeed."
        )
        return {"differs": message if differences else ""}


def _unchanged(value: Any) -> Any:
    return value


def _named(processes: list[int]) -> str:
    more = f" and {len(processes) - _MOST_NAMED} more" * (len(processes) > _MOST_NAMED)
    return f"host{'s' * (len(processes) > 1)} {', '.join(map(str, processes[:_MOST_NAMED]))}{more}"


class InStep:
    """Hands out a live input's batch only if every host has one, of the same shapes.

    Args:
        check: Called once, when the first batch is at hand or is known not to come.
    """

    def __init__(self, batches: Reader, hosts: Hosts, check: Callable[[], None]) -> None:
        self._batches, self._hosts = batches, hosts
        self._check: Callable[[], None] | None = check
        self._stopped = False

    def stop(self) -> None:
        self._stopped = True
        self._batches.stop()

    def close(self, until: float) -> None:
        self._stopped = True
        self._batches.close(until)

    def read(self) -> Delivery:
        try:
            leaves, position, counts = delivery = self._batches.read()
        except Exception as error:
            self._tell(error)
            raise
        if isinstance(position, Exception):
            self._tell(position)
            return delivery
        check, self._check = self._check, None
        if check:
            check()
        shapes = [] if leaves is END else [a.shape for a in leaves if isinstance(a, jax.Array)]
        own = _ENDED if leaves is END else zlib.crc32(repr(shapes).encode()) >> 1 | 1
        votes = dict(zip(self._hosts.processes, self._hosts.votes(own), strict=True))
        if failed := [process for process, vote in votes.items() if vote == _FAILED]:
            raise DataError(f"The input failed on {_named(failed)}. See the error there.")
        if leaves is END:
            return delivery
        if ended := [process for process, vote in votes.items() if vote == _ENDED]:
            logging.getLogger("jaxfeed").warning(
                "The input has ended on %s, so the rest of this host's is left out.", _named(ended)
            )
            return END, None, collections.Counter(counts or {}) + _ONE_DROPPED
        if others := [process for process, vote in votes.items() if vote != own]:
            raise SpecError(
                f"The batch has the shapes {shapes} here, but others on {_named(others)}. Every "
                "host must supply the same shapes: pad to a fixed size, and drop or pad a short "
                "last batch."
            )
        return delivery

    def _tell(self, error: Exception) -> None:
        if self._check:
            self._hosts.refuse(error)
        elif not self._stopped:
            self._hosts.votes(_FAILED)
