"""Functions and shards that change at a checkpoint, against a count of the tokens."""

import collections
import itertools
import json
import os
import pathlib
import re
from typing import NamedTuple

import hypothesis
import numpy as np
import pytest
from hypothesis import Phase
from hypothesis import strategies as st

import jaxfeed as jf
from tests.streams import corpora
from tests.support import described, listed, resumed, take, until_error

EVERYTHING = {"functions", "shards", "weights", "batch_size"}


class Recipe(NamedTuple):
    """`stages` has, for each added stage, where it lies and what it is."""

    stages: tuple = ()
    skips: bool = False
    exclude: tuple = ()
    shards: int = 3
    weight: int = 1
    rows_in_lane: int = 2


def with_stages(rows, place, recipe):
    for number, (own, kind) in enumerate(recipe.stages):
        if own == place and kind == "filter":
            rows = rows.filter(lambda row, n=number: row["id"] % 11 != n, version=str(number))
        elif own == place:
            rows = getattr(rows, kind)(
                {"map": dict, "flat_map": lambda row: [row]}[kind], version=str(number)
            )
    return rows


STAGES = st.tuples(
    st.sampled_from(["first", "shuffled", "repeated"]),
    st.sampled_from(["filter", "map", "flat_map"]),
)
CHANGES = st.fixed_dictionaries(
    {"steps": st.integers(0, 5) | st.integers(6, 60)},
    optional={
        "stage": STAGES,
        "skips": st.just(True),
        "exclude": st.sets(st.integers(0, 2), max_size=2).map(tuple),
        "shards": st.integers(1, 2),
        "weight": st.integers(1, 4),
        "rows_in_lane": st.integers(1, 3),
    },
)


# Shrinking a failure would take minutes.
@hypothesis.settings(max_examples=80, phases=[Phase.explicit, Phase.generate])
@hypothesis.given(
    st.sampled_from(["streamed", "shards", "indexed"]),
    st.sampled_from([None, 2, 4]),
    st.sampled_from(["parts", "mix", "nothing"]),
    st.sampled_from([5, 4096]),
    st.booleans(),
    st.lists(CHANGES, min_size=1, max_size=4),
)
@hypothesis.example(
    "streamed",
    2,
    "mix",
    5,
    False,
    [
        {
            "stage": ("first", "filter"),
            "shards": 1,
            "rows_in_lane": 1,
            "weight": 3,
            "steps": 0,
            "skips": True,
        },
        {"steps": 1},
        {"steps": 0, "shards": 1},
        {"steps": 0, "weight": 1},
    ],
)  # a second change, before the first has taken hold
@pytest.mark.slow
def test_every_token_that_should_come_does_so_once_an_epoch(
    tmp_path_factory, kind, lanes, packs, window, has_filter, changes
):
    folder, epochs, size = tmp_path_factory.mktemp("shards"), 3, 20
    corpora.write(folder, [size] * 12)
    files = sorted(folder.iterdir())

    def source(recipe):
        if kind == "indexed":
            return jf.read_jsonl(files[:3])
        if kind == "streamed":
            return jf.read_jsonl(
                files[: recipe.shards], stream=True, exclude=[files[n] for n in recipe.exclude]
            )
        return jf.from_shards(
            range(recipe.shards),
            lambda n: ({"id": i} for i in range(n * size, (n + 1) * size)),
            exclude=recipe.exclude,
        )

    def plan(recipe):
        def packed(rows, where):
            return rows.pack(24, split=True, window=window) if packs == where else rows

        if kind == "indexed":
            rows = with_stages(source(recipe).shuffle(0), "shuffled" if not lanes else "", recipe)
        else:
            rows = with_stages(
                with_stages(source(recipe), "first", recipe).shuffle(0, window=7),
                "shuffled",
                recipe,
            )
        rows = with_stages(rows.repeat(epochs), "repeated", recipe)
        rows = rows.filter(lambda row: row["id"] % 11 != 10) if has_filter else rows
        on_error = "skip" if recipe.skips else "raise"
        parts = {
            "web": packed(rows.map(corpora.tokenise, on_error=on_error), "parts"),
            "books": packed(
                jf.from_arrays({"id": np.arange(900, 920)}).map(corpora.tokenise), "parts"
            ),
        }
        mixed = jf.mix(parts, {"web": recipe.weight, "books": 1}, on_exhausted="continue")
        rows = recipe.rows_in_lane * (lanes or 2)
        return packed(mixed, "mix").padded_batch(rows, 24, remainder="pad", lanes=lanes)

    recipe, batches, excluded = Recipe(), [], set()
    state = iter(plan(recipe)).get_state()
    for change in changes:
        with resumed(plan(recipe), state, allow=EVERYTHING) as iterator:
            batches += take(iterator, change["steps"])
            state = iterator.get_state()
        with resumed(plan(recipe), state) as again:
            assert again.get_state() == state
        stages = (*recipe.stages, *([change["stage"]] if "stage" in change else []))
        own = {name: change[name] for name in change.keys() & set(Recipe._fields)}
        recipe = recipe._replace(
            **own | {"stages": stages, "shards": recipe.shards + own.get("shards", 0)}
        )
        excluded |= set(recipe.exclude)
    with resumed(plan(recipe), state, allow=EVERYTHING) as iterator:
        found = corpora.documents(batches + listed(iterator))

    blocked = {n for n, (_, stage) in enumerate(recipe.stages) if stage == "filter"} | {10}
    assert [found[n] for n in range(900, 920)] == [1] * 20
    for shard in range(3 if kind == "indexed" else recipe.shards):
        ids = range(shard * size, (shard + 1) * size)
        counts = {found.get(n, 0) for n in ids if n % 11 not in blocked}
        assert max(found.get(n, 0) for n in ids) <= epochs
        if shard not in excluded:
            assert counts == {epochs} if shard < 3 else len(counts) == 1


