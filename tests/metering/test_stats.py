import gzip
import itertools
import logging
import threading

import jax
import numpy as np
import pytest

import jaxfeed as jf
from jaxfeed.runtime import advice, spans
from jaxfeed.runtime.spans import Meter, Span
from jaxfeed.runtime.totals import JobTimes, Sampler, Totals

LENGTHS = np.arange(400) % 8 + 1
ROWS = jf.from_arrays({"x": jf.Ragged(np.ones(LENGTHS.sum(), "i4"), np.cumsum([0, *LENGTHS]))})


def same(row):
    return row


def is_long(row):
    return len(row["x"]) > 2


def nap(row):
    threading.Event().wait(0.002)
    return row


def stages_after(batches, executor=None):
    with batches.iterate(executor) as items:
        for _ in items:
            pass
    return items.stats()["stages"]


@pytest.mark.parametrize("executor", [jf.Threads(0), jf.Threads(2), jf.Processes(1)])
def test_rows_bytes_padding_and_drops_by_stage(executor):
    stages = stages_after(ROWS.map(same).filter(is_long).padded_batch(10, pad_to=8), executor)
    assert list(stages) == ["from_arrays", "map(same)", "filter(is_long)", "batch"]
    assert [stage["rows"] for stage in stages.values()] == [400, 400, 300, 30]
    assert [stage["bytes"] for stage in stages.values()] == [7200, 7200, 6600, 9600]
    assert [stage["dropped"] for stage in stages.values()] == [0, 0, 100, 0]
    assert [stage["padding"] for stage in stages.values()] == [0, 0, 0, 1 - 6600 / 9600]


def test_the_padding_of_packed_rows():
    batches = ROWS.pack(11).batch(4)
    ids = np.concatenate([batch["x_segment_ids"] for batch in batches])
    assert stages_after(batches)["pack"]["padding"] == pytest.approx((ids == 0).mean())


def test_fused_batches_count_their_source():
    plan = jf.from_arrays((np.zeros((999, 5), "u1"), np.zeros(999, "i4"))).shuffle(0).batch(10)
    source = stages_after(plan)["from_arrays"]
    assert (source["rows"], source["bytes"]) == (999, 999 * 9)


@pytest.mark.parametrize("executor", [jf.Threads(0), jf.Processes(1)])
def test_a_stage_is_not_charged_for_those_before_it(executor):
    stages = stages_after(jf.arange(100).map(nap).filter(bool).map(same).batch(10), executor)
    slow = stages.pop("map(nap)")
    assert slow["seconds"] >= 0.2 > slow["cpu_seconds"]
    assert max(stage["seconds"] for stage in stages.values()) < slow["seconds"]


def test_lambdas_are_told_apart():
    plan = jf.arange(4).map(lambda x: x)
    plan = plan.map(lambda x: x)
    labels = [name for name in stages_after(plan.batch(2)) if name.startswith("map")]
    assert len(labels) == 2 and all("lambda at test_stats.py:" in name for name in labels)


def test_quick_calls_are_sampled_and_still_add_up():
    totals, metered = Totals(), []

    def work():
        metered.append(spans.is_metered())
        spans.note(rows=1)

    call = Sampler(totals).stage("quick", work)
    while len(metered) < 20_000 or not metered[-1]:
        call()
    assert totals.stages()["quick"].rows == len(metered) > 20 * sum(metered)


def test_the_first_calls_of_very_many_stages_are_sampled_too():
    totals, metered = Totals(), []
    for _ in range(2000):
        call = Sampler(totals).stage("quick", lambda: metered.append(spans.is_metered()))
        for _ in range(20):
            call()
    assert all(metered[:1000]) and all(metered[::20])
    assert sum(metered) < len(metered) / 4


def test_an_infeed_adds_its_own_stages():
    with jf.Infeed((np.zeros(8) for _ in range(3)), on_device=same) as feed:
        assert len(list(feed)) == 3
    assert set(feed.stats()["stages"]) == {"iterable", "staging", "transfer", "on_device"}


def test_stages_are_spans_in_the_jax_profiler(tmp_path):
    with jax.profiler.trace(tmp_path), jf.Infeed(jf.arange(64).map(same).batch(8)) as feed:
        assert len(list(feed)) == 8
    (trace,) = tmp_path.rglob("*.trace.json.gz")
    text = gzip.decompress(trace.read_bytes()).decode()
    assert all(f"jaxfeed: {name}" in text for name in ("map(same)", "batch", "transfer"))


@pytest.mark.parametrize(
    ("stage", "step", "warnings"), [(nap, 0.001, 1), (nap, 0, 0), (same, 0.005, 0)]
)
def test_only_a_starved_loop_is_warned_and_only_once(stage, step, warnings, monkeypatch, caplog):
    monkeypatch.setattr(advice, "_INTERVAL_SECONDS", 0.15)
    with jf.arange(10**6).map(stage).batch(4).iterate(jf.Threads(1)) as batches:
        for _ in itertools.islice(batches, 100):
            step and threading.Event().wait(step)
    found = [r.getMessage() for r in caplog.records if r.levelno == logging.WARNING]
    assert len(found) == warnings
    assert all("waiting for input. `map(nap)` waits on storage" in text for text in found)


@pytest.mark.parametrize(("cpu", "text"), [(0.02, "waits on storage"), (0.3, "computes on one")])
def test_waiting_for_a_core_after_each_read_is_not_computing(cpu, text):
    totals, span = Totals(), Span("map(f)", 0, 0.0, seconds=1.0, cpu_seconds=cpu)
    totals.add(Meter([span]), 1, 1)
    totals.by_concurrency[1] = JobTimes(busy=1.0, active=0.7, cpu=cpu)
    assert text in str(advice.advise(totals, False, 1, 2, {}))
