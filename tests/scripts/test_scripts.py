import codecs
import importlib
import re

import pytest

import jaxfeed as jf
from tests.support import ROOT, run_python

SMALL = [
    "--config.steps=40",
    "--config.length=32",
    "--config.model.width=32",
    "--config.batch_size=16",
]


@pytest.mark.parametrize(
    ("config", "devices"),
    [("text", 1), ("text", 8), ("shards", 8), ("packed", 8), ("bucketed", 2), ("images", 2)],
)
@pytest.mark.slow
def test_training_lowers_the_loss(config, devices):
    done = run_python(
        "scripts/train.py", f"--config=configs/{config}.py", f"--cpu_devices={devices}", *SMALL
    )
    assert done.returncode == 0, done.stderr
    assert f"on {devices} cpu" in done.stdout
    first, last = re.search(r"loss (\S+) -> (\S+) .*/s  input wait", done.stdout).groups()
    assert float(last) < float(first) - 1


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--config.data=nowhere", "names no file"),
        ("--allow=weights", "needs --checkpoint_dir"),
        ("--config.batch_size=12", "do not divide over 8"),
    ],
)
def test_a_mistake_gets_a_message_without_a_traceback(flag, words):
    done = run_python("scripts/train.py", flag)
    assert done.returncode == 1 and words in done.stderr and "Traceback" not in done.stderr


@pytest.fixture
def corpus(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "configs")
    return importlib.import_module("training.corpus")


TEXT = "één\n\ntwo\n"


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        TEXT.replace("\n", "\r").encode("utf-32"),
        TEXT.rstrip().encode(),
    ],
)
def test_text_reads_the_same_however_it_was_saved(corpus, tmp_path, saved):
    (tmp_path / "a.txt").write_bytes(saved)
    (tmp_path / ".DS_Store").write_bytes(b"\0")
    assert list(corpus.paragraphs(str(tmp_path))) == ["één\n", "two\n"]


@pytest.mark.parametrize("saved", [TEXT.encode("cp1252"), "text".encode("utf-16-le")])
def test_an_unmarked_encoding_is_not_guessed(corpus, tmp_path, saved):
    (tmp_path / "a.txt").write_bytes(saved)
    with pytest.raises(jf.DataError, match=r"a\.txt.*UTF-8"):
        list(corpus.paragraphs(str(tmp_path)))


@pytest.mark.slow
def test_the_actors_example_learns():
    done = run_python("examples/actors.py")
    assert done.returncode == 0, done.stderr
    scores = [float(score) for score in re.findall(r"mean return (\S+)", done.stdout)]
    assert scores[-1] > scores[0] + 1


@pytest.mark.slow
def test_the_benchmark_reports_its_ratios(tmp_path):
    flags = ["--workloads=arrays", "--libraries=jaxfeed,limit", "--rounds=1", "--seconds=0.05"]
    done = run_python("scripts/benchmark.py", f"--data={tmp_path}", *flags)
    assert done.returncode == 0, done.stderr
    assert re.search(r"\d\.\d\dx limit \(goal", done.stdout)


@pytest.mark.slow
def test_a_short_soak_finds_every_batch_alike():
    done = run_python("scripts/soak.py", "--minutes=0", "--cycles=8", "--interrupts=0")
    assert "15 restores" in done.stdout and "Over 8 cycles" in done.stdout, done.stderr
    assert re.search(r"[1-9] changes of recipe", done.stdout)


@pytest.mark.slow
def test_a_loss_that_is_not_finite_stops_the_run_and_is_not_saved(tmp_path):
    flags = "--config.learning_rate=1e30", f"--checkpoint_dir={tmp_path}", "--checkpoint_every=20"
    done = run_python("scripts/train.py", *SMALL, *flags)
    assert done.returncode == 1 and re.search(
        "Error: The loss at step .* is (nan|inf)", done.stderr
    )
    assert not {"20", "40"} & {path.name for path in tmp_path.iterdir()}
