"""Changes of recipe at a checkpoint: no token is lost or repeated, or the change is refused."""

import collections
import dataclasses
import json
import logging

import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import strategies as st

import jaxfeed as jf
import jaxfeed.testing
from tests.streams.corpora import PER_DOCUMENT, tokenise, tokens_of, write
from tests.support import as_host, listed, resumed, take, through_json

EVERYTHING = {"weights", "sources", "batch_size", "row_length", "duration"}
DOCUMENTS = {"a": range(1, 150), "b": range(1000, 1090), "c": range(2000, 2120)}
SHAPES = ["padded", "mix then pack", "pack then mix", "shuffled between", "nested"]


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    return {
        name: write(folder / name, [20, len(ids) - 50, 30], ids.start)
        for name, ids in DOCUMENTS.items()
    }


@dataclasses.dataclass(frozen=True)
class Recipe:
    shape: str = "mix then pack"
    weights: tuple = (("a", 2), ("b", 1))
    size: int = 4
    length: int = 32
    split: bool = True
    lanes: int | None = None
    epochs: int | None = 1
    shards: dict | None = None

    def part(self, name):
        if self.shards and name in self.shards:
            rows = jf.read_jsonl(self.shards[name], stream=True).shuffle(1, window=16, shards=2)
        else:
            rows = jf.from_arrays({"id": np.array(DOCUMENTS[name])}).shuffle(1)
        rows = rows.repeat(self.epochs)
        if self.shape == "pack then mix":
            return rows.map(tokenise).pack(self.length, self.split, window=24)
        return rows.map(tokenise) if self.shape == "nested" else rows

    def rows(self):
        weights = dict(self.weights)
        parts = {name: self.part(name) for name in weights}
        if self.shape == "nested" and (inner := {n: w for n, w in weights.items() if n != "a"}):
            nested = {name: parts.pop(name) for name in inner}
            inner = inner if any(inner.values()) else dict.fromkeys(inner, 1)
            parts["rest"] = jf.mix(nested, inner, on_exhausted="continue")
            weights = {n: weights.get(n, sum(weights[i] for i in inner)) for n in parts}
        rows = jf.mix(parts, weights, on_exhausted="continue")
        if self.shape in ("pack then mix", "nested"):
            return rows
        rows = rows.map(tokenise)
        if self.shape == "shuffled between":
            rows = rows.filter(lambda row: True).shuffle(0, window=20)
        return rows if self.shape == "padded" else rows.pack(self.length, self.split, window=24)

    def plan(self):
        if self.shape in ("padded", "nested"):
            return self.rows().padded_batch(self.size, 24, remainder="pad", lanes=self.lanes)
        return self.rows().batch(self.size, "pad", lanes=self.lanes)

    def but(self, **changes):
        return dataclasses.replace(self, **changes)


def tokens(batches):
    values = np.concatenate([np.zeros(0, int), *(np.ravel(batch["tokens"]) for batch in batches)])
    return collections.Counter(values[values > 0].tolist())


def all_tokens(epochs=1, names="abc"):
    documents = (document for name in names for document in DOCUMENTS[name])
    return collections.Counter(np.concatenate(list(map(tokens_of, documents))).tolist() * epochs)


def joined(batches):
    return [row for batch in batches for row in batch]


def state_after(plan, steps):
    with iter(plan) as batches:
        return take(batches, steps), through_json(batches.get_state())


