"""The stored form of an iterator's position."""

import contextlib
import functools
import hashlib
import json
import logging
import reprlib
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxfeed.errors import StateError
from jaxfeed.iteration.stream_reader import StreamPosition
from jaxfeed.plan.contracts.operation import DIGESTS
from jaxfeed.plan.node import Node, stages_of, varies
from jaxfeed.plan.recipes import added_shards, changes, forms
from jaxfeed.plan.recipes.comparison import differences
from jaxfeed.plan.recipes.outline import (
    ON_WORKERS,
    Difference,
    Outline,
    is_opaque,
    outline_of,
    served,
)
from jaxfeed.plan.streams import positions
from jaxfeed.plan.streams.positions import parse_position, position_text
from jaxfeed.rows.indices import INDEX_LIMIT

# Version 1 is a subset of version 2. Version 3 differs only in that lanes get equal stretches of
# the shards, so other plans, and runs that began with whole shards, still save version 2.
FORMAT_VERSION, _WHOLE_SHARDS_VERSION = 3, 2
_MOST_NAMED = 8  # differences in a message


class Restored(NamedTuple):
    """Where a state stands. After a change of recipe, `plan` is the given plan run as a stream."""

    plan: Node
    step: int
    position: Any


_outlines: weakref.WeakKeyDictionary[Node, str] = weakref.WeakKeyDictionary()


def save(plan: Node, step: int, position: Any, is_changed: bool = False) -> dict[str, Any]:
    """Returns the state after `step` items. `position` is a stream's, and otherwise unused.

    Args:
        is_changed: `plan` is the stream form of the user's plan.
    """
    rows_read = step if plan.random_access else position[1] if position else 0
    is_fair = _deals_shards(plan) and not (position and position.whole_shards)
    version = FORMAT_VERSION if is_fair else _WHOLE_SHARDS_VERSION
    state = {"version": version, "step": step, "digests": dict(plan.digests(rows_read))}
    if not plan.random_access:
        # As text, it survives stores that turn lists into dicts or integers into arrays.
        state |= _position_entries(step, position[:2] if position else (None, 0))
    state |= {"lanes": plan.traits.lanes} if plan.traits.lanes else {}
    state |= {"as_stream": 1} if is_changed else {}
    state |= {"joins": 1} if is_changed and added_shards.has_joins(plan) else {}
    return state | {"recipe": _outline_text(plan)}


def _position_entries(step: int, stored: Any) -> dict[str, str]:
    seen = positions.without_seen(stored := json.loads(position_text(stored)))
    text = position_text(stored)
    return {"position": text, "check": _check(step, text)} | ({"windows": seen} if seen else {})


def _stored_position(state: Any, step: int) -> Any:
    if _entry(state, "check") == _check(step, state["position"]):
        with contextlib.suppress(ValueError, IndexError, AttributeError):
            positions.restore_seen(
                stored := json.loads(state["position"]), state.get("windows", "")
            )
            return stored
    raise StateError("The state's step or position has been altered. Use another checkpoint.")


def _outline_text(plan: Node) -> str:
    if plan not in _outlines:
        _outlines[plan] = position_text(outline_of(plan))
    return _outlines[plan]


def _deals_shards(plan: Node) -> bool:
    return plan.traits.lanes > 1 and plan.traits.has_shards


def parsed(plan: Node, stored: Any, whole_shards: bool) -> StreamPosition:
    return StreamPosition(parse_position(plan, stored[0]), stored[1], whole_shards)


def merged(one: Any, other: Any) -> Any:
    """Joins two hosts' stored positions, which differ in their lanes and in `mix_rows`."""
    if one == other:
        return one
    if isinstance(one, dict):
        return dict(sorted((one | other).items(), key=lambda lane: int(lane[0])))
    if isinstance(one, list):
        return list(map(merged, one, other))
    return max(one, other) if isinstance(one, int) else one


