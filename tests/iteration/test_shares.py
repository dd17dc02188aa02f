"""One host's rows of each batch, with the hosts simulated."""

import itertools

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

import jaxfeed as jf
from jaxfeed.algorithms.share import WHOLE, Share
from jaxfeed.api.plan import node_of
from jaxfeed.iteration.iterator import Iterator
from tests.support import Recorded, as_host, described, listed, plain, until_error


def sizes(n, most=24, seed=0):
    return np.clip(np.random.default_rng(seed).lognormal(1.8, 0.7, n).astype(int), 0, most)


def documents(n=203, seed=0):
    offsets = np.cumsum([0, *sizes(n, seed=seed)])
    tokens = jf.Ragged(np.arange(1, offsets[-1] + 1, dtype="i4"), offsets)
    return jf.from_arrays({"tokens": tokens, "id": np.arange(n)})


def tokens(n=203, seed=0):
    return documents(n, seed).map(lambda row: {"tokens": row["tokens"]}, lengths_from="tokens")


def spectra():
    def decode(row):
        return {"x": np.full((row["n"], 3), row["n"], "f4"), "speaker": np.ones(5), "n": row["n"]}

    return jf.from_arrays({"n": sizes(99)}).map(decode, lengths_from="n")


def noisy(row, rng):
    return {key: value + rng.integers(9, dtype=value.dtype) for key, value in row.items()}


def is_kept(row):
    return row["tokens"].sum() % 3


PAD = {"remainder": "pad"}
PLANS = {
    "to the longest": lambda: documents().shuffle(0).padded_batch(8, lengths=True, **PAD),
    "to a multiple": lambda: documents().padded_batch(8, pad_multiple=4, **PAD).repeat(2).skip(3),
    "to widths": lambda: documents().padded_batch(8, widths=[8, 16, 24], **PAD),
    "truncated": lambda: documents().padded_batch(8, 9, overlong="truncate", remainder="drop"),
    "dropped": lambda: documents().padded_batch(8, 9, overlong="drop", **PAD),
    "a short last batch": lambda: documents(204).padded_batch(8, 24),
    "filtered": lambda: documents().filter(is_kept, window=50).padded_batch(8, **PAD),
    "buckets": lambda: documents().bucket([4, 8, 24], 8, window=64, lengths=True, **PAD),
    "a budget": lambda: documents().repeat(2).bucket([4, 8, 24], None, 96, multiple_of=4, **PAD),
    "decoded buckets": lambda: (
        spectra()
        .map(lambda r: {"x": r["x"]}, spec={"x": jf.Spec((None, 3), "f4")}, lengths_from={"x": "n"})
        .bucket([8, 24], 4, **PAD)
    ),
    "decoded beside an embedding": lambda: spectra().bucket([8, 24], 4, **PAD),
    "promised in a stream": lambda: (
        documents()
        .filter(is_kept)
        .map(lambda r: (r["tokens"], -r["tokens"]), lengths_from="tokens")
        .padded_batch(4)
        .take(9)
    ),
    "packed": lambda: documents().pack({"tokens": 32, "id": 3}, window=40).batch(4, "pad"),
    "split": lambda: tokens().pack(16, True, window=40).shuffle(0, window=7).batch(4, "pad"),
    "packed twice": lambda: (
        tokens().pack(24).map(lambda r: {"t": r["tokens"]}).pack(48).batch(4, "pad")
    ),
    "packed, lengths hidden": lambda: tokens().map(dict).pack(32, window=40).batch(4, "pad"),
    "a mix of packs": lambda: (
        jf.mix([tokens(seed=n).shuffle(n).pack(32, window=30).repeat() for n in (1, 2)], [2, 1])
        .random_map(noisy, 0)
        .batch(8)
        .take(20)
    ),
    "a zip": lambda: (
        jf.zip((tokens().filter(is_kept), jf.arange(3).repeat())).padded_batch(4).take(9)
    ),
    "stacks": lambda: documents().padded_batch(8, 24, **PAD).stack(3, "pad"),
    "stacks of a stream": lambda: tokens().pack(32).batch(4, "drop").stack(2, "drop").stack(2),
}

