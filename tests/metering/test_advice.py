"""`jaxfeed profile` on streamed text. The configs are slow by waiting or by computing."""

import pytest

from tests.support import run_python

CONFIG = """
import threading
import ml_collections, tiktoken
import jaxfeed as jf

def shard(number):
    for _ in range(500):
        {wait}
        yield {{"text": "some words " * {words}}}

def make_batches(config, scratch):
    ranks = {{bytes([n]): n for n in range(256)}}
    letters = tiktoken.Encoding("letters", pat_str=".", mergeable_ranks=ranks, special_tokens={{}})
    rows = jf.from_shards(range(8), shard).repeat().map(jf.text.tokenize(letters))
    return rows.padded_batch(64, 8, overlong="truncate", lanes={lanes})

def get_config():
    return ml_collections.ConfigDict({{"make_batches": make_batches}})
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("wait", "words", "lanes", "advice"),
    [
        ("threading.Event().wait(0.001)", 1, None, "`from_shards` waits on the store"),
        ("pass", 300, 2, "`map(text.tokenize)` is the tokenizer"),
    ],
)
def test_the_advice_names_the_cause(tmp_path, wait, words, lanes, advice):
    (path := tmp_path / "config.py").write_text(CONFIG.format(wait=wait, words=words, lanes=lanes))
    done = run_python("-m", "jaxfeed", "profile", f"--config={path}", "--seconds=2")
    assert advice in done.stdout, done.stdout + done.stderr
    assert ("On several hosts: Every host reads all" in done.stdout) == (lanes is None)
