"""The settings that every config starts from."""

import pathlib
from collections.abc import Callable

import ml_collections

import jaxfeed as jf
from training import transformer


def config(
    make_batches: Callable[[ml_collections.ConfigDict, pathlib.Path], jf.Batches],
) -> ml_collections.ConfigDict:
    """`make_batches` is given the final config and a scratch folder. Its batches have no end."""
    config = ml_collections.ConfigDict()
    config.data = ""  # a file, a folder or a pattern; by default, Python's standard library
    config.seed = 0
    config.batch_size = 32
    config.length = 128
    config.steps = 200
    config.learning_rate = 5e-3
    config.model = ml_collections.ConfigDict({"width": 96, "layers": 2, "heads": 4})
    config.init, config.loss, config.unit = transformer.init, transformer.loss, "tokens"
    config.make_batches = make_batches
    return config