ALL_PARTS = (("a", 1), ("b", 1), ("c", 1))
CHANGES = st.fixed_dictionaries(
    {},
    optional={
        "weights": st.dictionaries(st.sampled_from("abc"), st.integers(0, 3), min_size=1)
        .filter(lambda weights: any(weights.values()))
        .map(lambda weights: tuple(weights.items())),
        "size": st.sampled_from([2, 4, 6, 10]),
        "length": st.sampled_from([24, 32, 50]),
    },
)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:This iterator is exhausted")
@hypothesis.settings(max_examples=60, deadline=None, derandomize=True)
@hypothesis.given(
    shape=st.sampled_from(SHAPES),
    split=st.booleans(),
    lanes=st.sampled_from([None, None, 2]),
    streamed=st.sampled_from(["", "b", "abc"]),
    changes=st.lists(st.tuples(st.integers(0, 7), CHANGES), min_size=1, max_size=6),
)
def test_any_changes_give_every_token_exactly_once(shards, shape, split, lanes, streamed, changes):
    recipe = Recipe(shape, split=split, lanes=lanes, shards={n: shards[n] for n in streamed})
    batches, seen = iter(recipe.plan()), []
    for steps, change in [*changes, (1, {"weights": ALL_PARTS})]:
        seen += take(batches, steps)
        state, step = through_json(batches.get_state()), batches.step
        with resumed(recipe.plan(), state) as plainly:
            assert plainly.stats()["sources"] == batches.stats()["sources"]
            assert take(plainly, 2) == take(batches, 2)
        batches.close()
        try:
            batches = resumed(recipe.but(**change).plan(), state, allow=EVERYTHING)
            recipe = recipe.but(**change)
        except jf.StateError as error:
            assert "Give it weight 0" in str(error)
            batches = resumed(recipe.plan(), state)
        assert batches.step == step
    seen += listed(batches)
    assert tokens(seen) == all_tokens()
    if shape != "pack then mix":
        sources = batches.stats()["sources"]
        assert {name: sources[name]["rows"] for name in "abc"} == {
            name: len(ids) for name, ids in DOCUMENTS.items()
        }


ONE_CHANGE = {
    "weights": {"weights": (("a", 1), ("b", 5))},
    "sources": {"weights": ALL_PARTS},
    "batch_size": {"size": 8},
    "row_length": {"length": 64},
    "duration": {"epochs": 2},
}


@pytest.mark.parametrize("word", [*ONE_CHANGE, "all"])
@pytest.mark.parametrize("shape", ["mix then pack", "pack then mix"])
@pytest.mark.parametrize("lanes", [None, 2])
def test_each_change_needs_its_word_and_loses_nothing(shards, word, shape, lanes, caplog):
    old = Recipe(shape, lanes=lanes, shards={"b": shards["b"]})
    words = set(ONE_CHANGE) - {"weights"} if word == "all" else {word}
    new = old.but(**{k: v for each in words for k, v in ONE_CHANGE[each].items()})
    before, state = state_after(old.plan(), 3)
    with iter(new.plan()) as batches:
        first = take(batches, 1)
        for allow in (set(), EVERYTHING - words):
            with pytest.raises(jf.StateError, match=f'allow=.*"{min(words)}"'):
                batches.set_state(state, allow)
        assert first + take(batches, 1) == take(iter(new.plan()), 2)
        with caplog.at_level(logging.INFO, "jaxfeed"):
            batches.set_state(state, words)
            after = listed(batches)
    assert caplog.text.count("The recipe changes at step 3") == 1
    assert tokens(before + after) == all_tokens(new.epochs, dict(new.weights))
    assert {np.shape(batch["tokens"]) for batch in after} == {(new.size, new.length)}


@pytest.mark.parametrize("executor", [jf.Threads(0), jf.Threads(3), jf.Processes(2)])
@pytest.mark.parametrize("shape", ["padded", "mix then pack"])
def test_the_batches_after_a_change_do_not_depend_on_who_computes_them(executor, shape):
    old = Recipe(shape, epochs=None)
    plan, state = (
        old.but(weights=ALL_PARTS, size=8, length=40).plan(),
        state_after(old.plan(), 3)[1],
    )
    expected = take(resumed(plan, state, allow=EVERYTHING), 12)
    with plan.iterate(executor) as batches:
        batches.set_state(state, EVERYTHING)
        assert take(batches, 12) == expected
    for host in range(2):
        with as_host(plan, host, 2) as batches:
            batches.set_state(state, EVERYTHING)
            own = [batch["tokens"][4 * host : 4 * host + 4] for batch in expected]
            assert [batch["tokens"] for batch in take(batches, 12)] == own


