"""Every operation, run through the same laws. A new operation adds a line to `CASES`."""

import itertools

import numpy as np
import pyarrow
import pytest
import tiktoken
import zarr

import jaxfeed as jf
from jaxfeed.api.plan import node_of
from jaxfeed.plan.request import Request
from jaxfeed.rows import columns
from tests.support import as_host, listed, plain, through_json

N = 23
X = list(range(N))
ODD = X[1::2]
ROWS = [{"x": i, "v": [i, -i]} for i in X]
SEQS = [list(range(1, 1 + i * 7 % 6)) for i in X]


def numbers(n=N):
    return jf.arange(n)


def rows():
    return jf.from_arrays({"x": np.array(X), "v": np.array([row["v"] for row in ROWS])})


def seqs():
    return jf.from_arrays(
        jf.Ragged(np.concatenate(SEQS).astype("i4"), np.cumsum([0, *map(len, SEQS)]))
    )


def chunks(values, size):
    return [values[start : start + size] for start in range(0, len(values), size)]


def is_odd(value):
    return value % 2


def odds():
    return numbers().filter(is_odd, window=5)


def shards():
    return jf.from_shards([0, 1, 2, 3], [X[:3], X[3:10], X[10:], []].__getitem__)


def padded(rows, width=None, fill=0):
    width = max(map(len, rows)) if width is None else width
    return [(row + [fill] * width)[:width] for row in rows]


def first_fit(examples, length):
    rows = []
    for example in filter(len, examples):
        row = next((row for row in rows if len(row) + len(example) <= length), None)
        rows.append(list(example)) if row is None else row.extend(example)
    return rows


def is_indexed(plan):
    return node_of(plan).random_access


class AnyOrder(list):
    """A model that says which items appear, and leaves their order to the golden tests."""


def noisy(value, rng):
    return value + rng.random() / 2


def floor(value):
    return value.astype(int)


def packed(**options):
    examples = jf.from_arrays({"s": [[1], [2, 3], [4, 5, 6], [7, 8, 9, 10, 11]]})
    return examples.pack(4, **options).map(lambda row: row["s"])


LETTERS = tiktoken.Encoding(
    "letters", pat_str=".", mergeable_ranks={bytes([n]): n for n in range(256)}, special_tokens={}
)

