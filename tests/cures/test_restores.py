"""Each refusal of a saved state, followed by what it advises."""

import contextlib
import json
import os

import numpy as np
import pytest

import jaxfeed as jf
from jaxfeed.ops.mix import Mix
from tests.cures.following import (
    checkpoint,
    in_lanes,
    once,
    packed,
    refusal,
    refused,
    rest,
    streamed,
)
from tests.streams import corpora
from tests.streams.corpora import documents, tokenise
from tests.support import listed, resumed, take, until_error

WEB, BOOKS = range(120), range(500, 580)


@pytest.fixture
def web(tmp_path):
    return corpora.write(tmp_path / "web", [30] * 4)


@pytest.fixture
def books(tmp_path):
    return corpora.write(tmp_path / "books", [40] * 2, BOOKS.start)


def mixed(parts, **weights):
    return jf.mix(parts, dict.fromkeys(parts, 1) | weights, on_exhausted="continue")


def indexed(ids):
    return jf.from_arrays({"id": np.array(ids)})


@pytest.mark.parametrize(
    ("kind", "word"), [("streamed", "duration"), ("indexed", "duration"), ("indexed", "functions")]
)
def test_a_large_join_takes_names_and_then_changes(kind, word):
    def part(number, is_changed=False):
        ids = range(10 * number, 10 * number + 10)
        rows = jf.from_shards([0, 1], lambda n: ({"id": i} for i in ids[n::2]))
        rows = (rows if kind == "streamed" else indexed(ids)).shuffle(0).map(dict)
        rows = rows.repeat(1 + (is_changed and word == "duration"))
        return (rows.map(dict) if is_changed and word == "functions" else rows).map(tokenise)

    def plan(names=False, changed=None):
        parts = {f"p{n}": part(n, n == changed) for n in range(12)}
        rows = mixed(parts) if names else jf.mix(parts.values(), [1] * 12, 0, "continue")
        return rows.padded_batch(4, 24, remainder="pad", lanes=2)

    before, state = checkpoint(plan(), 5)
    allow = refusal("Give mix a dict of the same parts", plan(changed=3), state, word)
    state = checkpoint(plan(names=True), 0, state, allow)[1]
    twice = dict.fromkeys(range(30, 40) if word == "duration" else (), 2)
    assert documents(before + rest(plan(True, 3), state, word)) == once(range(120)) | twice


def test_a_large_concatenation_is_not_told_to_become_a_mix():
    def plan(epochs):
        parts = [indexed(range(n, n + 6)).map(dict).repeat(1) for n in range(0, 114, 6)]
        return jf.concatenate([*parts, indexed(WEB[-6:]).repeat(epochs)]).batch(4)

    with pytest.raises(jf.StateError) as raised:
        rest(plan(2), checkpoint(plan(1), 3)[1], "duration")
    assert "Give mix a dict" not in str(raised.value)


def test_a_new_stage_that_is_like_another_gets_a_version(web):
    def plan(**version):
        rows = streamed(web).map(dict)
        if version:
            rows = rows.map(dict, on_error="skip", **version)
        return in_lanes(packed(rows.filter(bool)))

    before, state = checkpoint(plan(), 3)
    refusal("Pass version= to it", plan(version=None), state)
    assert documents(before + rest(plan(version="new"), state, "functions")) == once(WEB)


@pytest.mark.parametrize("then", ["pack", "mix", "batch"])
def test_a_filter_of_a_dataset_in_lanes_goes_after_repeat(then):
    def plan(place=None):
        def at(own, rows):
            return rows.filter(lambda row: row["id"] < 1000) if own == place else rows

        rows = at("late", at("early", indexed(WEB).shuffle(0)).repeat(2))
        if then == "pack":
            return in_lanes(packed(rows))
        rows = mixed({"web": rows, "books": indexed(BOOKS)}) if then == "mix" else rows
        return rows.map(tokenise).padded_batch(4, 24, remainder="pad", lanes=2)

    before, state = checkpoint(plan(), 5)
    refusal("Put it after repeat, just before pack, mix or batch", plan("early"), state)
    expected = dict.fromkeys(WEB, 2) | once(BOOKS if then == "mix" else ())
    assert documents(before + rest(plan("late"), state, "functions")) == expected


