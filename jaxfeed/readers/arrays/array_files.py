"""Files that hold rows of one size: raw tokens, and `.npy` arrays."""

import dataclasses
import functools
import math
import re
import tokenize
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from jaxfeed.errors import DataError, SpecError
from jaxfeed.lazy import lazy
from jaxfeed.plan.contracts.column_source import ReadRequest
from jaxfeed.plan.contracts.operation import Fingerprint
from jaxfeed.readers import sample
from jaxfeed.readers.files import FileSource
from jaxfeed.rows import columns, streaming
from jaxfeed.rows.columns import Column
from jaxfeed.rows.indices import groups, locate
from jaxfeed.rows.spec import Array, Schema, Spec, loosened
from jaxfeed.runtime.context import Context
from jaxfeed.runtime.jobs import thread_map
from jaxfeed.storage import compression, files, mapping, records, stores
from jaxfeed.storage.files import File
from jaxfeed.storage.paths import Finder, Paths

_COMPRESSED = (".gz", ".zst", ".bz2", ".xz", ".zip", ".npz")
_OTHER_FILES = re.compile(
    r"\.(idx|index|jsonl?|txt|md|csv|ya?ml|py|pkl|pickle|pth?|ckpt|model|safetensors)$", re.I
)
_LLM_C = {(20240520).to_bytes(4, "little"): "uint16", (20240801).to_bytes(4, "little"): "uint32"}
_LLM_C_HEADER = 1024
_HEADERS = {
    **dict.fromkeys(_LLM_C, 'an llm.c shard (header="llm.c" skips it)'),
    b"PK\3\4": "a zip or PyTorch file",
    b"LITPKDS": "a packed dataset of LitGPT",
    **dict.fromkeys([b"\x80\x04\x95", b"\x80\x05\x95"], "a pickle"),
    b"PAR1": "a Parquet file",
    b"ARROW1": "an Arrow file",
    b"\x89HDF": "an HDF5 file",
}
_LONGEST_NPY_HEADER = 1 << 20
# From this size, a copy per row is quicker than gathering a file's rows and then scattering them.
_LARGE_ROW = 1 << 14


@dataclasses.dataclass(frozen=True, eq=False)
class Shard:
    """Where an array lies in a file. With a `stride`, a row of tokens starts every so many."""

    data: File
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    order: Literal["C", "F"] = "C"
    stride: int | None = None

    def rows(self, context: Context) -> Array:
        data = mapping.shared(self.data, context).bytes
        size = self.dtype.itemsize
        strides = None if self.stride is None else (self.stride * size, size)
        return np.ndarray(self.shape, self.dtype, data, self.offset, strides, self.order)

    @property
    def count(self) -> int:
        return self.shape[0]

    def spans(self, rows: Array, context: Context) -> Array:
        size = math.prod(self.shape[1:]) * self.dtype.itemsize
        step = size if self.stride is None else self.stride * self.dtype.itemsize
        spans: Array = self.offset + rows[:, None, None] * step + np.arange(2) * size
        return spans


