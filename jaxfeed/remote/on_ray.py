"""Workers as Ray actors, which Ray places and restarts."""

from __future__ import annotations

import contextlib
import dataclasses
import secrets
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jaxfeed import arguments, extras
from jaxfeed.api.plan import Plan
from jaxfeed.errors import WorkerError
from jaxfeed.execution import executors
from jaxfeed.remote.client import connect
from jaxfeed.remote.security import Credentials
from jaxfeed.remote.worker import Worker


class _Actor:
    def __init__(self, make_plan: Callable[[], Plan], options: dict[str, Any]) -> None:
        host = extras.load("ray", "ray", "ray_workers").util.get_node_ip_address()
        self._worker = Worker(make_plan(), f"[{host}]:0" if ":" in host else f"{host}:0", **options)

    def address(self) -> str:
        return self._worker.address


@dataclasses.dataclass(frozen=True)
class _Addresses:
    """Lists the actors that are up. One that has been restarted has a new address."""

    ray: Any
    actors: list[Any]

    def __call__(self) -> list[str]:
        asked = [actor.address.remote() for actor in self.actors]
        found = []
        for answer in self.ray.wait(asked, num_returns=len(asked), timeout=1)[0]:
            with contextlib.suppress(self.ray.exceptions.RayError):
                found.append(self.ray.get(answer))
        return found


@contextlib.contextmanager
def ray_workers(
    make_plan: Callable[[], Plan],
    n: int,
    *,
    executor: executors.Executor | None = None,
    actor_options: Mapping[str, Any] | None = None,
    timeout: float = 300,
) -> Iterator[Any]:
    """Starts `n` workers, each of which calls `make_plan`, and yields what `connect` returns.

    They demand a random token, and end with the `with` block.

    Args:
        executor: Each worker's. By default, as many threads as its actor has CPUs.
        actor_options: For Ray, such as `{"num_cpus": 4}`. By default each has one CPU.
        timeout: The seconds to wait for the first worker now, and later whenever all are lost.
    """
    arguments.function("ray_workers", make_plan)
    n, ray = arguments.integer("n", n, 1), extras.load("ray", "ray", "ray_workers")
    placing: dict[str, Any] = {"num_cpus": 1, "max_restarts": -1, **(actor_options or {})}
    # Unpickling `make_plan` may import JAX, so the actor cannot set this itself.
    environment = dict(placing.get("runtime_env") or {})
    environment["env_vars"] = {"JAX_PLATFORMS": "cpu", **environment.get("env_vars", {})}
    if not placing.get("num_gpus"):
        environment["env_vars"].setdefault("CUDA_VISIBLE_DEVICES", "")
    credentials = Credentials(token=secrets.token_hex(16))
    executor = executor or executors.Threads(max(int(placing["num_cpus"]), 1))
    options = {"executor": executors.checked(executor), "credentials": credentials}
    actors = [
        ray.remote(_Actor)
        .options(**placing | {"runtime_env": environment})
        .remote(make_plan, options)
        for _ in range(n)
    ]
    try:
        started, _ = ray.wait([actor.address.remote() for actor in actors], timeout=timeout)
        if not started:
            raise WorkerError(
                f"Ray has started no worker within {timeout:g} s. Check that the cluster has room "
                f"for {placing}, or raise timeout=."
            )
        ray.get(started)  # raises what `make_plan` raised
        yield connect(_Addresses(ray, actors), timeout, credentials, min_workers=1)
    finally:
        for actor in actors:
            ray.kill(actor)
