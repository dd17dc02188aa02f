import json
import sys

import numpy as np
import orbax.checkpoint as ocp
import pytest

import jaxfeed as jf
from jaxfeed import extras
from jaxfeed.orbax import Restore, Save


def feed(seed=0):
    return jf.Infeed(jf.arange(800).shuffle(seed).filter(lambda i: i % 3).batch(8, "drop"))


def save(api, folder, iterator):
    """Reads on while the write is under way."""
    model = {"w": np.arange(4.0)}
    if api == "v1":
        saving = ocp.v1.save_checkpointables_async(folder / "0", {"model": model, "data": iterator})
        following = next(iterator)
        saving.result()
        return following
    with ocp.CheckpointManager(folder) as manager:
        manager.save(
            0, args=ocp.args.Composite(model=ocp.args.StandardSave(model), data=Save(iterator))
        )
        return next(iterator)


def restore(api, folder, iterator):
    if api == "v1":
        return ocp.v1.load_checkpointables(folder / "0", {"data": iterator})["data"]
    with ocp.CheckpointManager(folder) as manager:
        return manager.restore(0, args=ocp.args.Composite(data=Restore(iterator)))["data"]


@pytest.mark.parametrize("saver", ["manager", "v1"])
@pytest.mark.parametrize("loader", ["manager", "v1"])
def test_the_position_at_the_call_comes_back(saver, loader, tmp_path):
    with feed() as first, feed() as second:
        first.skip(5)
        following = save(saver, tmp_path, first)
        assert restore(loader, tmp_path, second) is second and second.step == 5
        assert (next(second) == following).all()


@pytest.mark.parametrize("api", ["manager", "v1"])
@pytest.mark.parametrize(
    ("damage", "seed", "words"),
    [
        (lambda text: text[:50], 0, "cut short"),
        (lambda text: json.dumps(json.loads(text) | {"version": 99}), 0, "format version 99"),
        (lambda text: text, 1, '"seeds" digest'),
    ],
)
def test_a_bad_checkpoint_is_named(api, damage, seed, words, tmp_path):
    with feed() as first, feed(seed) as second:
        save(api, tmp_path, first)
        (path,) = tmp_path.rglob("iterator.json")
        path.write_text(damage(path.read_text()))
        with pytest.raises(jf.StateError, match=words):
            restore(api, tmp_path, second)


def test_a_missing_library_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "orbax.checkpoint", None)
    with pytest.raises(ModuleNotFoundError, match=r'pip install ".\[orbax\]"'):
        extras.load("orbax.checkpoint", "orbax", "jaxfeed.orbax")
