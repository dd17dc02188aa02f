"""The stored form of an iterator's position."""

import hashlib
import json
import reprlib
from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from jaxfeed.contracts.operation import DIGESTS
from jaxfeed.errors import StateError
from jaxfeed.iteration.stream_reader import StreamPosition
from jaxfeed.plan.node import Node
from jaxfeed.rows.indices import INDEX_LIMIT
from jaxfeed.streams.windows import parse_position, position_text

FORMAT_VERSION = 2  # version 1 is a subset of it


def save(plan: Node, step: int, position: Any) -> dict[str, Any]:
    """Returns the state after `step` items. `position` is a stream's, and otherwise unused."""
    if plan.random_access:
        return {"version": FORMAT_VERSION, "step": step, "digests": dict(plan.digests(step))}
    # As text, it survives stores that turn lists into dicts or integers into arrays.
    text = position_text(position or (None, 0))
    return {
        "version": FORMAT_VERSION,
        "step": step,
        "digests": dict(plan.digests(position[1] if position else 0)),
        "position": text,
        "check": _check(step, text),
    } | ({"lanes": plan.lanes} if plan.lanes else {})


def parsed(plan: Node, stored: Any) -> StreamPosition:
    return StreamPosition(parse_position(plan, stored[0]), stored[1])


def merged(one: Any, other: Any) -> Any:
    """Joins two hosts' stored positions, which differ in their lanes and in `mix_rows`."""
    if isinstance(one, dict):
        return dict(sorted((one | other).items(), key=lambda lane: int(lane[0])))
    if isinstance(one, list):
        return list(map(merged, one, other))
    return max(one, other) if isinstance(one, int) else one


def _check(step: int, position: Any) -> str:
    return hashlib.blake2b(f"{step}/{position}".encode(), digest_size=4).hexdigest()


def load(plan: Node, state: Any) -> tuple[int, Any]:
    """Returns the step and the position that `state` holds, if it was saved from this plan."""
    if not isinstance(state, Mapping):
        raise StateError(
            f"The state is {reprlib.repr(state)}. Pass the dict that get_state() returned; if it "
            "was stored as JSON, parse it first."
        )
    version = _entry(state, "version")
    if version not in (1, FORMAT_VERSION):
        raise StateError(
            f"The state has format version {version!r}, but this jaxfeed reads up to version "
            f"{FORMAT_VERSION}. Upgrade jaxfeed to the release that saved it, or a later one."
        )
    step = _entry(state, "step")
    if isinstance(step, bool) or not _is_integer(step) or not 0 <= step < INDEX_LIMIT:
        raise StateError(f"The state's step is {step!r}, not a count. Use another checkpoint.")
    step, position = int(step), cast(Any, None)
    if "position" in state:
        if _entry(state, "check") != _check(step, state["position"]):
            raise StateError(
                "The state's step or position has been altered. Use another checkpoint."
            )
        position = json.loads(state["position"])
    if (lanes := state.get("lanes")) != plan.lanes:
        raise StateError(
            f"The state was saved with lanes={lanes}, but this plan has lanes={plan.lanes}. Keep "
            "the number of lanes for the whole run: the number of hosts may change without it."
        )
    _compare(plan, _entry(state, "digests"), position[1] if position else step)
    if not plan.random_access:
        if "position" not in state:
            raise StateError(
                'The state has no "position", which a Stream needs. It was cut short, or was saved '
                'before the plan gained a Stream stage, such as filter or on_error="skip".'
            )
        return step, parsed(plan, position)
    if step > plan.length:
        raise StateError(
            f"The state's step is {step}, but the plan ends at {plan.length}. Use another "
            "checkpoint."
        )
    return step, None


def _entry(state: Any, name: str) -> Any:
    if not isinstance(state, Mapping) or name not in state:
        raise StateError(
            f'The state has no "{name}": it was cut short, or is not jaxfeed\'s. Store all that '
            "get_state() returns."
        )
    return state[name]


def _compare(plan: Node, saved: Any, rows_read: int) -> None:
    ours = plan.digests(rows_read)
    pairs = {name: (_entry(saved, name), ours[name]) for name in DIGESTS}
    differing = [name for name, (a, b) in pairs.items() if a != b and None not in (a, b)]
    if not differing or (differing == ["data"] and plan.varies()):
        return
    changes = "; ".join(f'the "{name}" digest differs ({DIGESTS[name]})' for name in differing)
    cure = "Build the plan as it was when the state was saved, or start afresh."
    if differing == ["data"]:
        cure += ' If you mended the data on purpose, set state["digests"]["data"] = None.'
    raise StateError(f"The state was saved from another plan: {changes}. {cure}")


def _is_integer(value: Any) -> bool:
    """A store may turn an integer into a NumPy or JAX scalar."""
    return np.ndim(value) == 0 and np.asarray(value).dtype.kind in "iu"
