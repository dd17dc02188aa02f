"""`load` lends its rows to padding and packing, from any number of shards."""

import numpy as np
import pytest

import jaxfeed as jf
from jaxfeed.api.plan import node_of
from jaxfeed.plan.request import Request
from jaxfeed.rows.columns import LazyRagged
from jaxfeed.saving import save_format
from tests.support import listed


def rows(shard):
    for n in range(41 + shard):
        yield {"name": "x" * shard, "tokens": np.arange(n % 9) + shard}


@pytest.mark.parametrize("is_aligned", [True, False])
def test_padding_and_packing_give_the_saved_rows(is_aligned, tmp_path, monkeypatch):
    if not is_aligned:  # as after a tool has written the archives again
        monkeypatch.setattr(save_format, "_ALIGNMENT", 1)
    jf.from_shards(range(4), rows).save(tmp_path)
    every_row = [row for shard in range(4) for row in rows(shard)]
    held = jf.from_arrays({key: [row[key] for row in every_row] for key in ("name", "tokens")})
    loaded = jf.load(tmp_path)
    lent = node_of(loaded).read(Request.of(np.arange(len(loaded)), borrows=True))[1]
    assert isinstance(lent, LazyRagged) == is_aligned
    assert listed(lent) == [row["tokens"].tolist() for row in every_row]
    for size in (3, 64):
        ours, theirs = (ds.shuffle(0).padded_batch(size) for ds in (loaded, held))
        assert listed(ours) == listed(theirs)

    held.map(lambda row: {"tokens": row["tokens"]}).save(tmp_path / "tokens")
    ours, theirs = jf.load(tmp_path / "tokens"), jf.from_arrays({"tokens": list(lent)})
    ours, theirs = (ds.shuffle(0).pack(16).batch(2) for ds in (ours, theirs))
    assert listed(ours.iterate(jf.Processes(1) if is_aligned else None)) == listed(theirs)


def test_a_list_of_folders_is_refused():
    with pytest.raises(TypeError, match="join them with jf.concatenate"):
        jf.load(["a", "b"])
