import random
import signal
import threading

import numpy as np
import pytest
from hypothesis import stateful
from hypothesis import strategies as st

import jaxfeed as jf
from jaxfeed.algorithms.batching import BatchBuilder
from jaxfeed.sources import queue_buffer
from tests.support import WAIT, in_thread, library_threads, listed, plain, until_error

VECTOR = jf.Spec((None,), "i4")
_parked = threading.Condition()
_waiting = set()


@pytest.fixture(autouse=True, scope="module")
def watch_waits():
    """Lets tests wait until a call has really blocked."""
    wait = queue_buffer._Call.wait

    def watched(call, deadline):
        if not threading.current_thread().name.startswith("stress"):
            with _parked:
                _waiting.add(threading.current_thread())
                _parked.notify_all()
        return wait(call, deadline)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(queue_buffer._Call, "wait", watched)
        yield


def started(function, *args, **kwargs):
    """Returns the future of a call on another thread, once it has blocked or finished."""
    with _parked:
        _waiting.clear()
    future = in_thread(function, *args, **kwargs)

    def notify(_):
        with _parked:
            _parked.notify_all()

    future.add_done_callback(notify)
    with _parked:
        assert _parked.wait_for(lambda: _waiting or future.done(), WAIT)
    return future


def filled(capacity, *rows):
    queue = jf.PaddingQueue(capacity, VECTOR)
    for row in rows:
        queue.enqueue(row)
    return queue


def padded(rows):
    return [row + [0] * (max(map(len, rows)) - len(row)) for row in rows]


class AgainstAModel(stateful.RuleBasedStateMachine):
    """Calls that give up at once, and calls that stay blocked on threads of their own."""

    @stateful.initialize(capacity=st.integers(1, 4))
    def build(self, capacity):
        self.real, self.capacity = filled(capacity), capacity
        self.rows, self.writers, self.readers = [], [], []
        self.closed, self.error, self.made = False, None, 0

    def new_rows(self, count):
        self.made += count
        return [[i] * (i % 3 + 1) for i in range(self.made - count + 1, self.made + 1)]

    def room(self):
        return self.capacity + (self.readers[0][1] if self.readers else 0) - len(self.rows)

    def settle(self):
        while True:
            if self.writers and self.room() > 0:
                future, left = self.writers[0]
                self.rows.append(left.pop(0))
                if not left:
                    self.writers.pop(0)
                    assert future.result(WAIT) is None
            elif self.readers and (
                len(self.rows) >= self.readers[0][1] or (self.closed and not self.writers)
            ):
                future, count, fewer = self.readers.pop(0)
                if len(self.rows) >= count or (fewer and self.rows):
                    assert plain(future.result(WAIT)) == padded(self.rows[:count])
                    del self.rows[:count]
                else:
                    assert type(future.exception(WAIT)) is (self.error or jf.ExhaustedError)
            else:
                return

    @stateful.rule(count=st.integers(1, 7))
    def write(self, count):
        rows = self.new_rows(count)
        future = started(self.real.enqueue_many, rows)
        if self.closed:
            assert type(future.exception(WAIT)) is jf.ClosedError
        else:
            self.writers.append((future, list(rows)))
            self.settle()

    @stateful.precondition(lambda self: not self.closed and not self.readers)
    @stateful.rule(count=st.integers(1, 4))
    def write_and_give_up(self, count):
        rows, fits = self.new_rows(count), 0 if self.writers else max(self.room(), 0)
        if count <= fits:
            self.real.enqueue_many(rows, timeout=0)
        else:
            with pytest.raises(TimeoutError) as raised:
                self.real.enqueue_many(rows, timeout=0)
            assert raised.value.enqueued == fits
        self.rows += rows[:fits]

    @stateful.rule(count=st.integers(1, 7), fewer=st.booleans())
    def read(self, count, fewer):
        read = self.real.dequeue_up_to if fewer else self.real.dequeue_many
        self.readers.append((started(read, count), count, fewer))
        self.settle()

    @stateful.precondition(lambda self: not self.closed and not self.writers)
    @stateful.rule()
    def read_and_give_up(self):
        if self.rows and not self.readers:
            assert plain(self.real.dequeue(timeout=0)) == self.rows.pop(0)
        with pytest.raises(TimeoutError):
            self.real.dequeue_many(1 if self.readers else len(self.rows) + 1, timeout=0)

    @stateful.precondition(lambda self: self.made > 12)
    @stateful.rule(cancel=st.booleans(), error=st.sampled_from([None, KeyError, OSError]))
    def close(self, cancel, error):
        self.real.close(cancel, error and error())
        self.closed, self.error = True, self.error or error
        while cancel and self.writers:
            assert type(self.writers.pop()[0].exception(WAIT)) is jf.ClosedError
        self.settle()

    @stateful.invariant()
    def agrees(self):
        assert (len(self.real), self.real.closed) == (len(self.rows), self.closed)
        assert not any(entry[0].done() for entry in self.writers + self.readers)

    def teardown(self):
        self.close(True, None)


