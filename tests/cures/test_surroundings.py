"""Errors whose cure lies outside the plan: checkpoints, files, memory, imports and processes."""

import importlib.metadata
import importlib.util
import re
import sys
import textwrap
import tomllib

import orbax.checkpoint as ocp
import pytest

import jaxfeed as jf
from jaxfeed import extras
from jaxfeed.iteration import checkpoints
from jaxfeed.orbax import IteratorHandler, Restore, Save
from jaxfeed.storage import compression
from tests.cures.following import failure, refused, rest, streamed
from tests.streams import corpora
from tests.support import ROOT, listed, run_python

PLAN = jf.arange(6).batch(2)
BATCHES = listed(PLAN)


@pytest.fixture
def saved(tmp_path):
    """Checkpoints of `PLAN` at steps 1 and 2, and a function that restores one."""

    def restored(step):
        with ocp.CheckpointManager(tmp_path) as manager, iter(PLAN) as batches:
            manager.restore(step, args=ocp.args.Composite(data=Restore(batches)))
            return listed(batches)

    with ocp.CheckpointManager(tmp_path) as manager, iter(PLAN) as batches:
        for step in (1, 2):
            next(batches)
            manager.save(step, args=ocp.args.Composite(data=Save(batches)))
    return restored


@pytest.mark.parametrize("is_missing", [False, True])
def test_an_earlier_checkpoint_stands_in_for_a_damaged_one(saved, tmp_path, is_missing):
    (path := tmp_path / "2/data" / checkpoints.FILE).write_text("{")
    if is_missing:
        path.unlink()
    refused("Use another checkpoint", lambda: saved(2))
    assert saved(1) == BATCHES[1:]


def test_orbax_is_given_the_iterator_to_move(saved, tmp_path):
    refused("jaxfeed.orbax.Restore(feed)", lambda: IteratorHandler().restore(tmp_path / "2/data"))
    assert saved(2) == BATCHES[2:]


def test_a_source_row_is_read_once_its_file_is_restored(tmp_path):
    (path := tmp_path / "a.txt").write_text(whole := "one two")
    (row,) = jf.from_shards([str(path)], lambda _: path.read_text().split()).source_rows(1)
    path.write_text("one")
    refused("is no longer there. Restore the file", row.read)
    path.write_text(whole)
    assert row.read() == "two"


def test_a_run_goes_on_from_its_state_with_more_memory(tmp_path, monkeypatch):
    def fail(**options):
        raise compression.zstd.ZstdError("Allocation error : not enough memory")

    plan = streamed(corpora.write(tmp_path, [4, 4]), on_error="skip").batch(2)
    assert plan.spec
    with monkeypatch.context() as short:
        short.setattr(compression.zstd, "ZstdDecompressor", fail)
        before, state = failure("Give the process more", plan)
    assert corpora.ids(before + rest(plan, state)) == list(range(8))


def test_the_key_that_nobody_receives_is_found_in_pending():
    with jf.Rendezvous(capacity=1) as rendezvous:
        rendezvous.send("typo", 1)
        refused("Look in pending()", lambda: rendezvous.send("key", 2))
        assert list(map(rendezvous.recv, rendezvous.pending())) == [1]
        rendezvous.send("key", 2)
        assert rendezvous.recv("key") == 2


def test_the_extra_that_is_named_installs_the_missing_module(monkeypatch):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    source = "".join(path.read_text() for path in (ROOT / "jaxfeed").rglob("*.py"))
    named = set(re.findall(r'extras\.load\(\s*f?"(\w+)[^"]*",\s*"([\w-]+)"', source))
    named |= {("cv2", "image"), ("simplejpeg", "image"), ("soundfile", "audio"), ("soxr", "audio")}
    for module, extra in named:
        with monkeypatch.context() as without:
            without.setitem(sys.modules, module, None)
            refused(f'pip install ".[{extra}]"', lambda m=module, e=extra: extras.load(m, e, "It"))
        names = (re.match(r"[\w-]+", each)[0] for each in project["optional-dependencies"][extra])
        records = (importlib.metadata.distribution(name).read_text("RECORD") for name in names)
        assert any(re.search(rf"(?m)^{module}[/.]", record) for record in records), module


@pytest.mark.slow
def test_kernels_run_once_the_jit_is_allowed(monkeypatch):
    code = (
        "import jaxfeed as jf; rows = jf.from_arrays({'x': [[1], [2, 3]]}).pack(3); "
        "print([sorted(row['x'].tolist()) for row in rows])"
    )
    monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")
    assert "Unset NUMBA_DISABLE_JIT" in run_python(code=code).stderr
    monkeypatch.delenv("NUMBA_DISABLE_JIT")
    assert run_python(code=code).stdout == "[[1, 2, 3]]\n"


@pytest.mark.slow
def test_a_functions_module_is_put_on_the_path(tmp_path, monkeypatch):
    (path := tmp_path / "elsewhere.py").write_text("OFFSET = 5")
    spec = importlib.util.spec_from_file_location("elsewhere", path)
    monkeypatch.setitem(sys.modules, "elsewhere", module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    plan = jf.arange(2).map(lambda n: n + module.OFFSET).batch(2)
    refused("must be importable from sys.path", lambda: plan.iterate(jf.Processes(1)))
    monkeypatch.syspath_prepend(tmp_path)
    assert listed(plan.iterate(jf.Processes(1))) == [[5, 6]]


CRASHING = """
    import os, resource, jaxfeed as jf

    def fatal(n):
        return os.abort() if n == 3 else n

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    rows = jf.arange(4).map(fatal, spec=jf.Spec((), int))
    for count, executor in (4, jf.Processes(1)), (3, jf.Threads(0)), (4, jf.Threads(0)):
        try:
            print([b.tolist() for b in rows.take(count).batch(2).iterate(executor)], flush=True)
        except jf.WorkerError as error:
            print(error, flush=True)
"""


@pytest.mark.slow
def test_a_function_that_crashes_its_workers_is_named_by_faulthandler():
    done = run_python("-X", "faulthandler", "-c", textwrap.dedent(CRASHING))
    error, without_the_row = done.stdout.splitlines()
    assert "run it with Threads(0) and python -X faulthandler" in error
    assert " in fatal\n" in done.stderr and without_the_row == "[[0, 1], [2]]"
