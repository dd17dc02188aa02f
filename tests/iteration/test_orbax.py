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


def mixed(size, **weights):
    parts = {name: jf.arange(ord(name) * 1000 + 1000)[-1000:] for name in weights}
    return jf.Infeed(jf.mix(parts, weights, on_exhausted="stop").batch(size, "drop"))


@pytest.mark.parametrize("saver", ["manager", "v1"])
def test_restore_allows_a_change_of_recipe_and_later_needs_no_word(saver, tmp_path):
    with mixed(8, a=3, b=1) as old, mixed(16, a=1, c=1) as new, mixed(16, a=1, c=1) as again:
        old.skip(5)
        save(saver, tmp_path / "old", old)
        with ocp.CheckpointManager(tmp_path / "old") as manager:
            with pytest.raises(jf.StateError, match='allow={"batch_size", "sources"'):
                manager.restore(0, args=ocp.args.Composite(data=Restore(new, allow={"sources"})))
            assert new.step == 0
            data = Restore(new, allow={"sources", "batch_size"})
            manager.restore(0, args=ocp.args.Composite(data=data))
        assert sorted(next(new).tolist()) == [*range(97_030, 97_038), *range(99_000, 99_008)]
        following = save(saver, tmp_path / "new", new)
        assert restore("manager", tmp_path / "new", again).step == 6
        assert again.stats()["sources"]["a"]["rows"] == 38 and (next(again) == following).all()


def test_a_missing_library_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "orbax.checkpoint", None)
    with pytest.raises(ModuleNotFoundError, match=r'pip install ".\[orbax\]"'):
        extras.load("orbax.checkpoint", "orbax", "jaxfeed.orbax")
