"""What every source and operation has: a name, and a fingerprint for saved state."""

import abc
import dataclasses
import hashlib
import inspect
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np

# The digests in saved state, and what each covers. Neither may change.
DIGESTS = {
    "structure": "the operations, their order or their options",
    "seeds": "a seed",
    "lengths": "the number of rows in a source, or a size given to an operation",
    "weights": "the weights of a mix",
    "files": "the names or sizes of the files",
    "versions": "a version= tag",
    "data": "the values in a sample of a source's rows",
}
UNKNOWN = object()  # in a fingerprint, a part that could not be read; its digest is not compared


class Fingerprint(NamedTuple):
    """What decides the order and membership of a node's items: a JSON value for each digest."""

    structure: Any = None
    seeds: Any = None
    lengths: Any = None
    weights: Any = None
    files: Any = None
    versions: Any = None
    data: Any = None


class Operation(abc.ABC):
    """The base of the library's contracts. Each subclass is a frozen dataclass of its options."""

    name: ClassVar[str]  # for messages, statistics, digests and the wire

    def fingerprint(self) -> Fingerprint:
        """Returns what identifies the operation in saved state: by default, all its options."""
        options = options_of(self)
        function, seed = options.pop("function", None), options.pop("seed", None)
        base = function.fingerprint() if function else Fingerprint(seeds=seed)
        return base._replace(structure=[base.structure, _as_json(options)])

    def cache_key(self) -> Any:
        """Returns, as JSON, what changes the values but is not in the fingerprint, for `cache`."""
        function = getattr(self, "function", None)
        return function.cache_key() if function else None

    def portable_key(self) -> Any:
        """Returns `cache_key` without what differs between copies of the data, for `save`."""
        return self.cache_key()

    def left_out(self) -> dict[str, int]:
        """Counts, by their name in `stats()`, the rows that are left out before any is read."""
        return {}


def options_of(operation: Any) -> dict[str, Any]:
    """Returns a dataclass's fields, apart from those that describe an operation's input."""
    names = (field.name for field in dataclasses.fields(operation))
    return {n: getattr(operation, n) for n in names if n not in ("input", "input_length")}


def check_members(cls: type, contract: type) -> None:
    """Refuses a class whose public method is not in its contract, and so would never be called."""
    if not isinstance(getattr(cls, "name", None), str) and not cls.__name__.startswith("_"):
        raise TypeError(f'{cls.__name__} has no name. Add one, such as name = "select".')
    known = [name for name in dir(contract) if not name.startswith("_")]
    fields = inspect.get_annotations(cls)
    for name, member in vars(cls).items():
        if not (name in (*known, *fields, "name") or name[0] == "_" or type(member) is classmethod):
            raise TypeError(
                f"{cls.__name__}.{name} is not part of {contract.__name__}, so nothing would use "
                f"it. Choose among {known}, or start a helper's name with an underscore."
            )


def _as_json(option: Any) -> Any:
    if isinstance(option, np.ndarray) and not option.dtype.hasobject:
        return [option.dtype.str, option.shape, hashlib.blake2b(option.tobytes()).hexdigest()]
    if isinstance(option, Mapping):
        return sorted([str(key), _as_json(value)] for key, value in option.items())
    if isinstance(option, list | tuple):
        return list(map(_as_json, option))
    if isinstance(option, int | float | str | None):
        return option
    raise TypeError(f"The option {option!r} is not plain data. Override fingerprint() to cover it.")
