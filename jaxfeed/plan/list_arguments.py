"""Decides whether a function gets the lists in its rows as lists, or as arrays.

Rows travel as arrays, and functions may rely on that: `ids * 2`, `ids.astype(...)`. Others are
written for the lists that the source gave: `ids + [eos]`, `" ".join(words)`, `if ids:`. Trying the
function both ways on the first rows tells which. It gets arrays unless only lists are right.
"""

import contextlib
import copy
import itertools
import logging
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxfeed.contracts.block_op import Input
from jaxfeed.errors import Error
from jaxfeed.plan.functions import Function
from jaxfeed.rows import leaves, tree
from jaxfeed.rows.spec import Array, Schema

_ROWS_TRIED = 4
_FAILED = object()


class _Watched(np.ndarray[Any, Any]):
    """An array that refuses `+` with a list of another length, which can only mean joining."""

    def __add__(self, other: Any) -> Any:
        if type(other) is list and self.ndim and (len(other) == 1 or len(other) != len(self)):
            raise TypeError("The function joins lists.")
        return np.asarray(self) + other

    __radd__ = __iadd__ = __add__


def with_lists(
    schema: Schema, row: Any, convert: Callable[[Array], Any] = np.ndarray.tolist
) -> Any:
    """Returns a row with a list again in each field that was given as one."""
    pairs = zip(schema.fields, schema.structure.flatten(row), strict=True)
    return schema.structure.build([convert(v) if f.given_as == "list" else v for f, v in pairs])


def wants_lists(
    function: Function, rows: Input, collect: Callable[[Any], Any] = lambda x: x
) -> bool:
    """`collect` turns what the function returns into something that can be compared."""
    if all(field.given_as != "list" for field in rows.schema.fields):
        return False

    def outcome(row: Any) -> Any:
        try:
            return _plain(collect(function.on([row], 0, *np.zeros((2, 1), np.int64))(0)))
        except Exception:
            return _FAILED

    def both_ways(row: Any) -> tuple[Any, Any]:
        as_arrays = with_lists(rows.schema, copy.deepcopy(row), lambda a: a.view(_Watched))
        return outcome(as_arrays), outcome(with_lists(rows.schema, row))

    tried: list[tuple[Any, Any]] = []
    with contextlib.suppress(Exception):  # a row that cannot be read fails when it is due
        tried += itertools.islice(rows.probe_rows(both_ways, str(function)), _ROWS_TRIED)
    if any(lists is _FAILED and arrays is not _FAILED for arrays, lists in tried):
        return False
    if any(arrays is _FAILED and lists is not _FAILED for arrays, lists in tried):
        return True
    if any(arrays != lists for arrays, lists in tried):
        logging.getLogger("jaxfeed").warning(
            "%s gets its rows' lists as arrays, and would give other results for lists. To say "
            "which you mean, call np.asarray or list on them in the function.",
            function,
        )
    return False


def _plain(result: Any) -> Any:
    """Returns a result in a form in which a list equals the array of its values."""
    structure, values = tree.flatten(result)
    with contextlib.suppress(Error):
        return structure, [repr(leaves.to_array(value, "")[0].tolist()) for value in values]
    return None
