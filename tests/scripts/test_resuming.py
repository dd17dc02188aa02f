import os
import re
import shutil
import signal
import subprocess
import sys

import pytest

from jaxfeed.storage.compression import zstd
from tests.support import ROOT, run_python

STEPS = 12
TRAIN = [
    "scripts/train.py",
    "--config=configs/packed.py",
    "--config.length=16",
    "--config.model.width=16",
    "--config.model.layers=1",
    "--config.batch_size=8",
    "--config.data=LICENSE",
    "--log_batches",
    "--checkpoint_every=4",
]


def checksums(output):
    return {int(step): text for step, text in re.findall(r"^batch (\d+) (\w+)$", output, re.M)}


def kill_after_a_checkpoint(folder):
    """A save begins only when the one before has ended, so by step 9 that of step 4 is whole."""
    flags = ["--cpu_devices=2", f"--checkpoint_dir={folder}", "--config.steps=100000"]
    with subprocess.Popen(
        [sys.executable, "scripts/launch.py", "--processes=2", "--", *TRAIN, *flags],
        stdout=subprocess.PIPE,
        text=True,
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        start_new_session=True,
    ) as job:
        try:
            seen = {}
            while 9 not in seen:
                line = job.stdout.readline()
                assert line
                seen |= checksums(line)
            return seen
        finally:
            os.killpg(job.pid, signal.SIGKILL)


@pytest.mark.timeout(300)
@pytest.mark.slow
def test_a_killed_run_resumes_on_other_numbers_of_processes(tmp_path):
    before = kill_after_a_checkpoint(tmp_path / "1")
    shutil.copytree(tmp_path / "1", tmp_path / "4")
    last = max(int(path.name) for path in (tmp_path / "1").iterdir() if path.name.isdigit())
    steps = f"--config.steps={last + STEPS}"
    unbroken = checksums(run_python(*TRAIN, steps, "--cpu_devices=1").stdout)
    assert len(set(unbroken.values())) == last + STEPS and before.items() <= unbroken.items()
    for count, launch in {1: [], 4: ["scripts/launch.py", "--processes=4", "--"]}.items():
        folder = f"--checkpoint_dir={tmp_path / str(count)}"
        done = run_python(*launch, *TRAIN, steps, "--cpu_devices=1", folder)
        assert done.returncode == 0, done.stderr
        assert checksums(done.stdout) == {n: text for n, text in unbroken.items() if n > last}


@pytest.mark.timeout(400)
@pytest.mark.slow
def test_a_restart_changes_the_recipe_only_when_that_is_allowed(tmp_path):
    for name in ("web", "code"):
        (tmp_path / name).mkdir()
        for shard in range(4):
            lines = "".join(f'{{"text": "{name} {shard} {n}"}}\n' for n in range(300))
            (tmp_path / f"{name}/{shard}.jsonl.zst").write_bytes(zstd.compress(lines.encode()))
    small = [flag for flag in TRAIN[2:] if not flag.startswith("--config.data")]
    train = ["scripts/train.py", "--config=configs/shards.py", *small, "--config.lanes=2"]
    train += ["--cpu_devices=1", f"--config.sources=web={tmp_path}/web"]
    two_hosts = ["scripts/launch.py", "--processes=2", "--", *train]
    changed = [
        f"--config.data={tmp_path}/code",
        "--config.weights=web=1 data=3",
        "--config.length=8",
    ]

    def run(command, folder, steps, *flags):
        place = [f"--checkpoint_dir={tmp_path / folder}", f"--config.steps={steps}"]
        return run_python(*command, *place, *flags)

    first = run(two_hosts, "run", 4)
    assert "sources: web 16 rows" in first.stdout, first.stderr  # of host 0's lane
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    refused = run(train, "run", 8, *changed)
    assert refused.returncode == 1 and "Traceback" not in refused.stderr
    assert 'allow={"row_length", "sources"' in refused.stderr
    second = run(train, "run", 8, *changed, "--allow=sources,row_length")
    assert "The recipe changes at step 4" in second.stderr, second.stderr
    assert re.search(r"sources: data 24 rows \(\S+ epochs\), web 40 rows", second.stdout)
    third = run(train, "run", 12, *changed)
    unbroken = checksums(run(two_hosts, "copy", 12, *changed, "--allow=sources,row_length").stdout)
    assert checksums(second.stdout + third.stdout) == unbroken and list(unbroken) == [*range(5, 13)]


def test_the_launcher_ends_the_others_when_one_fails(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import signal, sys\nsys.exit(3) if sys.argv[-1].endswith('=1') else signal.pause()"
    )
    done = run_python("scripts/launch.py", "--processes=3", "--", script)
    assert done.returncode == 3 and "Process 1 ended" in done.stderr
