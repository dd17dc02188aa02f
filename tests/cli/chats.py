"""A config that packs two conversations."""

import ml_collections

import jaxfeed as jf
from tests.text.test_masks import PLAIN, answer, chat, user


def get_config():
    return ml_collections.ConfigDict({"make_batches": make_batches})


def make_batches(config, scratch):
    rows = [{"messages": [user(asked), answer("Yes")]} for asked in ("Well?", "\x0cNo")]
    return jf.from_source(rows).map(chat(PLAIN)).pack(64).batch(1)
