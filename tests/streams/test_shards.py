"""`stream=True` and `from_shards`: order, shuffling, resuming and bad shards."""

import gzip
import json
import pathlib
import re

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

import jaxfeed as jf
from jaxfeed.readers import framing
from tests.streams import corpora
from tests.streams.corpora import ids
from tests.support import described, listed, resumed, run_python, take, until_error


def streamed(pattern, **options):
    return jf.read_jsonl(pattern, stream=True, **options)


def test_a_run_that_is_killed_within_a_shard_resumes_exactly(tmp_path):
    pattern = corpora.write(tmp_path, [700, 0, 1300, 500, 900, 600])
    plan = "jf.read_jsonl(sys.argv[1], stream=True).shuffle(1, window=300).repeat(2).batch(50)"
    killed = run_python(
        pattern,
        code=f"""
        import json, os, sys, jaxfeed as jf
        batches = iter({plan})
        for _ in range(23):
            next(batches)
        print(json.dumps(batches.get_state()), flush=True)
        os.kill(os.getpid(), 9)
        """,
    )
    batches = streamed(pattern).shuffle(1, window=300).repeat(2).batch(50)
    whole = listed(batches)
    assert killed.returncode == -9 and len(killed.stdout) < 1000
    assert listed(resumed(batches, json.loads(killed.stdout))) == whole[23:]
    first, second = ids(whole[:80]), ids(whole[80:])
    assert sorted(first) == sorted(second) == list(range(4000)) and first != second