SHARES = st.sets(st.integers(0, 3), min_size=1).map(lambda mine: Share.of(4, mine))


@pytest.mark.parametrize("name", PLANS)
@hypothesis.settings(max_examples=8)
@hypothesis.given(data=st.data(), threads=st.sampled_from([0, 2]))
def test_any_share_of_any_field_equals_those_rows_of_the_whole(name, data, threads):
    plan = PLANS[name]()
    node = node_of(plan)
    axis, flatten = node.traits.batch_axes - 1, node.schema.structure.flatten
    choices = st.sampled_from(data.draw(st.lists(SHARES, min_size=1, max_size=3)))
    shares = [data.draw(choices) if len(f.spec.shape) > axis else WHOLE for f in node.schema.fields]
    assert node.can_share
    with iter(plan) as whole, Iterator(node, jf.Threads(threads), tuple(shares)) as own:
        for batch, part in zip(whole, own, strict=True):
            for share, leaf, found in zip(shares, flatten(batch), flatten(part)):
                expected = leaf if share == WHOLE else leaf.take(share.rows(leaf.shape[axis]), axis)
                np.testing.assert_array_equal(found, expected, strict=True)
            assert own.get_state() == whole.get_state()
        for counter in ("dropped_rows", "filtered_rows", "empty_rows", "dropped_batches"):
            assert own.stats()[counter] == whole.stats()[counter]