# name: (plan, what plain Python says it holds)
CASES = {
    "arange": (numbers, X),
    "from_arrays": (rows, ROWS),
    "from_arrays ragged": (seqs, SEQS),
    "from_arrays text": (
        lambda: jf.from_arrays((["a", "é"], [b"\0", b""])),
        [("a", b"\0"), ("é", b"")],
    ),
    "from_source": (lambda: jf.from_source(ROWS), ROWS),
    "from_source ragged": (lambda: jf.from_source(SEQS), SEQS),
    "slice": (lambda: rows()[3:-2:3], ROWS[3:-2:3]),
    "slice reversed": (lambda: seqs()[::-2], SEQS[::-2]),
    "select": (lambda: rows().select([7, 0, 7, 22]), [ROWS[i] for i in (7, 0, 7, 22)]),
    "take": (lambda: numbers().take(5), X[:5]),
    "skip": (lambda: numbers().skip(20), X[20:]),
    "repeat": (lambda: numbers(4).repeat(3), [0, 1, 2, 3] * 3),
    "repeat endless": (lambda: numbers(4).repeat().skip(2).take(7), [2, 3, 0, 1, 2, 3, 0]),
    "shuffle": (lambda: rows().shuffle(1).repeat(2), AnyOrder(ROWS * 2)),
    "shuffle blocks": (lambda: numbers().shuffle(1, 2, window=6).repeat(2), AnyOrder(X * 2)),
    "with_index": (
        lambda: rows().with_index().repeat(2),
        [{**row, "index": row["x"], "epoch": epoch} for epoch in (0, 1) for row in ROWS],
    ),
    "map": (lambda: rows().map(lambda r: (r["x"] + 1, str(r["x"]))), [(i + 1, str(i)) for i in X]),
    "map ragged": (lambda: numbers().map(lambda i: SEQS[i]), SEQS),
    "map batched": (lambda: rows().map(lambda r: r["v"] * 2, True), [[2 * i, -2 * i] for i in X]),
    "random_map": (lambda: numbers().random_map(noisy, 0).map(floor), X),
    "concatenate": (lambda: jf.concatenate([numbers(3), numbers(0), numbers(2)]), [0, 1, 2, 0, 1]),
    "concatenate shapes": (
        lambda: jf.concatenate([jf.from_arrays(np.ones((2, 3), "i4")), seqs()]).shuffle(0),
        AnyOrder([[1, 1, 1]] * 2 + SEQS),
    ),
    "mix": (lambda: jf.mix([numbers()[:15], numbers()[15:20]], [3, 1]), AnyOrder(X[:20])),
    "mix continue": (
        lambda: jf.mix([numbers()[:4], numbers()[4:]], [1, 1], on_exhausted="continue"),
        AnyOrder(X),
    ),
    "mix schedule": (
        lambda: jf.mix([numbers()[:9], numbers()[9:]], {0: [1, 0], 9: [0, 1]}),
        X,
    ),
    "zip": (
        lambda: jf.zip({"a": seqs(), "b": (numbers(), numbers(2).repeat())}),
        [{"a": SEQS[i], "b": (i, i % 2)} for i in X],
    ),
    "batch": (lambda: numbers().batch(5), chunks(X, 5)),
    "batch drop": (lambda: numbers().batch(5, "drop"), chunks(X, 5)[:-1]),
    "batch pad": (
        lambda: jf.zip({"x": numbers(3)}).batch(2, "pad").repeat(2),
        [{"x": [0, 1], "valid": [True, True]}, {"x": [2, 0], "valid": [True, False]}] * 2,
    ),
    "batch over epochs": (lambda: numbers().repeat(2).batch(5), chunks(X * 2, 5)),
    "batches repeat": (lambda: numbers().batch(5).repeat(3), chunks(X, 5) * 3),
    "batches take skip": (lambda: numbers().batch(2).skip(3).take(4), chunks(X, 2)[3:7]),
    "batches map": (lambda: numbers().batch(5).map(np.sum), list(map(sum, chunks(X, 5)))),
    "batches random_map": (
        lambda: numbers().batch(5).random_map(noisy, 0).map(floor),
        chunks(X, 5),
    ),
    "stack": (lambda: numbers(20).batch(2).stack(4), chunks(chunks(X[:20], 2), 4)),
    "padded_batch": (lambda: seqs().padded_batch(4), list(map(padded, chunks(SEQS, 4)))),
    "padded_batch fixed": (
        lambda: seqs().padded_batch(4, 3, -1, overlong="truncate", remainder="drop"),
        [padded(batch, 3, -1) for batch in chunks(SEQS, 4)[:-1]],
    ),
    "padded_batch drop": (
        lambda: seqs().padded_batch(4, 3, overlong="drop"),
        [padded(batch, 3) for batch in chunks([s for s in SEQS if len(s) <= 3], 4)],
    ),
    "interleave": (
        lambda: jf.interleave([numbers(2), numbers()[2:8], numbers()[8:10]], 2, 2),
        [0, 1, 2, 3, 4, 5, 8, 9, 6, 7],
    ),
    "filter": (odds, ODD),
    "filter default window": (lambda: numbers().filter(is_odd), ODD),
    "flat_map": (
        lambda: numbers().flat_map(lambda i: SEQS[i], window=4),
        list(itertools.chain(*SEQS)),
    ),
    "stream map": (lambda: odds().map(str), list(map(str, ODD))),
    "stream map batched": (lambda: odds().map(np.negative, True), [-i for i in ODD]),
    "stream random_map": (lambda: odds().random_map(noisy, 0).map(floor), ODD),
    "stream shuffle": (lambda: odds().shuffle(0, window=4).repeat(2), AnyOrder(ODD * 2)),
    "stream take skip": (lambda: odds().repeat().skip(3).take(12), (ODD * 2)[3:15]),
    "stream concatenate": (
        lambda: jf.concatenate([odds(), numbers(3).filter(lambda _: False), numbers(2), odds()]),
        [*ODD, 0, 1, *ODD],
    ),
    "stream mix": (
        lambda: jf.mix([odds(), numbers()[::2]], [1, 3], on_exhausted="continue"),
        AnyOrder(X),
    ),
    "stream zip": (lambda: jf.zip((odds(), numbers(11))), list(zip(ODD, X))),
    "stream interleave": (
        lambda: jf.interleave([odds().take(2), odds().skip(5), numbers(2)], 2, 2),
        [1, 3, 11, 13, 15, 17, 0, 1, 19, 21],
    ),
    "stream batch": (lambda: odds().batch(3), chunks(ODD, 3)),
    "stream batch pad": (
        lambda: jf.zip({"x": odds().take(3)}).batch(2, "pad"),
        [{"x": [1, 3], "valid": [True, True]}, {"x": [5, 0], "valid": [True, False]}],
    ),
    "stream batches": (
        lambda: odds().batch(2, "drop").map(np.negative).repeat(2).skip(1).stack(2),
        chunks((chunks([-i for i in ODD[:10]], 2) * 2)[1:], 2),
    ),
    "stream padded_batch": (
        lambda: seqs().filter(len, window=4).padded_batch(3),
        list(map(padded, chunks(list(filter(len, SEQS)), 3))),
    ),
    "bucket": (
        lambda: seqs().bucket([2, 5], 1, window=6),
        AnyOrder(padded([s], 2 if len(s) <= 2 else 5) for s in SEQS),
    ),
    "pack": (
        lambda: jf.zip({"s": seqs()}).pack(7, window=5).map(lambda row: row["s"]),
        [row for window in chunks(SEQS, 5) for row in padded(first_fit(window, 7), 7)],
    ),
    "pack split": (
        lambda: jf.zip({"s": seqs()}).pack(4, True, window=9).map(lambda row: row["s"]),
        [row for w in chunks(SEQS, 9) for row in padded(chunks(list(itertools.chain(*w)), 4), 4)],
    ),
    "from_shards": (shards, X),
    "shards shuffle": (lambda: shards().shuffle(0, window=4, shards=2).repeat(2), AnyOrder(X * 2)),
    "shards filter": (lambda: shards().filter(is_odd).map(np.negative), [-i for i in ODD]),
    "one lane": (lambda: shards().batch(5, "drop", lanes=1), chunks(X, 5)[:-1]),
    "lanes": (
        lambda: shards().batch(4, "drop", lanes=2),
        [[n, n + 1, n + 10, n + 11] for n in range(0, 10, 2)],
    ),
    "lanes padded": (
        lambda: shards().map(lambda i: {"x": i}).batch(20, "pad", lanes=2).map(lambda b: b["x"]),
        [X[:20], [*[0] * 10, *X[20:], *[0] * (30 - N)]],
    ),
    "sliding": (
        lambda: jf.arange(9).sliding(3, 2),
        [list(range(s, s + 3)) for s in range(0, 7, 2)],
    ),
    "sliding within": (
        lambda: jf.from_arrays({"x": SEQS}).sliding(2, within="x"),
        [{"x": seq[s : s + 2]} for seq in SEQS for s in range(len(seq) - 1)],
    ),
    "sliding offsets": (
        lambda: jf.from_arrays({"x": X[:5], "e": [0, 0, 0, 1, 1]}).sliding({"x": [-1, 0]}, by="e"),
        [{"x": [0, 1], "e": 0}, {"x": [1, 2], "e": 0}, {"x": [3, 4], "e": 1}],
    ),
    "sliding edge": (
        lambda: jf.from_arrays({"x": X[:2]}).sliding({"x": [1]}, pad="edge"),
        [{"x": [1], "x_valid": [True]}, {"x": [1], "x_valid": [False]}],
    ),
    "filter batched": (lambda: numbers().filter(lambda x: x % 2 > 0, True, window=5), ODD),
    "mix of batches": (
        lambda: jf.mix([numbers(20).batch(2), numbers(20).batch(4)], [2, 1]),
        AnyOrder(chunks(X[:20], 2) + chunks(X[:20], 4)),
    ),
    "mix of batches in lanes": (
        lambda: jf.mix(
            [shards().repeat().batch(2, lanes=2), odds().repeat().batch(4, lanes=1)],
            {0: [1, 0], 2: [0, 1]},
        ).take(4),
        [[0, 10], [1, 11], ODD[:4], ODD[4:8]],
    ),
    "bucket in lanes": (
        lambda: jf.from_shards(
            [0, 1], [[[1], [3, 3], [5], [7]], [[2], [4], [6, 6], [8]]].__getitem__
        ).bucket([1, 2], 2, window=8, remainder="drop", lanes=2),
        AnyOrder([[[3, 3], [6, 6]], [[7], [8]], [[5], [4]], [[1], [2]]]),
    ),
    "sample": (lambda: jf.arange(3).sample([0, 1, 0], 0), [1, 1, 1]),
    "from_table": (lambda: jf.from_table(pyarrow.table({"x": X})), [{"x": x} for x in X]),
    "from_arrays lazy": (
        lambda: jf.from_arrays(zarr.create_array({}, data=np.array(X), chunks=(3,)), lazy=True),
        X,
    ),
    "mix named": (
        lambda: jf.mix({"b": odds(), "a": numbers()}, {"a": 1, "b": 2}, on_exhausted="continue"),
        AnyOrder(X + X[1::2]),
    ),
    "batch schedule": (
        lambda: numbers().batch({0: 2, 2: 6}, "drop"),
        [X[:2], X[2:4], X[4:10], X[10:16], X[16:22]],
    ),
    "stream batch schedule": (
        lambda: odds().batch({0: 2, 1: 4}, "drop"),
        [[1, 3], [5, 7, 9, 11], [13, 15, 17, 19]],
    ),
    "padded_batch left": (
        lambda: jf.from_arrays([[1], [2, 3], [], [4]]).padded_batch(2, 2, side="left"),
        [[[0, 1], [2, 3]], [[0, 0], [0, 4]]],
    ),
    "bucket left": (
        lambda: jf.from_arrays([[1], [2]]).bucket([2], 2, side="left").map(lambda b: b[:, 0]),
        [[0, 0]],
    ),
    "pack best": (lambda: packed(fit="best", overlong="drop"), [[2, 3, 0, 0], [4, 5, 6, 1]]),
    "pack overlong split": (
        lambda: packed(overlong="split"),
        [[1, 2, 3, 11], [4, 5, 6, 0], [7, 8, 9, 10]],
    ),
    "pack max_segments": (
        lambda: packed(max_segments=1, overlong="drop", segments="s"),
        [[1, 0, 0, 0], [2, 3, 0, 0], [4, 5, 6, 0]],
    ),
    "tokenize": (
        lambda: jf.from_arrays(["ab", "", "c"]).map(jf.text.tokenize(LETTERS, eos=0)),
        [{"tokens": [97, 98, 0]}, {"tokens": [0]}, {"tokens": [99, 0]}],
    ),
    "chat": (
        lambda: jf.from_source(
            [[{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]] * 2
        ).map(
            jf.text.chat(LETTERS, template="{% for m in messages %}{{ m.content }}.{% endfor %}")
        ),
        [{"tokens": [97, 46, 98, 46], "loss_mask": [False, False, True, True]}] * 2,
    ),
    "a chain of windows": (
        lambda: (
            jf.mix([odds().repeat(), numbers().shuffle(0).repeat()], [1, 2])
            .flat_map(lambda i: [{"s": SEQS[i]}] * 2, window=3)
            .shuffle(0, window=5)
            .pack(6, window=7)
            .filter(lambda row: row["s"][-1] == 0)
            .batch(2)
            .map(lambda batch: batch["s"][:, -1])
            .take(12)
        ),
        [[0, 0]] * 12,
    ),
}


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]