def test_a_batch_mixes_shards_that_are_sorted_by_topic(tmp_path):
    rows = streamed(corpora.write(tmp_path, [5000] * 24))
    for shards, fewest in ((None, 7), (16, 13)):
        batches = take(rows.shuffle(0, shards=shards).batch(64), 200)
        assert min(len({i // 5000 for i in batch["id"]}) for batch in batches) >= fewest


def test_shards_are_permuted_anew_in_each_epoch():
    rows = jf.from_shards(range(50), lambda n: [n]).shuffle(0, window=1, shards=1).repeat(3)
    epochs = np.reshape(listed(rows), (3, 50)).tolist()
    assert len(set(map(tuple, epochs))) == 3 and all(sorted(e) == list(range(50)) for e in epochs)
    with pytest.raises(jf.SpecError, match="shards=2 needs a reader with stream=True"):
        rows.shuffle(0, shards=2)


@hypothesis.given(
    st.lists(st.integers(0, 40), min_size=1, max_size=7).filter(any),
    st.integers(1, 9),
    st.integers(1, 30),
    st.integers(0, 60),
)
def test_any_shuffle_of_shards_has_each_row_once_and_resumes(sizes, shards, window, step):
    rows = jf.from_shards(range(len(sizes)), lambda n: range(n * 100, n * 100 + sizes[n]))
    plan = rows.shuffle(3, window=window, shards=shards).repeat(2)
    with iter(plan) as iterator:
        before = take(iterator, min(step, 2 * sum(sizes)))
        state, after = iterator.get_state(), listed(iterator)
    assert sorted((before + after)[: sum(sizes)]) == listed(rows)
    assert listed(resumed(plan, state)) == after


def test_restoring_runs_no_function_on_the_rows_passed_over(tmp_path):
    seen = []
    rows = streamed(corpora.write(tmp_path, [20_000]))
    plan = rows.map(lambda row: seen.append(row["id"]) or row, spec=rows.spec).batch(100)
    with plan.iterate(jf.Threads(0)) as batches:
        batches.skip(150)
        assert not seen and next(resumed(plan, batches.get_state()))["id"][0] == 15_000
    assert min(seen) >= 15_000 - 256


@pytest.mark.parametrize("executor", [jf.Threads(0), jf.Threads(3), jf.Processes(2)])
def test_every_executor_gives_the_same(tmp_path, executor):
    rows = streamed(corpora.write(tmp_path, [300, 500, 200])).shuffle(0, window=200)
    plan = rows.repeat().map(corpora.tokenise).pack(64, split=True, window=100).batch(4).take(60)
    assert listed(plan.iterate(executor)) == listed(plan)


def replace(path):
    path.write_bytes(corpora.shard_bytes(range(300, 600), more=1))


FAULTS = {
    "cut short|bytes, but had": lambda path: path.write_bytes(path.read_bytes()[:-40]),
    "bytes, but had": replace,
    "has been removed": pathlib.Path.unlink,
}


@pytest.mark.parametrize("words", FAULTS)
def test_a_shard_that_changes_is_named_after_the_good_batches(tmp_path, words):
    plan = streamed(corpora.write(tmp_path, [300] * 3)).batch(100)
    FAULTS[words](tmp_path / "00001.jsonl.zst")
    found, error = until_error(iter(plan))
    assert ids(found) == list(range(300)) and isinstance(error, jf.DataError)
    assert "00001.jsonl.zst" in str(error) and re.search(words, str(error))


@pytest.mark.parametrize("pack", [gzip.compress, corpora.zstd.compress])
@pytest.mark.parametrize("spoil", [lambda d: d[:-9], lambda d: d[:20] + bytes(9) + d[29:]])
def test_damage_is_never_taken_for_the_end(tmp_path, pack, spoil):
    paths = [tmp_path / name for name in "abc"]
    for path in paths:
        data = pack(b"".join(b'{"id": %d}\n' % n for n in range(500)))
        path.write_bytes(spoil(data) if path.name == "b" else data)
    found, error = until_error(iter(streamed(paths)))
    assert len(found) >= 500 and str(paths[1]) in str(error)
    with iter(streamed(paths, on_error="skip")) as rows:
        assert ids(rows)[-500:] == list(range(500)) and rows.stats()["bad_records"] >= 1


def test_skipped_records_are_counted_once_across_a_restore(tmp_path, monkeypatch):
    monkeypatch.setattr(framing, "SCAN_BYTES", 300)
    (tmp_path / "a").write_text(
        "".join(f'{{"id": {n}}}\n' if n % 10 else "{\n" for n in range(1, 1000))
    )
    rows = streamed(tmp_path / "a", on_error="skip")
    with iter(rows) as first:
        found = take(first, 333)
        with resumed(rows, first.get_state()) as second:
            assert ids(found + listed(second)) == [n for n in range(1000) if n % 10]
    assert first.stats()["bad_records"] + second.stats()["bad_records"] == 99


def test_a_failing_function_names_the_file_and_the_record(tmp_path):
    rows = streamed(corpora.write(tmp_path, [300] * 3)).shuffle(0)
    _, error = until_error(iter(rows.map(lambda row: 1 // (int(row["id"]) - 412))))
    assert re.search(r"record 112 of '.*00001.jsonl.zst'", described(error))


def test_the_rows_of_a_step_are_named(tmp_path):
    batches = streamed(corpora.write(tmp_path, [300] * 3)).shuffle(0).batch(4, "drop", lanes=2)
    named = batches.source_rows(7)
    assert named == [
        f"record {i % 300} of '{tmp_path}/{i // 300:05d}.jsonl.zst'"
        for i in listed(batches)[7]["id"]
    ]


def test_state_from_other_shards_is_refused(tmp_path):
    state = iter(streamed(corpora.write(tmp_path / "a", [5, 5]))).get_state()
    resumed(streamed(corpora.write(tmp_path / "moved", [5, 5])), state)
    with pytest.raises(jf.StateError, match="names or sizes of the files"):
        resumed(streamed(corpora.write(tmp_path / "b", [5, 5, 5])), state)
    with pytest.raises(jf.StateError, match="names or sizes of the files"):
        resumed(
            jf.from_shards(["a", "c"], list), iter(jf.from_shards(["a", "b"], list)).get_state()
        )


def test_from_shards_delivers_the_rows_before_an_error():
    def rows(shard):
        yield from range(3)
        raise OSError(f"{shard} is gone")

    found, error = until_error(iter(jf.from_shards(["a"], rows, jf.Spec((), "i8"))))
    assert found == [0, 1, 2] and "row 3 of the shard 'a'" in described(error)


@pytest.mark.parametrize(
    ("shards", "fn", "words"),
    [
        ("abc", lambda shard: [1], "list of strings or numbers"),
        ([], list, "no shards"),
        ([pathlib.Path("a")], list, r"str\(path\)"),
        (["a"], str, "Return a list of rows"),
    ],
)
def test_from_shards_refuses(shards, fn, words):
    with pytest.raises((TypeError, jf.SpecError), match=words):
        list(jf.from_shards(shards, fn))


CSV = 'id,name\n1,Zoë\n2,"a\nb"\n3,c\n'
JSON_LINES = '{"id": 1, "name": "Zoë"}\n{"id": 2, "name": "a\\nb"}\n{"id": 3, "name": "c"}\n'
UNTIDY = {
    "a byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "blank lines at the end": lambda text: (text + "\n\n").encode(),
    "no last line end": lambda text: text.rstrip().encode(),
    "Windows line ends": lambda text: re.sub(r'(?<!"a)\n', "\r\n", text).encode(),
}


@pytest.mark.parametrize("how", UNTIDY)
@pytest.mark.parametrize(("read", "text"), [(jf.read_csv, CSV), (jf.read_jsonl, JSON_LINES)])
def test_untidy_shards_read_and_resume_like_tidy_ones(tmp_path, read, text, how):
    (tmp_path / "a").write_bytes(UNTIDY[how](text))
    (tmp_path / "b").write_bytes(gzip.compress(UNTIDY[how](text)))
    plan = read([tmp_path / "a", tmp_path / "b"], stream=True)
    expected = [{"id": n, "name": name} for n, name in enumerate(["Zoë", "a\nb", "c"], 1)] * 2
    for step in (2, 3, 4):
        with iter(plan) as rows:
            assert take(rows, step) + listed(resumed(plan, rows.get_state())) == expected