@pytest.fixture
def paths(tmp_path):
    return corpora.write(tmp_path / "web", [150] * 4)


def flagship(rows, lanes=2, tokenise=corpora.tokenise, **options):
    packed = rows.map(tokenise, **options).pack(32, split=True, window=40)
    return jf.mix({"web": packed}, {"web": 1}).batch(4, remainder="pad", lanes=lanes)


def streamed(paths, *columns, **options):
    return jf.read_jsonl(paths, *columns, stream=True, **options)


def until_checkpoint(plan, steps=7):
    with iter(plan) as iterator:
        return take(iterator, steps), iterator.get_state()


def picky(row):
    if row["id"] == 333:
        raise jf.DataError("Bad")
    return corpora.tokenise(row)


def word_in(error):
    return set(re.findall(r'allow=\{"(\w+)"\}', described(error)))


@pytest.mark.parametrize("lanes", [None, 2])
@pytest.mark.parametrize("has_filter", [False, True])
@pytest.mark.parametrize("cure", ["on_error", "filter", "map", "exclude"])
def test_each_cure_for_a_bad_document_works_from_the_checkpoint(paths, lanes, has_filter, cure):
    def source(**options):
        rows = streamed(paths, **options).shuffle(0, window=16)
        return rows.filter(lambda row: row["id"] % 7) if has_filter else rows

    with iter(flagship(source(), lanes, picky)) as iterator:
        before, error = until_error(iterator)
        state = iterator.get_state()
    assert word_in(error) == {"functions", "shards"} and 'on_error="skip"' in described(error)
    plan = {
        "on_error": lambda: flagship(source(), lanes, picky, on_error="skip"),
        "filter": lambda: flagship(
            source().filter(lambda r: r["id"] != 333, version="b"), lanes, picky
        ),
        "map": lambda: flagship(
            source().map(lambda r: {"id": r["id"] + 567 * (r["id"] == 333)}), lanes, picky
        ),
        "exclude": lambda: flagship(source(exclude="00002.*"), lanes, picky, on_error="skip"),
    }[cure]()
    with pytest.raises(jf.StateError) as refusal:
        resumed(plan, state)
    assert "functions" in str(refusal.value)
    found = corpora.documents(
        listed(before) + listed(resumed(plan, state, allow={"functions", "shards"}))
    )
    good = {n for n in range(600) if n % 7 or not has_filter} - {333}
    assert set(found.values()) == {1} and 333 not in found
    assert good - set(found) <= set(range(300, 450) if cure == "exclude" else ())


