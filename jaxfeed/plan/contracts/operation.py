"""What every source and operation has: a name, and a fingerprint for saved state."""

import abc
import dataclasses
import hashlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, NamedTuple, Self, TypeAlias

import numpy as np

from jaxfeed.rows.indices import ENDLESS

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


Change: TypeAlias = Literal[
    "weights", "sources", "batch_size", "row_length", "duration", "names", "functions", "shards"
]


class Setting(NamedTuple):
    """An option of one stage that may differ between a saved state and the plan that restores it.

    Attributes:
        word: The word in `allow` that lets it differ.
        what: Names it in messages.
        value: Its value, as JSON.
        fixed: The stage's fingerprint without it.
        options: Given what `stored` returned, returns the options of the stage as it then was.
        window: For batches, the rows in a window. It follows from the rest of the plan.
        if_open: Why it cannot change while one of the stage's windows is open, if it cannot.
        finish: Lets an open window go on with the new value. Given each earlier value with the
            items taken at it, returns the list that state is to keep, and the stage's options.
    """

    word: Change
    what: str
    value: Any
    fixed: Fingerprint
    options: Callable[[Any], dict[str, Any]]
    window: int | None = None
    if_open: str = ""
    finish: Callable[[list[Any]], tuple[list[Any], dict[str, Any]]] | None = None

    def stored(self) -> Any:
        return self.value if self.word != "batch_size" else [self.value, self.window]

    def value_in(self, stored: Any) -> Any:
        return stored if self.word != "batch_size" else stored[0]

    @classmethod
    def of_count(cls, what: str, option: str, count: Any, fixed: Fingerprint) -> "Setting":
        """Returns the setting of a number of items or of passes, which may be `ENDLESS`."""
        value = None if count == ENDLESS else count
        return cls("duration", what, value, fixed, lambda n: {option: ENDLESS if n is None else n})


class Operation(abc.ABC):
    """The base of the library's contracts. Each subclass is a frozen dataclass of its options."""

    name: ClassVar[str]  # for messages, statistics, digests and the wire
    takes_columns: ClassVar[bool] = False  # it needs its input as arrays, never as Python objects

    def fingerprint(self) -> Fingerprint:
        """Returns what identifies the operation in saved state: by default, all its options."""
        options = options_of(self)
        function, seed = options.pop("function", None), options.pop("seed", None)
        base = function.fingerprint() if function else Fingerprint(seeds=seed)
        return base._replace(structure=[base.structure, _as_json(options)])

    def value_key(self, is_portable: bool) -> Any:
        """Returns, as JSON, what changes the values but is not in the fingerprint.

        `save` asks for one that `is_portable`: without what differs between copies of the data,
        such as the times of files. `cache` asks for all of it.
        """
        function = getattr(self, "function", None)
        return function.value_key() if function else None

    def unseen_inputs(self) -> list[str]:
        """Returns the files, folders or URLs that it reads and `value_key` does not vouch for."""
        return []

    def setting(self) -> Setting | None:
        """Returns what may change at a checkpoint."""
        return None

    def with_objects(self, names: tuple[str, ...]) -> Self:
        """Returns a form that makes the named fields as Python lists and dicts.

        It returns itself if it makes no fields, or cannot.
        """
        return self

    def labels_given(self) -> tuple[str, ...]:
        """See `Traits.labels`."""
        return ()

    def varies(self) -> bool:
        """Whether reading a row again gives other values, so that a sample identifies nothing."""
        return False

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
    if isinstance(option, np.integer | np.floating | np.bool):
        return option.item()
    if isinstance(option, Mapping):
        return sorted([str(key), _as_json(value)] for key, value in option.items())
    if isinstance(option, list | tuple):
        return list(map(_as_json, option))
    if isinstance(option, int | float | str | None):
        return option
    raise TypeError(f"The option {option!r} is not plain data. Override fingerprint() to cover it.")
