import collections
import json
import os
import threading
from functools import partial

import numpy as np
import pytest

import jaxfeed as jf
from tests.support import WAIT, in_thread, listed, run_python

Pair = collections.namedtuple("Pair", "left right")


def every_kind(i):
    return {
        "fixed": np.full((2, 2), i, "bfloat16"),
        "ragged": np.full((i % 4, 3), i),
        "image": np.full((i % 3, i % 5), i, "u1"),
        "hollow": np.zeros((i % 2, 0)),
        "text": Pair("é\udc80" * (i % 3), [b"\0" * i] * (1 + i % 2)),
        7: (i % 2 == 0,),
    }


def test_every_kind_of_column_comes_back_with_random_access(tmp_path):
    stream = jf.arange(600).filter(lambda i: i % 3 or i % 2).map(every_kind)
    expected, ds = listed(stream), stream.cache(tmp_path)
    assert isinstance(ds, jf.Dataset) and ds.spec == stream.spec
    order = listed(jf.arange(len(expected)).shuffle(0))
    assert listed(ds.shuffle(0)) == [expected[i] for i in order]
    assert ds[1]["text"].left == "é\udc80" * 2 and ds[1]["image"].shape == (2, 2)


def test_it_is_built_once_for_each_plan(tmp_path):
    calls = []

    def note(value):
        calls.append(value)
        return value

    def build(count=9, function=note, **options):
        return jf.arange(count).map(function, **options).cache(tmp_path)

    state = iter(build()).get_state()
    calls.clear()
    iter(again := build()).set_state(state)
    assert listed(again) == list(range(9)) and not calls
    assert len(build(8)) == 8 and build(function=np.negative)[1] == -1
    build(version=2)
    assert len(list(tmp_path.iterdir())) == 4


def test_functions_are_told_apart_by_code_and_bound_values(tmp_path):
    def rows(start):
        return listed(jf.from_generator(lambda: range(start, 3)).cache(tmp_path))

    assert [rows(1), rows(2), rows(1)] == [[1, 2], [2], [1, 2]]
    assert len(list(tmp_path.iterdir())) == 2
    functions = [lambda x: x < 1, lambda x: x > 1, partial(np.equal, 1), partial(np.equal, 0)]
    found = [listed(jf.arange(3).filter(function).cache(tmp_path)) for function in functions]
    assert found == [[0], [2], [1], [0]]


def test_changed_data_is_never_served_from_an_old_cache(tmp_path):
    values = np.zeros(1000, "u2")
    for step in range(2):
        values[501] = step
        values.tofile(path := tmp_path / "tokens.bin")
        os.utime(path, (step, step))
        assert jf.read_tokens(path, dtype="u2", length=1).cache(tmp_path)[501] == step
        for name in "ab":
            assert jf.from_arrays({name: values}).cache(tmp_path)[501] == {name: step}


def test_a_generator_becomes_resumable(tmp_path):
    rows = iter(jf.from_generator(lambda: iter("abc")).cache(tmp_path))
    rows.set_state(rows.get_state())
    assert list(rows) == ["a", "b", "c"]
    assert len(jf.arange(3).filter(lambda _: False).cache(tmp_path)) == 0


def test_racing_builders_agree(tmp_path):
    meeting = threading.Barrier(2, timeout=WAIT)
    plan = jf.arange(9).filter(lambda i: i != 8 or meeting.wait() >= 0, version=1)
    builders = [in_thread(plan.cache, tmp_path) for _ in range(2)]
    assert [listed(builder.result(WAIT)) for builder in builders] == [list(range(9))] * 2
    assert len(list(tmp_path.iterdir())) == 1


def test_a_failed_build_leaves_nothing(tmp_path):
    with pytest.raises(ZeroDivisionError):
        jf.arange(900).map(lambda i: 1 // (800 - int(i))).cache(tmp_path)
    with pytest.raises(jf.SpecError, match="ends"):
        jf.arange(3).repeat().cache(tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_killed_build_is_not_trusted(tmp_path):
    code = """
        import os, sys, jaxfeed as jf
        def work(i):
            return os._exit(9) if i == int(sys.argv[2]) else i
        print(len(jf.arange(5000).map(work).cache(sys.argv[1])))
    """
    assert run_python(tmp_path, 4000, code=code).returncode == 9
    assert run_python(tmp_path, -1, code=code).stdout == "5000\n"


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        ("0.values", lambda data: data[:-1], "damaged.*71 bytes"),
        ("manifest.json", lambda data: data[:20], "damaged"),
        (
            "manifest.json",
            lambda d: json.dumps(json.loads(d) | {"version": 2}).encode(),
            "version 2",
        ),
    ],
)
def test_a_damaged_cache_is_named(tmp_path, name, damage, words):
    jf.arange(9).cache(tmp_path)
    (path,) = tmp_path.glob(f"*/{name}")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(jf.DataError, match=words):
        jf.arange(9).cache(tmp_path)
