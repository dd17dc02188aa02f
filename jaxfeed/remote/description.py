"""Splits a plan into the parts that a worker computes and the stages that a client runs on them.

A part is a random-access node, a chain of windows on one, or a stream that is computed in order:
one that comes from shards, or a lane's. What comes after the parts only cuts, joins and shapes
rows, so it can be sent as JSON: the name of each node, and its arguments.
"""

import bisect
import collections
import contextlib
import dataclasses
import inspect
import math
import typing
from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np

from jaxfeed.errors import NoRowsError, SpecError
from jaxfeed.lazy import lazy
from jaxfeed.plan.contracts.block_op import BlockOp
from jaxfeed.plan.contracts.operation import options_of
from jaxfeed.plan.node import Digests, ItemShapes, Node
from jaxfeed.plan.recipes import outline
from jaxfeed.plan.relay import Relay
from jaxfeed.plan.streams.block_node import BlockNode
from jaxfeed.plan.streams.positions import as_stored
from jaxfeed.plan.streams.window_node import chain_of
from jaxfeed.plan.traits import Traits
from jaxfeed.rows import tree
from jaxfeed.rows.indices import ENDLESS, INDEX_LIMIT
from jaxfeed.rows.spec import Field, Schema, Spec, dtype_name
from jaxfeed.saving import cache

VERSION = 2  # of descriptions. A worker and its clients must have the same.


class _UndescribableError(Exception):
    """A stage after the parts holds code, or an option that is not plain data."""


def _classes() -> dict[str, Any]:
    """Finds, by name, the operations that can be built from data, and their options' classes."""
    by_name: dict[str, Any] = {}
    waiting: list[Any] = [BlockOp, Relay]
    while waiting:
        kind = waiting.pop()
        waiting += kind.__subclasses__()
        if dataclasses.is_dataclass(kind) and not inspect.isabstract(kind):
            by_name.setdefault(cast(type, kind).__name__, kind)
            hints = typing.get_type_hints(kind).values()
            options = (option for hint in hints for option in (hint, *typing.get_args(hint)))
            waiting += [
                o for o in options if dataclasses.is_dataclass(o) and o not in by_name.values()
            ]
    return by_name


def split(plan: Node) -> tuple[list[tuple[Node, bool]], Any]:
    """Returns the parts, and the whole as a JSON value that refers to them by number.

    With each part comes whether it is computed in order. A plan that cannot be split is one part.
    """
    if plan.traits.is_live:
        raise SpecError(
            "A worker cannot serve a live input, whose rows exist only once. cache(path) it first, "
            "or build the plan from a Dataset."
        )
    parts: dict[tuple[Node, bool], int] = {}

    def encoded(value: Any) -> Any:
        if isinstance(value, Node):
            return encoded_node(value)
        if dataclasses.is_dataclass(value) and not isinstance(value, tree.Structure):
            return described(value, {})
        return _encoded_value(value, encoded)

    def encoded_node(node: Node, is_in_lanes: bool = False) -> Any:
        is_in_order = not node.random_access and (
            is_in_lanes or (node.traits.has_shards and not node.traits.lanes)
        )
        if is_in_order or ((chain := chain_of(node)) and chain.base.random_access):
            return {"part": parts.setdefault((node, is_in_order), len(parts))}
        if node.own_traits.runs_users_code:
            raise _UndescribableError
        if node.op or node.own_traits.lanes:
            return described(
                node.op or node, {"parent": encoded_node(node.parents[0], not node.op)}
            )
        return described(node, {})

    def described(value: Any, inputs: dict[str, Any]) -> Any:
        fields = {n: encoded(option) for n, option in options_of(value).items() if n not in inputs}
        return {"class": type(value).__name__, "fields": inputs | fields}

    try:
        whole = encoded(plan)
    except _UndescribableError:
        return [(plan, True)], {"part": 0}
    return list(parts), whole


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
    raise _UndescribableError


def joined(value: Any, parts: list[Node]) -> Any:
    """Rebuilds the plan that `split` described, with `parts` in place of the worker's parts."""
    if not isinstance(value, dict):
        return value
    if "class" in value:
        kind, fields = (
            _classes()[value["class"]],
            {n: joined(v, parts) for n, v in value["fields"].items()},
        )
        if issubclass(kind, BlockOp):
            return BlockNode.of(kind=kind, **fields)
        return kind(**fields)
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


def _encoded_count(number: Any) -> Any:
    return "endless" if number == ENDLESS else number


def parse_count(summary: Any) -> Any:
    return ENDLESS if summary == "endless" else summary


def _last_index(node: Node) -> Any:
    """Returns the index of the last item, or `ENDLESS` if the length is infinite or unknown."""
    return node.length - 1 if isinstance(node.length, int) else ENDLESS


