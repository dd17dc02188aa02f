"""The `tokenizer` and `eos` settings of the configs that tokenise text as they read it."""

import functools
import itertools
import os
from collections.abc import Callable
from typing import Any

import jax
import ml_collections
from tokenizers import CompiledTokenizer, Tokenizer, models, normalizers

import jaxfeed as jf
from training import transformer


def add_settings(config: ml_collections.ConfigDict) -> None:
    config.tokenizer = ""  # a tokenizer.json, or a model on the Hugging Face Hub; by default, bytes
    config.eos = ""  # a token to end each document with, such as <|endoftext|>
    config.model.tokenizer = config.get_ref("tokenizer")  # which sizes the embeddings
    config.init = _init


def function(config: ml_collections.ConfigDict) -> Callable[[Any], Any]:
    """Returns the function for `map` that turns a row's `text` into `tokens`."""
    tokenizer = load(config.tokenizer)
    eos = tokenizer.token_to_id(config.eos) if config.eos else None
    if config.eos and eos is None:
        raise jf.SpecError(
            f"--config.eos={config.eos!r} is not a token of --config.tokenizer="
            f"{config.tokenizer!r}. Spell it as the vocabulary does, or leave it out."
        )
    return jf.text.tokenize(tokenizer, eos=eos)


@functools.cache
def load(name: str) -> CompiledTokenizer:
    if not name:
        return _bytes().compile()
    path = os.path.expanduser(name)
    path = os.path.join(path, "tokenizer.json") if os.path.isdir(path) else path
    is_file = os.path.exists(path) or path.endswith(".json")
    try:
        return (Tokenizer.from_file(path) if is_file else Tokenizer.from_pretrained(name)).compile()
    except Exception as error:  # the library raises no narrower class
        raise jf.DataError(
            f"--config.tokenizer={name!r} cannot be loaded ({error}). Pass a tokenizer.json, or "
            "the name of a model on the Hugging Face Hub."
        ) from None


def _bytes() -> Tokenizer:
    """Returns a tokenizer whose ids are the bytes of the text's UTF-8."""
    # ByteLevel writes a printable byte as itself, and the others as the characters from 256 on.
    stand_ins = map(chr, itertools.count(256))
    letters = [c if c.isprintable() and c != " " else next(stand_ins) for c in map(chr, range(256))]
    tokenizer = Tokenizer(models.BPE({letter: n for n, letter in enumerate(letters)}, []))
    tokenizer.normalizer = normalizers.ByteLevel()
    return tokenizer


def _init(key: jax.Array, tokenizer: str, **sizes: int) -> dict[str, Any]:
    vocabulary = max(load(tokenizer).get_vocab().values()) + 1
    return transformer.init(key, vocabulary=vocabulary, **sizes)
