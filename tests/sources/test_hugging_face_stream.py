"""`from_source` of a Hugging Face `IterableDataset`, made from local data only."""

import json
import socket

import numpy as np
import pytest

import jaxfeed as jf
from tests.support import listed, resumed, take

CHATS = [
    [{"role": "user", "content": "2 + 2?"}, {"role": "assistant", "content": "4"}],
    [{"role": "assistant", "tool_calls": [{"name": "add", "arguments": {"b": 2, "a": None}}]}],
]


@pytest.fixture(autouse=True)
def datasets(monkeypatch, tmp_path):
    def refuse(*arguments):
        raise AssertionError(f"A test tried to reach {arguments}.")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return datasets


@pytest.fixture
def source(datasets):
    rows = {"n": list(range(600)), "ids": [[n] * (n % 3) for n in range(600)]}
    return datasets.Dataset.from_dict(rows).to_iterable_dataset(num_shards=4)


def numbers(rows):
    return [int(row["n"]) for row in rows]


def at_epoch(source, epoch):
    source.set_epoch(epoch)
    return source


STEPS = {
    "plain": (lambda s: s, True),
    "mapped": (lambda s: s.map(lambda r: {"n": r["n"] * 2}).filter(lambda r: r["n"] % 3), True),
    "batched": (lambda s: s.map(lambda b: {"n": np.add(b["n"], 1)}, batched=True), False),
    "numpy": (lambda s: s.select_columns("n").with_format("numpy"), True),
    "shuffled": (lambda s: s.shuffle(seed=0, buffer_size=50), False),
    "second epoch": (lambda s: at_epoch(s, 1), False),
    "cut": (lambda s: s.skip(100).take(450), False),
    "numbered": (lambda s: s.map(lambda r, i: {"n": i}, with_indices=True), False),
}


def test_a_step_that_joins_rows_starts_afresh_in_each_shard_only_if_asked(source):
    sums = source.map(lambda b: {"n": [sum(b["n"])]}, batched=True, remove_columns=["ids"])
    assert numbers(jf.from_source(sums)) == numbers(sums) == [sum(range(600))]
    assert len(numbers(jf.from_source(sums, by_shard=True))) == 4


@pytest.mark.parametrize("name", STEPS)
def test_rows_resume_and_lanes_match_the_dataset(source, name, caplog):
    steps, is_split = STEPS[name]
    expected, rows = numbers(steps(source)), jf.from_source(steps(source))
    assert isinstance(rows, jf.Stream)
    assert ("as one shard, not 4" in caplog.text) != is_split
    assert numbers(rows.repeat(2)) == expected * 2

    with iter(rows.shuffle(0, window=32).padded_batch(16)) as batches:
        take(batches, 20)
        again = jf.from_source(steps(source)).shuffle(0, window=32).padded_batch(16)
        assert listed(resumed(again, batches.get_state())) == listed(batches)

    lanes = rows.map(lambda row: {"n": row["n"]}).batch(8, lanes=2, remainder="pad")
    assert sorted(n for b in lanes for n in b["n"][b["valid"]]) == sorted(expected)


def test_two_passes_at_once_do_not_disturb_each_other(source):
    source = source.shuffle(seed=0, buffer_size=10)
    rows = jf.from_source(source).padded_batch(1)
    pairs = zip(rows.iterate(jf.Threads(0)), rows.iterate(jf.Threads(0)), source, strict=True)
    assert all(one["n"] == two["n"] == own["n"] for one, two, own in pairs)


def test_state_of_other_data_is_refused(source):
    state = iter(jf.from_source(source.shuffle(seed=0))).get_state()
    with pytest.raises(jf.StateError, match="sample"):
        resumed(jf.from_source(source.shuffle(seed=1)), state)


def test_files_are_its_shards(datasets, tmp_path):
    for shard in range(3):
        lines = (json.dumps({"n": 10 * shard + n}) + "\n" for n in range(10))
        (tmp_path / f"{shard}.jsonl").write_text("".join(lines))
    files = str(tmp_path / "*.jsonl")
    source = datasets.load_dataset("json", data_files=files, split="train", streaming=True)
    found = numbers(jf.from_source(source).shuffle(0, window=1))
    assert sorted(found) == list(range(30))
    assert sorted(found[:3]) == [0, 10, 20]


def chats(shards):
    yield from ({"messages": chat, "n": shard} for shard in shards for chat in CHATS)


@pytest.mark.parametrize(
    "executor", [jf.Threads(), pytest.param(jf.Processes(1), marks=pytest.mark.slow)]
)
def test_messages_reach_a_map_as_they_were_written(datasets, executor):
    source = datasets.IterableDataset.from_generator(chats, gen_kwargs={"shards": [0, 1]})
    texts = jf.from_source(source).shuffle(0).map(lambda row: json.dumps(row["messages"]))
    assert sorted(next(texts.batch(9).iterate(executor))) == sorted(map(json.dumps, CHATS * 2))


def test_an_error_names_the_row_and_the_shard(source):
    rows = jf.from_source(source.map(lambda row: {"m": 1 // (row["n"] - 152)}))
    with pytest.raises(ZeroDivisionError, match=r"from_source\(IterableDataset\), on row 2 of"):
        list(rows)
