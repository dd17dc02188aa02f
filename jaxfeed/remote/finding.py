"""Finds the workers behind some addresses, and checks that they are replicas."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import queue
import socket
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

from grpc import StatusCode

from jaxfeed.contracts.operation import DIGESTS
from jaxfeed.errors import SpecError, WorkerError
from jaxfeed.remote import security
from jaxfeed.remote.transport import Call, CallError, Connection, Settings

Addresses: TypeAlias = str | Iterable[str] | Callable[[], Iterable[str]]

_PAUSE_SECONDS = 0.2
_STRAGGLER_SECONDS = 1.0  # how long to wait for the rest, once enough have answered
_MAY_PASS = (
    StatusCode.UNAVAILABLE,
    StatusCode.DEADLINE_EXCEEDED,
    StatusCode.CANCELLED,
    StatusCode.RESOURCE_EXHAUSTED,
)


class Target(NamedTuple):
    address: str
    name: str | None = None  # the DNS name that led to it


def _targets(address: str) -> list[Target]:
    host, port = security.host_and_port(address)
    if security.ip_of(host):
        return [Target(f"{host}:{port}")]
    with contextlib.suppress(socket.gaierror):
        found = {
            str(entry[4][0]) for entry in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        }
        return [
            Target(f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}", host) for ip in sorted(found)
        ]
    return []


@dataclasses.dataclass(frozen=True, eq=False)
class Replicas:
    """Workers that serve one plan. It holds no connection, so plans that use it stay values.

    Attributes:
        first: The workers that were found at the start, with the concurrency of each.
    """

    given: tuple[str, ...] | Callable[[], Iterable[str]]
    settings: Settings
    identity: str = ""
    first: dict[Target, int] = dataclasses.field(default_factory=dict)

    @property
    def may_change(self) -> bool:
        return callable(self.given) or not all(
            security.ip_of(a.rpartition(":")[0]) for a in self.given
        )

    def names(self) -> list[str]:
        return list(self.given() if callable(self.given) else self.given)

    def look_up(self) -> list[Target]:
        return list(dict.fromkeys(target for name in self.names() for target in _targets(name)))


def find(addresses: Addresses, settings: Settings, fewest: int | None) -> tuple[Replicas, str]:
    """Returns the replicas and their description, once `fewest`, or each name, has answered."""
    given = addresses.split(",") if isinstance(addresses, str) else addresses
    if not callable(given):
        given = tuple(map(security.normalised, given))
        if not given:
            raise SpecError("connect was given no address. Pass at least one.")
    replicas, until = Replicas(given, settings), time.monotonic() + settings.timeout
    answers: dict[Target, Any] = {}
    faults: dict[Target, str] = {}
    while True:
        listed = {name: _targets(name) for name in replicas.names()}

        def is_enough(listed: dict[str, list[Target]] = listed) -> bool:
            if fewest is not None:
                return len(answers) >= fewest
            return bool(listed) and all(answers.keys() & targets for targets in listed.values())

        waiting = {target for targets in listed.values() for target in targets} - answers.keys()
        _ask_all(waiting, settings, until, answers, faults, is_enough)
        if is_enough():
            break
        if time.monotonic() + _PAUSE_SECONDS >= until:
            silent = [name for name, targets in listed.items() if not answers.keys() & targets]
            causes = "".join(
                f"\n  {fault}" for t, fault in list(faults.items())[:16] if t not in answers
            )
            causes += "".join(
                f"\n  {name} is not a known name." for name in silent if not listed[name]
            )
            raise WorkerError(
                f"Only {len(answers)} worker(s) answered within {settings.timeout:g} s, and none "
                f"at {silent}. Check each address, its TLS, and that its worker has started. To "
                f"begin without some, pass min_workers=.{causes}"
            )
        time.sleep(_PAUSE_SECONDS)
    _check_alike(answers)
    one = next(iter(answers.values()))
    first = {t: max(answers.get(t, one).concurrency, 1) for ts in listed.values() for t in ts}
    return dataclasses.replace(replicas, identity=one.identity, first=first), one.plan


def _ask_all(
    targets: set[Target],
    settings: Settings,
    until: float,
    answers: dict[Target, Any],
    faults: dict[Target, str],
    is_enough: Callable[[], bool],
) -> None:
    done: queue.SimpleQueue[Call[Any]] = queue.SimpleQueue()
    calls: dict[Call[Any], Target] = {}
    with contextlib.ExitStack() as stack:
        for target in sorted(targets, key=lambda target: target.address):
            connection = stack.enter_context(
                contextlib.closing(Connection(target.address, settings, target.name))
            )
            ask = functools.partial(
                connection.describe, timeout=max(until - time.monotonic(), 0.01)
            )
            calls[call := Call(ask, done.put)] = target
            call.thread.start()
        for _ in calls:
            try:
                call = done.get(timeout=_STRAGGLER_SECONDS if is_enough() else None)
            except queue.Empty:
                return
            if call.error is None:
                answers[calls[call]] = call.value
            elif isinstance(call.error, CallError) and call.error.code in _MAY_PASS:
                faults[calls[call]] = str(call.error)
            else:
                raise call.error


def _check_alike(answers: dict[Target, Any]) -> None:
    (first, ours), *others = sorted(answers.items(), key=lambda pair: pair[0].address)
    for target, theirs in others:
        if theirs.identity != ours.identity:
            parts = (json.loads(answer.plan)["parts"] for answer in (ours, theirs))
            pairs = [
                (a["digests"][-1][1], b["digests"][-1][1]) for a, b in zip(*parts, strict=False)
            ]
            differing = [
                what for name, what in DIGESTS.items() if any(a[name] != b[name] for a, b in pairs)
            ]
            rest = (
                "the values of their first items"
                if theirs.plan == ours.plan
                else "their specs or later stages"
            )
            raise WorkerError(
                f"The workers {first.address} and {target.address} are not replicas: they differ "
                f"in {'; and in '.join(differing) or rest}. Give them the same config and data. If "
                "they hold different shards, connect to each apart, and concatenate or mix those."
            )
