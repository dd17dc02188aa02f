"""Splits a plan into the parts that a worker computes and the stages that a client runs on them.

A part is a random-access node, or a chain of windows on one. What comes after the parts only cuts,
joins and shapes rows, so it can be told as data: the name of a stage, and its arguments.
"""

from __future__ import annotations

import bisect
import collections
import contextlib
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxfeed.algorithms import mixing
from jaxfeed.algorithms.buckets import Buckets
from jaxfeed.algorithms.options import Padding
from jaxfeed.errors import SpecError
from jaxfeed.lazy import lazy
from jaxfeed.plan.batch import Grouping
from jaxfeed.plan.node import Node
from jaxfeed.plan.stage import Digests, ItemShapes, NoRowsError, Stage
from jaxfeed.rows import tree
from jaxfeed.rows.indices import ENDLESS, INDEX_LIMIT
from jaxfeed.rows.spec import Field, Schema, Spec, dtype_name
from jaxfeed.sources import cache
from jaxfeed.streams import joins, sequence, shapes, transforms
from jaxfeed.streams.stage import WindowStage

# These names, and the names of these classes' fields, are part of the wire format.
_CLASSES: dict[str, Any] = {
    "batch": shapes.Batch,
    "bucket": shapes.Bucket,
    "buckets": Buckets,
    "concatenate": sequence.Concatenate,
    "drop overlong": shapes.DropOverlong,
    "grouping": Grouping,
    "interleave": joins.Interleave,
    "mix": joins.Mix,
    "pack": shapes.Pack,
    "padding": Padding,
    "repeat": sequence.Repeat,
    "schedule": mixing.Schedule,
    "shuffle": transforms.Shuffle,
    "slice": sequence.Slice,
    "zip": joins.Zip,
}
_NAMES = {kind: name for name, kind in _CLASSES.items()}


def split(plan: Stage) -> tuple[list[Stage], Any]:
    """Returns the parts, and the whole as a JSON value that refers to them by number."""
    if plan.is_live:
        raise SpecError(
            "A worker cannot serve a live input, whose rows exist only once. cache(path) it first, "
            "or build the plan from a Dataset."
        )
    parts: dict[Stage, int] = {}

    def encoded(value: Any) -> Any:
        if isinstance(value, Node) or (
            isinstance(value, WindowStage) and isinstance(value.chain.base, Node)
        ):
            return {"part": parts.setdefault(value, len(parts))}
        if type(value) in _NAMES:
            fields = {
                f.metadata.get("wire_name", f.name): encoded(getattr(value, f.name))
                for f in dataclasses.fields(value)
            }
            return {"class": _NAMES[type(value)], "fields": fields}
        if isinstance(value, WindowStage):
            what = getattr(value, "function", value.name)
            raise SpecError(
                f"A worker cannot serve {what} after {_last_cursor(value)}: from there on, stages "
                "run in the trainer, and no code is sent to it. Move the function before that "
                "step, or apply it to what connect() returns."
            )
        return _encoded_value(value, encoded)

    whole = encoded(plan)
    return list(parts), whole


def _last_cursor(stage: WindowStage) -> str:
    chain = stage.chain
    first: Any = chain.stages[0]
    cause = first if isinstance(chain.base, WindowStage) else chain.base
    return f"the {cause.name} of a Stream"


def _encoded_value(value: Any, inner: Callable[[Any], Any]) -> Any:
    if isinstance(value, tree.Structure):
        return {"structure": cache.describe_structure(value)}
    if isinstance(value, Mapping):
        return {"dict": [[inner(key), inner(entry)] for key, entry in value.items()]}
    if isinstance(value, tuple | list):
        return {"list" if isinstance(value, list) else "tuple": list(map(inner, value))}
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, np.generic | np.ndarray):
        return inner(value.tolist())
    if isinstance(value, float):
        return {"float": repr(value)}  # JSON has no infinity
    if value is None or isinstance(value, int | str):
        return value
    raise SpecError(
        f"A worker cannot describe the option {value!r}. Give a plain number or string."
    )


def joined(value: Any, parts: list[Stage]) -> Any:
    """Returns what `split` described, on top of stand-ins for its parts."""
    if not isinstance(value, dict):
        return value
    if "class" in value:
        return _CLASSES[value["class"]](*(joined(v, parts) for v in value["fields"].values()))
    ((kind, inner),) = value.items()
    if kind in ("list", "tuple"):
        return (list if kind == "list" else tuple)(joined(entry, parts) for entry in inner)
    if kind == "dict":
        return {joined(key, parts): joined(entry, parts) for key, entry in inner}
    simple: dict[str, Callable[[Any], Any]] = {
        "part": parts.__getitem__,
        "structure": cache.structure_from,
        "bytes": bytes.fromhex,
        "float": float,
    }
    return simple[kind](inner)