@pytest.mark.parametrize("lanes", [None, 2, 8])
@pytest.mark.parametrize("cure", [{"on_error": "skip"}, {"exclude": "1.jsonl"}])
def test_each_cure_for_a_bad_record_works_from_the_checkpoint(tmp_path, lanes, cure):
    for shard in range(3):
        lines = [json.dumps({"id": n}) for n in range(shard * 400, shard * 400 + 400)]
        lines[350] = "{oops" if shard == 1 else lines[350]
        (tmp_path / f"{shard}.jsonl").write_text("\n".join(lines))

    def plan(**options):
        packed = streamed(tmp_path, **options).map(corpora.tokenise).pack(32, split=True, window=20)
        return packed.batch(8, remainder="pad", lanes=lanes)

    with iter(plan()) as iterator:
        before, error = until_error(iterator)
        state = iterator.get_state()
    assert 'on_error="skip"' in str(error) and "exclude=" in described(error)
    found = corpora.documents(
        listed(before) + listed(resumed(plan(**cure), state, allow=word_in(error)))
    )
    assert set(found.values()) == {1}
    assert set(range(1200)) - set(found) <= (set(range(400, 800)) if "exclude" in cure else {750})


def in_batches(rows):
    return rows.map(corpora.tokenise).padded_batch(4, 24, remainder="pad")


def in_many_parts(rows):
    other = jf.arange(9).map(lambda n: {"id": n + 900}).repeat()
    parts = {"web": rows.repeat()} | dict.fromkeys(map(str, range(20)), other)
    return in_batches(jf.mix(parts, dict.fromkeys(parts, 1) | {"web": 40}))


@pytest.mark.parametrize("make", [flagship, in_batches, in_many_parts])
@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_function_that_now_gives_other_rows_is_refused_and_the_advice_works(
    paths, make, is_streamed
):
    def plan(keep, more=None):
        rows = jf.read_jsonl(paths, stream=is_streamed).filter(keep)
        return make(rows.filter(more, version="new") if more else rows)

    before, state = until_checkpoint(plan(lambda row: row["id"] % 50))
    assert len(state["windows"]) < 16 * len(state["windows"].split())
    with pytest.raises(jf.StateError, match="further map or filter") as refusal:
        next(resumed(plan(lambda row: row["id"] % 5), state))
    advised = plan(lambda row: row["id"] % 50, lambda row: row["id"] % 5)
    after = listed(itertools.islice(resumed(advised, state, allow=word_in(refusal.value)), 999))
    if make is not in_many_parts:
        found = corpora.documents(before + after)
        assert set(found.values()) == {1} and set(found) >= {n for n in range(600) if n % 5}
        assert 595 not in found


def test_lengths_that_differ_by_one_token_are_noticed(paths):
    def shorter(row):
        return {"tokens": corpora.tokenise(row)["tokens"][int(row["id"] == 3) :]}

    _, state = until_checkpoint(flagship(streamed(paths), None), 2)
    with pytest.raises(jf.StateError, match="other rows or lengths"):
        next(resumed(flagship(streamed(paths), None, shorter), state))


def test_alike_maps_take_hold_at_once():
    rows = jf.arange(100).map(lambda n: n + 1)
    _, state = until_checkpoint(rows.filter(bool).shuffle(0, window=20).batch(4), 2)
    plan = rows.map(lambda n: -n).filter(bool).shuffle(0, window=20).batch(4)
    assert listed(resumed(plan, state, allow={"functions"})) == listed(plan)[2:]


