"""A byte-level language model on documents, packed so that almost no slot is padding."""

import pathlib

import ml_collections
from training import corpus, defaults

import jaxfeed as jf


def get_config() -> ml_collections.ConfigDict:
    config = defaults.config(make_batches)
    config.split = True  # False keeps each document whole, and truncates the long ones
    return config


def make_batches(config: ml_collections.ConfigDict, scratch: pathlib.Path) -> jf.Batches:
    documents = corpus.documents(config.data, scratch).shuffle(config.seed).repeat()
    rows = documents.pack(config.length + 1, split=config.split, overlong="truncate")
    return rows.shuffle(config.seed).batch(config.batch_size)  # parts a long document's rows
