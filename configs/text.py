"""A byte-level language model on fixed-length rows of text."""

import pathlib

import ml_collections
from training import corpus

import jaxfeed as jf


def get_config() -> ml_collections.ConfigDict:
    config = ml_collections.ConfigDict()
    config.data = ""  # a file, a folder or a pattern; by default, Python's standard library
    config.seed = 0
    config.batch_size = 32
    config.length = 128
    config.steps = 200
    config.learning_rate = 5e-3
    config.model = ml_collections.ConfigDict({"width": 96, "layers": 2, "heads": 4})
    config.make_batches = make_batches
    return config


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
    rows = jf.zip({"tokens": jf.read_tokens(path, dtype="uint8", length=row)})
    return rows.shuffle(config.seed).repeat().batch(config.batch_size)
