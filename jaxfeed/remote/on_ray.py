"""Runs workers as Ray actors, and the parts of a save as Ray tasks, which Ray restarts."""

import contextlib
import dataclasses
import functools
import io
import os
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jaxfeed import arguments, extras
from jaxfeed.api.dataset import Rows
from jaxfeed.api.plan import Plan, node_of
from jaxfeed.errors import WorkerError
from jaxfeed.plan.node import stages_of
from jaxfeed.plan.processes import shipping
from jaxfeed.remote.client import connect
from jaxfeed.remote.security import Credentials
from jaxfeed.remote.worker import Worker
from jaxfeed.runtime import executors
from jaxfeed.storage import writing
from jaxfeed.storage.progress import progress


class _Actor:
    """A Ray actor that runs one `Worker` on a free port of its node."""

    def __init__(self, make_plan: Callable[[], Plan], options: dict[str, Any]) -> None:
        host = extras.load("ray", "ray", "ray_workers").util.get_node_ip_address()
        self._worker = Worker(make_plan(), f"[{host}]:0" if ":" in host else f"{host}:0", **options)

    def address(self) -> str:
        return self._worker.address


def _live_addresses(ray: Any, actors: list[Any]) -> list[str]:
    """Returns the addresses of the actors that are up. A restarted actor has a new address."""
    pending, addresses = [actor.address.remote() for actor in actors], []
    for answer in ray.wait(pending, num_returns=len(pending), timeout=1)[0]:
        with contextlib.suppress(ray.exceptions.RayError):
            addresses.append(ray.get(answer))
    return addresses


@contextlib.contextmanager
def ray_workers(
    make_plan: Callable[[], Plan],
    n: int,
    *,
    executor: executors.Executor | None = None,
    actor_options: Mapping[str, Any] | None = None,
    timeout: float = 300,
) -> Iterator[Any]:
    """Runs `n` workers as Ray actors for the length of a `with` block.

    Ray restarts a worker that dies. The workers accept only a random token that is made here.

    Args:
        make_plan: Builds the Dataset, Stream or Batches to serve. Each worker calls it.
        n: The number of workers.
        executor: Each worker's executor. The default has a thread for each of the actor's CPUs.
        actor_options: Ray's options for each actor, such as `{"num_cpus": 4}`. The default is one
            CPU.
        timeout: The seconds to wait for the first worker, and again whenever all are lost.

    Yields:
        The plan that reads from the workers, as `connect` returns it.
    """
    arguments.function("ray_workers", make_plan)
    n, ray = arguments.integer("n", n, 1), extras.load("ray", "ray", "ray_workers")
    ray_options: dict[str, Any] = {"num_cpus": 1, "max_restarts": -1, **(actor_options or {})}
    # Unpickling `make_plan` may import JAX, so the actor cannot set this itself.
    environment = dict(ray_options.get("runtime_env") or {})
    environment["env_vars"] = {"JAX_PLATFORMS": "cpu", **environment.get("env_vars", {})}
    if not ray_options.get("num_gpus"):
        environment["env_vars"].setdefault("CUDA_VISIBLE_DEVICES", "")
    credentials = Credentials(token=secrets.token_hex(16))
    executor = executor or executors.Threads(max(int(ray_options["num_cpus"]), 1))
    worker_options = {"executor": executors.checked(executor), "credentials": credentials}
    actor_class = ray.remote(_Actor).options(**ray_options | {"runtime_env": environment})
    actors = [actor_class.remote(make_plan, worker_options) for _ in range(n)]
    try:
        started, _ = ray.wait([actor.address.remote() for actor in actors], timeout=timeout)
        if not started:
            raise WorkerError(
                f"Ray has started no worker within {timeout:g} s. Check that the cluster has room "
                f"for {ray_options}, or raise timeout=."
            )
        ray.get(started)  # raises what `make_plan` raised
        addresses = functools.partial(_live_addresses, ray, actors)
        yield connect(addresses, timeout, credentials, min_workers=1)
    finally:
        for actor in actors:
            ray.kill(actor)


def save_parts(rows: Rows, path: str, parts: int, executor: executors.Executor) -> int:
    """Runs every part of a save as a Ray task, with a CPU for each thread or process."""
    ray, cpus = extras.load("ray", "ray", "jaxfeed save --ray"), executor.n or 1
    with writing.anonymous_file() as file:
        shipping.write(stages_of(node_of(rows)), file)
        file.seek(0)
        plan = ray.put(file.read())
    environment = {"env_vars": {"JAX_PLATFORMS": "cpu"}}
    task = ray.remote(_save_part).options(num_cpus=cpus, runtime_env=environment)
    executor = dataclasses.replace(executor, n=cpus)
    path = path if "://" in path else os.path.abspath(path)
    running = [task.remote(plan, path, (part, parts), executor) for part in range(parts)]
    written = 0
    with progress("save", parts, "part") as advance:
        while running:
            done, running = ray.wait(running)
            written += sum(ray.get(done))
            advance(1)
    return written


def _save_part(plan: bytes, path: str, part: tuple[int, int], executor: executors.Executor) -> int:
    with writing.anonymous_file() as file:
        shutil.copyfileobj(io.BytesIO(plan), file)
        stages = shipping.read(file.fileno())
    return Rows(stages[-1]).save(path, executor=executor, part=part)