def _digest_steps(node: Node) -> list[Any]:
    """Lists the digests, each with the row from which it holds, so that saving needs no worker."""
    steps: list[Any] = [[0, node.digests(0)]]
    while steps[-1][1] != node.digests(INDEX_LIMIT - 1):
        start, same = steps[-1]
        later = range(start, INDEX_LIMIT - 1)
        start += bisect.bisect(later, False, key=lambda n, same=same: node.digests(n) != same)  # type: ignore[misc]
        steps.append([start, node.digests(start)])
    return steps


def summarize(node: Node, is_in_order: bool) -> dict[str, Any]:
    """Returns, as a JSON value, all that a client needs to know of a part."""
    summary: dict[str, Any] = {
        "length": _encoded_count(node.length),
        "digests": _digest_steps(node),
        "left_out": dict(node.left_out()),
        "traits": node.traits._replace(
            runs_users_code=False,
            has_python_rows=False,
            has_named_stream_that_ends=False,
            is_remote_stream=is_in_order,
        )._asdict(),
        "outline": as_stored(outline.outline_of(node)),
        "stages": outline.stage_count(node),
        "schema": None,
        "can_share": False,
    }
    base = node
    if not is_in_order and (chain := chain_of(node)) and chain.stages:
        base = chain.base
        summary["windows"] = {
            "size": chain.size,
            "one_to_one": chain.is_one_to_one,
            "is_row_wise": chain.is_row_wise,
        }
    length = _encoded_count(base.length)
    summary["base"] = {
        "length": length,
        "cycle": 0 if is_in_order else base.cycle,
    }
    with contextlib.suppress(NoRowsError):
        fields, last = node.schema.fields, _last_index(node)
        summary["can_share"] = node.can_share
        summary["schema"] = {
            "structure": cache.describe_structure(node.schema.structure),
            "fields": [[f.spec.shape, _dtype_text(f), f.is_inferred] for f in fields],
            "knows_lengths": [
                bool(f.spec.shape) and not node.traits.batch_axes and node.knows_lengths(n)
                for n, f in enumerate(fields)
            ],
            # The item shapes of all but the last item, and of the last, which may be a short batch.
            "forms": node.item_shapes(0, max(last, 0)),
            "last_forms": node.item_shapes(last, ENDLESS) if 0 <= last < math.inf else [],
        }
    return summary


def _dtype_text(field: Field) -> str:
    if field.spec.storage.names:
        raise SpecError(
            f"A worker cannot send row{field.path}, which is {field.spec}. Split it up in a map."
        )
    return dtype_name(field.spec.dtype)


@dataclasses.dataclass(frozen=True, eq=False)
class Described(Node):
    """A worker's node as a client sees it: its properties come from the result of `summarize`."""

    name = "connect"
    summary: dict[str, Any]
    identity: str

    @lazy
    def length(self) -> Any:
        return parse_count(self.summary["length"])

    @lazy
    def schema(self) -> Schema:
        if (summary := self.summary["schema"]) is None:
            raise NoRowsError(
                "The worker's plan has no rows to take a spec from. Pass spec= there."
            )
        fields = [
            Field("", Spec(shape, dtype), guessed) for shape, dtype, guessed in summary["fields"]
        ]
        return Schema.of(cache.structure_from(summary["structure"]).build(fields))

    def item_shapes(self, start: int, stop: int) -> list[ItemShapes]:
        _ = self.schema  # raises if the worker has none
        summary, last = self.summary["schema"], _last_index(self)
        chosen = summary["forms"] if start < min(last, stop) else []
        if start <= last < stop:
            chosen = chosen + summary["last_forms"]
        as_tuples = (tuple(s if s is None else tuple(s) for s in shapes) for shapes in chosen)
        return list(dict.fromkeys(as_tuples))

    def digests(self, rows_read: int) -> Digests:
        latest_first = reversed(self.summary["digests"])
        return dict(next(digests for start, digests in latest_first if start <= rows_read))

    def value_key(self, is_portable: bool) -> Any:
        return self.identity

    def left_out(self) -> collections.Counter[str]:
        return collections.Counter(self.summary["left_out"])

    def knows_lengths(self, column: int) -> bool:
        return bool(self.summary["schema"]["knows_lengths"][column])

    @property
    def can_share(self) -> bool:
        return (
            self.traits.batch_axes > 0
        )  # if need be, the worker computes whole batches and cuts them

    @lazy
    def traits(self) -> Traits:
        traits = Traits(**self.summary["traits"])
        return traits._replace(labels=tuple(traits.labels))

    @lazy
    def cycle(self) -> int:
        return int(self.summary["base"]["cycle"])