class TestAPartThatReturns:
    @pytest.fixture
    def run(self, web, books):
        def plan(**more):
            parts = {"books": streamed(books)} | more
            return in_lanes(mixed({name: packed(rows) for name, rows in parts.items()}))

        first, state = checkpoint(plan(web=streamed(web)), 3)
        second, state = checkpoint(plan(), 2, state, "sources")
        return plan, first + second, state

    def test_with_a_further_function(self, run, web):
        plan, before, state = run
        back = plan(web=streamed(web).filter(lambda row: row["id"] != 119))
        refusal('Add "functions" to allow', back, state, "sources")
        after = rest(back, state, {"sources", "functions"})
        assert documents(before + after) == once(WEB[:-1], BOOKS)

    def test_without_a_shard(self, run, web):
        plan, before, state = run
        back = plan(web=streamed(web, exclude="00003.*"))
        refusal('Add "shards" to allow', back, state, "sources")
        after = rest(back, state, {"sources", "shards"})
        assert documents(before + after) == once(WEB[:90], BOOKS)

    def test_as_it_was_or_under_a_new_name(self, run, web):
        plan, before, state = run
        other = streamed(web).shuffle(1)
        refusal("Build it as it was, or give it a new name", plan(web=other), state)
        same = rest(plan(web=streamed(web)), state, "sources")
        assert documents(before + same) == once(WEB, BOOKS)
        assert _starts(rest(plan(anew=other), state, "sources"), WEB) == list(WEB)


def _starts(batches, ids):
    """Returns those of some documents whose first tokens have come, as often as they have."""
    tokens = np.concatenate([np.ravel(batch["tokens"]) for batch in batches])
    found = tokens[tokens % corpora.PER_DOCUMENT == 1] // corpora.PER_DOCUMENT
    return sorted(n for n in found.tolist() if n in ids)


@pytest.mark.parametrize("given", [set(), {"shards"}], ids=["plainly", "allowing shards"])
def test_a_changed_part_starts_afresh_under_a_new_name(web, books, given):
    def plan(name, seed):
        parts = {name: packed(streamed(web).shuffle(seed)), "books": packed(streamed(books))}
        return in_lanes(mixed(parts))

    before, state = checkpoint(plan("web", 0), 3)
    after = rest(plan("anew", 1), state, refusal("Under a new name", plan("web", 1), state, given))
    assert _starts(after, WEB) == list(WEB) and _starts(before + after, BOOKS) == list(BOOKS)


@pytest.mark.parametrize("is_foreseen", [True, False])
def test_a_part_under_a_later_window_is_dropped_after_weight_0(
    web, books, is_foreseen, monkeypatch
):
    def plan(weight):
        parts = {"books": streamed(books)} | ({} if weight is None else {"web": streamed(web)})
        return in_lanes(packed(mixed(parts, **{} if weight is None else {"web": weight})))

    first, state = checkpoint(plan(1), 2)
    with monkeypatch.context() as unchecked:
        if not is_foreseen:  # then the window fails when it reads the part
            unchecked.setattr(Mix, "check_change", lambda *_: None)
        words = refusal('Give it weight 0 with allow={"weights"}', plan(None), state)
    second, state = checkpoint(plan(0), 3, state, words)
    found = documents(first + second + rest(plan(None), state, "sources"))
    assert set(found.values()) == {1} and set(BOOKS) < set(found)


def _narrowed(row):
    return row | {"tokens": row["tokens"].astype("u2")}


def _narrowed_rows(rows):
    return rows.map(_narrowed, version="new")


@pytest.mark.parametrize(
    "shape",
    [
        lambda rows, later: in_lanes(later(rows.pack(32, split=True, window=20))),
        lambda rows, later: later(rows.bucket([12, 24], 4, window=40, remainder="pad", lanes=2)),
    ],
    ids=["pack", "bucket"],
)
def test_a_dtype_changes_in_a_map_after_the_open_window(web, shape):
    rows = streamed(web).map(tokenise).filter(bool)
    before, state = checkpoint(shape(rows, lambda same: same), 3)
    refusal("Keep the fields and their dtypes", shape(_narrowed_rows(rows), lambda x: x), state)
    with resumed(shape(rows, _narrowed_rows), state, allow="functions") as batches:
        after = list(batches)
    assert documents(before + listed(after)) == once(WEB)
    assert {batch["tokens"].dtype.name for batch in after} == {"uint16"}