@pytest.fixture(params=[name for name, (make, _) in CASES.items() if is_indexed(make())])
def indexed(request):
    return CASES[request.param][0]()


def test_agrees_with_plain_python(case):
    make, model = case
    found = listed(make())
    if isinstance(model, AnyOrder):
        assert found != model
        found, model = sorted(found, key=repr), sorted(map(dict_sorted, model), key=repr)
    assert found == model
    assert make().cardinality in (None, len(model))


def dict_sorted(item):
    return dict(sorted(item.items())) if isinstance(item, dict) else item


def test_iterating_twice_gives_the_same(case):
    plan = case[0]()
    assert listed(plan) == listed(plan)


def test_reading_apart_equals_reading_together(indexed):
    plan = indexed
    node, whole = node_of(plan), listed(plan)
    index = np.random.default_rng(0).integers(len(whole), size=40)

    def read(part):
        found = map(columns.leaves, node.read(Request.of(part)))
        return [plain(node.schema.structure.build(leaves)) for leaves in zip(*found)]

    assert read(index) == read(index[:1]) + read(index[1:17]) + read(index[17:])
    assert read(index) == [whole[i] for i in index] == [plain(plan[i]) for i in index]


def test_each_column_and_its_lengths_can_be_read_alone(indexed):
    node = node_of(indexed)
    index = np.arange(node.length)[::-1]
    for number, column in enumerate(node.read(Request.of(index))):
        (alone,) = node.read(Request.of(index, columns=(number,)))
        assert listed(columns.leaves(alone)) == listed(columns.leaves(column))
        if node.schema.fields[number].spec.shape:
            (lengths,) = node.read(Request.of(index, columns=(number,), lengths=True))
            assert lengths.tolist() == [len(row) for row in column]


