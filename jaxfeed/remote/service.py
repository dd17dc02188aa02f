"""A worker's two calls, as functions of bytes. gRPC and clients in this process both use them."""

from __future__ import annotations

import collections
import contextlib
import hashlib
import json
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from google.protobuf.message import DecodeError
from grpc import StatusCode

from jaxfeed.context import Context
from jaxfeed.errors import ClosedError
from jaxfeed.execution import cores, lifetime
from jaxfeed.execution.executors import Executor
from jaxfeed.execution.run import Run
from jaxfeed.plan.node import Node
from jaxfeed.plan.request import Report
from jaxfeed.remote import description, messages, security, wire
from jaxfeed.remote.parts import InvalidError, Part
from jaxfeed.remote.results import Results
from jaxfeed.remote.security import Credentials

BY_ADDRESS: dict[str, Service] = {}  # the workers of this process


class RefusedError(Exception):
    def __init__(self, code: StatusCode, details: str) -> None:
        super().__init__(details)
        self.code = code


class Service:
    """Serves a plan.

    Attributes:
        concurrency: How many requests are computed at once.
    """

    def __init__(
        self, plan: Node, kind: str, executor: Executor, credentials: Credentials, cache_bytes: int
    ) -> None:
        stages, whole = description.split(plan)
        self._parts, self._credentials = list(map(Part, stages)), credentials
        text = json.dumps(
            {"kind": kind, "parts": [part.summary for part in self._parts], "whole": whole}
        )
        samples = "".join(part.sample for part in self._parts)
        self._identity = hashlib.blake2b((text + samples).encode(), digest_size=8).hexdigest()
        self.concurrency = cores.usable() if executor.n is None else max(executor.n, 1)
        described = messages.Description(
            identity=self._identity, plan=text, concurrency=self.concurrency
        )
        self._description: bytes = described.SerializeToString()
        self._turns = threading.Semaphore(self.concurrency)
        self._results = Results(cache_bytes)
        self._lock = threading.Lock()
        self._counts: collections.Counter[str] = collections.Counter()
        self._is_closed = False
        self._run = Run(executor, plan)

    def describe(self, request: bytes, metadata: Any) -> bytes:
        self._admit(metadata)
        return self._description

    def fetch(
        self,
        request: bytes,
        metadata: Any,
        started: Callable[[], None],
        is_wanted: Callable[[], bool],
    ) -> Iterator[bytes]:
        self._admit(metadata)
        try:
            asked = messages.FetchRequest.FromString(request)
        except DecodeError as error:
            raise self._refusal(
                StatusCode.INVALID_ARGUMENT, f"It is no FetchRequest ({error})."
            ) from None
        if asked.identity != self._identity:
            raise self._refusal(
                StatusCode.FAILED_PRECONDITION, "It serves another plan or other data."
            )
        if asked.part >= len(self._parts):
            raise self._refusal(StatusCode.INVALID_ARGUMENT, f"There is no part {asked.part}.")
        report, context = Report(), self._run.context.for_one_call(is_wanted)
        with self._turns:
            started()
            responses = self._answer(asked, context, report)
        for response in responses:
            self._count(sent_bytes=len(response))
            yield response

    def _answer(self, asked: Any, context: Context, report: Report) -> Iterator[bytes]:
        began = time.perf_counter()
        try:
            context.check_open()
            found = self._parts[asked.part].answer(asked, self._run, context, report, self._results)
        except InvalidError as error:
            raise self._refusal(
                StatusCode.INVALID_ARGUMENT, f"The request is wrong: {error}."
            ) from None
        except (Exception, SystemExit) as error:
            with contextlib.suppress(ClosedError):
                context.check_open()
                self._count(failures=1)
                return wire.write([], False, failure=messages.failure(error, report.failed_step))
            raise RefusedError(
                StatusCode.CANCELLED, "The call or the worker has stopped."
            ) from None
        self._count(requests=1, compute_seconds=time.perf_counter() - began)
        counts = [{"name": n, "places": at.tolist(), "amount": k} for n, at, k in report.counted]
        return wire.write(found, asked.compress, counts=counts)

    def stats(self) -> dict[str, float]:
        names = ("requests", "failures", "refusals", "sent_bytes", "compute_seconds")
        cache = {
            "hits": self._results.hits,
            "misses": self._results.misses,
            "bytes": self._results.nbytes,
        }
        return {name: self._counts[name] for name in names} | {
            f"cache_{k}": v for k, v in cache.items()
        }

    def close(self) -> None:
        self._is_closed = True
        self._run.close(lifetime.deadline())
        self._results.clear()

    def _admit(self, metadata: Any) -> None:
        if self._is_closed:
            raise RefusedError(StatusCode.CANCELLED, "The worker has stopped.")
        if not security.admits(self._credentials, metadata):
            raise self._refusal(StatusCode.UNAUTHENTICATED, "The token is missing or wrong.")

    def _refusal(self, code: StatusCode, details: str) -> RefusedError:
        self._count(refusals=1)
        return RefusedError(code, details)

    def _count(self, **amounts: Any) -> None:
        with self._lock:
            self._counts.update(amounts)
