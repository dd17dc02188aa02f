import collections
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxfeed as jf
from jaxfeed.infeed.link import Link
from tests.support import (
    WAIT,
    described,
    library_threads,
    listed,
    plain,
    run_python,
    through_json,
    until_error,
)

MESH = Mesh(np.array(jax.devices())[[3, 1, 7, 5, 0, 2, 4, 6]].reshape(4, 2), ("data", "seq"))
DATA = {
    "tokens": np.arange(64 * 6, dtype="i4").reshape(64, 6),
    "label": np.arange(64),
    "weight": np.linspace(0, 1, 64, dtype="f4"),
}


def on(*axes):
    return NamedSharding(MESH, P(*axes))


def batches(size=8, **extra):
    return jf.from_arrays(DATA | extra).shuffle(0).batch(size)


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize(
    "sharding", [None, on("data"), on(("seq", "data")), on("seq"), on(), jax.devices()[3]]
)
def test_any_sharding_gives_the_hosts_batches(sharding, prefetch):
    feed = jf.Infeed(batches(), sharding, prefetch=prefetch)
    found = list(feed)
    assert listed(found) == listed(batches())
    (spec,) = feed.specs
    for name, leaf in found[0].items():
        assert leaf.sharding == spec[name].sharding and leaf.dtype == spec[name].dtype
        assert leaf.sharding == sharding or not isinstance(sharding, NamedSharding)
    assert not library_threads()


def test_by_default_rows_are_split_and_scalars_replicated():
    (batch,) = jf.Infeed(batches(64).map(lambda b: (b["tokens"], b["label"].sum())))
    assert batch[0].sharding.shard_shape((64, 6)) == (8, 6)
    assert batch[1].sharding.is_fully_replicated and len(batch[1].devices()) == 8


def test_the_mesh_in_force_is_the_default():
    with jax.set_mesh(mesh := jax.make_mesh((2, 4), ("x", "y"))):
        assert next(jf.Infeed(batches()))["label"].sharding == NamedSharding(mesh, P(("x", "y")))
        batch = next(jf.Infeed(batches(), P("y"), on_device=lambda b: b["tokens"] * 2))
        assert batch.sharding.shard_shape((8, 6)) == (2, 6)
        feed = jf.Infeed(batches(), on_device=lambda b: jax.sharding.reshard(b["label"], P("x")))
    assert next(feed).sharding.shard_shape((8,)) == (4,)


def test_per_leaf_shardings_compile_ahead_of_time():
    sharding = {"tokens": on("data", "seq"), "label": on("data"), "weight": on()}
    with jf.Infeed(batches(24), sharding) as feed:
        step = jax.jit(lambda b: b["tokens"].sum(1) + b["label"] * (b["weight"] >= 0))
        compiled = {spec["label"].shape: step.lower(spec).compile() for spec in feed.specs}
        assert list(compiled) == [(24,), (16,)]
        for batch, host in zip(feed, batches(24), strict=True):
            assert {name: leaf.sharding for name, leaf in batch.items()} == sharding
            result = compiled[batch["label"].shape](batch)
            assert (result == host["tokens"].sum(1) + host["label"]).all()
            for shard in batch["tokens"].addressable_shards:
                assert (shard.data == host["tokens"][shard.index]).all()


def test_a_prefix_covers_a_subtree():
    pair = collections.namedtuple("Pair", "a b")
    plan = batches().map(lambda b: {"x": pair(b["tokens"], (b["label"],)), "y": b["weight"]})
    batch = next(jf.Infeed(plan, {"x": pair(on(), on("seq")), "y": None}))
    assert (batch["x"].a.sharding, batch["x"].b[0].sharding) == (on(), on("seq"))