def test_the_spec_admits_every_item(case):
    plan = case[0]()
    schema = node_of(plan).schema
    for item in plan:
        for field, leaf in zip(schema.fields, schema.structure.flatten(item)):
            assert field.spec.admits(np.shape(leaf))
            assert field.spec.is_text or leaf.dtype == field.spec.dtype


@pytest.mark.parametrize("threads", [0, 1, 3, None])
def test_every_executor_gives_the_same(case, threads):
    plan = case[0]()
    expected = listed(plan)
    if not isinstance(plan, jf.Batches):
        plan, expected = (
            plan.map(lambda row: repr(plain(row))).batch(2),
            chunks(list(map(repr, expected)), 2),
        )
    assert listed(plan.iterate(jf.Threads(threads))) == expected


@pytest.mark.parametrize("name", [n for n in CASES if not isinstance(CASES[n][0](), jf.Batches)])
def test_each_host_gets_its_rows_and_the_same_state(name):
    plan = CASES[name][0]().map(lambda row: {"text": repr(plain(row))}).batch(4, "pad")
    with iter(plan) as whole, as_host(plan, 0, 2) as first, as_host(plan, 1, 2, 2) as second:
        for batch, *parts in zip(whole, first, second, strict=True):
            assert plain(batch) == {k: plain(parts[0][k]) + plain(parts[1][k]) for k in batch}
            assert whole.get_state() == first.get_state() == second.get_state()


