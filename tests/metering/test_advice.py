"""The advice on stages that are slow by waiting or by computing."""

import pytest

from jaxfeed.runtime import advice, spans
from jaxfeed.runtime.spans import Meter, Span
from jaxfeed.runtime.totals import JobTimes, Totals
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
    ("wait", "words", "lanes", "cause"),
    [
        ("threading.Event().wait(0.001)", 1, None, "`from_shards` waits on the store"),
        ("pass", 300, 2, "`map(text.tokenize)` is the tokenizer"),
    ],
)
def test_the_advice_names_the_cause(tmp_path, wait, words, lanes, cause):
    (path := tmp_path / "config.py").write_text(CONFIG.format(wait=wait, words=words, lanes=lanes))
    done = run_python("-m", "jaxfeed", "profile", f"--config={path}", "--seconds=2")
    assert cause in done.stdout, done.stdout + done.stderr
    assert ("On several hosts: Every host reads all" in done.stdout) == (lanes is None)


def after_a_second(label, threads, cpu, queued, lowest):
    """Advises on threads that were all in one stage. The few jobs that ran alone mislead."""
    totals, is_pooled = Totals(), label != "from_shards"
    figures = {"seconds": 1.0, "cpu_seconds": cpu / threads, "queued": queued / threads}
    totals.add(Meter([Span(label, 0, 5.0, 6.0, **figures)] * threads), 1, threads * is_pooled)
    totals.by_concurrency = {1: lowest, threads: JobTimes(threads, cpu + queued, cpu * threads)}
    totals.waited_for_shards = float(not is_pooled)
    return str(advice.advise(totals, False, None, 8, {} if is_pooled else {label: False}))


@pytest.mark.parametrize("lowest", [JobTimes(0.1, 0.001, 0.001), JobTimes(0.1, 0.1, 0.1)])
@pytest.mark.parametrize(
    ("label", "threads", "cpu", "queued", "cause"),
    [
        ("map(f)", 4, 0.05, 0, "waits on storage"),
        ("map(f)", 32, 0.35, 0, "waits on storage"),
        ("map(f)", 32, 0.97, 0.1, "holds the GIL"),
        ("map(f)", 32, 0.25, 1.1, "holds the GIL"),
        ("map(f)", 8, 0.8, 5, "keeps the cores busy"),
        ("from_shards", 8, 0.08, 0, "waits on the store"),
        ("from_shards", 64, 3, 0, "waits on the store"),
        ("from_shards", 8, 1, 0, "Move its heavy work into a map"),
        ("from_shards", 8, 0.25, 1.1, "Move its heavy work into a map"),
    ],
)
def test_waiting_for_the_gil_is_told_from_sleeping(label, threads, cpu, queued, cause, lowest):
    assert cause in after_a_second(label, threads, cpu, queued, lowest)


@pytest.mark.parametrize(
    ("seconds", "cause"), [((20, 1, 1), "`map(0)` waits on"), ((8, 7, 7), "`map(0)` holds the GIL")]
)
def test_a_stage_that_sleeps_is_not_blamed_for_what_others_compute(seconds, cause):
    totals, times = Totals(), enumerate(zip(seconds, (0.35, 0.3, 0.3), strict=True))
    own = [Span(f"map({n})", 0, 5.0, 6.0, seconds=s, cpu_seconds=cpu) for n, (s, cpu) in times]
    totals.add(Meter(own), 1, 22)
    totals.by_concurrency[22] = JobTimes(22, 1, 21)
    assert cause in str(advice.advise(totals, False, None, 8, {}))


@pytest.mark.parametrize(("turns", "queued"), [(0, 2.0), (10**6, 0.0)])
def test_a_thread_that_only_wakes_up_is_not_short_of_a_core(turns, queued, monkeypatch):
    monkeypatch.setattr(spans, "_scheduled", iter([(1.0, 0), (3.0, turns)]).__next__)
    (meter := Meter()).run(spans.timed, "map(f)", None, sum, range(10**5))
    assert meter.spans[0].queued == queued
