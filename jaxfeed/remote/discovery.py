"""Resolves addresses to workers, and checks that they all serve the same plan and data."""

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

from jaxfeed.errors import SpecError, WorkerError
from jaxfeed.plan.contracts.operation import DIGESTS
from jaxfeed.remote import security
from jaxfeed.remote.transport import Call, CallError, Connection, Settings

Addresses: TypeAlias = str | Iterable[str] | Callable[[], Iterable[str]]

_RETRY_SECONDS = 0.2
_STRAGGLER_SECONDS = 1.0  # how long to wait for the rest, once enough have answered
_TRANSIENT_CODES = (
    StatusCode.UNAVAILABLE,
    StatusCode.DEADLINE_EXCEEDED,
    StatusCode.CANCELLED,
    StatusCode.RESOURCE_EXHAUSTED,
)


class Target(NamedTuple):
    """One worker's `IP:PORT`, and the DNS name that resolved to it, if any."""

    address: str
    name: str | None = None


def _resolve(address: str) -> list[Target]:
    host, port = security.host_and_port(address)
    if security.ip_of(host):
        return [Target(f"{host}:{port}")]
    try:
        entries = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except socket.gaierror:
        return []
    ips = sorted({str(entry[4][0]) for entry in entries})
    return [Target(f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}", host) for ip in ips]


@dataclasses.dataclass(frozen=True, eq=False)
class Replicas:
    """Lists the workers that serve one plan. It holds no connection, so a plan can contain it.

    Attributes:
        initial: The workers that were listed at the start, with the concurrency of each.
    """

    addresses: tuple[str, ...] | Callable[[], Iterable[str]]
    settings: Settings
    identity: str = ""
    initial: dict[Target, int] = dataclasses.field(default_factory=dict)

    @property
    def may_change(self) -> bool:
        if callable(self.addresses):
            return True
        return not all(security.ip_of(address.rpartition(":")[0]) for address in self.addresses)

    def names(self) -> list[str]:
        return list(self.addresses() if callable(self.addresses) else self.addresses)

    def look_up(self) -> list[Target]:
        return list(dict.fromkeys(target for name in self.names() for target in _resolve(name)))


def find(addresses: Addresses, settings: Settings, min_workers: int | None) -> tuple[Replicas, str]:
    """Waits for `min_workers`, or one at each address. Returns the replicas and their plan."""
    if not callable(addresses):
        names = addresses.split(",") if isinstance(addresses, str) else addresses
        addresses = tuple(map(security.normalised, names))
        if not addresses:
            raise SpecError("connect was given no address. Pass at least one.")
    replicas, until = Replicas(addresses, settings), time.monotonic() + settings.timeout
    answers: dict[Target, Any] = {}
    faults: dict[Target, str] = {}
    while True:
        listed = {name: _resolve(name) for name in replicas.names()}

        def is_enough(listed: dict[str, list[Target]] = listed) -> bool:
            if min_workers is not None:
                return len(answers) >= min_workers
            return bool(listed) and all(answers.keys() & targets for targets in listed.values())

        waiting = {target for targets in listed.values() for target in targets} - answers.keys()
        _describe_all(waiting, settings, until, answers, faults, is_enough)
        if is_enough():
            break
        if time.monotonic() + _RETRY_SECONDS >= until:
            silent = [name for name, targets in listed.items() if not answers.keys() & targets]
            causes = [fault for t, fault in list(faults.items())[:16] if t not in answers]
            causes += [f"{name} is not a known name." for name in silent if not listed[name]]
            raise WorkerError(
                f"Only {len(answers)} worker(s) answered within {settings.timeout:g} s, and none "
                f"at {silent}. Check each address, its TLS, and that its worker has started. To "
                "begin without some, pass min_workers=." + "".join(f"\n  {c}" for c in causes)
            )
        time.sleep(_RETRY_SECONDS)
    _check_replicas(answers)
    one = next(iter(answers.values()))
    initial = {t: max(answers.get(t, one).concurrency, 1) for ts in listed.values() for t in ts}
    return dataclasses.replace(replicas, identity=one.identity, initial=initial), one.plan


def _describe_all(
    targets: set[Target],
    settings: Settings,
    until: float,
    answers: dict[Target, Any],
    faults: dict[Target, str],
    is_enough: Callable[[], bool],
) -> None:
    """Asks each target for its description, and records the result in `answers` or `faults`."""
    done: queue.SimpleQueue[Call[Any]] = queue.SimpleQueue()
    calls: dict[Call[Any], Target] = {}
    with contextlib.ExitStack() as stack:
        for target in sorted(targets, key=lambda target: target.address):
            connection = Connection(target.address, settings, target.name)
            stack.callback(connection.close)
            timeout = max(until - time.monotonic(), 0.01)
            call = Call(functools.partial(connection.describe, timeout=timeout), done.put)
            calls[call] = target
            call.thread.start()
        for _ in calls:
            try:
                call = done.get(timeout=_STRAGGLER_SECONDS if is_enough() else None)
            except queue.Empty:
                return
            if call.error is None:
                answers[calls[call]] = call.value
            elif isinstance(call.error, CallError) and call.error.code in _TRANSIENT_CODES:
                faults[calls[call]] = str(call.error)
            else:
                raise call.error


def _check_replicas(answers: dict[Target, Any]) -> None:
    (first, ours), *others = sorted(answers.items(), key=lambda pair: pair[0].address)
    for target, theirs in others:
        if theirs.identity != ours.identity:
            parts = (json.loads(answer.plan)["parts"] for answer in (ours, theirs))
            digests = ([part["digests"][-1][1] for part in each] for each in parts)
            pairs = list(zip(*digests, strict=False))
            differing = [what for k, what in DIGESTS.items() if any(a[k] != b[k] for a, b in pairs)]
            rest = "their specs or later stages"
            if theirs.plan == ours.plan:
                rest = "the code of their functions, or the values of their first items"
            raise WorkerError(
                f"The workers {first.address} and {target.address} are not replicas: they differ "
                f"in {'; and in '.join(differing) or rest}. Give them the same code, config and "
                "data. If they hold different shards, connect to each apart, and concatenate or "
                "mix those."
            )