def merge_states(states: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """Joins the states of all the shares of `Batches.iterate(share=)`, which stand at one step.

    A share whose lanes have ended may stand at an earlier step.

    The result is what an `Infeed` would have saved, and restores on any number of hosts or shares.
    """
    if isinstance(states, Mapping) or not (given := list(states)):
        raise StateError(f"merge_states was given {reprlib.repr(states)}. Pass a list of states.")
    first, cure = given[0], "Take the state of every share of one plan, after as many batches."
    last = max(_entry(state, "step") for state in given)
    for number, state in enumerate(given):
        if state["step"] != last and not state.get("ended"):
            why = f"state {number} is at step {state['step']}, but another at step {last}"
            raise StateError(f"merge_states: {why}. {cure}")
        if any(state.get(name) != first.get(name) for name in ("version", "lanes", "recipe")):
            raise StateError(
                f"merge_states: state {number} is of another plan than state 0. {cure}"
            )
    if "position" not in first:
        return dict(first)
    stored = [_stored_position(state, int(state["step"])) for state in given]
    shares = {state.get("share") for state in given}
    count = max((int(each.partition("/")[2]) for each in shares if each), default=0)
    if None not in shares and (missing := {f"{n}/{count}" for n in range(count)} - shares):
        raise StateError(f"merge_states lacks the state of share {min(missing)}. {cure}")
    # Digests depend on how far a mix has been read, in any lane.
    furthest = given[max(range(len(given)), key=lambda number: stored[number][1])]
    entries = _position_entries(int(last), functools.reduce(merged, stored))
    kept = {
        name: each for name, each in furthest.items() if name not in ("share", "ended", "windows")
    }
    return kept | entries | {"step": last}


def _check(step: int, position: Any) -> str:
    return hashlib.blake2b(f"{step}/{position}".encode(), digest_size=4).hexdigest()


def load(plan: Node, state: Any, allow: Any = ()) -> Restored:
    """Returns where `state` stands, if it was saved from this plan or `allow` covers the rest."""
    allowed = changes.words(allow)
    if not isinstance(state, Mapping):
        raise StateError(
            f"The state is {reprlib.repr(state)}. Pass the dict that get_state() returned; if it "
            "was stored as JSON, parse it first."
        )
    version = _entry(state, "version")
    if version not in range(1, FORMAT_VERSION + 1):
        raise StateError(
            f"The state has format version {version!r}, but this jaxfeed reads up to version "
            f"{FORMAT_VERSION}. Upgrade jaxfeed to the release that saved it, or a later one."
        )
    step = _entry(state, "step")
    if isinstance(step, bool) or not _is_integer(step) or not 0 <= step < INDEX_LIMIT:
        raise StateError(f"The state's step is {step!r}, not a count. Use another checkpoint.")
    step = int(step)
    position = _stored_position(state, step) if "position" in state else None
    if "share" in state:
        raise StateError(
            f"The state is that of share {state['share']} alone, and lacks the other shares' "
            "lanes. Pass the states of all shares to jf.merge_states, and restore its result."
        )
    lanes, own = state.get("lanes"), plan.traits.lanes or None
    if lanes != own and not plan.traits.mixes_batches:  # whose parts each have their own
        raise StateError(
            f"The state was saved with lanes={lanes}, but this plan has lanes={own}. Keep "
            "the number of lanes for the whole run: the number of hosts may change without it."
        )
    rows_read = position[1] if position else step
    whole_shards = bool(version <= _WHOLE_SHARDS_VERSION and _deals_shards(plan))
    same = forms.as_stream(plan) if state.get("as_stream") else plan
    if mismatch := _mismatch(same, _entry(state, "digests"), rows_read):
        return _changed(plan, state, step, position, allowed, mismatch, whole_shards)
    if state.get("as_stream") and any(map(served, stages_of(plan))):
        with_workers = differences(_outline(state), same, compares_data=False)
        if any(each.word is None for each in with_workers):
            raise StateError(f"The recipe {ON_WORKERS}.")
    if state.get("joins"):  # some lanes may still be in an epoch from before shards were added
        for each in differences(_outline(state), same, compares_data=False):
            raise StateError(f"The state cannot be restored, since {each.text}.")
        same = forms.as_it_was(same, _outline(state), keeps_form=False)
        if not added_shards.has_joins(same):
            raise StateError(
                "Shards were added in this run, and some lane is still in an epoch without them, "
                "which workers cannot serve. Go on without workers until every lane has reached "
                "the new shards' first epoch, and save again. A state from merge_states must be "
                "restored and saved once more."
            )
    if not same.random_access:
        if "position" not in state:
            raise StateError(
                'The state has no "position", which a Stream needs. It was cut short, or was saved '
                'before the plan gained a Stream stage, such as filter or on_error="skip".'
            )
        at = parsed(same, position, whole_shards)
        return Restored(added_shards.without_passed_lists(same, at.root), step, at)
    if state.get("as_stream"):
        raise StateError(f"The recipe {ON_WORKERS}.")
    if step > plan.length:
        raise StateError(
            f"The state's step is {step}, but the plan ends at {plan.length}. Use another "
            "checkpoint."
        )
    return Restored(plan, step, None)


def _changed(
    plan: Node,
    state: Any,
    step: int,
    position: Any,
    allowed: frozenset[str],
    mismatch: list[str],
    whole_shards: bool,
) -> Restored:
    """Restores a state whose digests differ from the plan's in `mismatch`."""
    root, rows_read = position or (None, step)
    outline = _outline(state) if "recipe" in state else None
    compares_data = state["digests"]["data"] is not None
    saved = changes.Saved(outline, step, position is not None, root, compares_data, whole_shards)
    found = None
    if plan.traits.has_named_mix:
        unnamed, named = changes.before_names(plan, saved)
        if state.get("as_stream"):
            unnamed, named = changes.before_names(forms.as_stream(plan), saved)
        if not _mismatch(unnamed, state["digests"], rows_read):
            saved = saved._replace(outline=json.loads(_outline_text(named)))
            found = [Difference("names", "the parts of a mix have been given names")]
    if found is None:
        found = changes.found(plan, saved) if outline else []
    if not found or any(each.word not in allowed for each in found):
        is_new = state["version"] > _WHOLE_SHARDS_VERSION or "windows" in state
        tells_enough = is_new or _tells_enough(outline, allowed, found)
        raise _refusal(plan, mismatch, found, allowed, tells_enough)
    same, root = changes.carry(plan, saved, found, allowed)
    logging.getLogger("jaxfeed").warning(
        "The recipe changes at step %d: %s.", step, "; ".join(each.text for each in found)
    )
    if position is None:  # a Dataset's mixes have been read no further than its rows
        rows_read = changes.rows_behind(plan, saved)
    position = None if same.random_access else StreamPosition(root, rows_read, whole_shards)
    return Restored(same, step, position)


def _tells_enough(
    outline: Outline | None, allowed: frozenset[str], found: list[Difference]
) -> bool:
    """An outline of an earlier release says nothing of functions and shards."""
    if outline is None or not allowed & {"functions", "shards"}:
        return outline is not None
    return bool(outline.functions or outline.shards or not found)


def _outline(state: Any) -> Outline:
    try:
        return Outline(*json.loads(_entry(state, "recipe")))
    except (TypeError, ValueError):
        raise StateError("The state's recipe has been altered. Use another checkpoint.") from None


def _refusal(
    plan: Node,
    mismatch: list[str],
    found: list[Difference],
    allowed: frozenset[str],
    has_outline: bool,
) -> StateError:
    digests = "; ".join(f'the "{name}" digest differs ({DIGESTS[name]})' for name in mismatch)
    refused = [each for each in found if each.word not in allowed]
    fatal = [each for each in refused if each.word is None]
    details = "".join(f" {_sentence(each.text)}." for each in (fatal or refused)[:_MOST_NAMED])
    if refused and not fatal:
        words = ", ".join(sorted({f'"{each.word}"' for each in found}))
        cures = [f"To go on from here with the new plan, pass allow={{{words}}}."]
    else:
        cures = list(_cures(plan, mismatch, fatal, allowed, has_outline))
    return StateError(
        f"The state was saved from another plan: {digests}.{details} {' '.join(cures)}"
    )


def _cures(
    plan: Node,
    mismatch: list[str],
    fatal: list[Difference],
    allowed: frozenset[str],
    has_outline: bool,
) -> Iterator[str]:
    """Yields the ways on from a difference that no word of `allow` covers."""
    if "lengths" in mismatch and plan.traits.lanes_agree:
        yield "With lanes=, bucket's batch sizes, widths and window cannot change."
    yield "Build the plan as it was when the state was saved, or start afresh."
    if mismatch == ["data"] or (
        fatal and all(each.text.endswith("other data") and "," not in each.text for each in fatal)
    ):
        yield 'If you mended the data on purpose, set state["digests"]["data"] = None.'
        return
    if {*mismatch} <= {"files", "data"} and not plan.traits.has_shards:
        yield (
            "If you only mended records, and kept their number and order, call "
            'state["digests"].update(files=None, data=None).'
        )
    if allowed and not has_outline:
        yield (
            "If it is from an earlier release, it does not tell what differs: restore it into the "
            "plan that saved it, save again, and make the change with that state."
        )
    if any(each.text.startswith("part ") for each in fatal):
        yield 'Under a new name, with allow={"sources"}, the part starts at its beginning.'
    elif allowed and (large := [s for s in stages_of(plan) if is_opaque(s) and s.parents]):
        yield "Nothing may change inside a large join of parts without names."
        if any(stage.own_traits.has_mix for stage in large):
            yield (
                'Give mix a dict of the same parts, restore with allow={"names"}, save, and make '
                "the change then."
            )


def _sentence(text: str) -> str:
    """The name of a stage keeps its spelling."""
    return text[0].upper() + text[1:] if text.startswith(("the ", "part ")) else text


def _entry(state: Any, name: str) -> Any:
    if not isinstance(state, Mapping) or name not in state:
        raise StateError(
            f'The state has no "{name}": it was cut short, or is not jaxfeed\'s. Store all that '
            "get_state() returns."
        )
    return state[name]


def _mismatch(plan: Node, saved: Any, rows_read: int) -> list[str]:
    """Returns the names of the digests that differ."""
    ours = plan.digests(rows_read)
    pairs = {name: (_entry(saved, name), ours[name]) for name in DIGESTS}
    differing = [name for name, (a, b) in pairs.items() if a != b and None not in (a, b)]
    return [] if differing == ["data"] and varies(plan) else differing


def _is_integer(value: Any) -> bool:
    """A store may turn an integer into a NumPy or JAX scalar."""
    return np.ndim(value) == 0 and np.asarray(value).dtype.kind in "iu"