@dataclasses.dataclass(frozen=True, eq=False)
class ArrayFiles(FileSource):
    """The rows of several files, end to end."""

    name = "array files"
    noun = "row"
    shards: tuple[Shard, ...]
    spec: Spec
    reader: str
    unused_tokens: int

    def contents(self) -> list[tuple[File, int]]:
        return [(shard.data, shard.count) for shard in self.shards]

    @lazy
    def _records(self) -> records.Records:
        return records.Records(self.shards)

    @lazy
    def _is_remote(self) -> bool:
        return any(shard.data.store is not None for shard in self.shards)

    @lazy
    def _are_alike(self) -> bool:
        kinds = {(shard.dtype, shard.order, shard.stride) for shard in self.shards}
        return kinds == {(self.shards[0].dtype, "C", None)}

    @lazy
    def schema(self) -> Schema:
        return Schema.of(self.spec)

    def read(self, request: ReadRequest) -> list[Column]:
        if self._is_remote and not request.lengths:
            return [self._download(request)]
        if len(self.shards) == 1 and not request.lengths:
            rows = self.shards[0].rows(request.context)
            return [columns.gather(rows, request.index, self._output(request))]
        shard_of, index = locate(self.starts, request.index)
        if request.lengths:
            return [np.array([shard.shape[1] for shard in self.shards])[shard_of]]
        if self.spec.is_fixed:
            return [self._gather(shard_of, index, request)]
        numbers, places = zip(*groups(shard_of), strict=True)
        parts = [
            columns.take(self.shards[number].rows(request.context), index[where])
            for number, where in zip(numbers, places, strict=True)
        ]
        return [columns.scatter(parts, places, request.allocate)]

    def arrays(self) -> list[Callable[[Context], Array]] | None:
        return [self.shards[0].rows] if len(self.shards) == 1 and not self._is_remote else None

    def _download(self, request: ReadRequest) -> Column:
        found = self._records.fetch(request.index, request.context, request.locality).joined(
            request.context.scratch
        )
        shard_of, _ = locate(self.starts, request.index)
        parts, places = [], []
        for number, where in groups(shard_of):
            shard, own = self.shards[number], columns.take(found, where)
            (raw,) = columns.buffers([own])
            rows = raw.view(shard.dtype).reshape(len(where), *shard.shape[1:])
            parts.append(rows.astype(self.spec.storage, copy=False))
            places.append(where)
        return columns.scatter(parts, places, request.allocate)

    def _output(self, request: ReadRequest) -> Array:
        return request.allocate((len(request), *self.shards[0].shape[1:]), self.spec.storage)

    def _gather(self, shard_of: Array, index: Array, request: ReadRequest) -> Array:
        out = self._output(request)
        if self._are_alike and streaming.suits(
            like := self.shards[shard_of[0]].rows(request.context), out
        ):
            used = np.unique(shard_of).tolist()
            mapped = [self.shards[number].rows(request.context) for number in used]
            starts = np.zeros(len(self.shards), np.int64)
            starts[used] = [rows.ctypes.data for rows in mapped]
            return streaming.gather(like, starts[shard_of] + index * like[:1].nbytes, out, True)
        for number, where in groups(shard_of):
            rows = self.shards[number].rows(request.context)
            if where[-1] - where[0] == len(where) - 1:
                columns.gather(rows, index[where], out[where[0] : where[-1] + 1])
            elif out[:1].nbytes >= _LARGE_ROW:
                for place, row in zip(where.tolist(), index[where].tolist(), strict=True):
                    out[place] = rows[row]
            else:
                out[where] = rows[index[where]]
        return out

    def knows_lengths(self, column: int) -> bool:
        return True

    def left_out(self) -> dict[str, int]:
        return {"unused_tokens": self.unused_tokens, "skipped_files": self.skipped_files}

    def fingerprint(self) -> Fingerprint:
        names, data = files.identity(self.files), sample.fingerprint(self, rows=4)
        lengths = [self.length, self.spec.shape, *filter(None, [self.shards[0].stride])]
        return Fingerprint(lengths=lengths, files=names, data=data)

    def value_key(self, is_portable: bool) -> Any:
        stamps = (shard.data.stamp for shard in self.shards)
        return repr(self.spec) if is_portable else [repr(self.spec), *stamps]


def tokens(
    finder: Finder,
    paths: Paths,
    dtype: Any,
    length: int,
    astype: Any,
    stride: int,
    header: str | None,
) -> ArrayFiles:
    spec = Spec((length,), dtype if astype is None else astype)
    if spec.is_text or Spec((), dtype).is_text:
        raise SpecError(f'read_tokens: dtype is {dtype!r}. Tokens are numbers, such as "uint16".')
    if not np.can_cast(dtype, spec.storage):
        raise SpecError(
            f"read_tokens: astype={astype!r} cannot hold every {np.dtype(dtype)}. Choose a wider "
            "type, or narrow the rows in a map."
        )
    found = finder.files(paths)
    plainly = functools.partial(_token_run, is_sure=header == "none")
    run_of = _after_llm_c_header if header == "llm.c" else plainly
    runs = _each(lambda file: run_of(file, np.dtype(dtype)), found, "read_tokens")
    for run in runs:
        if run.shape[0] < length:
            raise DataError(
                f"read_tokens: {run.data.path!r} holds {run.shape[0]} tokens, too few for one row "
                f"of length={length}. If it was not cut short, lower length or leave the file out."
            )
    shards, unused, odd_stride = [], 0, None if stride == length else stride
    for run in runs:
        rows = (run.shape[0] - length) // stride + 1
        shards.append(dataclasses.replace(run, shape=(rows, length), stride=odd_stride))
        unused += run.shape[0] - length - (rows - 1) * min(stride, length)
    skipped = finder.mention_passed_over()
    return ArrayFiles(tuple(shards), spec, "read_tokens", unused, skipped_files=skipped)


def _each(describe: Callable[[File], Shard], found: list[File], reader: str) -> list[Shard]:
    for file in found:
        if file.size == 0:
            raise DataError(f"{reader}: {file.path!r} is empty. Write it again, or leave it out.")
    shards = thread_map(describe, found, stores.CONNECTIONS if found[0].store else 1)
    if any(file.store for file in found) and (odd := [s for s in shards if s.order == "F"]):
        raise DataError(
            f"{reader}: {odd[0].data.path!r} is in Fortran order, so its rows cannot be fetched by "
            "range. Download the files, or save it in C order."
        )
    return shards


