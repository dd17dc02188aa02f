import itertools
import os
import threading

import numpy as np
import pytest

import jaxfeed as jf
from jaxfeed.runtime import cores, tuning
from jaxfeed.runtime.tuning import Period, Tuner
from tests.support import WAIT, library_threads, listed


def parallel(threads, available):
    used = min(max(threads, 1), available)
    return Period(100 * used, 1, max(threads, 1), used, 0)


def gil_bound(threads, _):
    return Period(100 if threads == 0 else 90 - threads, 1, max(threads, 1), 1, 0)


def gil_bound_under_a_step(threads, _):
    if threads == 0:
        return Period(50, 0.5, 0.5, 0.5, 0.05)
    return Period(100 - 4 * threads, 0.5, threads, 1, 0.05)


def blocked(threads, _):
    return Period(100 * max(threads, 1), 1, max(threads, 1), 0.01 * threads, 0)


def fed(threads, _):
    return Period(10, 0, 0.1, 0.1, 0.1)


def history(model, available, start=1):
    tuner, found = Tuner(None, lambda: available), []
    tuner.threads = start
    for tick in range(2000):
        tuner.review(model(tuner.threads, available), tick / 10)
        found.append(tuner.threads)
    return found


@pytest.mark.parametrize("start", [0, 1, 8])
@pytest.mark.parametrize(
    ("model", "best"),
    [(parallel, 8), (gil_bound, 0), (gil_bound_under_a_step, 1), (blocked, tuning.MOST_THREADS)],
)
def test_it_settles_on_the_best_count_and_seldom_leaves_it(model, best, start):
    assert history(model, 8, start)[100:].count(best) > 0.97 * 1900


def test_it_keeps_within_the_cores_while_threads_compute():
    assert max(history(parallel, 6)) == 6


def test_it_comes_back_within_the_cores_once_threads_stop_waiting():
    assert history(parallel, 8, start=32)[5:].count(8) > 0.97 * 1995


def test_a_noisy_rate_does_not_take_work_that_holds_the_gil_past_the_cores():
    rng = np.random.default_rng(0)

    def noisy(threads, _):
        return Period(rng.uniform(70, 130), 0.5, max(threads, 1), 0.6, 0.4)

    found = history(noisy, 2)  # a trial lasts for one period
    assert not any(min(pair) > 2 for pair in itertools.pairwise(found))


def test_work_that_waits_and_computes_still_gets_more_threads_than_cores():
    def fetching(threads, _):
        used = min(0.45 * max(threads, 1), 1.8)
        return Period(100 * used, 1, max(threads, 1), used, 0)

    assert history(fetching, 2)[100:].count(4) > 0.97 * 1900


def test_a_consumer_that_never_waits_changes_nothing():
    assert set(history(fed, 8)) == {1}


def test_a_given_count_stays_but_read_ahead_grows_behind_slow_jobs():
    tuner = Tuner(4, lambda: 8)
    for tick in range(20):
        tuner.had_to_wait()
        tuner.review(Period(10, 0.5, 1.2, 1.2, 0), tick)
    assert (tuner.threads, tuner.spare) == (4, 32)
    assert [tuner.spare_jobs(megabytes << 20) for megabytes in (1, 16, 100)] == [32, 6, 0]


@pytest.mark.parametrize(
    "plan",
    [
        jf.arange(40_000).shuffle(0).random_map(lambda x, rng: x + rng.integers(9), 0).batch(7),
        jf.arange(40_000).shuffle(0).filter(lambda x: x % 3).shuffle(1, window=99).batch(7),
    ],
)
def test_no_change_of_threads_shows_in_the_data(plan, monkeypatch):
    seen = []

    def review(tuner, period, now):
        seen.append(tuner.threads)
        tuner.threads = (3, 0, 1, 0, 2)[len(seen) % 5]

    monkeypatch.setattr(Tuner, "review", review)
    monkeypatch.setattr(Tuner, "had_to_wait", lambda tuner: None)
    monkeypatch.setattr(tuning, "_PERIOD_SECONDS", 0)
    monkeypatch.setattr("jaxfeed.iteration.units._MOST_ITEMS", 16)
    assert listed(plan) == listed(plan.iterate(jf.Threads(0)))
    assert {0, 1, 2, 3} <= set(seen) and not library_threads()


def test_threads_outnumber_the_cores_for_a_source_that_waits(monkeypatch):
    monkeypatch.setattr(cores, "usable", lambda: 2)
    crowded, inside = threading.Event(), set()

    def wait(row):
        inside.add(threading.get_ident())
        if len(inside) > 4:
            crowded.set()
        crowded.wait(0.01)
        inside.discard(threading.get_ident())
        return row

    with iter(jf.arange(100 * WAIT).map(wait).batch(1)) as batches:
        assert any(crowded.is_set() for _ in batches)


@pytest.mark.parametrize(
    ("listed_as", "files", "expected"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000\n"}, 3),
        ("0::/host/path", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("3:cpuset:/\n2:cpu,cpuacct:/x", {"cpu,cpuacct/x/cpu.cfs_quota_us": "400000\n"}, 4),
        ("2:cpu,cpuacct:/x", {"cpu,cpuacct/x/cpu.cfs_quota_us": "-1\n"}, None),
        ("", {}, None),
    ],
)
def test_cgroup_quotas(tmp_path, listed_as, files, expected):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        (tmp_path / name).with_name("cpu.cfs_period_us").write_text("100000\n" * ("cfs" in name))
    assert cores.quota(listed_as, tmp_path) == expected


def test_usable_cores_are_the_tightest_limit_shared_among_neighbours(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    monkeypatch.setattr(cores, "_quota", lambda: 12)
    monkeypatch.setattr(cores, "_processes_sharing", 1)
    assert cores.usable() == 12
    cores.share_among(4)
    assert cores.usable() == 3
    cores.share_among(64)
    assert cores.usable() == 1


@pytest.mark.slow
def test_a_tuned_executor_never_computes_on_the_callers_thread(monkeypatch):
    monkeypatch.setattr(Tuner, "review", lambda tuner, *_: setattr(tuner, "threads", 0))
    monkeypatch.setattr(Tuner, "had_to_wait", lambda tuner: None)
    monkeypatch.setattr(tuning, "_PERIOD_SECONDS", 0)
    rows = jf.arange(30_000).map(lambda _: threading.get_ident(), spec=jf.Spec((), "u8"))
    for plan in (rows.batch(2), rows.filter(bool).batch(2)):
        assert threading.get_ident() not in np.concatenate(list(plan))


def test_a_first_period_that_pays_for_imports_costs_no_threads():
    tuner = Tuner(None, lambda: 2)
    tuner.had_to_wait()
    for tick, period in enumerate([Period(13, 1, 1.8, 1.2, 0), parallel(2, 2), parallel(2, 2)]):
        tuner.review(period, tick)
        assert tuner.threads == 2


def test_threads_for_rows_that_wait_grow_in_every_period():
    assert history(blocked, 2)[:3] == [4, 16, 64]


def test_a_trial_of_fewer_threads_keeps_half_of_them():
    def waiting_on_a_busy_machine(threads, _):
        return Period(100 * threads, 1, threads, 1.5, 0)

    assert min(history(waiting_on_a_busy_machine, 2, start=32)) == 16
