"""`jf.text.tokenize`."""

import contextlib
import itertools
import operator
import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxfeed import arguments
from jaxfeed.algorithms.batching import RowError
from jaxfeed.errors import DataError, SpecError, raise_if_out_of_memory
from jaxfeed.plan.contracts.rows_function import RowsFunction
from jaxfeed.rows import columns, named, ragged, tree
from jaxfeed.rows.columns import Column
from jaxfeed.rows.ragged import Ragged
from jaxfeed.rows.spec import Schema, Spec
from jaxfeed.text import fields, libraries

# A library's own results are several times larger than int32 tokens, and malloc keeps their room.
_TEXTS_AT_ONCE, _CHARACTERS_AT_ONCE = 512, 1 << 18
MOST_CHARACTERS = 1 << 23
_CURE = 'Mend it in a map, or pass on_error="skip".'


def tokenize(
    tokenizer: Any,
    *,
    field: str = "text",
    into: str = "tokens",
    bos: int | None = None,
    eos: int | None = None,
    allow_special: bool = False,
    max_characters: int = MOST_CHARACTERS,
) -> Callable[[Any], dict[str, Any]]:
    """Returns a function for `map` that replaces text with its int32 tokens.

    It tokenises many rows in each call, and its `version` is a hash of the tokenizer. The
    tokenizer's own padding, truncation and added special tokens are not applied.

    Args:
        tokenizer: One from `tokenizers`, `transformers`, SentencePiece or tiktoken; or the name of
            a model on the Hugging Face Hub, its folder, or its `tokenizer.json`.
        field: The field that holds the text, unless each row is a bare string.
        into: The name of the tokens. The row's other fields are kept.
        bos: An id to put before each document.
        eos: An id to put after each document.
        allow_special: Whether the spelling of a special token in a document, such as
            `<|endoftext|>`, becomes that token. By default it is ordinary text.
        max_characters: A longer document is refused, since a tokenizer may take 100 bytes of
            memory for each character.
    """
    before, after = (
        [] if token is None else [arguments.integer(f"{name} (a token's id)", token, 0)]
        for name, token in (("bos", bos), ("eos", eos))
    )
    library = libraries.wrapped(tokenizer)
    for name, token in [*(("bos", each) for each in before), *(("eos", each) for each in after)]:
        _refuse_foreign_id(library, name, token)
    longest = arguments.integer("max_characters", max_characters, 1)
    return _Tokenize(library, field, into, before, after, bool(allow_special), longest)


def _refuse_foreign_id(library: libraries.Library, name: str, token: int) -> None:
    """The two ids after the vocabulary's last are let pass, since people add tokens there."""
    special, last = library.special_ids(), max(number for _, number in library.vocabulary())
    if token > last + 2:
        why = f"this tokenizer's ids end at {last}"
    elif not special or token > last or token in special.values():
        return
    elif re.fullmatch(r"\s*[^\W_]{2,}", word := library.decode([token])):
        why = f"in this tokenizer that is the ordinary text {word!r}"
    else:
        return
    raise SpecError(
        f"{name} is {token}, but {why}, so it may be another model's id. Its special tokens are "
        f"{reprlib.repr(special)}. Pass one of those, or add the id in a map."
    )


def _unspellable(library: libraries.Library) -> list[str]:
    """Returns the special tokens that the model's own vocabulary gives for their spelling."""
    found = []
    for text, number in library.special_ids().items():
        with contextlib.suppress(Exception):  # it has no token for unknown words
            if "unk" not in text.lower() and number in library.encode([text], False)[0]:
                found.append(text)
    return found


class _Tokenize(RowsFunction):
    __name__ = "text.tokenize"

    def __init__(
        self,
        library: libraries.Library,
        field: str,
        into: str,
        bos: list[int],
        eos: list[int],
        allows_special: bool,
        longest: int,
    ) -> None:
        self._library, self._field, self._into = library, field, into
        self._bos, self._eos, self._longest = bos, eos, longest
        self._allows_special, self.variant = allows_special, allows_special or None
        self._unspellable = [] if allows_special else _unspellable(library)
        self.version, self.decode = library.digest(field, into, bos, eos), library.decode

    def fields(self, schema: Schema) -> tuple[list[int], Schema]:
        read = fields.under(schema, self._field, "tokenize")
        first = schema.fields[read[0]]
        is_text = first.spec == Spec((), str) or first.spec.dtype is object
        leaves = tree.subscript(self._field), tree.subscript(self._field.rpartition("/")[2])
        if not is_text or (first.path and not first.path.endswith(leaves)):
            raise SpecError(
                f"tokenize needs one str in each row, but row{first.path} is {first.spec}. Name "
                "another field with field=; decode bytes in a map; for messages, use jf.text.chat."
            )
        added = {self._into: Spec((None,), np.int32)}
        return read, fields.replaced(schema, [self._field], added, "tokenize")

    def compute(self, schema: Schema, read: Sequence[Column]) -> list[Column]:
        texts = read[0].tolist() if isinstance(read[0], np.ndarray) else columns.leaves(read[0])
        calls = sum(map(operator.length_hint, texts)) // _CHARACTERS_AT_ONCE + 1
        parts, step = [], min(-(len(texts) // -calls), _TEXTS_AT_ONCE)
        for start in range(0, len(texts), step):
            try:
                parts.append(self._tokens(texts[start : start + step]))
            except RowError as wrapper:
                raise RowError(start + wrapper.row, wrapper.error) from None
        return [columns.concatenate(parts)]

    def _tokens(self, texts: list[Any]) -> Ragged:
        found = encoded(self._library, texts, self._allows_special, self._longest)
        for row, text in enumerate(texts if self._unspellable else ()):
            if marker := next((each for each in self._unspellable if each in text), None):
                why = f"The text spells the special token {marker!r}, which this tokenizer cannot"
                cure = f"To have the token, pass allow_special=True. Otherwise: {_CURE}"
                raise RowError(row, DataError(f"{why} write as ordinary text. {cure}"))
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
        row = row if isinstance(row, Mapping) else {self._field: row}
        try:
            tokens = self._tokens([named.get(row, self._field)])[0]
        except RowError as wrapper:
            raise wrapper.error from None
        return fields.merged(named.without(row, self._field), {self._into: tokens}, "tokenize")


def encoded(
    library: libraries.Library, texts: list[Any], with_markers: bool, longest: int = MOST_CHARACTERS
) -> Sequence[Any]:
    """Returns each text's ids, or raises `RowError` for the first that the library cannot take."""
    for row, text in enumerate(texts if set(map(type, texts)) != {str} else ()):
        if not isinstance(text, str):
            raise RowError(row, DataError(f"The text is {reprlib.repr(text)}, not a str. {_CURE}"))
    if max(map(len, texts), default=0) > longest:
        row = next(row for row, text in enumerate(texts) if len(text) > longest)
        why = f"The text has {len(texts[row]):,} characters, over the limit of {longest:,}."
        cure = 'Split it in a flat_map, pass on_error="skip", or raise tokenize\'s max_characters=.'
        raise RowError(row, DataError(f"{why} {cure}"))
    try:
        return library.encode(texts, with_markers)
    except Exception as failure:
        raise_if_out_of_memory(failure)
        for row, text in enumerate(texts):
            try:
                library.encode([text], with_markers)
            except Exception as error:
                why = f"The tokenizer cannot take {reprlib.repr(text)} ({error})."
                raise RowError(row, DataError(f"{why} {_CURE}")) from None
        raise
