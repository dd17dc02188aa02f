"""`jaxfeed save`, `jaxfeed cache`, and `jaxfeed inspect` from a saved state."""

import gzip
import json
import os
import re
import subprocess
import sys

import kubernetes_validate
import orbax.checkpoint as ocp
import pytest
import yaml

import jaxfeed as jf
from jaxfeed.orbax import Save
from tests.cli import sharded
from tests.streams import corpora
from tests.support import ROOT, listed, run_python, run_with_ray, take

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


def test_save_refuses_another_plan_unless_it_overwrites(config, tmp_path):
    save = ["save", *config, f"--output={tmp_path}/out"]
    assert jaxfeed(*save, "--processes=2").stdout == f"Saved to '{tmp_path}/out'.\n"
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

    assert task(1).startswith("Saved part 1 of 2")
    with pytest.raises(jf.DataError, match="unfinished: it lacks shard-000000-000000"):
        jf.load(tmp_path / "out")
    assert task(0).startswith("Saved part 0 of 2") and listed(jf.load(tmp_path / "out")) == SQUARES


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
    table = [line.split() for line in done.stdout.split(f"Before step {step}:")[1].splitlines()]
    assert ["code", f"{step}", f"{step / 50:g}"] in table
    assert ["web", f"{3 * step}", "unknown"] in table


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