def _after_llm_c_header(file: File, dtype: np.dtype[Any]) -> Shard:
    where, head = f"read_tokens: {file.path!r}", file.read(0, _LLM_C_HEADER)
    if len(head) < _LLM_C_HEADER or (stored := _LLM_C.get(head[:4])) is None:
        raise DataError(f"{where} does not start with the header of an llm.c shard. Omit header=.")
    if dtype != stored:
        raise DataError(f"{where} holds {stored}, not {dtype}. Pass that as dtype=.")
    count = int.from_bytes(head[8:12], "little")
    if file.size != _LLM_C_HEADER + count * dtype.itemsize:
        raise DataError(f"{where} has {file.size} bytes, not the {count} tokens of its header.")
    return Shard(file, _LLM_C_HEADER, (count,), dtype)


def _token_run(file: File, dtype: np.dtype[Any], is_sure: bool) -> Shard:
    """Returns all of a file's tokens as one vector. Unless `is_sure`, it must look like tokens."""
    where = f"read_tokens: {file.path!r}"
    if file.path.lower().endswith(_COMPRESSED):
        raise DataError(f"{where} is compressed, so it cannot be mapped. Unpack it first.")
    head = file.read(0, 16)
    if head.startswith(b"MMIDIDX"):
        raise DataError(
            f"{where} is the index of a Megatron-LM dataset. Pass only the .bin files, or use "
            "read_megatron."
        )
    kinds = [kind for magic, kind in _HEADERS.items() if head.startswith(magic)]
    is_odd = compression.is_compressed(head) or _OTHER_FILES.search(file.path)
    if (kinds or is_odd) and not is_sure:
        why = (
            f"starts with the header of {kinds[0]}" if kinds else "looks like another kind of file"
        )
        raise DataError(
            f'{where} {why}. Leave it out; or, if all its bytes are tokens, pass header="none".'
        )
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        shard = _npy_shard(file, "read_tokens")
        if shard.dtype != dtype:
            raise DataError(f"{where} holds {shard.dtype}, not {dtype}. Pass that as dtype=.")
        if shard.order == "F":
            raise DataError(f"{where} is in Fortran order. Read its rows with read_npy.")
        return dataclasses.replace(shard, shape=(math.prod(shard.shape),))
    if file.size % dtype.itemsize:
        raise DataError(
            f"{where} has {file.size} bytes, not a whole number of {dtype} tokens. Either it was "
            "cut short and must be written again, or dtype= is wrong."
        )
    return Shard(file, 0, (file.size // dtype.itemsize,), dtype)


def npy(finder: Finder, paths: Paths) -> ArrayFiles:
    found = finder.files(paths)
    first, *others = shards = _each(lambda file: _npy_shard(file, "read_npy"), found, "read_npy")
    spec = Spec(first.shape[1:], first.dtype)
    for shard in others:
        if Spec((), shard.dtype).dtype != spec.dtype:
            raise SpecError(
                f"read_npy: {shard.data.path!r} holds {shard.dtype}, but {first.data.path!r} "
                f"holds {first.dtype}. Read them apart, cast one with map, and concatenate."
            )
        spec = Spec(loosened(spec.shape, shard.shape[1:]), spec.dtype)
    skipped = finder.mention_passed_over()
    return ArrayFiles(tuple(shards), spec, "read_npy", 0, skipped_files=skipped)


def _npy_shard(file: File, reader: str) -> Shard:
    where, header = f"{reader}: {file.path!r}", np.lib.format
    try:
        with file.open(buffer=4096) as opened:
            oldest = header.read_magic(opened) == (1, 0)
            if not oldest and int.from_bytes(file.read(8, 12), "little") > _LONGEST_NPY_HEADER:
                raise ValueError("its header is too long")  # NumPy would allocate it all first
            read = header.read_array_header_1_0 if oldest else header.read_array_header_2_0
            shape, fortran, dtype = read(opened)
            offset = opened.tell()
    except (ValueError, SyntaxError, tokenize.TokenError) as error:
        raise DataError(
            f"{where} is cut short or is not a .npy file ({error}). Write it with np.save; unzip "
            "an .npz first; read raw numbers with read_tokens."
        ) from None
    if dtype.hasobject:
        raise DataError(f"{where} holds pickled objects, which are never loaded. Save numbers.")
    if not shape or min(shape) < 0:
        raise DataError(f"{where} has shape {shape}, so it has no rows. Save rows along axis 0.")
    expected = offset + math.prod(shape) * dtype.itemsize
    if file.size != expected:
        cause = "was cut short" if file.size < expected else "holds more than one array"
        raise DataError(
            f"{where} has {file.size} bytes, but {dtype}{list(shape)} takes {expected}: it "
            f"{cause}. Write it again, with one np.save."
        )
    return Shard(file, offset, shape, dtype, "F" if fortran else "C")