@pytest.mark.parametrize("shape", [(8, 3, 4, 5), (8, 1, 1, 5), (8, 0, 4, 5)])
def test_a_format_changes_memory_order_only(shape):
    data = np.arange(np.prod(shape), dtype="f4").reshape(shape)
    feed = jf.Infeed(jf.from_arrays(data).batch(8), Format(Layout((0, 3, 1, 2)), on("data")))
    (batch,) = feed
    assert batch.format.layout.major_to_minor == (0, 3, 1, 2) or 0 in shape
    assert np.array_equal(jax.jit(lambda x: x + 0).lower(*feed.specs).compile()(batch), data)


def test_host_fields_stay_on_the_host_and_go_around_on_device():
    plan = batches(name=[f"n{i}" for i in range(64)])
    sharding = {"tokens": on("data"), "label": jf.HOST, "weight": on(), "name": jf.HOST}
    with jf.Infeed(plan, sharding, on_device=lambda b: {k: v * 2 for k, v in b.items()}) as feed:
        batch, host = next(feed), plan[0]
        assert plain(batch) == plain(host | {k: host[k] * 2 for k in ("tokens", "weight")})
        assert type(batch["label"]) is np.ndarray and batch["label"].dtype == np.int64
        assert feed.specs[0]["name"] == jf.Spec((8,), str)
    pairs = plan.map(lambda b: (b["name"], b["label"]))
    names, doubled = next(jf.Infeed(pairs, (jf.HOST, on()), on_device=lambda b: (b[0], b[1] * 2)))
    assert plain((names, doubled)) == plain((host["name"], host["label"] * 2))
    with pytest.raises(jf.SpecError, match="no place for it"):
        next(jf.Infeed(pairs, (jf.HOST, on()), on_device=lambda b: b[1]))


def test_on_device_runs_on_the_callers_thread_with_a_key_per_step():
    traced_on = []

    def augment(batch, key):
        traced_on.append(threading.current_thread())
        return {"x": batch["tokens"].astype(jnp.bfloat16), "noise": jax.random.uniform(key)}

    with jf.Infeed(batches(), on("data"), on_device=augment, seed=7) as feed:
        (spec,) = feed.specs
        feed.skip(2)
        for step, batch in enumerate(feed, 2):
            assert batch["noise"] == jax.random.uniform(jax.random.fold_in(jax.random.key(7), step))
            assert batch["x"].dtype == spec["x"].dtype == jnp.bfloat16
            assert batch["x"].sharding.is_equivalent_to(spec["x"].sharding, 2)
    assert traced_on == [threading.current_thread()]


@pytest.fixture
def started(monkeypatch):
    """Counts the transfers that have begun."""

    class Count:
        value, changed = 0, threading.Condition()

        def reaches(self, count):
            with self.changed:
                return self.changed.wait_for(lambda: self.value >= count, WAIT)

    count, start = Count(), Link.start

    def counting(*args):
        with count.changed:
            count.value += 1
            count.changed.notify_all()
        return start(*args)

    monkeypatch.setattr(Link, "start", counting)
    return count


def test_state_is_what_was_consumed_not_what_was_prefetched(started):
    with jf.Infeed(batches(), prefetch=4) as feed:
        for _ in range(3):
            next(feed)
        assert started.reaches(7)  # with no further call from us: it overlaps the step
        state = through_json(feed.get_state())
    assert started.value == 7
    with jf.Infeed(batches(), on("data")) as feed:
        feed.set_state(state)
        assert plain(next(feed)) == plain(batches()[3])
    host = iter(batches())
    host.set_state(state)
    assert host.step == 3


def test_one_feed_restores_to_every_step():
    plan = jf.arange(16).shuffle(0).repeat(2).batch(8)
    with jf.Infeed(plan) as feed:
        states = [feed.get_state(), *(feed.get_state() for _ in feed), feed.get_state()]
        for step, state in enumerate(states):
            feed.set_state(state)
            assert feed.get_state() == state
            assert listed(feed) == listed(plan)[step:]