def test_a_dataset_gains_a_filter_and_a_map_of_batches():
    rows = jf.arange(20).shuffle(0)
    _, state = until_checkpoint(rows.repeat(2).batch(4), 3)
    plan = rows.filter(lambda n: n % 2).repeat(2).batch(4).map(np.negative)
    after = np.concatenate(listed(resumed(plan, state, allow={"functions"})))
    assert (-after).tolist() == [n for n in listed(rows.repeat(2))[12:] if n % 2]


def test_a_blocklist_by_file_and_record(paths):
    def is_kept(row):
        return not (row["__file__"].endswith("00003.jsonl.zst") and row["__record__"] % 2)

    before, state = until_checkpoint(flagship(streamed(paths), None))
    rows = streamed(paths, ["id", "__file__", "__record__"]).filter(is_kept)
    found = corpora.documents(
        before + listed(resumed(flagship(rows, None), state, allow={"functions"}))
    )
    assert sorted(found) == [n for n in range(600) if n < 450 or n % 2 == 0]


@pytest.mark.parametrize("names", ["later", "between"])
def test_added_shards_join_at_the_first_epoch_that_no_lane_has_begun(tmp_path, names):
    paths = corpora.write(tmp_path, [10, 10, 10, 10])
    for file in tmp_path.iterdir():
        os.utime(file, (1, 1))

    def plan():
        return streamed(paths).shuffle(0, window=4).repeat(4).batch(4, remainder="pad", lanes=2)

    before, state = until_checkpoint(plan(), 13)
    name = "00009" if names == "later" else "00001b"
    (tmp_path / f"{name}.jsonl.zst").write_bytes(corpora.shard_bytes(range(40, 50)))
    with resumed(plan(), state, allow={"shards"}) as changed:
        before, state = before + take(changed, 2), changed.get_state()
    counts = collections.Counter(corpora.ids(before + listed(resumed(plan(), state))))
    assert counts == dict.fromkeys(range(40), 4) | dict.fromkeys(range(40, 50), 2)


def test_what_cannot_be_mended_is_refused_and_leaves_the_iterator_as_it_was(paths, tmp_path):
    rows = streamed(paths).map(dict, on_error="skip")
    _, state = until_checkpoint(in_batches(rows.filter(bool)))
    plans = {
        "has lost a map or a filter. Put it back": in_batches(rows),
        "neither its first 4 nor its oldest": in_batches(
            streamed(sorted((tmp_path / "web").iterdir())[1:])
            .map(dict, on_error="skip")
            .filter(bool)
        ),
    }
    for words, plan in plans.items():
        with iter(plan) as iterator:
            first = take(iterator, 1)
            with pytest.raises(jf.StateError, match=words):
                iterator.set_state(state, allow=EVERYTHING)
            assert first + take(iterator, 1) == listed(plan.take(2))
    with pytest.raises(jf.StateError, match="no longer skips bad rows"):
        resumed(
            in_batches(streamed(paths).map(dict)),
            until_checkpoint(in_batches(rows))[1],
            allow=EVERYTHING,
        )
    for exclude, words in {
        "7.jsonl": "'7.jsonl', which matches none of the 4",
        "*": "every shard",
    }.items():
        with pytest.raises(jf.SpecError, match=words):
            streamed(paths, exclude=[exclude])
    with pytest.raises(jf.SpecError, match="needs stream=True"):
        jf.read_jsonl(paths, exclude=["00001.jsonl.zst"])


def test_the_advice_for_another_kind_of_error_names_its_class():
    def plan(on_error="raise"):
        return jf.from_arrays(["1", "2", "x", "3"]).filter(len).map(int, on_error=on_error).batch(1)

    with iter(plan()) as iterator:
        _, error = until_error(iterator)
        state = iterator.get_state()
    assert "on_error=ValueError" in described(error) and '"skip"' not in described(error)
    assert listed(resumed(plan(ValueError), state, allow=word_in(error))) == [[3]]