def _count(number: Any) -> Any:
    return "endless" if number == ENDLESS else number


def counted(told: Any) -> Any:
    return ENDLESS if told == "endless" else told


def _digest_steps(stage: Stage) -> list[Any]:
    """Lists the digests with the reach from which each holds, so that saving needs no worker."""
    steps: list[Any] = [[0, stage.digests(0)]]
    while steps[-1][1] != stage.digests(INDEX_LIMIT - 1):
        start, same = steps[-1]
        later = range(start, INDEX_LIMIT - 1)
        start += bisect.bisect(later, False, key=lambda n, same=same: stage.digests(n) != same)  # type: ignore[misc]
        steps.append([start, stage.digests(start)])
    return steps


def of_part(stage: Stage) -> dict[str, Any]:
    """Returns, as a JSON value, all that a client needs to know of a part."""
    found: dict[str, Any] = {
        "length": _count(stage.length),
        "digests": _digest_steps(stage),
        "left_out": dict(stage.left_out()),
        "random_stages": stage.random_stages,
        "batch_axes": stage.batch_axes,
        "schema": None,
        "can_share": False,
    }
    base = stage
    if isinstance(stage, WindowStage):
        base, chain = stage.chain.base, stage.chain
        found["windows"] = {
            "size": chain.size,
            "one_to_one": chain.is_one_to_one,
            "is_row_wise": all(each.is_row_wise for each in chain.stages),
        }
    found["base"] = {"length": _count(base.length), "cycle": base.cycle, "has_mix": base.has_mix}
    with contextlib.suppress(NoRowsError):
        fields, last = (
            stage.schema.fields,
            stage.length - 1 if isinstance(stage.length, int) else ENDLESS,
        )
        found["can_share"] = stage.can_share
        found["schema"] = {
            "structure": cache.describe_structure(stage.schema.structure),
            "fields": [[f.spec.shape, _dtype_text(f), f.guessed] for f in fields],
            "knows_lengths": [
                bool(f.spec.shape) and not stage.batch_axes and stage.knows_lengths(n)
                for n, f in enumerate(fields)
            ],
            "forms": stage.item_shapes(0, max(last, 0)),
            "last_forms": stage.item_shapes(last, ENDLESS) if 0 <= last < math.inf else [],
        }
    return found


def _dtype_text(field: Field) -> str:
    if field.spec.storage.names:
        raise SpecError(
            f"A worker cannot send row{field.path}, which is {field.spec}. Split it up in a map."
        )
    return dtype_name(field.spec.dtype)


@dataclasses.dataclass(frozen=True, eq=False)
class Described(Stage):
    """A stage that is known only through `of_part`."""

    name = "connect"
    told: dict[str, Any]
    identity: str

    def find_length(self) -> Any:
        return counted(self.told["length"])

    def find_schema(self) -> Schema:
        if (told := self.told["schema"]) is None:
            raise NoRowsError(
                "The worker's plan has no rows to take a spec from. Pass spec= there."
            )
        fields = [
            Field("", Spec(shape, dtype), guessed) for shape, dtype, guessed in told["fields"]
        ]
        return Schema.of(cache.structure_from(told["structure"]).build(fields))

    def item_shapes(self, start: int, stop: int) -> list[ItemShapes]:
        _, told = self.schema, self.told["schema"]
        last = self.length - 1 if isinstance(self.length, int) else ENDLESS
        chosen = told["forms"] * (start < min(last, stop)) + told["last_forms"] * (
            start <= last < stop
        )
        return list(
            dict.fromkeys(tuple(s if s is None else tuple(s) for s in form) for form in chosen)
        )

    def digests(self, reach: int) -> Digests:
        return dict(
            next(found for start, found in reversed(self.told["digests"]) if start <= reach)
        )

    def cache_key(self) -> Any:
        return self.identity

    def left_out(self) -> collections.Counter[str]:
        return collections.Counter(self.told["left_out"])

    def knows_lengths(self, column: int) -> bool:
        return bool(self.told["schema"]["knows_lengths"][column])

    @property
    def can_share(self) -> bool:
        return self.batch_axes > 0  # if need be, the worker computes whole batches and cuts them

    @lazy
    def random_stages(self) -> int:
        return int(self.told["random_stages"])

    @lazy
    def batch_axes(self) -> int:
        return int(self.told["batch_axes"])

    @lazy
    def has_schedule(self) -> bool:
        return len(self.told["digests"]) > 1

    @lazy
    def has_mix(self) -> bool:
        return bool(self.told["base"]["has_mix"])

    @lazy
    def cycle(self) -> int:
        return int(self.told["base"]["cycle"])
