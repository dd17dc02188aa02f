import collections
import concurrent.futures
import gc
import signal
import threading
import weakref

import pytest
from hypothesis import stateful
from hypothesis import strategies as st

import jaxfeed as jf
from tests.support import WAIT, in_thread

keys = st.sampled_from(["a", ("a", 1), -1, -2])  # the last two have one hash


class AgainstAModel(stateful.RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.real = jf.Rendezvous()
        self.values = collections.defaultdict(list)
        self.waiting = collections.defaultdict(list)
        self.outcomes = {}
        self.closed, self.error, self.sent = False, None, 0

    @stateful.rule(key=keys)
    def send(self, key):
        self.sent += 1
        if self.error or self.closed:
            with pytest.raises(type(self.error) if self.error else jf.ClosedError):
                self.real.send(key, self.sent)
            return
        self.real.send(key, self.sent)
        if self.waiting[key]:
            self.outcomes[self.waiting[key].pop(0)] = self.sent
        else:
            self.values[key].append(self.sent)

    @stateful.rule(key=keys)
    def recv_async(self, key):
        future = self.real.recv_async(key)
        if self.values[key]:
            self.outcomes[future] = self.values[key].pop(0)
        elif self.error or self.closed:
            self.outcomes[future] = self.error or jf.ExhaustedError
        else:
            self.waiting[key].append(future)

    @stateful.rule(key=keys)
    def poll(self, key):
        if self.values[key]:
            assert self.real.recv(key, timeout=0) == self.values[key].pop(0)
        else:
            kind = type(self.error) if self.error else self.closed and jf.ExhaustedError
            with pytest.raises(kind or TimeoutError):
                self.real.recv(key, timeout=0)

    @stateful.rule(key=keys, which=st.integers(0, 5))
    def cancel(self, key, which):
        if self.waiting[key]:
            assert self.waiting[key].pop(which % len(self.waiting[key])).cancel()

    @stateful.precondition(lambda self: self.sent > 4)
    @stateful.rule(error=st.sampled_from([None, KeyError, OSError]))
    def end(self, error):
        if error is None:
            self.real.close()
            self.closed = True
        else:
            made = error()
            assert self.real.abort(made) == sum(map(len, self.values.values()))
            self.error = self.error or made
            self.values.clear()
        for futures in self.waiting.values():
            self.outcomes |= dict.fromkeys(futures, self.error or jf.ExhaustedError)
        self.waiting.clear()

    @stateful.invariant()
    def agrees(self):
        counts = {
            k: (len(self.values[k]), len(self.waiting[k])) for k in {*self.values, *self.waiting}
        }
        assert self.real.pending() == {key: pair for key, pair in counts.items() if any(pair)}
        assert not any(future.done() for futures in self.waiting.values() for future in futures)
        for future, outcome in self.outcomes.items():
            error = future.exception(0)
            assert outcome in (error, type(error)) if error else future.result() == outcome


TestAgainstAModel = AgainstAModel.TestCase


def test_values_pass_by_reference_and_may_be_none():
    rendezvous, value = jf.Rendezvous(), []
    rendezvous.send(0, value)
    rendezvous.send(0, None)
    assert rendezvous.recv(0) is value and rendezvous.recv(0) is None


def test_a_callback_runs_once_without_the_lock_and_may_call_back_in():
    rendezvous, calls = jf.Rendezvous(), []

    def callback(future):
        calls.append(threading.get_ident())
        in_thread(rendezvous.send, "next", future.result() + 1).result(WAIT)
        rendezvous.close()

    rendezvous.recv_async("first").add_done_callback(callback)
    rendezvous.send("first", 1)
    assert calls == [threading.get_ident()] and rendezvous.recv("next", 0) == 2


def test_timeouts_racing_sends_lose_and_double_nothing():
    rendezvous = jf.Rendezvous()

    def receive():
        got = []
        while True:
            try:
                got.append(rendezvous.recv("key", timeout=1e-5))
            except TimeoutError:
                continue
            except jf.ExhaustedError:
                return got

    receivers = [in_thread(receive) for _ in range(4)]
    for value in range(20_000):
        rendezvous.send("key", value)
    rendezvous.close()
    found = [receiver.result(WAIT) for receiver in receivers]
    assert all(got == sorted(got) for got in found)
    assert sorted(value for got in found for value in got) == list(range(20_000))


def test_an_interrupted_receive_takes_nothing():
    rendezvous = jf.Rendezvous()

    def interrupt(*_):
        if rendezvous.pending():
            rendezvous.send("key", 1)  # the value reaches the receiver just before Ctrl-C does
            rendezvous.send("key", 2)
            raise KeyboardInterrupt

    def signal_main():
        while not rendezvous.pending():
            pass
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    previous = signal.signal(signal.SIGUSR1, interrupt)
    try:
        in_thread(signal_main)
        with pytest.raises(KeyboardInterrupt):
            rendezvous.recv("key", WAIT)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert [rendezvous.recv("key", 0) for _ in range(2)] == [1, 2]


def test_abort_releases_values_and_needs_an_error():
    rendezvous, value = jf.Rendezvous(), threading.Event()
    rendezvous.send(0, value)
    alive = weakref.ref(value)
    del value
    with pytest.raises(TypeError, match="needs an exception"):
        rendezvous.abort(None)
    assert rendezvous.abort(OSError()) == 1 and alive() is None


def test_the_bound_refuses_a_send_and_keeps_the_rest():
    rendezvous = jf.Rendezvous(capacity=1)
    rendezvous.send("typo", 1)
    with pytest.raises(jf.Error, match="capacity"):
        rendezvous.send("other", 2)
    assert rendezvous.recv("typo") == 1
    rendezvous.send("other", 2)


def test_teardown_waits_for_a_running_callback():
    rendezvous, running, order = jf.Rendezvous(), threading.Event(), []
    left = rendezvous.recv_async("left")

    def callback(_):
        running.set()
        left.exception(WAIT)  # so teardown has begun
        order.append("callback")

    with rendezvous:
        rendezvous.recv_async("key").add_done_callback(callback)
        in_thread(rendezvous.send, "key", 1)
        assert running.wait(WAIT)
    assert order == ["callback"] and isinstance(left.exception(), jf.ClosedError)


def test_collection_cancels_receivers():
    future = jf.Rendezvous().recv_async("key")
    gc.collect()
    assert future.cancelled() and concurrent.futures.wait([future], WAIT).done
