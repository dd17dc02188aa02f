"""The quick ways of copying rows, against plain NumPy."""

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

import jaxfeed as jf
from jaxfeed.ops import gathering
from jaxfeed.rows import kernels, streaming  # noqa: F401  (once loaded, kernels are always used)
from tests.support import listed


@hypothesis.given(
    st.integers(64, 300),
    st.integers(0, 63),
    st.sampled_from([("u1", "u1"), ("u2", "i4"), ("u2", "u4"), ("f8", "f8")]),
    st.lists(st.integers(0, 9), min_size=1, max_size=9),
)
def test_streaming_writes_its_rows_and_nothing_else(width, shift, dtypes, index):
    source = np.random.default_rng(0).integers(1 << 16, size=(10, width)).astype(dtypes[0])
    whole = np.full(shift + len(index) * width + 64, 77, dtypes[1])
    expected = whole.copy()
    expected[shift:-64] = source[index].ravel()
    streaming.gather(source, np.array(index), whole[shift:-64].reshape(-1, width))
    assert np.array_equal(whole, expected)


@pytest.mark.parametrize("dtype", ["uint16", ">u2", "int16", "uint8"])
@pytest.mark.parametrize("files", [1, 3])
def test_large_batches_of_tokens(tmp_path, dtype, files):
    rows = np.random.default_rng(0).integers(1 << 16, size=(1200, 1025)).astype(dtype)
    for number, part in enumerate(np.split(rows, files)):
        part.tofile(tmp_path / f"{number}.bin")
    plan = jf.read_tokens(f"{tmp_path}/*.bin", dtype=dtype, length=1025, astype="int32")
    for batch, index in zip(plan.shuffle(0).batch(400), jf.arange(1200).shuffle(0).batch(400)):
        assert batch.dtype == np.int32 and np.array_equal(batch, rows[index])


@hypothesis.given(
    st.integers(1, 9),
    st.integers(1, 40),
    st.sampled_from(["keep", "drop"]),
    st.sampled_from([0, 2]),
    st.integers(0, 5),
)
def test_fused_index_maps_give_what_each_would(size, span, remainder, threads, skip):
    def plan(rows):
        rows = jf.zip((rows.shuffle(0)[3:], rows.repeat())).shuffle(1, block=4).repeat(3)
        return rows.batch(size, remainder).skip(skip).repeat(2)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gathering, "_SPAN_ROWS", span)
        patch.setattr("jaxfeed.iteration.units._MOST_ITEMS", 4)
        fused = plan(jf.from_arrays(np.arange(50))).iterate(jf.Threads(threads))
        plain = iter(plan(jf.arange(50)))
        assert listed(fused) == listed(plain)
        assert fused.stats()["dropped_rows"] == plain.stats()["dropped_rows"]


@pytest.mark.parametrize("fill", [0, -0.0, 5])
@pytest.mark.parametrize("width", [40, 1501])
def test_padding_from_borrowed_rows_leaves_no_stale_bytes(fill, width):
    lengths = np.arange(1003) % 40
    column = jf.Ragged(
        np.arange(1.0, 2 * lengths.sum() + 1).reshape(-1, 2), np.cumsum([0, *lengths])
    )
    batches = jf.from_arrays({"x": column}).padded_batch(
        200, pad_to=width, fill=fill, remainder="pad"
    )
    expected = np.full((1200, width, 2), fill, float)
    for number, row in enumerate(column):
        expected[number, : len(row)] = row
    found = np.concatenate([batch["x"].copy() for batch in batches.repeat(3)])
    assert found.tobytes() == expected.tobytes() * 3


@pytest.mark.parametrize("dtype", ["u1", "bool", "f8", "bfloat16", "M8[s]"])
@pytest.mark.parametrize("side", [0, 3, 150])
def test_a_function_may_return_views_of_any_layout(dtype, side):
    images = np.random.default_rng(0).integers(3, size=(9, side, side)).astype(dtype)
    turned = jf.from_arrays(images).map(lambda x: {"x": x.T[::-1], "y": np.asarray(x.size)})
    batch = turned.batch(9)[0]
    assert batch["x"].tobytes() == images.transpose(0, 2, 1)[:, ::-1].tobytes()
    assert batch["y"].tolist() == [side * side] * 9
