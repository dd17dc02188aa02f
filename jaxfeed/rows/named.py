"""Gets and replaces the field of a dict row that a `field=` option names."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from jaxfeed.errors import SpecError

Name: TypeAlias = str | tuple[str, ...]  # a key, or the keys to a nested field: "a/b" or ("a", "b")


def get(row: Mapping[str, Any], name: Name) -> Any:
    value: Any = row
    for key in _keys(row, name):
        if not isinstance(value, Mapping):
            raise SpecError(
                f"field is {name!r}, which is read as the path to one nested field. But the value "
                f"before {key!r} is a {type(value).__name__}, not a dict. Name one field."
            )
        if key not in value:
            raise SpecError(f"The row has the fields {list(value)}, but no {key!r}. Pass field=.")
        value = value[key]
    return value


def replaced(row: Mapping[str, Any], name: Name, value: Any) -> dict[str, Any]:
    """Returns a copy of the row with `value` under `name`."""
    if type(name) is str and name in row:
        return {**row, name: value}
    key, *rest = _keys(row, name)
    return {**row, key: replaced(row[key], tuple(rest), value) if rest else value}


def without(row: Mapping[str, Any], name: Name) -> dict[str, Any]:
    """Returns a copy of the row that lacks `name`, and any dict that held nothing else."""
    key, *rest = _keys(row, name)
    inner = without(row[key], tuple(rest)) if rest and key in row else {}
    return {own: inner if own == key else row[own] for own in row if own != key or inner}


def _keys(row: Mapping[str, Any], name: Name) -> tuple[str, ...]:
    if isinstance(name, str) and name not in row:
        return tuple(name.split("/"))
    return name if isinstance(name, tuple) and name and name not in row else (name,)  # type: ignore[return-value, comparison-overlap]
