"""A byte-level language model on one document a row, in a few widths with one token budget."""

import pathlib

import ml_collections
from training import corpus, defaults

import jaxfeed as jf


def get_config() -> ml_collections.ConfigDict:
    config = defaults.config(make_batches)
    config.multiple_of = 8  # each number of devices that the run may ever have must divide it
    return config


def make_batches(config: ml_collections.ConfigDict, scratch: pathlib.Path) -> jf.Batches:
    """`batch_size` is that of the widest bucket; narrower ones have more rows."""
    documents = corpus.documents(config.data, scratch).shuffle(config.seed).repeat()
    widths = sorted({max(config.length // share, 1) + 1 for share in (4, 2, 1)})
    return documents.bucket(
        widths,
        max_tokens=config.batch_size * widths[-1],
        multiple_of=config.multiple_of,
        seed=config.seed,
        lengths=True,
        overlong="truncate",
    )
