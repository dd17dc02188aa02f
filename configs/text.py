"""A byte-level language model on fixed-length rows of text."""

import pathlib

import ml_collections
from training import corpus, defaults

import jaxfeed as jf


def get_config() -> ml_collections.ConfigDict:
    return defaults.config(make_batches)


def make_batches(config: ml_collections.ConfigDict, scratch: pathlib.Path) -> jf.Batches:
    path = scratch / "corpus.bin"
    with path.open("wb") as file:
        file.writelines(corpus.chunks(config.data))
    row = config.length + 1  # the targets are the inputs, one byte later
    if path.stat().st_size < row:
        raise jf.DataError(
            f"{config.data!r} holds {path.stat().st_size} bytes of text, but one row takes {row}. "
            "Give more text, or lower --config.length."
        )
    rows: jf.Dataset = jf.zip({"tokens": jf.read_tokens(path, dtype="uint8", length=row)})
    return rows.shuffle(config.seed).repeat().batch(config.batch_size)