def test_data_that_was_mended_on_purpose(tmp_path):
    def plan(first):
        lines = "".join(json.dumps({"id": n, "word": first}) + "\n" for n in WEB)
        (path := tmp_path / first / "a.jsonl").parent.mkdir(exist_ok=True)
        path.write_text(lines)
        return in_lanes(packed(streamed(path)))

    before, state = checkpoint(plan("teh"), 3)
    refusal('set state["digests"]["data"] = None', plan("the"), state)
    state["digests"]["data"] = None
    assert documents(before + rest(plan("the"), state)) == once(WEB)


def test_state_of_an_earlier_release_is_saved_again_and_then_changed():
    rows = indexed(WEB).shuffle(0)
    before, state = checkpoint(rows.batch(4), 3)
    del state["recipe"]
    refusal("save again, and make the change", rows.batch(8), state := state | {"version": 1})
    state = checkpoint(rows.batch(4), 0, state)[1]
    assert corpora.ids(before + rest(rows.batch(8), state, "batch_size")) == corpora.ids(rows)


def test_what_was_taken_away_is_put_back(web, tmp_path):
    files = sorted((tmp_path / "web").iterdir())

    def plan(paths=files, on_error="skip", keep=bool, **options):
        rows = streamed(paths, **options).map(dict, on_error=on_error)
        return in_lanes(packed(rows.filter(keep) if keep else rows))

    before, state = checkpoint(plan(), 2)
    refusal("Put it back", plan(keep=None), state)
    refusal("with exclude= for any to be left out", plan(files[:3]), state)
    assert documents(before + rest(plan(), state)) == once(WEB)
    assert documents(before + rest(plan(exclude=files[3]), state, "shards")) == once(WEB[:90])


def test_a_map_that_skipped_goes_on_skipping():
    def plan(on_error):
        return in_lanes(packed(indexed(WEB).map(dict, on_error=on_error)))

    before, state = checkpoint(plan("skip"), 2)
    refusal('Keep on_error="skip"', plan("raise"), state)
    assert documents(before + rest(plan("skip"), state)) == once(WEB)


def test_new_shards_are_listed_after_the_old(web, tmp_path):
    files = sorted((tmp_path / "web").iterdir())

    def plan(numbers):
        return in_lanes(packed(streamed([files[n] for n in numbers]).repeat(2)))

    before, state = checkpoint(plan([1, 2, 3]), 2)
    refusal("list new ones after them", plan([1, 0, 3, 2]), state)
    found = documents(before + rest(plan([1, 2, 3, 0]), state, "shards"))
    assert found == dict.fromkeys(WEB, 2) | once(WEB[:30])


def test_added_shards_are_touched_in_a_copy(web, tmp_path):
    files = sorted((tmp_path / "web").iterdir())

    def plan(numbers=range(4)):
        return in_lanes(packed(streamed([files[n] for n in numbers]).repeat(2)))

    def stamp(numbers):
        for time, number in enumerate(numbers, 1):
            os.utime(files[number], (time, time))

    stamp([0, 2, 3, 1])
    before, state = checkpoint(plan([0, 2, 3]), 2)
    more, state = checkpoint(plan(), 1, state, "shards")
    stamp(range(4))  # as a copy does
    refusal("Touch the added files", plan(), state)
    files[1].touch()
    assert documents(before + more + rest(plan(), state)) == dict.fromkeys(WEB, 2) | once(
        WEB[30:60]
    )


def test_the_sizes_of_buckets_in_lanes_stay(web):
    def plan(size):
        return (
            streamed(web).map(tokenise).bucket([12, 24], size, window=24, remainder="pad", lanes=2)
        )

    before, state = checkpoint(plan(4), 2)
    refusal("With lanes=, bucket's batch sizes, widths and window cannot change", plan(8), state)
    assert documents(before + rest(plan(4), state)) == once(WEB)


