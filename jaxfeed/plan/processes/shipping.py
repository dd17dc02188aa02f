"""Pickles a plan for worker processes, once, with its large arrays laid out for all to map."""

import contextlib
import dataclasses
import functools
import io
import mmap
import pickle
import sys
import types
from collections.abc import Sequence
from typing import IO, Any

import cloudpickle
import numpy as np

from jaxfeed.errors import NoRowsError, SpecError
from jaxfeed.lazy import lazy
from jaxfeed.plan.node import Node, function_of
from jaxfeed.plan.traits import Traits
from jaxfeed.rows.spec import Array, Schema

_LARGE = 1 << 16
_PIECE = 1 << 24


@dataclasses.dataclass(frozen=True, eq=False)
class _Live(Node):
    """Stands for a live input, whose rows come with each call."""

    name: str  # type: ignore[misc]
    traits: Traits = dataclasses.field(default_factory=Traits)
    length: Any = None
    described: Schema | None = None
    random_access = False

    @lazy
    def schema(self) -> Schema:
        if self.described is None:
            raise NoRowsError("The input has no rows to take a spec from.")
        return self.described


def write(stages: Sequence[Node], file: IO[bytes]) -> None:
    """Writes the arrays, then the pickle, then where the pickle starts."""
    pickled = io.BytesIO()
    with contextlib.ExitStack() as stack:
        pickler = _Pickler(pickled, file, stack)
        for stage in stages:
            with contextlib.suppress(NoRowsError):
                stage.prepare_for_workers()
            try:
                pickler.dump(stage)
            except OSError:
                raise
            except Exception as error:
                raise SpecError(
                    f"{function_of(stage) or stage.name} cannot be sent to worker processes "
                    f"({error}). Create such things as locks, open files and flags inside the "
                    "function, or use Threads."
                ) from error
    start = file.tell()
    _write_all(file, pickled.getbuffer())
    file.write(start.to_bytes(8, "little"))


def read(descriptor: int) -> list[Node]:
    """Maps the file privately: the pages are shared unless a function writes to them."""
    data = mmap.mmap(descriptor, 0, mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_WRITE)
    pickled = io.BytesIO(data[int.from_bytes(data[-8:], "little") : -8])

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            found = super().find_class(module, name)
            return functools.partial(found, data) if found is _stored else found

    unpickler, stages = Unpickler(pickled), []
    while pickled.tell() < len(pickled.getbuffer()):
        stages.append(unpickler.load())
    return stages


def counterpart(kind: str, number: int) -> Any:
    """Stands in a call's pickle for a worker's own version of an object. `child` supplies that."""
    raise AssertionError("only a worker process loads a call")


def _write_all(file: IO[bytes], data: Any) -> None:
    left = memoryview(data)
    while left:
        left = left[file.write(left) :]


def _stored(
    data: mmap.mmap, offset: int, shape: tuple[int, ...], dtype: Any, order: list[int]
) -> Array:
    stored = np.ndarray([shape[axis] for axis in order], dtype, data, offset)
    return stored.transpose(np.argsort(order))


def _remapped(path: str, offset: int, shape: Any, dtype: Any, strides: Any) -> Array:
    return np.ndarray(shape, dtype, np.memmap(path, np.uint8, "r"), offset, strides)


@functools.cache
def _is_importable(package: str) -> bool:
    finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
    return any(finder.find_spec(package, None) for finder in finders)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, pickled: IO[bytes], arrays: IO[bytes], stack: contextlib.ExitStack) -> None:
        super().__init__(pickled)
        self._arrays, self._stack = arrays, stack

    def reducer_override(self, value: Any) -> Any:
        if (
            type(value) in (np.ndarray, np.memmap)
            and value.nbytes >= _LARGE
            and not value.dtype.hasobject
        ):
            return self._array(value)
        if (
            isinstance(value, Node)
            and value.traits.is_live
            and not (value.op or value.random_access)
        ):
            return _Live, (value.name, value.traits, value.length, vars(value).get("schema"))
        if isinstance(value, types.FunctionType | type):
            self._carry_module(getattr(value, "__module__", None) or "__main__")
        return super().reducer_override(value)

    def _carry_module(self, name: str) -> None:
        """A module that was loaded from a path, as by a test runner, must travel by value."""
        module = sys.modules.get(name)
        if name == "__main__" or getattr(module, "__file__", None) is None:
            return
        if (
            not _is_importable(name.partition(".")[0])
            and name not in cloudpickle.list_registry_pickle_by_value()
        ):
            cloudpickle.register_pickle_by_value(module)
            self._stack.callback(cloudpickle.unregister_pickle_by_value, module)

    def _array(self, array: Array) -> Any:
        """Keeps the order of the axes in memory, which decides how sums and products round."""
        root: Any = array
        while isinstance(root.base, np.ndarray):
            root = root.base
        if _is_still_on_disk(root):
            offset = root.offset + array.ctypes.data - root.ctypes.data
            return _remapped, (root.filename, offset, array.shape, array.dtype, array.strides)
        order = np.argsort([-abs(stride) for stride in array.strides], kind="stable").tolist()
        offset = self._arrays.seek(-(-self._arrays.tell() // 64) * 64)
        rows = np.atleast_1d(array.transpose(order))
        step = max(_PIECE // max(rows[:1].nbytes, 1), 1)
        for start in range(0, len(rows), step):
            piece = np.ascontiguousarray(rows[start : start + step])
            _write_all(self._arrays, piece.reshape(-1).view(np.uint8))
        return _stored, (offset, array.shape, array.dtype, order)


def _is_still_on_disk(root: Any) -> bool:
    """Whether an array maps a file whose name has not since been given to other contents."""
    if not (isinstance(root, np.memmap) and isinstance(root.base, mmap.mmap) and root.mode != "c"):
        return False
    ours = root.reshape(-1, order="A").view(np.uint8)
    try:
        theirs = np.memmap(root.filename or "", np.uint8, "r", root.offset, len(ours))
    except (OSError, ValueError):
        return False
    places = np.linspace(0, len(ours) - 64, 64, dtype=int)[:, None] + np.arange(64)
    return bool((ours[places] == theirs[places]).all())
