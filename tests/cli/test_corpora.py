"""`jaxfeed save`, `jaxfeed cache`, and `jaxfeed inspect` from a saved state."""

import gzip
import json
import os
import re
import subprocess
import sys

import kubernetes_validate
import numpy as np
import orbax.checkpoint as ocp
import pyarrow as pa
import pytest
import yaml
from PIL import Image
from pyarrow import parquet

import jaxfeed as jf
from jaxfeed.api.plan import node_of
from jaxfeed.cli import data_files, sources
from jaxfeed.orbax import Save
from tests.cli import sharded
from tests.streams import corpora
from tests.support import ROOT, listed, resumed, run_python, run_with_ray, take

SQUARES = [n * n for n in range(160)]


@pytest.fixture
def config(tmp_path):
    """The flags that choose the config and its data."""
    corpora.write(tmp_path / "web", [40, 0, 70, 30, 20])
    corpora.write(tmp_path / "code", [50], 1000)
    return ["--config=tests/cli/sharded.py", f"--config.data={tmp_path}"]


def jaxfeed(*arguments):
    return run_python("-m", "jaxfeed", *arguments)


def check_refused(done, words):
    assert done.returncode == 1 and words in done.stderr and "Traceback" not in done.stderr


@pytest.mark.slow
def test_save_refuses_another_plan_unless_it_overwrites(config, tmp_path):
    save = ["save", *config, f"--output={tmp_path}/out"]
    assert jaxfeed(*save, "--processes=2").stdout == f"Saved 160 rows to '{tmp_path}/out'.\n"
    assert jaxfeed(*save).stdout.startswith("Nothing to do")
    check_refused(jaxfeed(*save, "--config.kind=shuffled"), "holds another plan")
    assert listed(jf.load(tmp_path / "out")) == SQUARES
    assert jaxfeed(*save, "--config.kind=shuffled", "--overwrite").returncode == 0
    assert sorted(shuffled := listed(jf.load(tmp_path / "out"))) == SQUARES != shuffled


