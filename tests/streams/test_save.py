"""`save` and `load` on a disk. `storage/test_streaming.py` has buckets."""

import errno
import shutil

import numpy as np
import pytest

import jaxfeed as jf
from jaxfeed.api.plan import node_of
from jaxfeed.saving import save_writer
from jaxfeed.storage import writing
from tests.streams import corpora
from tests.support import described, listed, resumed, run_python

KINDS = {
    "dataset": "jf.zip({'id': jf.arange(1000)}).shuffle(0).map(fn, version=1)",
    "shards": "jf.read_jsonl(pattern, stream=True).map(fn, version=1)",
    "stream": "jf.read_jsonl(pattern, stream=True).shuffle(0, window=50).map(fn, version=1)",
}


def built(kind, pattern, fn=corpora.tokenise):
    return eval(KINDS[kind], {"jf": jf, "pattern": pattern, "fn": fn})


@pytest.fixture
def pattern(tmp_path):
    return corpora.write(tmp_path / "raw", [100, 0, 250, 150, 300, 200])


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("kind", KINDS)
def test_a_killed_save_goes_on_from_its_finished_shards(kind, pattern, tmp_path):
    killed = run_python(
        pattern,
        tmp_path / "out",
        code=f"""
        import itertools, os, sys, jaxfeed as jf
        from jaxfeed.saving import save_writer
        from tests.streams import corpora
        save_writer.SHARD_BYTES, pattern, calls = 2000, sys.argv[1], itertools.count()
        fn = lambda row: os.kill(os.getpid(), 9) if next(calls) == 800 else corpora.tokenise(row)
        {KINDS[kind]}.save(sys.argv[2], executor=jf.Threads(0))
        """,
    )
    assert killed.returncode == -9, killed.stderr
    with pytest.raises(jf.DataError, match="is unfinished: it lacks shard-"):
        jf.load(tmp_path / "out")
    seen = []
    built(kind, pattern, lambda row: seen.append(1) or corpora.tokenise(row)).save(tmp_path / "out")
    assert len(seen) < 600 and listed(jf.load(tmp_path / "out")) == listed(built(kind, pattern))


@pytest.mark.parametrize("kind", ["dataset", "shards"])
def test_parts_and_executors_write_the_same_files(kind, pattern, tmp_path):
    rows = built(kind, pattern)
    rows.save(tmp_path / "whole", executor=jf.Processes(2))
    for part in (3, 1, 0, 2):
        if part != 3:
            with pytest.raises(jf.DataError, match="unfinished"):
                jf.load(tmp_path / "parts")
        rows.save(tmp_path / "parts", part=(part, 4), executor=jf.Threads(part))
    assert files(tmp_path / "parts") == files(tmp_path / "whole")
    assert listed(jf.load(tmp_path / "parts")) == listed(rows)


def test_every_kind_of_leaf_comes_back(tmp_path, monkeypatch):
    monkeypatch.setattr(save_writer, "SHARD_BYTES", 1)

    def row(i):
        return {
            "half": np.full(i % 3, i, "bfloat16"),
            "image": np.full((i % 4, 1 + i % 5, 3), i, "u1"),
            "long": np.arange(i * 300 % 20_011),
            "pair": (str(i) + "é\udcff", bytes(i % 2)),
            "words": ["w" * n for n in range(1 + i % 4)],
            "when": np.datetime64(int(i), "s"),
        }

    rows = jf.arange(600).map(row)
    rows.save(tmp_path)
    loaded = jf.load(tmp_path)
    assert loaded.spec == rows.spec and listed(loaded.shuffle(0)) == listed(rows.shuffle(0))
    assert all(node_of(loaded).knows_lengths(n) for n in range(7))


def test_numpy_alone_reads_it(pattern, tmp_path):
    built("shards", pattern).save(tmp_path / "out")
    with np.load(tmp_path / "out/shard-000002-000000.npz") as shard:
        rows = np.split(shard["0.values"], shard["0.offsets"][1:-1])
    assert listed(rows) == [corpora.tokens_of(i).tolist() for i in range(100, 350)]