def test_the_lanes_stay_while_the_hosts_change(web):
    rows = packed(streamed(web))
    before, state = checkpoint(plan := rows.batch(8, "pad", lanes=4), 2)
    refusal("Keep the number of lanes", in_lanes(rows, 8), state)
    for index in range(2):
        with plan.iterate(share=(index, 2)) as share:
            share.set_state(state)
            before += listed(share)
    assert documents(before) == once(WEB)


class TestTheBatchSizesOfBucket:
    @staticmethod
    def plan(web, size):
        return streamed(web).map(tokenise).bucket([12, 24], size, window=24, remainder="pad")

    def test_change_where_a_window_ends(self, web):
        before, state = checkpoint(self.plan(web, 4), 2)
        refusal("Change them at a step where a window ends", self.plan(web, 8), state)
        more, state = checkpoint(self.plan(web, 4), 4, state)
        assert documents(before + more + rest(self.plan(web, 8), state, "batch_size")) == once(WEB)

    def test_give_way_to_padded_batch(self, web):
        before, state = checkpoint(self.plan(web, 4), 2)
        with pytest.raises(jf.StateError, match="padded_batch with widths= from the run's start"):
            rest(self.plan(web, 8), state, "batch_size")

        def padded(size):
            return streamed(web).map(tokenise).padded_batch(size, widths=[12, 24], remainder="pad")

        before, state = checkpoint(padded(4), 2)
        assert documents(before + rest(padded(8), state, "batch_size")) == once(WEB)


def test_a_shuffle_before_pack_lets_its_length_change(web):
    def plan(length, is_early):
        rows = streamed(web).shuffle(0, window=8) if is_early else streamed(web)
        return in_lanes(packed(rows, length) if is_early else packed(rows, length).shuffle(0))

    refusal("before pack, from the run's start", plan(64, False), checkpoint(plan(32, False), 2)[1])
    before, state = checkpoint(plan(32, True), 2)
    assert documents(before + rest(plan(64, True), state, "row_length")) == once(WEB)


@pytest.mark.parametrize("stage", ["shuffle", "take"])
def test_a_stage_that_pins_a_mix_is_moved(stage):
    def plan(weight, is_moved):
        parts = {"web": indexed(WEB), "books": indexed(BOOKS)}
        if stage == "shuffle" and is_moved:
            parts = {name: rows.shuffle(0) for name, rows in parts.items()}
        rows = mixed(parts, web=weight)
        if is_moved:
            return in_lanes(rows).take(999) if stage == "take" else in_lanes(rows)
        return in_lanes(rows.shuffle(0) if stage == "shuffle" else rows[::-1])

    words = "move that stage into the parts, or call take on the batches"
    refusal(words, plan(3, False), checkpoint(plan(1, False), 3)[1])
    before, state = checkpoint(plan(1, True), 3)
    assert sorted(corpora.ids(before + rest(plan(3, True), state, "weights"))) == [*WEB, *BOOKS]


def test_a_count_that_lies_ahead_can_change(web):
    def plan(epochs):
        return in_lanes(packed(streamed(web).repeat(epochs)))

    before, state = checkpoint(plan(4), 15)
    refusal("Change only counts that lie ahead", plan(1), state)
    assert documents(before + rest(plan(2), state, "duration")) == dict.fromkeys(WEB, 2)


@pytest.mark.parametrize(
    ("words", "damage"),
    [
        ("parse it first", json.dumps),
        ("Store all that get_state() returns", lambda state: {"step": state["step"]}),
        ("Use another checkpoint", lambda state: state | {"step": state["step"] + 1}),
        ("Use another checkpoint", lambda state: state | {"step": -1}),
        ("Use another checkpoint", lambda state: state | {"digests": _OTHER, "recipe": "["}),
        ("Upgrade jaxfeed", lambda state: state | {"version": 99}),
    ],
)
def test_an_iterator_that_refused_a_damaged_state_takes_a_sound_one(web, words, damage):
    before, state = checkpoint(plan := in_lanes(packed(streamed(web))), 3)
    with iter(plan) as batches:
        refused(words, lambda: batches.set_state(damage(state)))
        batches.set_state(json.loads(json.dumps(state)))
        assert documents(before + listed(batches)) == once(WEB)