def test_the_slurm_script_saves_a_part_for_each_task(config, tmp_path):
    def task(number):
        array = {"SLURM_ARRAY_TASK_ID": str(number), "SLURM_ARRAY_TASK_COUNT": "2"}
        path = {"PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])}
        command = ["bash", "configs/slurm/save.sbatch", *config, f"--output={tmp_path}/out"]
        return subprocess.check_output(command, cwd=ROOT, env=os.environ | array | path, text=True)

    assert task(1).startswith("Part 1 of 2: Saved 30 rows")
    with pytest.raises(jf.DataError, match="unfinished: it lacks shard-000000-000000"):
        jf.load(tmp_path / "out")
    assert (
        task(0).startswith("Part 0 of 2: Saved 130")
        and listed(jf.load(tmp_path / "out")) == SQUARES
    )


@pytest.mark.parametrize("name", ["save.yaml", "trainer.yaml"])
def test_the_jobs_match_kubernetes_schemas(name):
    job = yaml.safe_load((ROOT / "configs/kubernetes" / name).read_text())
    kubernetes_validate.validate(job, kubernetes_validate.utils.latest_version(), strict=True)
    if parts := job["spec"].get("completions"):
        assert f"--parts={parts}" in job["spec"]["template"]["spec"]["containers"][0]["args"]


@pytest.mark.slow
def test_save_runs_its_parts_on_ray(config, tmp_path):
    flags = [*config, f"--output={tmp_path}/out", "--ray", "--parts=3"]
    code = f"""
import os, subprocess, sys
os.environ["RAY_ADDRESS"] = ray.get_runtime_context().gcs_address
sys.exit(subprocess.run([sys.executable, "-m", "jaxfeed", "save", *{flags}]).returncode)
"""
    done = run_with_ray(code, tmp_path)
    assert done.returncode == 0, done.stderr
    assert listed(jf.load(tmp_path / "out")) == SQUARES


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--part=0", "--parts goes with either"),
        ("--part=0 --ray", "--parts goes with either"),
        ("--part=2 --parts=2", "--part=2 is not below --parts=2"),
        ("--part=0 --parts=2 --overwrite", "cannot --overwrite"),
        ("--part=0 --parts=2 --config.kind=shuffled", "part= needs a Dataset"),
        ("--config.kind=batches", "Return the rows, before batch"),
    ],
)
def test_a_mistaken_save_gets_a_message_and_writes_nothing(config, tmp_path, flags, words):
    check_refused(jaxfeed("save", *config, f"--output={tmp_path}/out", *flags.split()), words)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_cache_lists_the_oldest_entry_first_and_prunes_it_first(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXFEED_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("JAXFEED_CACHE_LIMIT", "3GB")
    assert re.search(r"holds 0 entries .* limit is 3(\.0+)? GB", jaxfeed("cache").stdout)
    for name in "ba":
        (tmp_path / f"{name}.gz").write_bytes(gzip.compress((name * 999 + "\n").encode() * 1000))
        run_python(
            tmp_path / f"{name}.gz", code="import sys, jaxfeed; jaxfeed.read_text(sys.argv[1])"
        )
    assert re.findall(r"/(\w)\.gz'", jaxfeed("cache").stdout) == ["b", "a"]
    assert jaxfeed("cache", "--prune=1.5MB").stdout.startswith("Deleted 1 ")
    assert re.findall(r"/(\w)\.gz'", jaxfeed("cache").stdout) == ["a"]
    monkeypatch.setenv("JAXFEED_CACHE_LIMIT", "plenty")
    check_refused(jaxfeed("cache"), "JAXFEED_CACHE_LIMIT is 'plenty'")


@pytest.fixture
def later_batches(config, tmp_path):
    """Saves the state of step 100 as JSON and through Orbax, and returns the next batches."""
    (settings := sharded.get_config()).data = str(tmp_path)
    with iter(sharded.make_batches(settings)) as batches:
        batches.skip(100)
        (tmp_path / "state.json").write_text(json.dumps(batches.get_state()))
        with ocp.CheckpointManager(tmp_path / "run") as manager:
            manager.save(100, args=ocp.args.Composite(data=Save(batches)))
        return take(batches, 3)


@pytest.mark.parametrize(
    ("state", "flags", "step"), [("state.json", [], 100), ("run/100/data", ["--step=102"], 102)]
)
def test_inspect_starts_from_a_state(config, later_batches, tmp_path, state, flags, step):
    done = jaxfeed("inspect", *config, f"--state={tmp_path / state}", *flags)
    firsts = {"web": [0, 40, 40, 110, 140], "code": [1000]}
    records = re.findall(r"record (\d+) .*of '.*/(\w+)/(\d+)\.jsonl", done.stdout)
    found = [firsts[part][int(shard)] + int(record) for record, part, shard in records]
    assert sorted(found) == sorted(later_batches[step - 100]["id"]), done.stdout + done.stderr
    table = [
        line.split()
        for line in done.stdout.split(f"Before step {step}, in all lanes:")[1].splitlines()
    ]
    assert ["code", f"{step}", f"{step / 50:g}"] in table
    (epochs,) = [line[2] for line in table if line[:2] == ["web", f"{3 * step}"]]
    assert float(epochs) == pytest.approx(3 * step / 160, rel=0.15)


@pytest.mark.parametrize(
    ("state", "flag", "words"),
    [
        ("state.json", "--step=99", "Pass an earlier state"),
        ("state.json", "--config.weight=2", "saved from another plan"),
        ("run/100", "--step=100", "iterator.json' is missing"),
    ],
)
def test_inspect_refuses_the_wrong_state(config, later_batches, tmp_path, state, flag, words):
    check_refused(jaxfeed("inspect", *config, f"--state={tmp_path / state}", flag), words)


@pytest.mark.parametrize("lengths", [(32, 32), (32, 256), (256, 32)])
@pytest.mark.parametrize(("lanes", "repeats_first"), [(2, True), (2, False), (None, True)])
def test_inspect_estimates_tokens_across_row_lengths(capsys, lengths, lanes, repeats_first):
    rows = jf.from_shards(range(4), lambda _: [{"tokens": np.arange(1, 9)}] * 256)
    tokens, state = 0, None
    for length, steps in zip(lengths, (5120 // lengths[0], 5)):
        web = (rows.repeat() if repeats_first else rows).pack(length, split=True, window=128)
        inner = jf.mix({"web": web if repeats_first else web.repeat()}, {"web": 1})
        plan = jf.mix({"all": inner}, {"all": 1}).batch(4, lanes=lanes)
        with resumed(plan, state, allow="row_length") if state else iter(plan) as batches:
            tokens += sum(np.count_nonzero(batch["tokens"]) for batch in take(batches, steps))
            state, counts = batches.get_state(), batches.stats()["sources"]
    sources.show_so_far(node_of(plan), state, counts)
    _, header, *lines = capsys.readouterr().out.strip().splitlines()
    assert header.endswith("tokens (estimated)")
    found = [int(line.split()[-1].replace(",", "")) for line in lines]
    assert found == pytest.approx([tokens, tokens], rel=0.05)


def test_inspect_prints_a_steps_records_and_forecasts_epochs(config):
    done = jaxfeed("inspect", *config, "--step=2", "--steps=1000")
    assert len(re.findall(r"record \d+ .*\n +.*id.*\d+", done.stdout)) == 4, done.stdout
    table = [line.split() for line in done.stdout.split("In 1,000 steps")[1].splitlines()]
    assert ["code", "1,000", "20"] in table
    (epochs,) = [line[2] for line in table if line[:2] == ["web", "3,000"]]
    assert float(epochs) == pytest.approx(3000 / 160, rel=0.25)  # from the bytes of tiny shards


@pytest.mark.parametrize("kind", ["jsonl.zst", "csv", "parquet", "txt", "npy", "save", "png"])
def test_inspect_of_a_path_prints_a_line_that_reads_it(tmp_path, kind, capsys):
    (folder := tmp_path / "it's data").mkdir()
    path = folder / f"0.{kind}"
    {
        "jsonl.zst": lambda: path.write_bytes(
            corpora.shard_bytes(range(3), note=None, n="\x1b[2J")
        ),
        "csv": lambda: path.write_bytes(b"\xef\xbb\xbfa;b\r\n1;x\r\n2;y\r\n3;z\r\n"),
        "parquet": lambda: parquet.write_table(pa.table({"a": [1, 2, 3]}), path),
        "txt": lambda: path.write_text("a\nb\nc\n"),
        "npy": lambda: np.save(path, np.arange(3)),
        "save": lambda: jf.arange(3).save(folder),
        "png": lambda: [
            (folder / name).mkdir() or Image.new("RGB", (4, 4)).save(folder / name / "0.png")
            for name in "abc"
        ],
    }[kind]()
    data_files.show(str(folder), 2)
    printed = capsys.readouterr().out
    assert "Row 1:" in printed and "Row 2:" not in printed and "\x1b" not in printed
    assert len(list(eval(printed.splitlines()[-1]))) == 3


def test_inspect_of_a_path_names_what_it_cannot_read(tmp_path):
    (tmp_path / "a.xyz").write_text("?")
    check_refused(jaxfeed("inspect", tmp_path), "is not known from its files' names, ['a.xyz']")
    check_refused(jaxfeed("inspect", tmp_path / "absent.csv"), "absent.csv")


def test_the_version_and_each_commands_usage():
    assert re.fullmatch(r"jaxfeed \d+\.\d+\S*\n", jaxfeed("--version").stdout)
    assert jaxfeed("inspect", "--help").stdout.startswith("Usage: jaxfeed inspect PATH")


def test_inspect_of_a_folder_leaves_no_file_out(tmp_path, capsys):
    (tmp_path / "a.json").write_text('{"x": "text"}\n{"x": ["a list"]}')
    (tmp_path / "b.json.gz").write_bytes(gzip.compress(b'{"x": 1}'))
    data_files.show(str(tmp_path), 3)
    rows = eval(capsys.readouterr().out.splitlines()[-1])
    assert [row["x"] for row in rows] == ["text", ["a list"], 1]
    (tmp_path / "c.jsonl").write_text('{"x": 2}')
    with pytest.raises(jf.DataError, match="may or may not be data"):
        data_files.show(str(tmp_path), 3)