@hypothesis.given(
    st.integers(1, 40), st.sampled_from([1, 2, 3, 8]), st.integers(1, 4), st.booleans()
)
def test_an_evaluation_has_every_row_once_in_one_shape(rows, hosts, each, as_stream):
    source = jf.zip({"x": jf.arange(rows)})
    plan = (source.filter(lambda _: True) if as_stream else source).batch(hosts * each, "pad")
    runs = [list(as_host(plan, host, hosts)) for host in range(hosts)]
    assert {len(run) for run in runs} == {-(-rows // (hosts * each))}
    parts = list(itertools.chain(*zip(*runs)))
    assert {part["x"].shape for part in parts} == {(each,)}
    assert [x for part in parts for x in part["x"][part["valid"]]] == list(range(rows))


class Corpus(Recorded):
    """Documents that note when they are read, beside a table of their lengths."""

    def __init__(self, n):
        super().__init__(n)
        self.sizes = sizes(n) + 1

    def __getitem__(self, index):
        return np.full(self.sizes[super().__getitem__(index)], index, "i4")

    def rows(self):
        both = jf.zip({"tokens": jf.from_source(self), "n": jf.from_arrays(self.sizes)})
        return both.map(lambda row: {"tokens": row["tokens"]}, lengths_from="n").shuffle(0)


@pytest.mark.parametrize("hosts", [2, 8])
@pytest.mark.parametrize(
    "batched",
    [
        lambda rows: rows.map(lambda row: row["tokens"].sum()).batch(64),
        lambda rows: rows.padded_batch(64),
        lambda rows: rows.bucket([8, 16, 32], 64, window=2048),
        lambda rows: rows.bucket([8, 16, 32], max_tokens=2048, multiple_of=8, window=2048),
        lambda rows: rows.pack(128).batch(16, "pad"),
        lambda rows: rows.pack(128, split=True).batch(32, "pad"),
        lambda rows: rows.pack(128).shuffle(0).map(dict).batch(16, "pad"),
    ],
)
def test_a_host_reads_its_part_of_the_payload(batched, hosts):
    corpus = Corpus(8192)
    for host in (0, hosts - 1):
        corpus.reads.clear()
        assert list(as_host(batched(corpus.rows()), host, hosts))
        assert 0.85 < corpus.sizes[corpus.reads].sum() / corpus.sizes.sum() * hosts <= 1.1


def test_a_map_after_a_filter_runs_on_this_hosts_rows_only():
    seen = []
    rows = jf.arange(400).filter(lambda i: i % 2).map(lambda i: seen.append(i) or i)
    feed = as_host(rows.batch(8), 1, 4)
    seen.clear()
    assert list(itertools.chain(*feed)) == seen


def test_a_replicated_field_does_not_make_a_host_read_the_others():
    images, labels = Recorded(64), Recorded(64)
    node = node_of(jf.zip((jf.from_source(images), jf.from_source(labels))).batch(8))
    feed = Iterator(node, jf.Threads(0), (Share.of(4, [1]), WHOLE))
    next(feed)
    images.reads.clear(), labels.reads.clear()
    assert len(list(feed)) == 7
    assert sorted(labels.reads) == list(range(8, 64))
    assert images.reads == [i for i in range(8, 64) if i % 8 in (2, 3)]


def test_hidden_lengths_and_whole_batch_functions_need_the_whole_batch():
    hidden = documents().map(dict)
    assert node_of(hidden.padded_batch(4, 24)).can_share
    for plan in (hidden.padded_batch(4), hidden.bucket([24], 4), jf.arange(8).batch(4).map(abs)):
        assert not node_of(plan).can_share


@pytest.mark.parametrize("batched", [False, True])
def test_a_broken_promise_names_the_row_on_one_host_too(batched):
    def decode(n):
        return [np.zeros(k + (k == 6)) for k in n] if batched else np.zeros(n + (n == 6))

    spec = jf.Spec((None,), "f8")
    plan = jf.arange(9).map(decode, batched, spec=spec, lengths_from="").padded_batch(2)
    for feed in (iter(plan), as_host(plan, 0, 2)):
        before, error = until_error(feed)
        assert len(before) == 3 and isinstance(error, jf.SpecError)
        assert "length 7, but lengths_from says 6" in str(error) and "row 6" in described(error)


@pytest.mark.parametrize(
    ("given", "words"),
    [("size", "Name a field"), ("f", "Name an integer"), ({"n": "n"}, "has no length")],
)
def test_lengths_from_must_name_a_length(given, words):
    rows = jf.from_arrays({"n": [1, 2], "f": [1.0, 2.0]})
    with pytest.raises(jf.SpecError, match=words):
        rows.map(lambda row: {"x": np.zeros(row["n"]), "n": row["n"]}, lengths_from=given)


def test_a_negative_length_is_refused_before_anything_is_copied():
    rows = jf.from_arrays({"n": [1, -2]}).map(lambda row: {"x": np.zeros(1)}, lengths_from="n")
    with pytest.raises(jf.DataError, match="-2, which is no length"):
        list(as_host(rows.pack(4).batch(2, "pad"), 0, 2))


def test_an_error_in_a_packed_row_arrives_after_the_batches_before_it():
    def decode(row):
        return {"tokens": np.ones(4, "i4") * (1 // int(row["id"] != 37))}

    rows = jf.from_arrays({"id": np.arange(64), "n": np.full(64, 4)}).map(decode, lengths_from="n")
    before, error = until_error(as_host(rows.pack(8).batch(4), 1, 2, threads=2))
    assert len(before) == 4 and isinstance(error, ZeroDivisionError)
    assert "row 37 of from_arrays" in described(error)


def test_a_stream_skips_a_bad_batch_without_reading_it():
    rows = jf.arange(64).filter(lambda i: i % 2).map(lambda i: 1 // int(i != 21) * i)
    with iter(rows.batch(4)) as batches:
        assert len(until_error(batches)[0]) == 2
        batches.skip(1)
        assert plain(next(batches)) == [25, 27, 29, 31]


def test_every_host_refuses_a_last_batch_that_does_not_divide():
    plan = jf.arange(11).filter(lambda _: True).batch(4)
    for host in range(2):
        before, error = until_error(as_host(plan, host, 2))
        assert len(before) == 2 and "3 rows do not divide" in str(error)


def test_resuming_reads_no_more_at_a_later_step():
    def reads_at(step):
        source = Recorded(1000)
        plan = jf.from_source(source, version=1).shuffle(0).repeat().batch(64)
        with as_host(plan, 3, 8) as feed:
            feed.set_state(feed.get_state() | {"step": step})
            source.reads.clear()
            batch, count = plain(next(feed)), len(source.reads)
        assert batch == listed(plan[step][24:32])
        return count

    assert reads_at(10) == reads_at(10**6) == 8