@pytest.mark.parametrize("lanes", [None, 2])
@pytest.mark.parametrize("steps", [30, 45, 60, 75])
def test_shards_are_added_in_a_later_epoch(tmp_path, lanes, steps):
    corpora.write(tmp_path, [50, 20, 90, 30, 40])
    files = sorted(tmp_path.iterdir())

    def plan(count):
        return streamed(files[:count]).shuffle(0, window=8).repeat(6).batch(8, "pad", lanes=lanes)

    before, state = until_checkpoint(plan(4), steps)
    with resumed(plan(5), state, allow="shards") as iterator:
        batches = before + take(iterator, 60)
        assert "joins" not in (later := iterator.get_state())
        rest = listed(iterator)
    assert listed(resumed(plan(5), later)) == rest
    found = collections.Counter(
        n for b in batches + rest for n, real in zip(b["id"], b["valid"], strict=True) if real
    )
    assert {found[n] for n in range(190)} == {6}
    assert len({found[n] for n in range(190, 230)}) == 1 and found[190] >= 1


def test_state_does_not_grow_as_shards_keep_being_added():
    def plan(count):
        return jf.from_shards(range(count), lambda n: [n]).repeat().batch(64, lanes=2)

    state, sizes = iter(plan(2)).get_state(), []
    for count in range(3, 20):
        with resumed(plan(count), state, allow="shards") as iterator:
            assert count - 1 in np.concatenate(take(iterator, 3))
            sizes.append(len((state := iterator.get_state())["recipe"]))
    assert max(sizes) < sizes[0] + 40


def test_a_slice_that_is_repeated_keeps_its_rows_when_shards_are_added():
    def plan(count):
        return jf.from_shards(range(count), lambda n: [n]).repeat().take(6).repeat().batch(1)

    _, state = until_checkpoint(plan(2), 1)
    with resumed(plan(3), state, allow="shards") as iterator:
        for _ in range(3):
            take(iterator, 4)
            state = iterator.get_state()
            assert take(resumed(plan(3), state), 12) == take(iterator, 12)


def test_an_excluded_shard_that_an_open_window_holds_must_stay_as_it_was(paths):
    def plan(**options):
        return streamed(paths, **options).batch(4)

    before, state = until_checkpoint(plan(), 50)
    path = sorted(pathlib.Path(paths).parent.iterdir())[1]
    sound = path.read_bytes()
    path.write_bytes(bytes(len(sound)))
    with pytest.raises(jf.StateError, match="Put the file back as it was"):
        listed(resumed(plan(exclude=path.name), state, allow="shards"))
    path.write_bytes(sound)
    after = listed(resumed(plan(exclude=path.name), state, allow="shards"))
    assert [n for batch in before + after for n in batch["id"]] == [*range(200), *range(300, 600)]


def test_source_rows_within_a_window_of_buckets(paths):
    rows = streamed(paths).filter(lambda row: row["id"] % 5).shuffle(0, window=16)
    rows = rows.map(lambda row: {"x": np.full(1 + row["id"] % 7, row["id"])})
    plan = jf.mix({"a": rows}, {"a": 1}).bucket([3, 8], 4, lanes=2, window=16, remainder="pad")
    for step in range(1, 5):
        _, state = until_checkpoint(plan, step)
        expected = next(resumed(plan, state))["x"][:, 0]
        assert sorted(row.read()["id"] for row in plan.source_rows(step, state)) == sorted(expected)


@pytest.mark.parametrize("steps", [1, 4])
def test_a_labelled_dataset_in_lanes_gets_past_a_bad_row(steps):
    def tokens(n):
        if n == 30:
            raise jf.DataError("Bad")
        return {"t": np.full(3, n + 1)}

    def plan(on_error, label):
        parts = [jf.arange(n).repeat().map(tokens, on_error=on_error) for n in (40, 10)]
        return jf.mix(parts, [1, 1], label=label).pack(6, window=4).batch(2, lanes=2)

    def after_the_cure(label):
        _, state = until_checkpoint(plan("raise", label), steps)
        return [b["t"] for b in take(resumed(plan("skip", label), state, allow="functions"), 40)]

    assert after_the_cure("source") == after_the_cure(None)


