import collections
import itertools
import threading

import jax
import numpy as np
import pytest

import jaxfeed as jf
from tests.support import WAIT, in_thread, library_threads, listed, plain, until_error

DEVICE = jax.devices()[0]


@pytest.mark.parametrize("width", [16, 1 << 15])
@pytest.mark.parametrize("sharding", [None, DEVICE, jf.HOST])
def test_a_generator_may_reuse_one_buffer(width, sharding):
    memory = np.zeros(8 * width + 16, "i4")
    start = -memory.ctypes.data % 64 // 4  # aligned, so that JAX would alias it
    buffer = memory[start : start + 8 * width].reshape(8, width)

    def generate():
        for step in range(20):
            buffer[:] = step
            yield {"x": buffer}

    held = list(jf.Infeed(generate(), sharding))
    assert [np.unique(batch["x"]).tolist() for batch in held] == [[step] for step in range(20)]


def test_the_trees_that_other_loaders_give():
    batch = [
        np.ones((2, 3)),
        collections.UserDict(ids=[[1], [2]], none=None),
        ("a", "b"),
        0.5,
        object,
    ]
    feed = jf.Infeed([batch] * 2, (DEVICE, DEVICE, jf.HOST, DEVICE, jf.HOST))
    assert feed.specs[0][1]["ids"].shape == (2, 1)
    expected = [[[1] * 3] * 2, {"ids": [[1], [2]], "none": None}, ("a", "b"), 0.5, object]
    assert listed(feed) == [expected] * 2


def test_only_the_last_batch_may_be_short():
    assert [len(x) for x in jf.Infeed([np.zeros(n) for n in (16, 16, 8)])] == [16, 16, 8]
    good, error = until_error(jf.Infeed([np.zeros(n) for n in (16, 8, 16)]))
    assert len(good) == 1 and "has shape (8,), but (16,) is expected" in str(error)
    good, error = until_error(jf.Infeed([np.zeros(n) for n in (16, 3)]))
    assert len(good) == 1 and "3 rows do not divide over 8 devices" in str(error)


def test_a_short_batch_is_short_in_every_field_and_precedes_an_error():
    def batch(x, y):
        return {"x": np.zeros(x), "y": np.zeros(y)}

    good, error = until_error(jf.Infeed([batch(4, 4), batch(4, 2)], DEVICE))
    assert len(good) == 1 and isinstance(error, jf.SpecError)
    feed = jf.Infeed((batch(n, 0 // n + n) for n in (4, 2, 0)), DEVICE)
    good, error = until_error(feed)
    assert len(good) == 2 and isinstance(error, ZeroDivisionError)
    with pytest.raises(jf.ClosedError):
        next(feed)
    assert feed.step == 2


def test_a_host_subtree_may_hold_anything_and_is_copied():
    targets = []

    def generate():
        for step in range(3):
            targets.append({"boxes": [step]})
            yield collections.OrderedDict(x=np.zeros(8), targets=targets)

    held = list(jf.Infeed(generate(), {"x": None, "targets": jf.HOST}))
    assert [len(batch["targets"]) for batch in held] == [1, 2, 3]


def test_ctrl_c_during_on_device_loses_no_batch():
    interrupts = [KeyboardInterrupt()]

    def interrupted(batch):
        if interrupts:
            raise interrupts.pop()
        return batch

    feed = jf.Infeed((np.full(8, step) for step in range(3)), on_device=interrupted)
    with pytest.raises(KeyboardInterrupt):
        next(feed)
    assert [batch[0] for batch in feed] == [0, 1, 2]


def test_a_spec_may_leave_axes_free():
    source = [{"x": np.zeros((8, n), "f4")} for n in (1, 5, 2)]
    feed = jf.Infeed(source, spec={"x": jf.Spec((8, None), "f4")})
    assert [batch["x"].shape[1] for batch in feed] == [1, 5, 2]
    with pytest.raises(jf.SpecError, match="free axis"):
        _ = feed.specs


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        ({"x": np.zeros((8, 2), "f8")}, 'batch["x"] has dtype float64, but float32 is expected'),
        ({"x": np.zeros((8, 3), "f4")}, 'batch["x"] has shape (8, 3), but (8, 2) is expected'),
        ({"x": np.zeros((16, 2), "f4")}, "has shape (16, 2)"),
        ({"x": np.zeros((), "f4")}, "has shape ()"),
        ({"y": np.zeros((8, 2), "f4")}, 'batch["y"]'),
    ],
)
def test_every_batch_is_checked(bad, words):
    good, error = until_error(jf.Infeed([{"x": np.zeros((8, 2), "f4")}] * 3 + [bad]))
    assert len(good) == 3 and isinstance(error, jf.SpecError) and words in str(error)
    assert not library_threads()


def test_the_sources_exception_keeps_its_type_and_place():
    good, error = until_error(jf.Infeed(np.full(8, 1 // (5 - i)) for i in range(9)))
    assert len(good) == 5 and type(error) is ZeroDivisionError


def test_there_is_no_state_but_there_is_skip():
    with jf.Infeed(np.full(8, i) for i in itertools.count()) as feed:
        for call in (feed.get_state, lambda: feed.set_state({})):
            with pytest.raises(jf.StateError, match="live"):
                call()
        feed.skip(3)
        assert (next(feed)[0], feed.step) == (3, 4)


def test_an_empty_input():
    feed = jf.Infeed([])
    assert feed.specs == [] and list(feed) == []


def test_close_ends_an_iterator_that_the_feed_made():
    ended = threading.Event()

    class Loader:
        def __iter__(self):
            try:
                yield from itertools.repeat(np.zeros(8))
            finally:
                ended.set()

    with jf.Infeed(Loader()) as feed:
        next(feed)
    assert ended.is_set() and not library_threads()


def test_close_does_not_hang_on_a_blocked_source():
    entered, release = threading.Event(), threading.Event()

    def generate():
        entered.set()
        release.wait(WAIT)
        yield np.zeros(8)

    feed = jf.Infeed(generate())
    consumer = in_thread(next, feed)
    assert entered.wait(WAIT)
    feed.close()
    assert isinstance(consumer.exception(WAIT), jf.ClosedError)
    release.set()


ROWS = np.arange(40, dtype="f4").reshape(20, 2)
EXPECTED = [ROWS[start : start + 8].tolist() for start in (0, 8, 16)]


def test_a_pytorch_data_loader():
    torch = pytest.importorskip("torch")
    loader = torch.utils.data.DataLoader([(row, str(row[0])) for row in ROWS], batch_size=8)
    assert [plain(x) for x, _ in jf.Infeed(loader, (DEVICE, jf.HOST))] == EXPECTED
    assert next(jf.Infeed([torch.ones(8, dtype=torch.bfloat16)])).dtype == "bfloat16"


def test_a_grain_iterator():
    grain = pytest.importorskip("grain")
    batches = grain.MapDataset.source(ROWS).to_iter_dataset().batch(8)
    assert listed(jf.Infeed(iter(batches), DEVICE)) == EXPECTED


def test_a_tf_data_dataset():
    tf = pytest.importorskip("tensorflow")
    batches = tf.data.Dataset.from_tensor_slices(ROWS).batch(8)
    assert listed(jf.Infeed(batches, DEVICE)) == EXPECTED
    assert listed(jf.Infeed(batches.as_numpy_iterator(), DEVICE)) == EXPECTED
