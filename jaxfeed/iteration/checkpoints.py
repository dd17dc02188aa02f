"""An iterator's state as a file in an Orbax checkpoint, which is the same under both its APIs."""

import functools
import json
from collections.abc import Awaitable, Callable
from typing import Any

from jaxfeed.errors import StateError

FILE = "iterator.json"


def read(directory: Any) -> Any:
    return _parsed(path := directory / FILE, path.read_bytes)


def read_path(path: str) -> Any:
    """Returns the state in a JSON file, or in a folder that holds `FILE`. Either may be a URL."""
    import fsspec.core

    store, name = fsspec.core.url_to_fs(path)
    name = f"{name}/{FILE}" if store.isdir(name) else name
    return _parsed(name, functools.partial(store.cat_file, name))


def _parsed(path: Any, read_bytes: Callable[[], bytes]) -> Any:
    try:
        return json.loads(read_bytes())
    except FileNotFoundError:
        cause = "is missing, so no jaxfeed iterator was saved under that name"
    except ValueError as error:
        cause = f"was cut short or altered ({error})"
    raise StateError(f"{str(path)!r} {cause}. Use another checkpoint, or start the data afresh.")


def write(directory: Any, state: dict[str, Any]) -> Awaitable[None]:
    """Writes the state, on Orbax's primary host only, once Orbax has made the directory."""
    import asyncio

    from orbax.checkpoint import v1
    from orbax.checkpoint.experimental.v1._src.context import context  # as its own handlers do

    primary_host = context.get_context().multiprocessing_options.primary_host

    async def in_background() -> None:
        if v1.multihost.is_primary_host(primary_host):
            path = await directory.await_creation() / FILE
            await asyncio.to_thread(path.write_text, json.dumps(state))

    return in_background()


async def nothing() -> None:
    """The background work of a load, which has none."""
