"""Implements a worker's `Describe` and `Fetch` calls, for gRPC and for in-process clients."""

from __future__ import annotations

import collections
import contextlib
import hashlib
import itertools
import json
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from google.protobuf.message import DecodeError
from grpc import StatusCode

from jaxfeed.errors import ClosedError
from jaxfeed.plan.node import Node
from jaxfeed.plan.request import Report
from jaxfeed.plan.run import Run
from jaxfeed.remote import description, messages, security, wire
from jaxfeed.remote.messages import InvalidError, require
from jaxfeed.remote.parts import Part
from jaxfeed.remote.security import Credentials
from jaxfeed.remote.stretches import Stretches
from jaxfeed.runtime import cores, lifetime
from jaxfeed.runtime.context import Context
from jaxfeed.runtime.executors import Executor
from jaxfeed.saving import identity
from jaxfeed.storage.results import ResultCache

STUCK_SECONDS = 60.0
BY_ADDRESS: dict[str, Service] = {}  # this process's workers, which its clients call directly


class RefusedError(Exception):
    """The worker rejects a call. The client receives `code` as the gRPC status."""

    def __init__(self, code: StatusCode, details: str) -> None:
        super().__init__(details)
        self.code = code


class Service:
    """Answers serialised requests for the parts of a plan, `concurrency` of them at a time."""

    def __init__(
        self, plan: Node, kind: str, executor: Executor, credentials: Credentials, cache_bytes: int
    ) -> None:
        found, whole = description.split(plan)
        stages, self._credentials = [stage for stage, _ in found], credentials
        self._parts = list(itertools.starmap(Part, found))
        parts = [part.summary for part in self._parts]
        text = json.dumps(
            {"version": description.VERSION, "kind": kind, "parts": parts, "whole": whole}
        )
        samples = "".join(part.sample for part in self._parts)
        self._identity = hashlib.blake2b(
            (text + samples + identity.code_hash(plan)).encode(), digest_size=8
        ).hexdigest()
        self.concurrency = cores.usable() if executor.n is None else max(executor.n, 1)
        described = messages.Description(
            identity=self._identity, plan=text, concurrency=self.concurrency
        )
        self._description: bytes = described.SerializeToString()
        self._compute_slots = threading.Semaphore(self.concurrency)
        self._computing: dict[Callable[[], bool], float] = {}  # when each call in a slot began
        self._results = ResultCache(cache_bytes)
        self._lock = threading.Lock()
        self._counts: collections.Counter[str] = collections.Counter()
        self._is_closed = False
        self._in_order = {
            number: Stretches(stage, summary["most_items"], self.concurrency, executor.memory)
            for number, (stage, summary) in enumerate(zip(stages, parts, strict=True))
            if summary["traits"]["is_remote_stream"]
        }
        self._run = Run(executor, plan)

    def describe(self, metadata: Any) -> bytes:
        self._check_access(metadata)
        if self.is_stuck():  # so that clients do not take the worker back
            raise RefusedError(
                StatusCode.UNAVAILABLE, "It is stuck in abandoned calls. Restart it."
            )
        return self._description

    def fetch(
        self,
        payload: bytes,
        metadata: Any,
        on_start: Callable[[], None],
        is_wanted: Callable[[], bool],
    ) -> Iterator[bytes]:
        self._check_access(metadata)
        try:
            request = messages.FetchRequest.FromString(payload)
        except DecodeError as error:
            raise self._refusal(
                StatusCode.INVALID_ARGUMENT, f"It is no FetchRequest ({error})."
            ) from None
        if request.identity != self._identity:
            raise self._refusal(
                StatusCode.FAILED_PRECONDITION, "It serves another plan or other data."
            )
        if request.part >= len(self._parts):
            raise self._refusal(StatusCode.INVALID_ARGUMENT, f"There is no part {request.part}.")
        report, context = Report(), self._run.context.for_one_call(is_wanted)
        with self._compute_slot(is_wanted):
            on_start()
            responses = self._answer(request, context, report)
        for response in responses:
            self._count(sent_bytes=len(response))
            yield response

    def is_stuck(self) -> bool:
        """Whether every slot has long been held by a call whose client has given up on it."""
        long_ago, calls = time.monotonic() - STUCK_SECONDS, list(self._computing.items())
        return sum(began < long_ago and not wanted() for wanted, began in calls) >= self.concurrency

    @contextlib.contextmanager
    def _compute_slot(self, is_wanted: Callable[[], bool]) -> Iterator[None]:
        while not self._compute_slots.acquire(timeout=1):  # or abandoned calls would pile up
            if not is_wanted():
                raise RefusedError(StatusCode.CANCELLED, "The call has been cancelled.")
        self._computing[is_wanted] = time.monotonic()
        try:
            yield
        finally:
            self._computing.pop(is_wanted, None)
            self._compute_slots.release()

    def _answer(self, request: Any, context: Context, report: Report) -> Iterator[bytes]:
        began = time.perf_counter()
        try:
            context.check_open()
            require(
                request.HasField("stretch") == (request.part in self._in_order),
                "it does not fit the part",
            )
            if stretches := self._in_order.get(request.part):
                columns, marks = stretches.answer(request.stretch, self._run, self._results)
            else:
                part, marks = self._parts[request.part], []
                columns = part.answer(request, self._run, context, report, self._results)
        except InvalidError as error:
            raise self._refusal(
                StatusCode.INVALID_ARGUMENT, f"The request is wrong: {error}."
            ) from None
        except (Exception, SystemExit) as error:
            with contextlib.suppress(ClosedError):
                context.check_open()  # an error that stopping caused is not the plan's failure
                self._count(failures=1)
                failure = messages.encode_failure(error, report.failed_step)
                return wire.write([], False, failure=failure)
            raise RefusedError(
                StatusCode.CANCELLED, "The call or the worker has stopped."
            ) from None
        self._count(requests=1, compute_seconds=time.perf_counter() - began)
        counts = [{"name": n, "places": at.tolist(), "amount": k} for n, at, k in report.counted]
        return wire.write(columns, request.compress, counts=counts, marks=marks)

    def stats(self) -> dict[str, float]:
        names = ("requests", "failures", "refusals", "sent_bytes", "compute_seconds")
        return {name: self._counts[name] for name in names} | {
            "cache_hits": self._results.hits,
            "cache_misses": self._results.misses,
            "cache_bytes": self._results.nbytes,
        }

    def close(self) -> None:
        self._is_closed = True
        self._run.stop()
        for stretches in self._in_order.values():
            stretches.close()
        self._run.close(lifetime.deadline())
        self._results.clear()

    def _check_access(self, metadata: Any) -> None:
        if self._is_closed:
            raise RefusedError(StatusCode.CANCELLED, "The worker has stopped.")
        if not security.has_valid_token(self._credentials, metadata):
            raise self._refusal(
                StatusCode.UNAUTHENTICATED,
                "The token is missing or wrong. A worker that has none admits only its own user.",
            )

    def _refusal(self, code: StatusCode, details: str) -> RefusedError:
        self._count(refusals=1)
        return RefusedError(code, details)

    def _count(self, **amounts: Any) -> None:
        with self._lock:
            self._counts.update(amounts)
