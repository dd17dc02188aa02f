"""The DMA route, on the CPU, over a link that reads its source as late as a real one may."""

import ctypes
import itertools
import threading

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxfeed as jf
from jaxfeed.infeed import feed as feed_module
from jaxfeed.infeed import transfers
from jaxfeed.infeed.link import Link
from jaxfeed.infeed.placement import Shards
from jaxfeed.infeed.ring import Ring
from jaxfeed.rows import columns
from tests.support import WAIT

DATA = np.random.default_rng(0).integers(256, size=(96, 4, 1 << 16), dtype="u1")
MESH = Mesh(np.array(jax.devices()).reshape(4, 2), ("data", "seq"))


class Driver:
    """Stands in for a GPU client's registry of page-locked memory."""

    def __init__(self):
        self.regions, self.registrations, self.limit = {}, 0, None
        self.in_flight, self.sources, self.faults = [], [], []
        self.changed = threading.Condition()

    def dma_map(self, address, size):
        if self.registrations == self.limit:
            raise jax.errors.JaxRuntimeError("out of lockable memory")
        self.regions[address] = size
        self.registrations += 1

    def dma_unmap(self, address):
        size = self.regions.pop(address)
        if any(address <= start < address + size for start in self.in_flight):
            self.faults.append("unregistered during a transfer")

    def covers(self, array):
        start = array.ctypes.data
        return any(
            a <= start and start + array.nbytes <= a + n for a, n in self.regions.copy().items()
        )


@pytest.fixture
def driver(monkeypatch):
    driver = Driver()

    def note(array):
        """Keeps the address alone, as a DMA engine does: it must not keep the memory alive."""
        assert array.flags.c_contiguous
        with driver.changed:
            driver.sources.append((array.ctypes.data, driver.covers(array)))
            driver.in_flight.append(array.ctypes.data)
            driver.changed.notify_all()
        return array.ctypes.data, array.nbytes, array.shape, array.dtype

    def fetch(address, size, shape, dtype):
        data = ctypes.string_at(address, size)
        driver.in_flight.remove(address)
        return np.frombuffer(data, dtype).reshape(shape)

    def each(function, leaf):
        if isinstance(leaf, Shards):
            return Shards(leaf.shape, {key: function(p) for key, p in leaf.by_index.items()})
        return function(leaf)

    class LateLink(Link):
        def register(self, block):
            self._client = driver
            return super().register(block)

        def start(self, placement, staged):
            return placement, [each(note, leaf) for leaf in staged]

        def finish(self, started):
            placement, noted = started
            copies = [each(lambda source: fetch(*source), leaf) for leaf in noted]
            return super().finish(super().start(placement, copies))

    monkeypatch.setattr(feed_module, "Link", LateLink)
    return driver


def plan(epochs=10):
    return jf.from_arrays(DATA).shuffle(0).repeat(epochs).batch(48)


def all_arrive_intact(driver, source, sharding=None, depth=3, executor=None):
    """Lets the feed run as far ahead as it will before each transfer is allowed to finish."""
    expected, intact = plan(), []
    with jf.Infeed(source, sharding, executor=executor or jf.Threads(3), prefetch=depth) as feed:
        for step, batch in enumerate(feed):
            intact.append(np.array_equal(batch, expected[step]))
            ahead = min(depth, len(expected) - step - 1)
            with driver.changed:
                assert driver.changed.wait_for(lambda n=ahead: len(driver.in_flight) >= n, WAIT)
        assert feed.stats()["route"] == ("dma" if driver.limit is None else "plain")
    assert len(intact) == len(expected) and not driver.regions and not driver.faults
    return all(intact)


@pytest.mark.parametrize("source", [plan, lambda: plan().map(np.copy), lambda: iter(plan())])
@pytest.mark.parametrize("axes", [("data",), ("data", "seq")])
def test_a_slot_is_reused_only_after_its_transfer(driver, source, axes):
    assert all_arrive_intact(driver, source(), NamedSharding(MESH, PartitionSpec(*axes)))
    addresses, registered = zip(*driver.sources)
    assert all(registered)
    assert len(set(addresses)) < len(addresses)


def test_the_check_notices_a_slot_that_is_released_early(driver, monkeypatch):
    hold = transfers._InFlight
    monkeypatch.setattr(transfers, "_InFlight", lambda s, delivery: hold(s, (None, *delivery[1:])))
    assert not all_arrive_intact(driver, plan())


def test_rows_are_gathered_straight_into_the_memory_that_is_sent(driver, monkeypatch):
    written, gather = [], columns.gather

    def noting(source, index, out):
        if len(index) > 1:  # single rows are samples for the digests
            written.append(out.ctypes.data)
        return gather(source, index, out)

    monkeypatch.setattr(columns, "gather", noting)
    assert len([None for _ in jf.Infeed(plan(50), executor=jf.Threads(2))]) == 100
    assert sorted(written) == sorted(address for address, _ in driver.sources)
    assert driver.registrations <= 12


def test_worker_processes_write_into_the_memory_that_is_sent(driver, monkeypatch):
    lent, place_of = [], Ring.place_of
    monkeypatch.setattr(Ring, "place_of", lambda s, a: lent.append(a.ctypes.data) or place_of(s, a))
    assert all_arrive_intact(driver, plan(), executor=jf.Processes(2))
    addresses, registered = zip(*driver.sources)
    assert all(registered) and sorted(lent) == sorted(addresses) and len(set(lent)) < len(lent)


def test_close_waits_for_transfers_before_it_unregisters(driver):
    with jf.Infeed(plan(None), prefetch=3) as feed:
        list(itertools.islice(feed, 2))
        with driver.changed:
            assert driver.changed.wait_for(lambda: len(driver.in_flight) == 3, WAIT)
    assert not driver.regions and not driver.in_flight and not driver.faults


def test_running_out_of_lockable_memory_falls_back(driver):
    driver.limit = 3
    assert all_arrive_intact(driver, plan())


def test_the_cpu_backend_reports_the_plain_route():
    stats = jf.Infeed(plan()).stats()
    assert stats["route"] == "plain" and "not supported" in stats["route_reason"]
