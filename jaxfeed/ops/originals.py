"""Decides which fields a function gets as the lists and images that they were, and not as arrays.

Rows travel as arrays, and functions may rely on that: `ids * 2`, `image / 255`. Others are written
for what the source gave: `ids + [eos]`, `image.convert("L")`. Trying the function on the first rows
tells which. A field stays an array unless the function fails on the array.
"""

import contextlib
import copy
import dataclasses
import functools
import importlib
import itertools
import logging
from collections.abc import Callable, Collection, Sequence
from typing import Any, cast

import numpy as np

from jaxfeed.errors import Error
from jaxfeed.lazy import lazy
from jaxfeed.plan import sampling
from jaxfeed.plan.contracts.block_op import BlockOp, Windowing
from jaxfeed.plan.contracts.operation import Fingerprint
from jaxfeed.plan.functions import Function
from jaxfeed.plan.node import Node
from jaxfeed.rows import leaves, tree
from jaxfeed.rows.spec import Array, Schema

_ROWS_TRIED = 8
_FAILED = object()


class _Watched(np.ndarray[Any, Any]):
    """A vector of ids that refuses `+` with a short list of ids, which means joining the two."""

    def __add__(self, other: Any) -> Any:
        are_ids = type(other) is list and all(type(entry) in (int, str) for entry in other)
        if are_ids and self.ndim == 1 and self.dtype.kind in "iuO" and len(other) <= 1:
            raise TypeError("The function joins lists.")
        return np.asarray(self) + other

    __radd__ = __iadd__ = __add__


def restored(schema: Schema, row: Any, fields: Collection[int]) -> Any:
    """Returns a row in which the numbered fields are lists or Pillow images again."""
    values = schema.structure.flatten(row)
    for number in fields:
        if isinstance(value := values[number], np.ndarray):
            values[number] = (
                value.tolist() if schema.fields[number].given_as == "list" else _image(value)
            )
    return schema.structure.build(values)


def _image(pixels: Array) -> Any:
    return getattr(pixels, "original", None) or importlib.import_module("PIL.Image").fromarray(
        pixels
    )


def fields_to_restore(
    function: Function, rows: Node, collect: Callable[[Any], Any] = lambda result: result
) -> tuple[int, ...] | None:
    """Returns the fewest fields that must be `restored`, or `None` if the function fails anyway.

    `collect` turns what the function returns into something that can be compared.
    """
    schema = rows.schema
    if not any(field.given_as for field in schema.fields):
        return ()
    marked = [n for n, field in enumerate(schema.fields) if field.given_as in ("list", "image")]
    lists = [number for number in marked if schema.fields[number].given_as == "list"]
    samples: list[Any] = []
    with contextlib.suppress(Exception):  # a row that cannot be read fails when it is due
        samples += itertools.islice(sampling.probe_rows(rows, lambda row: row, ""), _ROWS_TRIED)

    def outcome(row: Any, number: int, fields: Sequence[int]) -> Any:
        try:
            values = schema.structure.flatten(copy.deepcopy(row))
            values = [
                v.view(_Watched) if n in lists and np.ndim(v) else v for n, v in enumerate(values)
            ]
            argument = restored(schema, schema.structure.build(values), fields)
            return _plain(collect(function.on([argument], 0, *np.full((2, 1), number))(0)))
        except Exception:
            return _FAILED

    def outcomes(fields: Sequence[int]) -> list[Any]:
        return [outcome(row, number, fields) for number, row in enumerate(samples)]

    def failures(fields: Sequence[int]) -> int:
        return outcomes(fields).count(_FAILED)

    chosen: list[int] = []
    if fewest := (with_arrays := outcomes([])).count(_FAILED):
        all_but_one = ([n for n in marked if n != number] for number in marked)
        for candidate in [marked, lists, *([number] for number in marked), *all_but_one]:
            if (count := failures(candidate)) < fewest:
                chosen, fewest = candidate, count
        for number in list(chosen):
            if failures(fewer := [n for n in chosen if n != number]) <= fewest:
                chosen = fewer
    if others := [number for number in lists if number not in chosen]:
        pairs = zip(
            outcomes(chosen) if chosen else with_arrays, outcomes(chosen + others), strict=True
        )
        if any(_FAILED not in pair and pair[0] != pair[1] for pair in pairs):
            logging.getLogger("jaxfeed").warning(
                "%s gets its rows' lists as arrays, and would give other results for lists. To say "
                "which you mean, call np.asarray or list on them in the function.",
                function,
            )
    return None if samples and fewest == len(samples) else tuple(chosen)


def _plain(result: Any) -> Any:
    """Returns a result in a form in which a list equals the array of its values."""
    structure, values = tree.flatten(result)
    with contextlib.suppress(Error):
        return structure, [repr(leaves.to_array(value, "")[0].tolist()) for value in values]
    return None


@dataclasses.dataclass(frozen=True, eq=False)
class CallsEachRow(BlockOp):
    """The base of `filter` and `flat_map`, which call a user's function on each row of a window."""

    name, _collect = "calls", cast(Any, tuple)  # makes results comparable
    function: Function
    window: int | None

    @lazy
    def _call(self) -> Callable[[Any], Any]:
        if not (fields := fields_to_restore(self.function, self.input, self._collect)):
            return self.function.call
        return functools.partial(_on_restored, self.function.call, self.input.schema, fields)

    def windowing(self) -> Windowing:
        return Windowing(self.window, is_row_wise=True, merges=True)

    def schema(self) -> Schema:
        _ = self._call  # worker processes cannot try the first rows of a live input
        return self.input.schema

    def fingerprint(self) -> Fingerprint:
        return self.function.fingerprint()._replace(lengths=self.window)


def _on_restored(
    call: Callable[[Any], Any], schema: Schema, fields: Sequence[int], row: Any
) -> Any:
    return call(restored(schema, row, fields))
