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
from jaxfeed.ops.lanes import LaneBatches
from jaxfeed.ops.map import PerWindow
from jaxfeed.plan.contracts.block_op import BlockOp, ItemShapes
from jaxfeed.plan.node import Digests, Node, stages_of
from jaxfeed.plan.recipes import outline
from jaxfeed.plan.streams.block_node import BlockNode
from jaxfeed.plan.streams.cursor import HybridNode
from jaxfeed.plan.streams.window_node import WindowNode
from jaxfeed.plan.streams.windows import as_stored
from jaxfeed.rows import tree
from jaxfeed.rows.indices import ENDLESS, INDEX_LIMIT
from jaxfeed.rows.spec import Field, Schema, Spec, dtype_name
from jaxfeed.saving import cache

# Operations and their options travel under their own names, apart from these, which were renamed
# after version 1 of the wire format.
_WIRE_NAMES = {"shuffle windows": "shuffle", "batch_sizes": "heights"}


def _wire_name(kind: type) -> str:
    name = getattr(kind, "name", kind.__name__.lower())
    return _WIRE_NAMES.get(name, name)


def _classes() -> dict[str, Any]:
    """Finds, by name, the operations that can be built from data, and their options' classes."""
    by_name: dict[str, Any] = {}
    waiting: list[Any] = [BlockOp, HybridNode, LaneBatches]
    while waiting:
        kind = waiting.pop()
        waiting += kind.__subclasses__()
        if dataclasses.is_dataclass(kind) and not inspect.isabstract(kind):
            by_name.setdefault(_wire_name(cast(type, kind)), kind)
            hints = typing.get_type_hints(kind).values()
            options = (option for hint in hints for option in (hint, *typing.get_args(hint)))
            waiting += [
                o for o in options if dataclasses.is_dataclass(o) and o not in by_name.values()
            ]
    return by_name


def _sent_fields(value: Any) -> dict[str, Any]:
    """Leaves out keyword-only fields at their defaults, which older clients do not know."""
    fields = [(field, getattr(value, field.name)) for field in dataclasses.fields(value)]
    sent = {
        f.name: v for f, v in fields if f.name != "input" and not (f.kw_only and v == f.default)
    }
    return {_WIRE_NAMES.get(name, name): option for name, option in sent.items()}


def split(plan: Node) -> tuple[list[tuple[Node, bool]], Any]:
    """Returns the parts, and the whole as a JSON value that refers to them by number.

    With each part comes whether it is computed in order.
    """
    if plan.is_live:
        raise SpecError(
            "A worker cannot serve a live input, whose rows exist only once. cache(path) it first, "
            "or build the plan from a Dataset."
        )
    parts: dict[tuple[Node, bool], int] = {}
    in_lanes = {stage.parent for stage in stages_of(plan) if isinstance(stage, LaneBatches)}

    def encoded(value: Any) -> Any:
        if isinstance(value, Node) and not value.random_access:
            calls_function = any(s.lanes and isinstance(s, PerWindow) for s in stages_of(value))
            if value in in_lanes or (calls_function if value.lanes else value.has_shards):
                return {"part": parts.setdefault((value, True), len(parts))}
        if (
            isinstance(value, Node)
            and (value.chain.base if isinstance(value, WindowNode) else value).random_access
        ):
            return {"part": parts.setdefault((value, False), len(parts))}
        if isinstance(value, BlockNode) and not value.calls_function:
            return described(value.op, parent=value.parent)
        if isinstance(value, WindowNode):
            what = getattr(value, "function", value.name)
            raise SpecError(
                f"A worker cannot serve {what} after {_chain_start(value)}: from there on, stages "
                "run in the trainer, and no code is sent to it. Move the function before that "
                "step, or apply it to what connect() returns."
            )
        if dataclasses.is_dataclass(value) and not isinstance(value, tree.Structure):
            return described(value)
        return _encoded_value(value, encoded)

    def described(value: Any, **inputs: Node) -> Any:
        fields = {name: encoded(option) for name, option in (inputs | _sent_fields(value)).items()}
        return {"class": _wire_name(type(value)), "fields": fields}

    whole = encoded(plan)
    return list(parts), whole


def _chain_start(node: WindowNode) -> str:
    """Names, for an error, the stage that cut this node's chain off from a worker's part."""
    chain = node.chain
    first: Any = chain.stages[0]
    cause = first if isinstance(chain.base, WindowNode) else chain.base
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


def joined(value: Any, parts: list[Node]) -> Any:
    """Rebuilds the plan that `split` described, with `parts` in place of the worker's parts."""
    if not isinstance(value, dict):
        return value
    if "class" in value:
        kind, names = _classes()[value["class"]], {wire: n for n, wire in _WIRE_NAMES.items()}
        fields = {names.get(name, name): joined(v, parts) for name, v in value["fields"].items()}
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


def recipe_of(node: Node) -> dict[str, Any]:
    """Returns the entries of a part's summary that only clients which ask for them get."""
    stored, stages = as_stored(outline.outline_of(node)), outline.stage_count(node)
    return {"outline": stored, "stages": stages, "has_named_mix": node.has_named_mix}


def summarize(node: Node, is_in_order: bool) -> dict[str, Any]:
    """Returns, as a JSON value, all that a client needs to know of a part."""
    summary: dict[str, Any] = {
        "length": _encoded_count(node.length),
        "digests": _digest_steps(node),
        "left_out": dict(node.left_out()),
        "random_stages": node.random_stages,
        "batch_axes": node.batch_axes,
        "schema": None,
        "can_share": False,
    }
    base = node
    if is_in_order:
        summary["in_order"] = {
            "has_shards": node.has_shards,
            "lanes": node.lanes,
            "ends_by_lane": node.ends_by_lane,
        }
    elif isinstance(node, WindowNode):
        base, chain = node.chain.base, node.chain
        summary["windows"] = {
            "size": chain.size,
            "one_to_one": chain.is_one_to_one,
            "is_row_wise": all(each.is_row_wise for each in chain.stages),
        }
    length = _encoded_count(base.length)
    summary["base"] = {
        "length": length,
        "cycle": 0 if is_in_order else base.cycle,
        "has_mix": base.has_mix,
    }
    with contextlib.suppress(NoRowsError):
        fields, last = node.schema.fields, _last_index(node)
        summary["can_share"] = node.can_share
        summary["schema"] = {
            "structure": cache.describe_structure(node.schema.structure),
            "fields": [[f.spec.shape, _dtype_text(f), f.is_inferred] for f in fields],
            "knows_lengths": [
                bool(f.spec.shape) and not node.batch_axes and node.knows_lengths(n)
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

    def cache_key(self) -> Any:
        return self.identity

    def left_out(self) -> collections.Counter[str]:
        return collections.Counter(self.summary["left_out"])

    def knows_lengths(self, column: int) -> bool:
        return bool(self.summary["schema"]["knows_lengths"][column])

    @property
    def can_share(self) -> bool:
        return self.batch_axes > 0  # if need be, the worker computes whole batches and cuts them

    @lazy
    def random_stages(self) -> int:
        return int(self.summary["random_stages"])

    @lazy
    def batch_axes(self) -> int:
        return int(self.summary["batch_axes"])

    @lazy
    def has_schedule(self) -> bool:
        return len(self.summary["digests"]) > 1

    @lazy
    def has_named_mix(self) -> bool:
        return bool(self.summary.get("has_named_mix"))

    @lazy
    def has_mix(self) -> bool:
        return bool(self.summary["base"]["has_mix"])

    @lazy
    def cycle(self) -> int:
        return int(self.summary["base"]["cycle"])