@pytest.mark.parametrize("way", ["cache", "save", "worker"])
def test_each_token_has_its_label_after_the_mix_was_stored_or_served(tmp_path, way):
    parts = [jf.from_shards([n], lambda n: [{"t": np.full(k, n)} for k in (3, 1)]) for n in (0, 1)]
    mixed = jf.mix(parts, [1, 1], label="source", on_exhausted="continue")
    mixed.save(tmp_path / "save")
    with jf.Worker(mixed) as worker:
        rows = {
            "cache": lambda: mixed.cache(tmp_path / "cache"),
            "save": lambda: jf.load(tmp_path / "save"),
            "worker": lambda: jf.connect(worker.address),
        }[way]()
        (row,) = listed(rows.pack(8))
    assert row["source"] == row["t"] and sum(row["t"]) == 4


def shards_of_20(count):
    return jf.from_shards(range(count), lambda n: range(100 * n, 100 * n + 20))


def test_parts_that_share_a_source_take_in_a_shard_each_at_its_own_epoch():
    def plan(count, **weights):
        rows = shards_of_20(count)
        x, y = rows.map(lambda n: {"id": n}), rows.map(lambda n: {"id": n + 1000})
        parts = {"x": x.repeat(12), "y": y.repeat(12)}
        mixed = jf.mix({name: parts[name] for name in weights}, weights, on_exhausted="continue")
        return mixed.batch(2, "pad", lanes=2)

    first, state = until_checkpoint(plan(2, x=1, y=9), 220)
    with resumed(plan(3, x=1), state, allow={"sources", "shards"}) as iterator:
        second, state = take(iterator, 24), iterator.get_state()
    third = listed(resumed(plan(3, x=1, y=1), state, allow={"sources", "shards"}))
    pairs = (zip(b["id"], b["valid"], strict=True) for b in first + second + third)
    found = collections.Counter(n for n, is_real in itertools.chain(*pairs) if is_real)
    assert {found[n + k] for n in (0, 100, 1000, 1100) for k in range(20)} == {12}
    assert [len({found[n + k] for k in range(20)}) for n in (200, 1200)] == [1, 1]


def test_shards_that_a_repeated_slice_would_never_read_become_a_new_part():
    def plan(count, **more):
        parts = {"old": shards_of_20(count).skip(5).repeat()} | more
        return jf.mix(parts, dict.fromkeys(parts, 1)).batch(2)

    _, state = until_checkpoint(plan(2))
    with pytest.raises(jf.StateError, match="they can be a new part"):
        resumed(plan(3), state, allow="shards")
    cured = plan(2, new=jf.from_shards([0], lambda _: [200]).repeat())
    assert 200 in np.concatenate(take(resumed(cured, state, allow="sources"), 9))


def test_shares_merge_after_shards_were_added_within_one_epoch():
    def plan(count):
        return shards_of_20(count).repeat().batch(6, lanes=2)

    _, state = until_checkpoint(plan(2), 1)
    sizes = []
    for count in range(3, 12):
        state = resumed(plan(count), state, allow="shards").get_state()
        sizes.append(len(state["recipe"]))
    assert max(sizes) < sizes[0] + 10
    shares = [plan(11).iterate(share=(n, 3)) for n in range(3)]
    for share in shares:
        share.set_state(state), share.skip(50)
    whole = resumed(plan(11), state)
    whole.skip(50)
    merged = jf.merge_states([share.get_state() for share in shares])
    assert resumed(plan(11), merged).get_state() == whole.get_state()


def test_sources_that_look_alike_have_epochs_of_their_own():
    parts = {"a": shards_of_20(2).repeat(), "b": shards_of_20(2).repeat()}
    with iter(jf.mix(parts, {"a": 9, "b": 1}).batch(20, lanes=2)) as batches:
        batches.skip(25)
        assert batches.stats()["lane_epochs"] == [11, 11]