def ranges(**weights):
    parts = {name: jf.arange(10**9)[ord(name) * 10**6 :][: 10**6] for name in weights}
    return jf.mix(parts, weights, on_exhausted="stop")


def test_a_dataset_takes_new_weights_at_once_and_counts_each_part():
    before, state = state_after(ranges(a=3, b=1).batch(8), 5)
    with resumed(ranges(b=4, a=1).batch(10), state, allow={"weights", "batch_size"}) as batches:
        assert batches.stats()["sources"] == {
            "a": {"rows": 30, "epochs": 30e-6},
            "b": {"rows": 10, "epochs": 10e-6},
        }
        rows = np.concatenate(before + take(batches, 10))
        assert [each["rows"] for each in batches.stats()["sources"].values()] == [50, 90]
    for name, count in (("a", 50), ("b", 90)):
        assert (rows[rows // 10**6 == ord(name)] % 10**6).tolist() == list(range(count))


def test_a_part_under_an_open_window_is_dropped_once_weight_0_has_cleared_it():
    old = Recipe(epochs=None)
    seen, state = state_after(old.plan(), 1)
    dropped, idle = old.but(weights=(("a", 1),)), old.but(weights=(("a", 1), ("b", 0)))
    with resumed(idle.plan(), state, allow="weights") as batches:
        for early in (state, batches.get_state()):
            with pytest.raises(
                jf.StateError, match="Part 'b' cannot be dropped yet.*pack.*weight 0"
            ):
                resumed(dropped.plan(), early, allow="sources")
        seen += take(batches, 3)
        state = batches.get_state()
    with resumed(dropped.plan(), state, allow="sources") as batches:
        seen += take(batches, 3)
        assert list(batches.stats()["sources"]) == ["a"]
        state = batches.get_state()
    with resumed(old.plan(), state, allow="sources") as batches:
        assert batches.stats()["sources"]["b"]["rows"] == 8
        seen += take(batches, 8)
    documents = [token // PER_DOCUMENT for token in tokens(seen) if token % PER_DOCUMENT == 1]
    of_b = [document for document in documents if document in DOCUMENTS["b"]]
    assert set(tokens(seen).values()) == {1}
    assert of_b == [row["id"] for row in take(iter(old.part("b")), len(of_b))]
    assert len(of_b) > 16


@pytest.mark.parametrize("is_dropped_between", [False, True])
@pytest.mark.parametrize("what", ["files", "seeds", "operations"])
def test_a_kept_name_must_be_the_same_part(tmp_path, what, is_dropped_between):
    def plan(seed=0, mapped=False):
        web = jf.read_jsonl(f"{tmp_path}/*.zst", stream=True).shuffle(seed).repeat()
        parts = {"web": web.map(dict) if mapped else web, "own": own}
        return jf.mix(parts, {"web": 1, "own": 1}).batch(4)

    own = jf.from_arrays({"id": np.arange(9)}).repeat()
    write(tmp_path, [9, 9])
    state = state_after(plan(), 2)[1]
    if is_dropped_between:
        state = resumed(
            jf.mix({"own": own}, {"own": 1}).batch(4), state, allow="sources"
        ).get_state()
    if what == "files":
        write(tmp_path, [9, 9, 9])
    words = {
        "files": "part 'web' has 1 further shard.*\"shards\"",
        "seeds": "[Pp]art 'web' has other seeds.*new name",
        "operations": "[Pp]art 'web' has the further stage.*\"functions\"",
    }
    with pytest.raises(jf.StateError, match=words[what]):
        resumed(plan(int(what == "seeds"), what == "operations"), state, allow=EVERYTHING)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("packs", [False, True])
def test_a_run_without_names_takes_them_and_then_changes(version, packs):
    def plan(parts, weights):
        rows = jf.mix(parts, weights, on_exhausted="continue").map(tokenise)
        return rows.pack(32, window=24).batch(4) if packs else rows.padded_batch(4, 24)

    b, a, c = map(Recipe().part, "bac")
    seen, state = state_after(plan([b, a], [1, 2]), 5)
    if version == 1:
        state = {k: v for k, v in state.items() if k != "recipe"} | {"version": 1}
    named = plan({"b": b, "a": a}, {"a": 2, "b": 1})
    with pytest.raises(jf.StateError, match='allow={"names"}'):
        resumed(named, state)
    with pytest.raises(jf.StateError):
        resumed(plan({"a": a, "b": b}, {"a": 2, "b": 1}), state, allow="names")
    state = resumed(named, state, allow="names").get_state()
    seen += listed(resumed(plan({"a": a, "b": b, "c": c}, dict(ALL_PARTS)), state, allow="sources"))
    assert tokens(seen) == all_tokens()


def test_version_1_state_says_how_to_make_a_change():
    state = state_after(jf.arange(99).batch(4), 2)[1]
    del state["recipe"]
    with pytest.raises(jf.StateError, match="restore it into the plan that saved it, save again"):
        resumed(jf.arange(99).batch(8), state | {"version": 1}, allow="batch_size")


def stream(n):
    return jf.arange(n).shuffle(0).filter(lambda x: True, window=16)


def dataset(n):
    return jf.arange(n).shuffle(0)


DURATIONS = {
    "epochs": lambda rows, n: rows(50).repeat(n).batch(8),
    "epochs of batches": lambda rows, n: rows(50).batch(8).repeat(n),
    "rows": lambda rows, n: rows(50).repeat().take(50 * n).batch(5),
    "steps": lambda rows, n: rows(50).repeat().batch(8).take(7 * n),
    "a part": lambda rows, n: jf.concatenate([rows(9), rows(41).repeat(n)]).batch(8),
}


@pytest.mark.parametrize("steps", [0, 3, 9, 99])
@pytest.mark.parametrize("rows", [dataset, stream])
@pytest.mark.parametrize("name", DURATIONS)
def test_a_run_can_be_made_longer(name, rows, steps):
    before, state = state_after(DURATIONS[name](rows, 2), steps)
    longer = DURATIONS[name](rows, 4)
    after = listed(resumed(longer, state, allow="duration"))
    assert joined(before + after) == joined(listed(longer))


@pytest.mark.parametrize("rows", [dataset, stream])
@pytest.mark.parametrize("name", DURATIONS)
def test_a_count_that_the_run_has_passed_is_refused(name, rows):
    state = state_after(DURATIONS[name](rows, 3), 12)[1]
    with pytest.raises(jf.StateError, match="The run has passed"):
        resumed(DURATIONS[name](rows, 1), state, allow="duration")


@pytest.mark.parametrize(
    ("word", "plan", "message"),
    [
        ("duration", lambda n: dataset(99).take(40 * n).shuffle(1).batch(4), "has passed take's"),
        ("duration", lambda n: stream(99).take(4 * n).repeat().batch(4), "has passed take's"),
        ("weights", lambda n: ranges(a=n, b=1).shuffle(0).batch(4), "such as shuffle"),
        ("batch_size", lambda n: Recipe().part("a").map(tokenise).bucket([24], 4 * n), "bucket's"),
        (
            "row_length",
            lambda n: Recipe(length=32 * n).rows().shuffle(0).batch(4),
            "Put shuffle windows before pack",
        ),
        ("batch_size", lambda n: dataset(99).repeat().batch(4, lanes=2 * n), "number of lanes"),
    ],
)
def test_what_cannot_be_exact_is_refused_with_the_way_that_works(word, plan, message):
    state = state_after(plan(1), 3)[1]
    with pytest.raises(jf.StateError, match=message):
        resumed(plan(2), state, allow=word)


@pytest.mark.parametrize("rows", [dataset, stream])
@pytest.mark.parametrize("size", [3, 16, {0: 4, 9: 6, 11: 7}])
def test_another_batch_size_keeps_the_order_of_the_rows(rows, size):
    def plan(size):
        return rows(700).repeat(2).map(np.negative).batch(size).map(np.negative)

    before, state = state_after(plan(5), 7)
    after = listed(resumed(plan(size), state, allow="batch_size"))
    assert joined(before + after) == listed(rows(700).repeat(2))
    assert list(map(len, after[:5])) == ([size] * 5 if isinstance(size, int) else [4, 4, 6, 6, 7])


def test_unnamed_parts_can_be_reweighted():
    parts = [jf.arange(60), jf.arange(100)[60:]]
    before, state = state_after(jf.mix(parts, [1, 1], on_exhausted="continue").batch(4), 5)
    after = listed(resumed(jf.mix(parts, [3, 1], 0, "continue").batch(4), state, allow="weights"))
    assert sorted(joined(before + after)) == list(range(100))
    assert sum(row < 60 for batch in after[:5] for row in batch) == 15


@pytest.mark.parametrize("shape", ["padded", "mix then pack", "pack then mix"])
@pytest.mark.parametrize("lanes", [None, 2])
def test_state_does_not_grow_with_the_number_of_changes(shape, lanes):
    recipe = Recipe(shape, epochs=None, lanes=lanes)
    state, sizes = state_after(recipe.plan(), 1)[1], []
    for n in range(100):
        recipe = recipe.but(weights=(("a", 3 + n), ("b", 7)), size=2 + n % 3 * 2, length=24 + n)
        with resumed(recipe.plan(), state, allow=EVERYTHING) as batches:
            take(batches, n % 2)
            sizes.append(len(json.dumps(state := batches.get_state())))
    assert max(sizes[50:]) < max(sizes[:10]) + 200


@pytest.mark.parametrize(
    ("parts", "weights", "message"),
    [
        ({"a": jf.arange(3)}, {"b": 1}, r"the weights name \['b'\], but the parts are \['a'\]"),
        ({"a": jf.arange(3), "b": jf.arange(3)}, {0: {"a": 1}}, r"leave out \['b'\]"),
        ({"a": jf.arange(3)}, [1], "the parts have names"),
        ([jf.arange(3)], {"a": 1}, "the parts have none"),
        ({"a": jf.arange(3), "b": jf.from_arrays(["x"])}, {"a": 1, "b": 1}, "in part 'b'"),
    ],
)
def test_weights_must_match_the_parts(parts, weights, message):
    with pytest.raises(jf.SpecError, match=message):
        jf.mix(parts, weights)


def test_an_unknown_word_is_refused():
    with pytest.raises(jf.SpecError, match="'weight', which is no kind of change.*weights"):
        resumed(jf.arange(3), iter(jf.arange(3)).get_state(), allow={"weight"})


def test_order_depends_on_the_names_and_not_on_the_dict():
    assert take(iter(ranges(a=1, b=2, c=3)), 99) == take(iter(ranges(c=3, a=1, b=2)), 99)


@pytest.mark.parametrize("rows", [dataset, stream])
def test_sources_are_counted_across_epochs_of_the_mix(rows):
    def plan(weight):
        inner = jf.mix({"x": rows(4), "a": rows(6)}, {"x": 1, "a": 1}, on_exhausted="continue")
        parts = {"a": rows(10).repeat(2), "b": inner}
        return jf.mix(parts, {"a": weight, "b": 1}, on_exhausted="continue").repeat().batch(10)

    with resumed(plan(2), state_after(plan(1), 4)[1], allow="weights") as batches:
        take(batches, 5)
        sources = batches.stats()["sources"]
    assert {name: each["rows"] for name, each in sources.items()} == {
        "a": 60,
        "b": 30,
        "b/a": 18,
        "x": 12,
    }
    assert sources["a"]["epochs"] == 6


def test_source_rows_start_from_a_state(shards):
    calls = []

    def plan(weights):
        parts = {name: jf.read_jsonl(shards[name], stream=True).repeat() for name in weights}
        return jf.mix(parts, weights).filter(lambda row: not calls.append(0), window=8).batch(4)

    new = plan({"a": 1, "b": 1})
    state = resumed(new, state_after(plan({"a": 1}), 301)[1], allow="sources").get_state()
    batch = take(resumed(new, state), 3)[2]["id"]
    calls.clear()
    named = new.source_rows(303, state)
    assert len(calls) < 200
    assert sum("/b/" in name for name in named) == sum(i >= 1000 for i in batch) == 2
    with pytest.raises(jf.SpecError, match="Pass an earlier state"):
        new.source_rows(300, state)


@pytest.mark.parametrize("remainder", ["keep", "drop", "pad"])
@pytest.mark.parametrize("rows", [dataset, stream])
def test_a_schedule_of_batch_sizes(rows, remainder):
    named = rows(40).map(lambda x: {"x": np.full(x % 3 + 1, x)})
    plan = named.padded_batch({0: 2, 3: 4, 5: 8}, 3, remainder=remainder)
    found = listed(plan)
    last = {"keep": [2], "drop": [], "pad": [8]}[remainder]
    assert [len(batch["x"]) for batch in found] == [2, 2, 2, 4, 4, 8, 8, 8, *last]
    assert [row[0] for batch in found for row in batch["x"]][:38] == listed(rows(40))[:38]
    jf.testing.check_plan(plan)
    with jf.Infeed(plan, jax.devices()[0]) as feed:
        if rows is dataset or remainder != "keep":
            assert {2, 4, 8} <= {spec["x"].shape[0] for spec in feed.specs}
        assert listed(feed) == found


def test_lanes_follow_a_schedule_of_batch_sizes():
    plan = stream(64).repeat().batch({0: 4, 2: 8}, lanes=2)
    assert list(map(len, take(iter(plan), 4))) == [4, 4, 8, 8]
    assert len(set(joined(take(iter(plan), 9)))) == 64
    with pytest.raises(jf.SpecError, match="does not divide the batch size, 7"):
        stream(64).repeat().batch({0: 4, 2: 7}, lanes=2)
    with pytest.raises(jf.SpecError, match="no size for step 0"):
        stream(64).batch({1: 4})


def many_parts(count, first=0):
    parts = {
        f"{n:02}": stream(300).repeat().map(lambda x, n=n: x + 300 * n, batched=True)
        for n in range(first, first + count)
    }
    return jf.mix(parts, {name: 1 + int(name) % 3 for name in parts})


def test_a_mix_of_many_streams_changes_exactly():
    rows, state = [], None
    for first in (0, 1, 2, 0):
        plan = many_parts(20, first).batch(7)
        with resumed(plan, state, allow="sources") if state else iter(plan) as batches:
            rows += joined(take(batches, 30))
            state, sources = through_json(batches.get_state()), batches.stats()["sources"]
            assert take(resumed(plan, state), 3) == take(batches, 3)
    for name, figures in sources.items():
        own = [row % 300 for row in rows if row // 300 == int(name)]
        assert own == take(iter(stream(300)), figures["rows"])


def test_lanes_refuse_a_count_that_their_open_windows_have_passed():
    def plan(epochs):
        return (
            jf.from_shards(range(6), lambda n: [{"x": n}] * 50)
            .repeat(epochs)
            .shuffle(0)
            .batch(4, "pad", lanes=2)
        )

    with pytest.raises(jf.StateError, match="has passed repeat's count"):
        resumed(plan(2), state_after(plan(None), 2)[1], allow="duration")


def test_a_dropped_part_keeps_its_count_into_the_next_epoch_of_its_mix():
    def plan(names):
        return jf.mix(dict.fromkeys(names, dataset(100)), dict.fromkeys(names, 1)).repeat().batch(4)

    with resumed(plan("a"), state_after(plan("ab"), 10)[1], allow="sources") as batches:
        take(batches, 30)
        back = resumed(plan("ab"), batches.get_state(), allow="sources")
    assert back.stats()["sources"]["b"]["rows"] == 20


def test_a_stream_that_ends_within_an_open_window_is_counted_exactly():
    rows = jf.mix({"a": stream(50), "b": stream(9000)}, {"a": 1, "b": 1}, on_exhausted="continue")
    with iter(rows.shuffle(0).batch(4)) as batches:
        next(batches)
        assert [each["rows"] for each in batches.stats()["sources"].values()] == [50, 4046]
