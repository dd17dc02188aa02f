"""A language model on text that is tokenised as it is read, and cut into rows of one length."""

import pathlib

import ml_collections
from training import corpus, defaults, tokenizing

import jaxfeed as jf

_WINDOW = 1024  # paragraphs; the first batch waits until this many have been tokenised


def get_config() -> ml_collections.ConfigDict:
    config = defaults.config(make_batches)
    tokenizing.add_settings(config)
    return config


def make_batches(config: ml_collections.ConfigDict, scratch: pathlib.Path) -> jf.Batches:
    texts = corpus.texts(config.data, scratch).shuffle(config.seed).repeat()
    length = config.length + 1  # the targets are the inputs, one token later
    rows = texts.map(tokenizing.function(config)).pack(length, split=True, window=_WINDOW)
    return rows.shuffle(config.seed, window=_WINDOW).batch(config.batch_size)
