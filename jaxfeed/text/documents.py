"""`jf.text.tokenize`."""

import itertools
import logging
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxfeed import arguments
from jaxfeed.algorithms.batching import RowError
from jaxfeed.errors import DataError, SpecError
from jaxfeed.plan.contracts.rows_function import RowsFunction
from jaxfeed.rows import columns, ragged, tree
from jaxfeed.rows.columns import Column
from jaxfeed.rows.ragged import Ragged
from jaxfeed.rows.spec import Schema, Spec
from jaxfeed.text import fields, libraries

_TEXTS_AT_ONCE = 512  # a library's own results are several times larger than int32 tokens


def tokenize(
    tokenizer: Any,
    *,
    field: str = "text",
    into: str = "tokens",
    bos: int | None = None,
    eos: int | None = None,
) -> Callable[[Any], dict[str, Any]]:
    """Returns a function for `map` that replaces text with its int32 tokens.

    It tokenises many rows in each call, and its `version` is a hash of the tokenizer. The
    tokenizer's own padding, truncation and special tokens are not applied.

    Args:
        tokenizer: One from `tokenizers`, `transformers`, SentencePiece or tiktoken; or the name of
            a model on the Hugging Face Hub, its folder, or its `tokenizer.json`.
        field: The field that holds the text, unless each row is a bare string.
        into: The name of the tokens. The row's other fields are kept.
        bos: An id to put before each document.
        eos: An id to put after each document.
    """
    before, after = (
        [] if token is None else [arguments.integer(f"{name} (a token's id)", token, 0)]
        for name, token in (("bos", bos), ("eos", eos))
    )
    library = libraries.wrapped(tokenizer)
    if before or after:
        _warn_of_foreign_id(library, max(before + after))
    return _Tokenize(library, field, into, before, after)


def _warn_of_foreign_id(library: libraries.Library, token: int) -> None:
    """The two ids after the vocabulary's last are let pass, since people add tokens there."""
    if token > (last := max(number for _, number in library.vocabulary())) + 2:
        logging.getLogger("jaxfeed").warning(
            "tokenize adds the id %d as bos or eos, but this tokenizer's ids end at %d. Check that "
            "the id is not another model's.",
            token,
            last,
        )


class _Tokenize(RowsFunction):
    __name__ = "text.tokenize"

    def __init__(
        self, library: libraries.Library, field: str, into: str, bos: list[int], eos: list[int]
    ) -> None:
        self._library, self._field, self._into = library, field, into
        self._bos, self._eos = bos, eos
        self.version = library.digest(field, into, bos, eos)

    def fields(self, schema: Schema) -> tuple[list[int], Schema]:
        read = fields.under(schema, self._field, "tokenize")
        first = schema.fields[read[0]]
        is_text = first.spec == Spec((), str) or first.spec.dtype is object
        if not is_text or first.path not in ("", tree.subscript(self._field)):
            raise SpecError(
                f"tokenize needs one str in each row, but row{first.path} is {first.spec}. Name "
                "another field with field=; decode bytes in a map; for messages, use jf.text.chat."
            )
        added = {self._into: Spec((None,), np.int32)}
        return read, fields.replaced(schema, [self._field], added, "tokenize")

    def compute(self, schema: Schema, read: Sequence[Column]) -> list[Column]:
        texts, parts = (
            read[0].tolist() if isinstance(read[0], np.ndarray) else columns.leaves(read[0]),
            [],
        )
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            try:
                parts.append(self._tokens(texts[start : start + _TEXTS_AT_ONCE]))
            except RowError as wrapper:
                raise RowError(start + wrapper.row, wrapper.error) from None
        return [columns.concatenate(parts)]

    def _tokens(self, texts: list[Any]) -> Ragged:
        found = encoded(self._library, texts)
        ends: list[Any] = [part for part in (self._bos, None, self._eos) if part != []]
        offsets = ragged.offsets_of(np.fromiter(map(len, found), np.int64) + (len(ends) - 1))
        if isinstance(found[0], list):
            parts = (ids if part is None else part for ids in found for part in ends)
            values = np.fromiter(itertools.chain.from_iterable(parts), np.int32, offsets[-1])
            return ragged.unchecked(values, offsets)
        # np.concatenate would hand the GIL to another thread once for each document.
        dtype = found[0].dtype
        bos, eos = (np.array(part, dtype).tobytes() for part in (self._bos, self._eos))
        joined = (eos + bos).join([b"", *found, b""])
        values = np.frombuffer(joined, dtype, offsets[-1], len(eos))
        return ragged.unchecked(values.astype(np.int32), offsets)

    def __call__(self, row: Any) -> dict[str, Any]:
        kept = dict(row) if isinstance(row, Mapping) else {self._field: row}
        try:
            tokens = self._tokens([kept.pop(self._field)])[0]
        except RowError as wrapper:
            raise wrapper.error from None
        return fields.merged(kept, {self._into: tokens}, "tokenize")


def encoded(
    library: libraries.Library, texts: list[Any], with_markers: bool = False
) -> Sequence[Any]:
    """Returns each text's ids, or raises `RowError` for the first that the library cannot take."""
    cure = 'Mend it in a map, or pass on_error="skip".'
    for row, text in enumerate(texts if set(map(type, texts)) != {str} else ()):
        if not isinstance(text, str):
            raise RowError(row, DataError(f"The text is {reprlib.repr(text)}, not a str. {cure}"))
    try:
        return library.encode(texts, with_markers)
    except Exception:
        for row, text in enumerate(texts):
            try:
                library.encode([text], with_markers)
            except Exception as error:
                why = f"The tokenizer cannot take {reprlib.repr(text)} ({error})."
                raise RowError(row, DataError(f"{why} {cure}")) from None
        raise