def test_another_plan_is_refused_unless_it_overwrites(pattern, tmp_path):
    (out := tmp_path / "out").mkdir()
    (out / "notes.txt").write_text("mine")
    jf.arange(500).map(lambda i: i + 1).save(out)
    with pytest.raises(jf.SpecError, match="another plan, which differs in the code"):
        jf.arange(500).map(lambda i: i + 2).save(out)
    jf.arange(3).save(out, overwrite=True)
    assert listed(jf.load(out)) == [0, 1, 2] and len(files(out)) == 5 and "notes.txt" in files(out)


def test_with_a_version_a_copy_of_the_data_is_the_same_plan(pattern, tmp_path):
    built("shards", pattern).save(tmp_path / "out", part=(0, 2), version=1)
    shutil.copytree(tmp_path / "raw", tmp_path / "copy", copy_function=shutil.copy)
    built("shards", pattern.replace("raw", "copy")).save(tmp_path / "out", part=(1, 2), version=1)
    state = iter(jf.load(tmp_path / "out")).get_state()
    assert (
        len(list(resumed(jf.load(shutil.move(tmp_path / "out", tmp_path / "new")), state))) == 1000
    )


def test_what_was_left_out_is_still_counted(pattern, tmp_path):
    jf.read_jsonl(pattern, stream=True).filter(lambda row: row["id"] % 4).save(tmp_path / "out")
    assert iter(jf.load(tmp_path / "out")).stats()["filtered_rows"] == 250


def test_live_and_empty_plans(tmp_path):
    jf.from_generator(lambda: range(700)).save(tmp_path / "live")
    jf.arange(0).save(tmp_path / "empty")
    assert listed(jf.load(tmp_path / "live")) == list(range(700)) and not jf.load(
        tmp_path / "empty"
    )


def test_a_full_disk_leaves_nothing_that_loads(tmp_path, monkeypatch):
    def flush(path):
        if "000003" in path.name:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(writing, "_flush", flush)
    with pytest.raises(OSError) as raised:
        jf.arange(1000).save(tmp_path)
    assert "The disk is full" in described(raised.value) and not list(tmp_path.glob(".*"))
    with pytest.raises(jf.DataError, match="unfinished"):
        jf.load(tmp_path)


@pytest.mark.parametrize("name", ["shard-000001-000000.npz", "shards.json", "saved.json"])
def test_damage_is_noticed(name, tmp_path):
    jf.arange(200).map(lambda i: np.full(5000, i)).save(tmp_path)
    data = bytearray((tmp_path / name).read_bytes())
    data[len(data) // 2] ^= 1
    (tmp_path / name).write_bytes(data)
    with pytest.raises(jf.DataError, match=f"{name}' is damaged"):
        list(jf.load(tmp_path))


def test_a_lost_shard_is_named_and_made_again(tmp_path):
    jf.arange(200).save(tmp_path)
    (tmp_path / "shard-000001-000000.npz").unlink()
    with pytest.raises(jf.DataError, match="lacks shard-000001-000000"):
        jf.load(tmp_path)
    jf.arange(200).save(tmp_path)
    assert listed(jf.load(tmp_path)) == list(range(200))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda path: jf.arange(3).repeat().save(path), "needs a plan that ends"),
        (lambda path: jf.arange(3).save(path, part=(2, 2)), "count from 0"),
        (lambda path: jf.arange(3).save(path, part=1), r"\(index, count\)"),
        (lambda path: jf.arange(3).save(path, part=(0, 2), overwrite=True), "excludes"),
        (lambda path: jf.arange(3).filter(bool).save(path, part=(0, 2)), "part= needs a Dataset"),
        (jf.load, "nothing has been saved there"),
    ],
)
def test_refusals(call, words, tmp_path):
    with pytest.raises(jf.Error, match=words):
        call(tmp_path)
    assert not files(tmp_path)