def test_restores_at_every_step(case):
    make = case[0]
    whole, source = listed(make()), iter(make())
    for step in range(len(whole) + 2):  # the last is after StopIteration
        state = through_json(source.get_state())
        with iter(make()) as restored:
            restored.set_state(state)
            assert through_json(restored.get_state()) == state
            assert restored.step == min(step, len(whole))
            assert listed(restored) == whole[step:]
        next(source, None)


def test_state_does_not_depend_on_the_way_there(case):
    with iter(case[0]()) as unbroken:
        states = [unbroken.get_state(), *(unbroken.get_state() for _ in unbroken)]
    with iter(case[0]()) as restored:
        restored.set_state(states[len(states) // 2])
        assert [restored.get_state() for _ in restored] == states[len(states) // 2 + 1 :]


def test_a_cache_holds_the_same_rows(case, tmp_path):
    plan = case[0]()
    if not isinstance(plan, jf.Batches):
        cached = plan.cache(tmp_path)
        assert cached.spec == plan.spec
        assert listed(cached) == listed(plan) == listed(cached[::-1])[::-1]


def test_a_save_holds_the_same_rows(case, tmp_path):
    plan = case[0]()
    if not isinstance(plan, jf.Batches):
        plan.save(tmp_path)
        loaded = jf.load(tmp_path)
        assert loaded.spec == plan.spec
        assert listed(loaded) == listed(plan) == listed(loaded[::-1])[::-1]


def test_skip_equals_reading(case):
    whole = listed(case[0]())
    for before, count in itertools.product((0, 1), (0, 1, 3, 1000)):
        with iter(case[0]()) as iterator:
            assert listed(itertools.islice(iterator, before)) == whole[:before]
            iterator.skip(count)
            assert iterator.step == min(before + count, len(whole))
            assert plain(next(iterator, None)) == next(iter(whole[before + count :]), None)