_OTHER = iter(jf.arange(1)).get_state()["digests"]


def test_a_step_past_the_end_gives_way_to_another_checkpoint():
    before, state = checkpoint(plan := indexed(WEB).batch(4), 3)
    refusal("Use another checkpoint", plan, state | {"step": 99})
    assert corpora.ids(before + rest(plan, state)) == list(WEB)


def test_a_live_input_that_failed_starts_anew():
    faults = [OSError()]

    def rows():
        yield 0
        if faults:
            raise faults.pop()
        yield 1

    with iter(plan := jf.from_generator(rows, jf.Spec((), "i8"))) as failed:
        until_error(failed)
        refused("Make a new iterator", lambda: next(failed))
    assert listed(plan) == [0, 1]


def test_a_closed_iterator_hands_its_state_to_a_new_one(web):
    with iter(plan := in_lanes(packed(streamed(web)))) as batches:
        before = take(batches, 3)
    refused("Make a new one, and give it get_state()", lambda: next(batches))
    assert documents(before + rest(plan, batches.get_state())) == once(WEB)


def test_a_live_input_gets_state_and_sources_from_a_cache(tmp_path):
    live = jf.from_generator(lambda: ({"id": n} for n in WEB))
    refused("cache() it", iter(live.batch(4)).get_state)
    refused("cache(path) it first", lambda: live.batch(4).source_rows(0))
    refused("cache(path) it first", lambda: jf.Worker(live))
    before, state = checkpoint(plan := live.cache(tmp_path).batch(4), 3)
    assert [row.record for row in plan.source_rows(1)] == [4, 5, 6, 7]
    with jf.Worker(plan) as worker:
        assert corpora.ids(before + rest(jf.connect(worker.address), state)) == list(WEB)


def test_the_states_of_all_shares_at_one_step_merge(web):
    plan = in_lanes(packed(streamed(web)))
    with plan.iterate(share=(0, 2)) as one, plan.iterate(share=(1, 2)) as other:
        before = take(one, 3) + take(other, 2)
        refusal("Pass the states of all shares to jf.merge_states", plan, one.get_state())
        refused("Pass a list of states", lambda: jf.merge_states(one.get_state()))
        for states in ([one], [one, other], [one, iter(plan.take(9))]):
            with pytest.raises(jf.StateError, match="Take the state of every share of one plan"):
                jf.merge_states(each.get_state() for each in states)
        before += take(other, 1)
        state = jf.merge_states([one.get_state(), other.get_state()])
    assert documents(before + rest(plan, state)) == once(WEB)


def test_the_rows_of_a_step_are_named_by_its_plan_and_an_earlier_state(web, tmp_path):
    plan = in_lanes(streamed(web))
    early, late = checkpoint(plan, 1)[1], checkpoint(plan, 5)[1]
    refused("Pass an earlier state", lambda: plan.source_rows(3, late))
    refused("use the plan that saved the state", lambda: plan.take(9).source_rows(3, early))
    with jf.Worker(plan) as worker:
        refused("Ask the plan that they serve", lambda: jf.connect(worker.address).source_rows(3))
    assert [row.read()["id"] for row in plan.source_rows(3, early)] == listed(plan)[3]["id"]


@pytest.mark.parametrize("kind", ["streamed", "indexed"])
def test_parts_on_workers_of_their_own_can_be_reweighted(web, books, kind):
    parts = {"web": web, "books": books}
    parts = {name: jf.read_jsonl(each, stream=kind == "streamed") for name, each in parts.items()}

    def plan(parts, weight):
        return packed(mixed(parts, web=weight)).batch(4, "pad")

    with contextlib.ExitStack() as stack:

        def served(plan):
            return jf.connect(stack.enter_context(jf.Worker(plan)).address)

        before, state = checkpoint(served(plan(parts, 1)), 3)
        refusal("Serve each part from its own workers", served(plan(parts, 3)), state)
        after = rest(
            plan({name: served(rows) for name, rows in parts.items()}, 3), state, "weights"
        )
    assert documents(before + after) == once(WEB, BOOKS)
