"""The stored form of an iterator's position."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from typing import Any

from jaxfeed.errors import StateError
from jaxfeed.plan.node import Node
from jaxfeed.plan.request import INDEX_LIMIT
from jaxfeed.plan.stage import DIGESTS

FORMAT_VERSION = 1


def save(plan: Node, step: int) -> dict[str, Any]:
    return {"version": FORMAT_VERSION, "step": step, "digests": dict(plan.digests(step))}


def load(plan: Node, state: Any) -> int:
    """Returns the step that `state` holds, if it was saved from this plan."""
    if not isinstance(state, Mapping):
        raise StateError(
            f"The state is {reprlib.repr(state)}. Pass the dict that get_state() returned; if it "
            "was stored as JSON, parse it first."
        )
    version = _entry(state, "version")
    if version != FORMAT_VERSION:
        raise StateError(
            f"The state has format version {version!r}, but this jaxfeed reads version "
            f"{FORMAT_VERSION}. Upgrade jaxfeed to the release that saved it, or a later one."
        )
    step = _entry(state, "step")
    if isinstance(step, bool) or not hasattr(step, "__index__") or not 0 <= step < INDEX_LIMIT:
        raise StateError(f"The state's step is {step!r}, not a count. Use another checkpoint.")
    step = int(step)
    _compare(_entry(state, "digests"), plan.digests(step))
    if step > plan.length:
        raise StateError(
            f"The state's step is {step}, but the plan ends at {plan.length}. Use another "
            "checkpoint."
        )
    return step


def _entry(state: Any, name: str) -> Any:
    if not isinstance(state, Mapping) or name not in state:
        raise StateError(
            f'The state has no "{name}": it was cut short, or is not jaxfeed\'s. Store all that '
            "get_state() returns."
        )
    return state[name]


def _compare(saved: Any, ours: Mapping[str, str | None]) -> None:
    pairs = {name: (_entry(saved, name), ours[name]) for name in DIGESTS}
    differing = [name for name, (a, b) in pairs.items() if a != b and None not in (a, b)]
    if not differing:
        return
    changes = "; ".join(f'the "{name}" digest differs ({DIGESTS[name]})' for name in differing)
    cure = "Build the plan as it was when the state was saved, or start afresh."
    if differing == ["data"]:
        cure += ' If you mended the data on purpose, set state["digests"]["data"] = None.'
    raise StateError(f"The state was saved from another plan: {changes}. {cure}")
