"""One face for the tokenizers of `tokenizers`, `transformers`, SentencePiece and tiktoken."""

from __future__ import annotations

import abc
import copy
import hashlib
import itertools
import operator
import os
import re
import reprlib
import types
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxfeed.errors import SpecError
from jaxfeed.text import model_files
from jaxfeed.text.markers import TAG, any_of

# Two tokenizers with one vocabulary are told apart by what they make of this. Never change it.
_TRIAL = (
    " The Quick brown fox's 1234567 tokenisations\tcost $3.50,  don't they?\r\n\n"
    "Ünïcödé \ufb01ne e\u0301 \u00a0\uff21 数据管道 данные 🙂 def f(x):\n    return x**2  "
    "Steps:\n\n1. a  2   34 x2y 5th\n\n\n- I'M 0.75%... <b>camelCase</b> snake_case"
)


class Library(abc.ABC):
    """A tokenizer that adds no special tokens, pads nothing and cuts nothing.

    Attributes:
        variables: The model's special tokens by their names in templates, such as `bos_token`.
        templates: Its chat template, or several by name.
        stops: The markers at which its generation ends, apart from `eos_token`.
    """

    variables: Mapping[str, str] = types.MappingProxyType({})
    templates: Any = None
    stops: Sequence[str] = ()

    @abc.abstractmethod
    def encode(self, texts: list[str], with_markers: bool) -> Sequence[Any]:
        """Returns each text's ids. A special token's spelling is text, unless `with_markers`."""

    @abc.abstractmethod
    def decode(self, ids: list[int]) -> str: ...

    @abc.abstractmethod
    def vocabulary(self) -> list[tuple[Any, int]]:
        """Returns each token with its id."""

    @abc.abstractmethod
    def markers(self) -> dict[str, int]:
        """Returns the texts that always become one token, such as `<|im_end|>`, with their ids."""

    @abc.abstractmethod
    def special_ids(self) -> dict[str, int]:
        """Returns those of the markers that no ordinary text should give."""

    def digest(self, *options: Any) -> str:
        """Hashes what it does, not how it is stored, so that upgrading its library is no change."""
        try:
            trial = [list(map(int, ids)) for ids in self.encode([_TRIAL, _TRIAL.strip()], True)]
        except Exception:  # it has no token for unknown words
            trial = []
        described = repr([sorted(self.vocabulary()), trial, options])
        return hashlib.blake2b(described.encode(), digest_size=8).hexdigest()


class _Tokenizers(Library):
    """Works on a copy, so the user's settings stay, and later changes to them do not reach it."""

    def __init__(self, tokenizer: Any) -> None:
        if getattr(getattr(tokenizer, "model", None), "dropout", None):
            raise SpecError(
                "This tokenizer has dropout, so it cuts a text differently each time, and no run "
                "could be resumed exactly. Set its model's dropout to None."
            )
        self._is_old = hasattr(tokenizer, "no_truncation")  # before version 1
        if self._is_old:
            self._splits_markers = tokenizer.encode_special_tokens
            self._tokenizer = copy.deepcopy(tokenizer)
            self._tokenizer.no_truncation()
            self._tokenizer.no_padding()
        else:
            self._tokenizer = _compiled(tokenizer) if hasattr(tokenizer, "compile") else tokenizer

    def encode(self, texts: list[str], with_markers: bool) -> Sequence[Any]:
        if self._is_old:
            if self._tokenizer.encode_special_tokens != (
                splits := self._splits_markers or not with_markers
            ):
                self._tokenizer.encode_special_tokens = splits  # copies and pickles forget it
            encode = getattr(self._tokenizer, "encode_batch_fast", self._tokenizer.encode_batch)
            return [each.ids for each in encode(texts, add_special_tokens=False)]
        encodings = self._tokenizer.encode_batch(
            texts,
            add_special_tokens=False,
            encode_special_tokens=not with_markers,
            padding=None,
            truncation=None,
        )
        return list(map(np.from_dlpack, map(operator.attrgetter("ids_dlpack"), encodings)))

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))

    def vocabulary(self) -> list[tuple[Any, int]]:
        return list(self._tokenizer.get_vocab().items())

    def markers(self) -> dict[str, int]:
        return {token.content: number for number, token in self._added().items()}

    def special_ids(self) -> dict[str, int]:
        return {token.content: number for number, token in self._added().items() if token.special}

    def _added(self) -> Any:
        own = self._tokenizer
        return own.get_added_tokens_decoder() if self._is_old else own.added_tokens


def _compiled(tokenizer: Any) -> Any:
    try:
        return tokenizer.compile()
    except ValueError as error:  # version 1 does not show its dropout, but refuses it here
        raise SpecError(f"The tokenizer cannot be compiled ({error}). Turn that off.") from None


