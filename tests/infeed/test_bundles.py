import itertools

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxfeed as jf
from jaxfeed.infeed import bundles
from jaxfeed.infeed.link import Link
from tests.support import listed, until_error

MESH = Mesh(np.array(jax.devices()).reshape(4, 2), ("data", "seq"))
ROWS = jf.from_arrays(
    {
        "x": np.arange(2408 * 128, dtype="i4").reshape(-1, 128),
        "y": np.arange(2408),
        "s": ["a", "b"] * 1204,
    }
).shuffle(0)


@pytest.fixture(autouse=True)
def sent(monkeypatch):
    """Takes every loop for a fast one, and lists the rank of each transfer's first leaf."""
    monkeypatch.setattr(bundles, "_TRIAL_BATCHES", 3)
    monkeypatch.setattr(bundles, "_FAST_SECONDS", 1e9)
    ranks, start = [], Link.start

    def noting(link, placement, staged):
        ranks.append(max(np.ndim(leaf) for leaf in staged))
        return start(link, placement, staged)

    monkeypatch.setattr(Link, "start", noting)
    return ranks


def sharded(where):
    return {"x": where, "y": where, "s": jf.HOST}


@pytest.mark.parametrize(
    "where",
    [
        jax.devices()[3],
        NamedSharding(MESH, PartitionSpec("data")),
        NamedSharding(jax.make_mesh((8,), ("data",)), PartitionSpec("data")),
        None,
    ],
)
@pytest.mark.parametrize("plan", [ROWS.batch(16), ROWS.filter(bool).batch(16)])
def test_bundled_batches_are_the_same_batches(plan, where, sent):
    with jf.Infeed(plan, sharded(where)) as feed, iter(plan) as host:
        found = []
        for batch in feed:
            found.append(batch)
            next(host)
            assert feed.get_state() == host.get_state()
    assert listed(found) == listed(plan) and sent.count(3) >= 3 and len(sent) < 70
    assert {batch["x"].sharding for batch in found} == {found[0]["x"].sharding}
    assert {(batch["y"].dtype, batch["y"].committed) for batch in found} == {(np.dtype("i4"), True)}


def test_an_error_comes_after_the_batches_gathered_before_it(sent):
    plan = jf.arange(1000).map(lambda x: 1 // int(x != 800)).batch(8)
    found, error = until_error(jf.Infeed(plan))
    assert len(found) == 100 and isinstance(error, ZeroDivisionError) and 2 in sent


def test_a_batch_can_be_donated_without_harm_to_its_bundle(sent):
    double = jax.jit(lambda x: 2 * x, donate_argnums=0)
    with jax.set_mesh(MESH), jf.Infeed(jf.arange(1600).batch(8)) as feed:
        assert np.concatenate(list(map(double, feed))).tolist() == list(range(0, 3200, 2))
    assert 2 in sent


def test_live_inputs_and_varied_forms_go_alone(sent):
    assert len(list(jf.Infeed(iter(jf.arange(800).batch(8))))) == 100 and set(sent) == {1}
    plan = jf.arange(800).map(lambda n: np.full(n // 8 % 2 + 1, n)).padded_batch(8)
    with jf.Infeed(plan) as feed:
        assert listed(itertools.islice(feed, 100)) == listed(plan) and 3 not in sent


def test_the_callers_debugging_checks_do_not_apply_to_parting(sent):
    with jf.Infeed(jf.from_arrays(np.full(800, np.nan, "f4")).batch(8)) as feed:
        with jax.debug_nans(True), jax.no_tracing(True):
            assert len(list(feed)) == 100 and 2 in sent