TestAgainstAModel = AgainstAModel.TestCase


@pytest.mark.timeout(300)
@pytest.mark.slow
def test_a_million_rows_with_random_timeouts_are_neither_lost_nor_doubled():
    queue, each = jf.PaddingQueue(100, (jf.Spec((), int), VECTOR)), 125_000
    timeouts, timed_out = [0, 1e-5, 1e-3, None], []

    def produce(number):
        threading.current_thread().name = "stress"
        draw, at, stop = random.Random(number), number * each, (number + 1) * each
        while at < stop:
            ids = np.arange(at, min(at + draw.choice([1, 1, 30, 150]), stop))
            values = jf.Ragged(np.repeat(ids, ids % 4).astype("i4"), np.cumsum([0, *(ids % 4)]))
            try:
                if len(ids) == 1:
                    queue.enqueue((at, values[0]), draw.choice(timeouts))
                else:
                    queue.enqueue_many((ids, values), draw.choice(timeouts))
                at += len(ids)
            except TimeoutError as error:
                at += error.enqueued
                timed_out.append("write")

    def consume(number):
        threading.current_thread().name = "stress"
        draw, got = random.Random(-number), []
        while True:
            try:
                ids, values = queue.dequeue_up_to(draw.choice([1, 64, 300]), draw.choice(timeouts))
            except TimeoutError:
                timed_out.append("read")
            except jf.ExhaustedError:
                return np.concatenate(got)
            else:
                assert (values.sum(1) == ids * (ids % 4)).all()
                got.append(ids)

    consumers = [in_thread(consume, number) for number in range(4)]
    for producer in [in_thread(produce, number) for number in range(8)]:
        producer.result(280)
    queue.close()
    found = [consumer.result(WAIT) for consumer in consumers]
    assert np.array_equal(np.sort(np.concatenate(found)), np.arange(10**6))
    for ids in found:
        assert all((np.diff(ids[ids // each == number]) > 0).all() for number in range(8))
    assert set(timed_out) == {"read", "write"}


def interrupted(call):
    """Runs `call` here, and sends a real Ctrl-C once it has blocked."""
    main = threading.main_thread()

    def press():
        with _parked:
            assert _parked.wait_for(lambda: main in _waiting, WAIT)
        signal.pthread_kill(main.ident, signal.SIGINT)

    _waiting.clear()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt) as raised:
            in_thread(press)
            call()
    finally:
        signal.signal(signal.SIGINT, previous)
    return raised.value


def test_ctrl_c_loses_nothing():
    queue = filled(3, [1], [2])
    interrupted(lambda: queue.dequeue_many(5, timeout=2))
    assert interrupted(lambda: queue.enqueue_many([[3], [4]], timeout=2)).enqueued == 1
    batches = iter(queue.batches(4))
    interrupted(lambda: next(batches))
    queue.close()
    assert listed(batches) == [[[1], [2], [3]]]


def test_an_error_while_padding_removes_nothing(monkeypatch):
    queue = filled(4, [1], [2, 3])
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(BatchBuilder, "build", lambda *_: 1 // 0)
        queue.dequeue_many(2)
    with pytest.raises(jf.SpecError, match="has length 2"):
        next(iter(queue.batches(2, pad_to=1)))
    assert plain(queue.dequeue_many(2)) == [[1, 0], [2, 3]]


def test_rows_are_copied_and_any_dtype_or_rank_pads():
    spec = {"grid": jf.Spec((None, None), bool), "name": jf.Spec((), str), "n": jf.Spec((), "f4")}
    queue, grid = jf.PaddingQueue(None, spec), np.ones((1, 2), bool)
    queue.enqueue({"grid": grid, "name": "a", "n": 1})
    queue.enqueue_many({"grid": grid.T[None].repeat(2, 0), "name": ["b", "c"], "n": [2, 3]})
    grid[:] = False
    grids = [[[True, True], [False, False]], [[True, False], [True, False]]]
    assert plain(queue.dequeue_many(2)) == {"grid": grids, "name": ["a", "b"], "n": [1, 2]}
    row = queue.dequeue()
    assert type(row["name"]) is str and type(row["n"]) is np.float32
    assert queue.dequeue_many(0)["grid"].shape == (0, 0, 0)


@pytest.mark.parametrize(
    ("row", "words"),
    [
        (np.zeros((1, 2)), "dtype float64, but int32"),
        ([[0.5, 1]], "dtype float64"),
        (np.zeros(2, "i4"), r"shape \(2,\)"),
        (np.zeros((1, 3), "i4"), r"\(1, 3\), but \(None, 2\)"),
        ({"x": 1}, "is expected"),
    ],
)
def test_a_bad_row_is_refused_and_nothing_is_stored(row, words):
    queue = jf.PaddingQueue(4, jf.Spec((None, 2), "i4"))
    with pytest.raises(jf.SpecError, match=words):
        queue.enqueue(row)
    with pytest.raises(jf.SpecError):
        queue.enqueue_many([[[1, 2]], row])
    assert len(queue) == 0


def test_bad_arguments():
    for call in (
        lambda: filled(0),
        lambda: filled(1).dequeue_many(-1),
        lambda: filled(1).dequeue(-1),
    ):
        with pytest.raises(jf.SpecError):
            call()
    with pytest.raises(TypeError, match="error="):
        filled(1).close(OSError())


@pytest.mark.parametrize("remainder", ["keep", "drop", "pad"])
def test_batches_drain_the_queue_before_its_error(remainder):
    queue = jf.PaddingQueue(9, {"x": VECTOR})
    queue.enqueue_many({"x": [[1], [2] * 9, [3, 3], [4]]})
    queue.close(error=OSError("the producer crashed"))
    batches = iter(queue.batches(2, 3, -1, remainder=remainder, overlong="drop"))
    good, error = until_error(batches)
    last = {"keep": [[[4, -1, -1]]], "drop": [], "pad": [[[4, -1, -1], [-1] * 3]]}[remainder]
    assert [batch["x"] for batch in good] == [[[1, -1, -1], [3, 3, -1]], *last]
    assert type(error) is OSError and batches.stats()["dropped_rows"] == 1 + (remainder == "drop")


def test_batches_feed_an_infeed_that_was_built_before_any_row():
    queue = jf.PaddingQueue(4, {"x": VECTOR})
    plan = queue.batches(8, widths=[2, 4], lengths=True, remainder="pad")
    assert [spec["x"].shape for spec in jf.Infeed(plan).specs] == [(8, 2), (8, 4)]
    feed = jf.Infeed(plan.map(lambda batch: batch["x_length"] * batch["valid"]))

    def produce():
        for i in range(100):
            queue.enqueue({"x": [1] * (i // 25 + 1)})
        queue.close()

    in_thread(produce)
    assert np.concatenate(list(feed)).tolist() == [i // 25 + 1 for i in range(100)] + [0] * 4
    with pytest.raises(jf.StateError, match="live"):
        feed.get_state()


def test_closing_a_feed_withdraws_its_waiting_read():
    queue = filled(9, [1])
    feed = jf.Infeed(queue.batches(8, 2))
    consumer = started(next, feed)
    feed.close()
    assert isinstance(consumer.exception(WAIT), jf.ClosedError) and not library_threads()
    assert plain(queue.dequeue(timeout=0)) == [1]
