"""Aliases for the types of public arguments, so that an editor can complete them."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypeAlias

import numpy.typing as npt

from jaxfeed.algorithms.options import FieldName
from jaxfeed.rows.spec import Spec
from jaxfeed.storage.paths import Path

Version: TypeAlias = str | int | None
OnBadRecord: TypeAlias = Literal["raise", "skip"]
OnError: TypeAlias = OnBadRecord | type[Exception] | tuple[type[Exception], ...]
OnExhausted: TypeAlias = Literal["stop", "continue"]
Nulls: TypeAlias = Literal["error", "zero"] | Mapping[str, Any]
Names: TypeAlias = Iterable[str] | None
Features: TypeAlias = Mapping[str, Spec] | None
Types: TypeAlias = Mapping[str, npt.DTypeLike | Spec] | None
_Proportions: TypeAlias = Iterable[float] | Mapping[str, float]
Weights: TypeAlias = _Proportions | Mapping[int, _Proportions]
BatchSize: TypeAlias = int | Mapping[int, int]
LengthsFrom: TypeAlias = FieldName | Mapping[Any, FieldName] | None
Exclude: TypeAlias = Path | int | Iterable[Path | int] | None