class _Transformers(Library):
    """One that is written in Python. The others are used through their `tokenizers` object."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def encode(self, texts: list[str], with_markers: bool) -> Sequence[Any]:
        plainly = {"add_special_tokens": False, "padding": False, "truncation": False}
        plainly |= {} if with_markers else {"split_special_tokens": True}
        return list(self._tokenizer(texts, **plainly, verbose=False)["input_ids"])

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def vocabulary(self) -> list[tuple[Any, int]]:
        return list(self._tokenizer.get_vocab().items())

    def markers(self) -> dict[str, int]:
        return dict(self._tokenizer.get_added_vocab()) | self.special_ids()

    def special_ids(self) -> dict[str, int]:
        own = self._tokenizer
        return dict(zip(own.all_special_tokens, own.all_special_ids, strict=True))


class _SentencePiece(Library):
    """The library never gives a control symbol for text, so the text is cut where it spells one."""

    def __init__(self, processor: Any) -> None:
        self._processor = processor
        self._controls = {text: n for text, n in self.vocabulary() if processor.is_control(n)}
        self._control = re.compile(f"({any_of(self._controls)})")
        named = {"bos_token": processor.bos_id(), "eos_token": processor.eos_id()}
        self.variables = {name: processor.id_to_piece(n) for name, n in named.items() if n >= 0}

    def encode(self, texts: list[str], with_markers: bool) -> Sequence[Any]:
        if with_markers:
            return list(map(self._with_controls, texts))
        plainly = dict.fromkeys(["add_bos", "add_eos", "reverse", "enable_sampling"], False)
        return list(self._processor.encode(texts, out_type=int, num_threads=1, **plainly))

    def _with_controls(self, text: str) -> list[int]:
        parts = self._control.split(text)
        ids, *others = self.encode(parts[::2], False)
        for control, following in zip(parts[1::2], others, strict=True):
            ids += [self._controls[control], *following]
        return list(ids)

    def decode(self, ids: list[int]) -> str:
        own = self._processor
        runs = itertools.groupby(ids, own.is_control)
        return "".join(
            "".join(map(own.id_to_piece, run)) if is_control else own.decode(list(run))
            for is_control, run in runs
        )

    def vocabulary(self) -> list[tuple[Any, int]]:
        ids = list(range(self._processor.get_piece_size()))
        return list(zip(self._processor.id_to_piece(ids), ids, strict=True))

    def markers(self) -> dict[str, int]:
        """Gemma's `<start_of_turn>`, for one, is not a control symbol but a user-defined one."""
        own = self._processor
        tags = {text: n for text, n in self.vocabulary() if re.fullmatch(TAG, text)}
        return {text: n for text, n in tags.items() if not own.is_byte(n)} | self._controls

    def special_ids(self) -> dict[str, int]:
        return self._controls


class _Tiktoken(Library):
    """Its batched call only starts threads around the call that is used here."""

    def __init__(self, encoding: Any) -> None:
        self._encoding = encoding

    def encode(self, texts: list[str], with_markers: bool) -> Sequence[Any]:
        markers = {"allowed_special": "all" if with_markers else set(), "disallowed_special": ()}
        return [self._encoding.encode_to_numpy(text, **markers) for text in texts]

    def decode(self, ids: list[int]) -> str:
        return str(self._encoding.decode(ids))

    def vocabulary(self) -> list[tuple[Any, int]]:
        tokens = [*self._encoding.token_byte_values(), *map(str.encode, self.markers())]
        return [(token, self._encoding.encode_single_token(token)) for token in tokens]

    def markers(self) -> dict[str, int]:
        return self.special_ids()

    def special_ids(self) -> dict[str, int]:
        own = self._encoding
        return {text: own.encode_single_token(text) for text in own.special_tokens_set}


def wrapped(tokenizer: Any, with_config: bool = False) -> Library:
    if isinstance(tokenizer, str | os.PathLike):
        return _loaded(model_files.ModelFiles(os.fspath(tokenizer)), with_config)
    packages = {kind.__module__.partition(".")[0] for kind in type(tokenizer).__mro__}
    if "transformers" in packages and hasattr(tokenizer, "special_tokens_map"):
        backend = getattr(tokenizer, "backend_tokenizer", None)
        library = _Transformers(tokenizer) if backend is None else _Tokenizers(backend)
        library.variables, library.templates = tokenizer.special_tokens_map, tokenizer.chat_template
        return library
    if "tokenizers" in packages and {"to_str", "encode_batch"} & set(dir(tokenizer)):
        return _Tokenizers(getattr(tokenizer, "_tokenizer", tokenizer))
    if "sentencepiece" in packages:
        return _SentencePiece(tokenizer)
    if "tiktoken" in packages:
        return _Tiktoken(tokenizer)
    raise TypeError(
        f"The tokenizer is {reprlib.repr(tokenizer)}. Pass one from tokenizers, transformers, "
        "SentencePiece or tiktoken, or a model's name, its folder or its tokenizer.json."
    )


def _loaded(files: model_files.ModelFiles, with_config: bool) -> Library:
    library = _Tokenizers(tokenizer := files.tokenizer())
    if not with_config:
        return library
    config, known = files.config(), set(library.markers())
    promised = model_files.add_tokens(tokenizer, known, config)
    ids = (library := _Tokenizers(tokenizer)).markers()
    for text in (text for text, number in promised.items() if ids.get(text, number) != number):
        raise SpecError(
            f"The tokenizer's config gives {text!r} the id {promised[text]}, but after "
            f"tokenizer.json it would be {ids[text]}. Take both files from one model."
        )
    library.variables, library.templates = model_files.named_tokens(config), files.templates(config)
    stop_ids = files.stop_ids()
    library.stops = [text for text, number in ids.items() if number in stop_ids]
    return library
