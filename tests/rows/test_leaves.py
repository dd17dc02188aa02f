import collections

import ml_dtypes
import numpy as np
import pytest

import jaxfeed as jf
from tests.support import described, listed, until_error

Pair = collections.namedtuple("Pair", "left right")


class ArrayLike:
    def __array__(self, dtype=None, copy=None):
        return np.arange(6, dtype="f4").reshape(3, 2)


def test_every_kind_of_leaf():
    ds = jf.from_arrays({
        "like": ArrayLike(),
        "half": np.ones(3, ml_dtypes.bfloat16),
        "swapped": np.arange(3, dtype=">i4"),
        "strided": np.arange(12).reshape(4, 3).T,
        "pair": Pair(np.array(["a", "bb", ""]), [b"x\0", b"", b"z"]),
        "lists": [[], [1, 2], [3]],
        "images": [np.zeros((1, 2, 3), "u1"), np.zeros((2, 1, 3), "u1"), np.zeros((2, 2, 3), "u1")],
    })  # fmt: skip
    assert ds.spec == {
        "like": jf.Spec((2,), "float32"),
        "half": jf.Spec((), "bfloat16"),
        "swapped": jf.Spec((), np.int32),
        "strided": jf.Spec((4,), int),
        "pair": Pair(jf.Spec((), str), jf.Spec((), bytes)),
        "lists": jf.Spec((None,), int),
        "images": jf.Spec((None, None, 3), "u1"),
    }
    row = ds[0]
    assert row["pair"] == Pair("a", b"x\0") and type(row["pair"].left) is str
    assert row["strided"].tolist() == [0, 3, 6, 9]
    picked = ds[np.array([2, 1])]
    assert picked["swapped"].dtype == np.int32 and picked["swapped"].tolist() == [2, 1]
    assert isinstance(picked["lists"], jf.Ragged) and listed(picked["lists"]) == [[3], [1, 2]]
    assert [image.shape for image in picked["images"]] == [(2, 2, 3), (2, 1, 3)]


def test_rows_never_share_memory_with_the_source():
    data = np.zeros((4, 2))
    ds = jf.from_arrays(data)
    ds[0][:] = 1
    next(iter(ds.batch(4)))[:] = 1
    list(ds.map(lambda row: row.__iadd__(1)))
    assert not data.any()


def test_a_source_may_reuse_its_buffer():
    class Reusing:
        buffer = np.zeros(8, int)

        def __len__(self):
            return 8

        def __getitem__(self, i):
            self.buffer[:] = i
            return self.buffer[:2], self.buffer[:i]

    assert listed(jf.from_source(Reusing())) == [([i, i], [i] * i) for i in range(8)]


def test_an_empty_first_list_does_not_decide_the_dtype():
    ds = jf.from_source([[], [], [0.5]])
    assert ds.spec == jf.Spec((None,), float)
    assert listed(ds) == [[], [], [0.5]]


def test_large_integers_never_become_floats():
    ids = [1, 2**63 + 1, 2**63 + 3]
    assert listed(jf.from_arrays(ids)) == ids
    assert listed(jf.from_arrays([[1], ids])) == [[1], ids]
    with pytest.raises(jf.DataError, match="64 bits"):
        jf.from_arrays([-1, 2**63])


def test_python_numbers_take_the_declared_dtype():
    ds = jf.from_source([(1, [2, 3])], spec=(jf.Spec((), "f4"), jf.Spec((None,), "u1")))
    assert [leaf.dtype for leaf in ds[0]] == [np.float32, np.uint8]


@pytest.mark.parametrize(
    ("bad", "spec", "words"),
    [
        ({"x": np.int32(1)}, None, 'row["x"] has dtype int32, but int64 is expected'),
        ({"x": 0.5}, None, 'row["x"] has dtype float64'),
        ({"x": "1"}, None, 'row["x"] has dtype str'),
        ({"x": [1]}, None, 'row["x"] has shape (1,)'),
        ({"x": None}, None, 'row["x"] holds NoneType'),
        ({"x": 2**70}, None, "does not fit 64 bits"),
        ({"y": 1}, None, "{'y': *}, but {'x': *} is expected"),
        ({"x": 1, "y": 1}, None, "is expected"),
        ((1,), None, "is expected"),
        ({"x": 300}, {"x": jf.Spec((), "u1")}, "300, which does not fit uint8"),
        ({"x": 1e300}, {"x": jf.Spec((), "f4")}, "does not fit float32"),
    ],
)
def test_every_row_is_checked(bad, spec, words):
    good, error = until_error(iter(jf.from_source([{"x": 1}] * 9 + [bad], spec)))
    assert len(good) == 9 and isinstance(error, jf.Error)
    assert words in described(error) and "row 9 of from_source" in described(error)


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: jf.from_arrays({"a": [1, 2], "b": [1]}), r'\["b"\] has 1 rows, but .*"a".* has 2'),
        (lambda: jf.from_arrays({"a": 3}), "scalar"),
        (lambda: jf.from_arrays([np.ones((3, 2)), np.ones(3)]), "pass a tuple"),
        (lambda: jf.from_arrays({}), "at least one field"),
        (lambda: jf.from_arrays([{"a": 1}]), "holds dict"),
        (lambda: jf.from_arrays(["a", 1]), "holds int, str"),
        (lambda: jf.from_arrays([1, "a"]), "holds int, str"),
        (lambda: jf.from_arrays([np.ones(1, "i4"), np.ones(1, "f4")]), "has dtype float32"),
        (lambda: jf.Ragged([1, 2], [0, 2, 1]), "fall from 2 to 1"),
        (lambda: jf.Ragged([1, 2], [0, 3]), "from 0 to 3"),
        (lambda: jf.Ragged([1, 2], [0.0, 2.0]), "integers"),
        (lambda: jf.Spec((-1,), int), "None for a free one"),
        (lambda: jf.Spec((), object), "NumPy dtype, str or bytes"),
        (lambda: jf.from_source([1], spec=int), "jf.Spec"),
    ],
)
def test_bad_descriptions_are_refused(build, words):
    with pytest.raises(jf.SpecError, match=words):
        build()