def test_batches_may_be_donated_or_held():
    data = np.random.default_rng(0).random((64, 1 << 14), "f4")
    plan, double = (
        jf.from_arrays(data).repeat(20).batch(16),
        jax.jit(lambda x: x * 2, donate_argnums=0),
    )
    held = [batch if step % 2 else double(batch) / 2 for step, batch in enumerate(jf.Infeed(plan))]
    assert (np.concatenate(held).reshape(20, *data.shape) == data).all()


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (np.int64(2**32 + 5), "4294967301, which does not fit int32"),
        (np.int64(-(2**31) - 1), "does not fit int32"),
        (np.uint64(2**32), "does not fit uint32"),
        (np.float64(1e39), "1e+39, which does not fit float32"),
    ],
)
def test_narrowing_never_changes_a_value_in_silence(bad, words):
    values = np.ones(64, bad.dtype)
    values[41] = bad
    good, error = until_error(jf.Infeed(jf.from_arrays({"id": values}).batch(8)))
    assert len(good) == 5 and isinstance(error, jf.DataError) and not library_threads()
    assert 'batch["id"]' in str(error) and words in str(error) and "jax_enable_x64" in str(error)


def test_floats_round_and_infinities_pass():
    values = np.array([0.1, np.inf, -np.inf, np.nan, 1e-60, 0, 0, 0])
    assert np.array_equal(next(jf.Infeed([values])), values.astype("f4"), equal_nan=True)


def test_64_bit_mode_reaches_the_background_thread():
    with jax.enable_x64(True):
        feed = jf.Infeed(jf.from_arrays(np.full(8, 2**40)).batch(8))
    (batch,) = feed
    assert batch.dtype == np.int64 and plain(batch) == [2**40] * 8


@pytest.mark.parametrize(
    ("plan", "sharding", "words"),
    [
        (
            batches(6),
            on("data"),
            r'batch\["label"\]: 6 rows do not divide over 4 devices on axis "data"',
        ),
        (jf.arange(9).batch(8), None, 'remainder="drop" or "pad"'),
        (batches().map(lambda b: b["tokens"]), on(None, "data"), "6 entries of axis 1"),
        (
            batches(),
            dict.fromkeys(DATA, on("data", "seq")),
            r'"label"\] has shape \(8,\), too few axes',
        ),
        (batches().map(lambda b: b["label"][0]), on("data"), "is a scalar"),
        (
            batches(name=["a"] * 64),
            dict.fromkeys([*DATA, "name"], on()),
            r'batch\["name"\] has dtype str.*jf.HOST',
        ),
        (batches(), {"tokens": on()}, r'no entry for batch\["label"\]'),
        (batches(), dict.fromkeys([*DATA, "typo"], on()), r'sharding\["typo"\] matches no field'),
        (batches(), P("data"), "names no mesh"),
        (batches(), Format(Layout((1, 0)), on()), "Format of its own"),
    ],
)
def test_what_cannot_be_sharded_is_refused_at_construction(plan, sharding, words):
    with pytest.raises(jf.SpecError, match=words):
        jf.Infeed(plan, sharding)


def test_stacked_batches_are_split_along_their_rows():
    feed = jf.Infeed(batches().stack(4))
    assert feed.specs[0]["tokens"].sharding.shard_shape((4, 8, 6)) == (4, 1, 6)
    assert listed(feed) == listed(batches().stack(4))
    with pytest.raises(jf.SpecError, match="6 rows do not divide"):
        jf.Infeed(jf.arange(48).batch(6).stack(8))


def test_buckets_are_listed_before_step_0_and_resume():
    lengths = np.random.default_rng(0).lognormal(2, 0.7, 999).clip(1, 64).astype(int)
    rows = jf.from_arrays({"x": [np.ones(n, "i4") for n in lengths]})
    plan = rows.bucket([8, 16, 64], max_tokens=512, multiple_of=8, remainder="pad", window=256)
    plan = plan.map(lambda b: b | {"y": b["x"][:, 1:]})
    with jf.Infeed(plan) as feed, jf.Infeed(plan, prefetch=0) as other:
        assert [spec["y"].shape for spec in feed.specs] == [(64, 7), (32, 15), (8, 63)]
        feed.skip(4)
        next(feed)
        other.set_state(through_json(feed.get_state()))
        assert listed(other) == listed(feed) == listed(plan)[5:]


