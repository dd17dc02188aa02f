"""A scheduler ends a command with SIGTERM. The command then tidies up, as it does after Ctrl-C."""

import os
import signal
import subprocess
import sys

import pytest

import jaxfeed as jf
from tests.support import ROOT, listed

CONFIG = """
import os, time
import ml_collections
import jaxfeed as jf

def stall(where):
    if os.path.exists(f"stall-{where}"):
        os.remove(f"stall-{where}")
        print("stalled", flush=True)
        time.sleep(600)

def square(n):
    if n == 150:
        stall("row")
    return n * n

def make_rows(config, scratch):
    (scratch / "large").touch()
    stall("plan")
    rows = jf.from_shards(range(4), lambda n: range(50 * n, 50 * n + 50))
    return rows.map(square, spec=jf.Spec((), "int64"))

def get_config():
    batches = lambda config, scratch: make_rows(config, scratch).batch(4, lanes=2)
    sizes = {"steps": 1, "batch_size": 4, "length": 1}
    return ml_collections.ConfigDict({"make_rows": make_rows, "make_batches": batches} | sizes)
"""


def start(folder, *arguments, stall=None):
    if stall:
        (folder / f"stall-{stall}").touch()
    (folder / "config.py").write_text(CONFIG)
    (folder / "temporary").mkdir(exist_ok=True)
    return subprocess.Popen(
        [sys.executable, *arguments, "--config=config.py"],
        cwd=folder,
        env=os.environ | {"TMPDIR": str(folder / "temporary")},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def check_tidies_up(folder, command):
    with command:
        try:
            assert command.stdout.readline() == "stalled\n"
            assert list(folder.glob("temporary/*/large"))
            command.terminate()
            errors = command.communicate(timeout=30)[1]
        finally:
            command.kill()
    assert not list(folder.glob("temporary/*"))
    assert command.returncode == 128 + signal.SIGTERM and "Traceback" not in errors


@pytest.mark.parametrize(
    "command",
    [
        *(["-m", "jaxfeed", name] for name in ("worker", "inspect", "profile")),
        [ROOT / "scripts/train.py"],
    ],
)
def test_a_command_that_is_building_its_plan_deletes_its_scratch_folder(tmp_path, command):
    check_tidies_up(tmp_path, start(tmp_path, *command, stall="plan"))


@pytest.mark.parametrize(
    "executor", ["--threads=2", pytest.param("--processes=2", marks=pytest.mark.slow)]
)
def test_a_save_deletes_its_scratch_folder_and_can_be_finished(tmp_path, executor):
    save = ["-m", "jaxfeed", "save", "--output=out", executor]
    check_tidies_up(tmp_path, start(tmp_path, *save, stall="row"))
    with start(tmp_path, *save) as again:
        errors = again.communicate()[1]
    assert again.returncode == 0, errors
    assert listed(jf.load(tmp_path / "out")) == [n * n for n in range(200)]
