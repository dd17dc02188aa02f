import json
import re

import pytest

from jaxfeed.runtime import cores
from tests.support import run_python


def command(name, plan, *flags):
    config = ["--config=tests/cli/planted.py", f"--config.plan={plan}"]
    return run_python("-m", "jaxfeed", name, *config, *flags)


def bottleneck(plan, *flags):
    done = command("profile", plan, "--seconds=1.5", *flags)
    assert done.returncode == 0, done.stderr
    return re.search("Bottleneck: (.*)", done.stdout)[1], done.stdout


@pytest.mark.skipif(cores.usable() < 2, reason="One core cannot show what threads would gain.")
@pytest.mark.parametrize(
    ("plan", "flags", "expected"),
    [
        ("storage", [], "`from_source` waits on storage"),
        ("storage", ["--processes=2"], "`from_source` waits on storage"),
        ("gil", [], "`map(tokenize)` holds the GIL: use jf.Processes()"),
        ("gil", ["--processes=2"], "`map(tokenize)` keeps the cores busy"),
        ("gil", ["--threads=1"], "`map(tokenize)` computes on one core"),
        ("decode", [], "`map(decode)` keeps the cores busy. Add cores, do the work once"),
        ("generator", [], "`from_generator` runs on one thread"),
    ],
)
def test_profile_names_a_planted_bottleneck(plan, flags, expected):
    found, output = bottleneck(plan, *flags)
    assert found.startswith(expected), output


@pytest.mark.parametrize(
    ("plan", "cure"), [("one worker", "times as long as the other"), ("all workers", "Add remote")]
)
def test_profile_names_the_slow_worker(plan, cure):
    found, output = bottleneck(plan)
    assert found.startswith(f"`worker {re.search('last: (.*)', output)[1]}`") and cure in found


def test_the_timeline_holds_nested_spans(tmp_path):
    _, output = bottleneck("short", f"--timeline={tmp_path}/t.json", "--threads=1")
    assert re.search(r"^mix .* 12 +96 B$", output, re.MULTILINE)
    outer, inner, *_ = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert (outer["name"], inner["name"], inner["ph"]) == ("batch", "mix", "X")
    assert outer["ts"] <= inner["ts"] <= inner["ts"] + inner["dur"] <= outer["ts"] + outer["dur"]


def test_inspect_shows_the_plan_and_the_rows_of_a_step():
    output = command("inspect", "short", "--step=1").stdout
    assert "  arange [1]" in output and "Spec((4,), int64)" in output and "come to 96 B" in output
    rows = re.findall(r"\[(\d)\] row (\d+) of arange", output)
    assert sorted(rows) == [("0", "2"), ("0", "3"), ("1", "52"), ("1", "53")]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("inspect", "short", "--step=3"), "There is no step 3: the plan has 3"),
        (("profile", "empty"), "no items to profile"),
        (("profile", "short", "--timeline=/no/such/t.json"), "/no/such/t.json"),
    ],
)
def test_mistakes_get_a_message(arguments, message):
    done = command(*arguments)
    assert done.returncode == 1 and message in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import no_such_module", "imports 'no_such_module', which is not installed"),
        ("def make_batches(config, folder): ...", "has no get_config()"),
        ("from ml_collections import ConfigDict as get_config", "holds the function under"),
    ],
)
def test_an_incomplete_config_gets_a_message(tmp_path, source, message):
    (tmp_path / "own.py").write_text(source)
    done = run_python("-m", "jaxfeed", "inspect", f"--config={tmp_path / 'own.py'}")
    assert done.returncode == 1 and message in done.stderr and "Traceback" not in done.stderr


def test_inspect_marks_the_learned_tokens():
    lines = run_python(
        "-m", "jaxfeed", "inspect", "--config=tests/cli/chats.py"
    ).stdout.splitlines()
    assert lines[-4:] == [
        'batch["tokens"][0]',
        "  <turn>user:Well?<end><turn>assistant:⟦Yes<end>⟧",
        "  <turn>user:\\x0cNo<end><turn>assistant:⟦Yes<end>⟧",
        "  (12 slots of padding)",
    ]
