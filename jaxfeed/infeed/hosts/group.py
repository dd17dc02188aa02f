"""The hosts that share a feed, and the things that they do together: agree, merge and gather."""

import collections
import functools
import json
import math
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import distributed
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxfeed.errors import SpecError, StateError
from jaxfeed.infeed.hosts.exchange import StoreExchange
from jaxfeed.plan.node import Node
from jaxfeed.runtime import cores

_REFUSED, _PLACE = "refused", "place"
_WAKE_MILLISECONDS = 1000  # a wait inside the runtime does not see Ctrl-C
_LATE_MILLISECONDS = 100  # for each further host, once the time is up
_MOST_NAMED = 8


# Counts the agreements of each group. Hosts make them in the same order, so they count alike.
_rounds: collections.Counter[tuple[int, ...]] = collections.Counter()


class HostGroup:
    """The processes that hold some devices. Each must make the same calls, in the same order."""

    def __init__(self, devices: Sequence[Any], timeout: float | None) -> None:
        self._devices, self._timeout = devices, timeout
        self.processes = tuple(sorted({device.process_index for device in devices}))
        # The coordination service has deadlines and carries text, which collectives do not.
        self._store: Any = distributed.global_state.client
        self._last_round, self._last_merge = -1, ""
        if self._store is None:
            raise SpecError(
                f"The sharding spans {len(self.processes)} hosts, which cannot reach one another. "
                "Call jax.distributed.initialize() first."
            )

    def agree(self, facts: Mapping[str, Any], excused: Callable[[str], bool]) -> None:
        """Raises on every host if two hosts give one name different values, or one comes too late.

        `None` agrees with any value, and `excused` says which names may differ. Each host also
        learns how many of the others run on its machine, and takes only its part of the cores.
        """
        number, facts = self._next_round(), {**facts, _PLACE: cores.place()}
        until = time.monotonic() + (math.inf if self._timeout is None else self._timeout)
        leader, *others = self.processes
        if jax.process_index() == leader:
            reports = {leader: json.loads(json.dumps(facts))}
            for process in others:
                if (theirs := self._await(key := self._key(number, process), until)) is not None:
                    reports[process] = theirs
                    self._store.key_value_delete(key)
            places = collections.Counter(str(each.pop(_PLACE, None)) for each in reports.values())
            verdict: dict[str, Any] = {**self._verdict(reports, excused), _PLACE: places}
            self._store.key_value_set(self._key(number, leader), json.dumps(verdict))
            if (
                len(reports) == len(self.processes) and number
            ):  # then all have read the last verdict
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
        """Replaces `agree` on a host that has failed: the others raise, and none waits."""
        process, reports = jax.process_index(), {_REFUSED: f"{type(error).__name__}: {error}"}
        if process == self.processes[0]:
            reports = self._verdict({process: reports}, lambda name: False)
        self._store.key_value_set(self._key(self._next_round(), process), json.dumps(reports))

    def merge_states(self, step: int, own: Any, merge: Callable[[Any, Any], Any]) -> Any:
        """Returns the JSON values of all hosts, which must all be at `step`, merged into one."""
        until = time.monotonic() + (math.inf if self._timeout is None else self._timeout)
        keys = {p: f"{self._key(self._last_round, p)}-state-{step}" for p in self.processes}
        leader, *others = self.processes
        if jax.process_index() != leader:
            self._store.key_value_set(keys[jax.process_index()], json.dumps(own), True)
            late = [leader] * ((whole := self._await(keys[leader], until)) is None)
        else:
            theirs = {process: self._await(keys[process], until) for process in others}
            if not (late := [process for process in others if theirs[process] is None]):
                whole = functools.reduce(merge, theirs.values(), own)
                self._store.key_value_set(keys[leader], json.dumps(whole), True)
                for key in filter(None, [self._last_merge, *map(keys.get, others)]):
                    self._store.key_value_delete(key)  # all have read the last result by now
                self._last_merge = keys[leader]
        if late:
            raise TimeoutError(
                f"get_state() at step {step} waited {self._timeout:g} s for {name_hosts(late)}. "
                "With lanes=, each host knows only its own lanes' positions, so every host must "
                "call get_state() at the same step, even if only one of them stores the result."
            )
        return whole

    def exchange(self, plan: Node) -> StoreExchange:
        """Returns an exchange whose keys belong to the last agreement."""
        prefix = self._key(self._last_round, self.processes[0])
        return StoreExchange(self._store, prefix, self.processes, plan)

    def gather(self, own: int) -> list[int]:
        """Returns each host's int32, in the order of `processes`. It is a collective."""
        mesh, spread, gather, firsts = self._collective
        with jax.set_mesh(mesh), jax.transfer_guard("allow"):
            cast = jax.make_array_from_callback(
                (mesh.size,), spread, lambda _: np.full(1, own, "i4")
            )
            found: list[int] = np.asarray(gather(cast).addressable_data(0))[firsts].tolist()
        return found

    @functools.cached_property
    def _collective(self) -> tuple[Mesh, NamedSharding, Callable[..., Any], list[int]]:
        mesh = Mesh(np.array(self._devices), ("hosts",))
        gather = jax.jit(_unchanged, out_shardings=NamedSharding(mesh, PartitionSpec()))
        places = {device.process_index: place for place, device in enumerate(self._devices)}
        firsts = [places[process] for process in self.processes]
        return mesh, NamedSharding(mesh, PartitionSpec("hosts")), gather, firsts

    def _next_round(self) -> int:
        _rounds[self.processes] += 1
        self._last_round = _rounds[self.processes] - 1
        return self._last_round

    def _key(self, number: int, process: int) -> str:
        return f"jaxfeed/{zlib.crc32(repr(self.processes).encode())}/{number}/{process}"

    def _await(self, key: str, until: float) -> Any:
        while True:
            patience = _WAKE_MILLISECONDS if time.monotonic() < until else _LATE_MILLISECONDS
            try:
                return json.loads(self._store.blocking_key_value_get(key, patience))
            except jax.errors.JaxRuntimeError as error:
                if "DEADLINE_EXCEEDED" not in str(error):
                    raise
                if time.monotonic() >= until:
                    return None

    def _late(self, processes: list[int]) -> dict[str, str]:
        message = (
            f"{name_hosts(processes)} did not start this Infeed within {self._timeout:g} s. "
            "Every host must start the same feeds, and call set_state and skip, in the same order. "
            "If a host is only slow, raise Infeed's timeout=."
        )
        return {"late": message}

    def _verdict(self, reports: dict[int, Any], excused: Callable[[str], bool]) -> dict[str, str]:
        """Returns what the first host tells the others: who is late, or what differs."""
        for process, facts in reports.items():
            if _REFUSED in facts:
                return {"differs": f"Host {process} could not start. {facts[_REFUSED]}"}
        if late := [process for process in self.processes if process not in reports]:
            return self._late(late)
        holders: dict[str, dict[str, list[int]]] = {}
        for process, facts in reports.items():
            for name, value in facts.items():
                if value is not None:
                    holders.setdefault(name, {}).setdefault(str(value), []).append(process)
        differences = [
            f"{name}: "
            + ", but ".join(f"{v} on {name_hosts(p)}" for v, p in list(values.items())[:2])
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


def name_hosts(processes: list[int]) -> str:
    more = f" and {len(processes) - _MOST_NAMED} more" * (len(processes) > _MOST_NAMED)
    return f"host{'s' * (len(processes) > 1)} {', '.join(map(str, processes[:_MOST_NAMED]))}{more}"
