import struct

import numpy as np
import pytest

import jaxfeed as jf
import jaxfeed.testing
from tests.support import listed, until_error

SEQUENCES = [[1, 2, 3], [], [40000], list(range(50))] * 10


def write_megatron(prefix, sequences=SEQUENCES, dtype="<u2", code=8):
    lengths = np.array(list(map(len, sequences)), "<i4")
    offsets = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    documents = np.arange(len(lengths) + 1, dtype="<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(documents))
    prefix.with_suffix(".idx").write_bytes(
        header + b"".join(map(bytes, (lengths, offsets, documents)))
    )
    np.array([token for each in sequences for token in each], dtype).tofile(
        prefix.with_suffix(".bin")
    )
    return prefix


def test_megatron_pairs_by_prefix_pattern_or_folder(tmp_path):
    a, b = write_megatron(tmp_path / "a"), write_megatron(tmp_path / "b", [[70000, 1]], "<i4", 4)
    expected = [{"tokens": each} for each in [*SEQUENCES, [70000, 1]]]
    for given in ([a, b], tmp_path, f"{tmp_path}/*", f"{tmp_path}/*.idx", [f"{a}.bin", b]):
        assert listed(jf.read_megatron(given)) == expected
    assert jf.read_megatron(a).spec == {"tokens": jf.Spec((None,), "uint16")}
    jf.testing.check_plan(
        jf.read_megatron(tmp_path, astype="int64").shuffle(0).pack(64).batch(2, "drop")
    )


def test_a_megatron_index_that_does_not_match_is_named(tmp_path):
    prefix = write_megatron(tmp_path / "a")
    index = bytearray(prefix.with_suffix(".idx").read_bytes())
    index[34 + 4 * 6] += 1
    prefix.with_suffix(".idx").write_bytes(index)
    before, error = until_error(iter(jf.read_megatron(prefix)))
    assert len(before) == 6
    assert "sequence 6 of" in str(error)
    prefix.with_suffix(".bin").write_bytes(b"12")
    with pytest.raises(jf.DataError, match="its last row, 39, ends at byte 1080.*has 2 bytes"):
        jf.read_megatron(prefix)
    prefix.with_suffix(".idx").write_bytes(index[:99])
    with pytest.raises(jf.DataError, match="has 99 bytes"):
        jf.read_megatron(prefix)
    prefix.with_suffix(".idx").unlink()
    with pytest.raises(FileNotFoundError, match="needs both a .bin and an .idx"):
        jf.read_megatron(tmp_path)


@pytest.mark.parametrize("files", [1, 2])
@pytest.mark.parametrize(("stride", "unused"), [(64, 39), (65, 25), (100, 350), (1, 0)])
def test_rows_start_every_stride_tokens(tmp_path, files, stride, unused):
    for number in range(files):
        np.arange(1000, dtype="u2").tofile(tmp_path / f"{number}.bin")
    rows = jf.read_tokens(tmp_path / "*", dtype="uint16", length=65, stride=stride, astype="int32")
    expected = [list(range(start, start + 65)) for start in range(0, 936, stride)] * files
    with iter(rows.shuffle(0).batch(4)) as batches:
        assert sorted(row for batch in listed(batches) for row in batch) == sorted(expected)
        assert batches.stats()["unused_tokens"] == unused * files


def test_the_header_of_llm_c_is_skipped_or_refused(tmp_path):
    header = np.zeros(256, "<i4")
    header[:3] = 20240520, 1, 8
    (path := tmp_path / "a.bin").write_bytes(bytes(header) + bytes(np.arange(8, dtype="<u2")))
    assert listed(jf.read_tokens(path, dtype="uint16", length=8, header="llm.c")) == [
        list(range(8))
    ]
    assert len(jf.read_tokens(path, dtype="uint16", length=8, header="none")) == 65
    with pytest.raises(jf.DataError, match='header="llm.c"'):
        jf.read_tokens(path, dtype="uint16", length=8)
    with pytest.raises(jf.DataError, match="holds uint16, not uint32"):
        jf.read_tokens(path, dtype="uint32", length=2, header="llm.c")