def test_padding_to_the_longest_is_fed_but_cannot_be_listed():
    plan = jf.from_arrays([[1] * n for n in range(16)]).padded_batch(8)
    feed = jf.Infeed(plan)
    assert listed(feed) == listed(plan)
    with pytest.raises(jf.SpecError, match="pad_to"):
        _ = feed.specs


def test_a_short_batch_that_is_never_reached_is_no_obstacle():
    assert len(list(jf.Infeed(jf.arange(17).batch(8).take(2)))) == 2
    assert list(jf.Infeed(jf.arange(0).batch(8))) == []


def test_a_batch_of_an_unlisted_shape_is_refused_in_order():
    plan = jf.arange(64).batch(8).map(lambda b: {"x": np.tile(b, 1 + (b[0] == 24))})
    good, error = until_error(jf.Infeed(plan))
    assert len(good) == 3 and 'batch["x"] has shape (16,), but (8,) is expected' in str(error)


def test_a_users_exception_arrives_after_the_good_batches():
    feed = jf.Infeed(jf.arange(64).map(lambda x: 1 // (int(x) - 50)).batch(8), prefetch=4)
    good, error = until_error(feed)
    assert len(good) == 6 and type(error) is ZeroDivisionError
    assert "row 50 of arange" in described(error) and not library_threads()
    feed.skip(1)
    assert len(list(feed)) == 1


@pytest.mark.parametrize("wrong", [jf.arange(8), {"x": np.zeros(8)}, np.zeros(8), batches, 3])
def test_what_is_not_batches_is_refused(wrong):
    with pytest.raises(TypeError, match="batch"):
        jf.Infeed(wrong)


def test_exit_with_open_feeds_is_silent():
    done = run_python(code="""
        import itertools, sys, numpy as np, jaxfeed as jf
        plan = jf.from_arrays(np.zeros((64, 1 << 14))).repeat().batch(8)
        feeds = [jf.Infeed(plan), jf.Infeed(itertools.repeat(np.zeros(8))), iter(plan)]
        for feed in feeds:
            next(feed)
        assert not {"tensorflow", "torch"} & set(sys.modules)
    """)  # fmt: skip
    assert (done.returncode, done.stderr) == (0, "")


def test_a_function_that_takes_a_key_needs_a_seed():
    with pytest.raises(jf.SpecError, match="Pass seed="):
        jf.Infeed(jf.arange(8).batch(8), on_device=lambda batch, key: batch)


def test_a_sharding_with_a_reduced_axis():
    mesh = jax.make_mesh((4, 2), ("data", "model"))
    sharding = jax.NamedSharding(mesh, jax.P("data", reduced={"model"}))
    with jf.Infeed(jf.from_arrays(np.ones((4000, 2), "f4")).batch(4), sharding) as feed:
        assert {batch.sharding for batch in feed} == {sharding}


def test_one_sharding_is_cut_to_each_fields_rank_and_leaves_strings_on_the_host():
    rows = {"tokens": np.ones((12, 4), np.int32), "name": list("abcdefghijkl")}
    plan = jf.from_arrays(rows).batch(8, remainder="pad")
    for sharding in (on("data", "seq"), {"tokens": on("data", "seq"), "valid": on("data")}):
        with jf.Infeed(plan, sharding) as feed:
            batch = next(feed)
        assert batch["tokens"].sharding.spec == P("data", "seq")
        assert batch["valid"].sharding.spec == P("data")
        assert batch["name"].tolist() == list("abcdefgh")
    with jf.Infeed([{"x": np.ones(8), "name": list("abcdefgh")}]) as feed:
        assert list(next(feed)["name"]) == list("abcdefgh")
