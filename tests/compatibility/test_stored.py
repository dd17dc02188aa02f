"""What earlier releases stored or sent must still be understood. If one fails, mend the code."""

import base64
import json
import pathlib
import shutil

import pytest

import jaxfeed as jf
from jaxfeed.storage import index
from tests.compatibility import samples
from tests.support import listed

pytestmark = pytest.mark.parametrize(
    "stored", sorted(pathlib.Path(__file__).parent.glob("v[0-9]*")), ids=lambda path: path.name
)


def loaded(path):
    return json.loads(path.read_text())


@pytest.mark.parametrize("name", samples.PLANS)
def test_state_resumes(stored, name):
    saved = loaded(stored / "states.json")[name]
    with iter(samples.PLANS[name]()) as batches:
        batches.set_state(saved["state"])
        assert samples.following(batches) == saved["following"]


def test_an_orbax_checkpoint_resumes(stored, tmp_path):
    import orbax.checkpoint as ocp

    from jaxfeed.orbax import Restore

    folder = shutil.copytree(stored / "orbax", tmp_path / "run")
    with iter(samples.PLANS["packed"]()) as batches, ocp.CheckpointManager(folder) as manager:
        manager.restore(11, args=ocp.args.Composite(data=Restore(batches)))
        assert samples.following(batches) == loaded(stored / "states.json")["packed"]["following"]


def test_a_cache_is_found_and_read(stored, tmp_path):
    folder = shutil.copytree(stored / "cache", tmp_path / "cache")
    assert listed(samples.cached(folder, lambda: 1 / 0)) == listed(samples.cached_rows())


def test_indexes_are_read(stored, tmp_path, monkeypatch):
    """An entry's place depends on its file's path and time, so new ones show where they belong."""
    monkeypatch.setenv("JAXFEED_CACHE", str(tmp_path))
    samples.read_files(stored / "files")
    old = {
        json.dumps(loaded(path)["of"]): path.parent for path in stored.glob("index/*/entry.json")
    }
    for folder, manifest in samples.index_entries(tmp_path):
        shutil.rmtree(folder)
        shutil.copytree(old.pop(json.dumps(manifest["of"])), folder)
    monkeypatch.delattr(index, "_write")
    assert samples.read_files(stored / "files") == loaded(stored / "rows.json") and not old


@pytest.mark.parametrize("name", samples.PLANS)
def test_a_worker_of_another_release_is_refused_and_this_one_gives_its_batches(stored, name):
    recorded = loaded(stored / "wire.json")[name]

    def replay(method, request):
        calls = recorded["calls"].items()
        return [base64.b64decode(next(got for key, got in calls if key.startswith(method))[0])]

    with samples.answering(replay) as address, pytest.raises(jf.WorkerError, match="one release"):
        jf.connect(address)
    with jf.Worker(samples.PLANS[name](), executor=jf.Threads(1)) as worker:
        assert samples.remote_batches(worker.address, name) == recorded["batches"]
