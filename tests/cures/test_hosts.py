"""What an Infeed refuses of another library's batches, and on two real hosts."""

import json

import numpy as np
import pytest
from jax.experimental.layout import Format, Layout

import jaxfeed as jf
from tests.cures.following import follow, refused
from tests.cures.test_infeed import BATCHES, PAIRS, SPLIT, feed
from tests.support import listed, run_python

ARRAYS = list(BATCHES)
ANY_RANK = jf.Spec(None, "i8")
OF_ANY_RANK = jf.arange(2).batch(2).map(abs, spec=ANY_RANK)
OF_TWO_RANKS = jf.from_arrays({"x": np.arange(2), "y": np.eye(2)}).batch(2)
VECTOR, MATRIX = (Format(Layout(major_to_minor=axes), SPLIT) for axes in [(0,), (0, 1)])

# Each is the advice, what is refused, what it says to write, and the batches of that.
CASES = [
    ("Give every batch the same fields", feed([ARRAYS[0], {"y": [2, 3]}]), feed(ARRAYS), PAIRS),
    (
        "Reshape it in a map",
        feed(OF_ANY_RANK),
        feed(OF_ANY_RANK.map(np.ravel)),
        [[0, 1]],
    ),
    (
        "or give its shape in spec=",
        feed(ARRAYS, spec={"x": ANY_RANK}),
        feed(ARRAYS, spec={"x": jf.Spec((2,), "i8")}),
        PAIRS,
    ),
    (
        "Give this field a Format of its own",
        feed(OF_TWO_RANKS, MATRIX),
        feed(OF_TWO_RANKS, {"x": VECTOR, "y": MATRIX}),
        [{"x": [0, 1], "y": [[1, 0], [0, 1]]}],
    ),
]


@pytest.mark.parametrize(("words", "wrong", "cured", "rows"), CASES, ids=[c[0] for c in CASES])
def test_the_advice_gives_the_batches(words, wrong, cured, rows):
    follow(words, lambda make: make(), wrong, cured, rows)


def test_a_closed_infeed_is_replaced():
    (closed := feed(ARRAYS)()).close()
    refused("after an error or close(). Make a new one", lambda: closed.specs)
    with feed(ARRAYS)() as new:
        assert new.specs[0]["x"].shape == (2,) and listed(new) == PAIRS


# The advice that each case of `on_two_hosts.py` follows.
ON_HOSTS = {
    "local_on_a_plan": "with the global batch size, and omit local",
    "not_initialized": "Call jax.distributed.initialize() first",
    "split_by_hand": "leave the splitting of rows to the Infeed",
    "slow_host": "raise Infeed's timeout=",
    "lone_get_state": "every host must call get_state() at the same step",
    "short_last_batch": "Every host must supply the same shapes",
    "rows_that_do_not_divide": "Supply a multiple of 4",
    "reordered_mesh": "Reorder the mesh's devices",
    "plan_on_any_mesh": "or let a plan read the rows",
    "fields_alike": "Split every field's rows alike",
    "fields_apart": "cut each field by the host_shard of its own sharding",
}


@pytest.mark.slow
def test_the_advice_gives_the_batches_on_two_hosts(tmp_path):
    script = "tests/cures/on_two_hosts.py", tmp_path, ",".join(ON_HOSTS)
    done = run_python("scripts/launch.py", "--processes=2", "--", *script)
    assert done.returncode == 0, done.stderr
    first, second = (json.loads((tmp_path / f"{host}.json").read_text()) for host in range(2))
    for name, words in ON_HOSTS.items():
        assert words in first[name][0], name
        assert first[name][1] == second[name][1] == np.arange(16).reshape(2, 8).tolist(), name
