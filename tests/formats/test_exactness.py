"""Every row and value of a file arrives as it was written, or there is an error."""

import base64
import bz2
import datetime
import gzip
import io
import json
import lzma

import hypothesis
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import strategies as st

import jaxfeed as jf
from jaxfeed.api.plan import node_of
from jaxfeed.runtime.context import Context
from jaxfeed.storage import compression, limits
from jaxfeed.storage.paths import Finder
from tests.formats.writing import saved
from tests.support import listed, until_error

ODD = 2**53 + 1


def xs(data):
    return [row["x"] for row in listed(data)]


def parquets(folder, *columns, **options):
    for number, column in enumerate(columns):
        pq.write_table(pa.table({"x": column}), folder / f"{number}.parquet", **options)
    return folder


def ipc(column, new=pa.ipc.new_stream):
    table, sink = pa.table({"x": column}), io.BytesIO()
    with new(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress])
def test_every_stream_of_a_compressed_file_is_read(compress, tmp_path):
    streams = [compress(text) for text in (b"", b"a\n", b"b\n" * 99, b"c\n")]
    assert len(jf.read_text(saved(tmp_path / "a", bytes(8).join(streams) + bytes(4)))) == 101
    damaged = streams[2][:20] + bytes(4) + streams[2][24:]
    for number, rest in enumerate([damaged + streams[3], streams[2][:-9], b"other data"]):
        data = jf.read_text(saved(tmp_path / str(number), streams[1] + rest))
        assert isinstance(until_error(iter(data))[1], jf.DataError)


def test_a_long_zstd_window(tmp_path):
    packer = compression.zstd.ZstdCompressor(
        options={compression.zstd.CompressionParameter.window_log: 28}
    )
    data = packer.compress(b"a\nb\n") + packer.flush()
    assert list(jf.read_text(saved(tmp_path / "a", data))) == ["a", "b"]


def test_a_bomb_is_refused_before_it_is_stored(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "UNPACKED_BYTES", 1 << 24)
    monkeypatch.setattr(compression, "_SUSPECT_BYTES", 1 << 20)
    file = Finder("test").files(saved(tmp_path / "a", bz2.compress(bytes(1 << 25))))[0]
    sizes = []
    with pytest.raises(jf.DataError, match="more than the limit"):
        for chunk in compression.chunks(file, lambda size: None):
            sizes.append(len(chunk))
    assert sum(sizes) <= 1 << 21


def test_arrow_files_end_to_end(tmp_path):
    assert xs(jf.read_arrow(saved(tmp_path / "a", ipc([1]) + ipc([2, 3]) + bytes(8)))) == [1, 2, 3]
    rows, error = until_error(iter(jf.read_arrow(saved(tmp_path / "b", ipc([1]) + ipc(["a"])))))
    assert len(rows) == 1 and "other columns" in str(error)
    with pytest.raises(jf.DataError, match="several Arrow files"):
        jf.read_arrow(saved(tmp_path / "c", ipc([1], pa.ipc.new_file) + ipc([2], pa.ipc.new_file)))


def test_a_permuted_tensor_has_its_logical_axes(tmp_path):
    stored = np.arange(48).reshape(2, 2, 3, 4)
    kind = pa.fixed_shape_tensor(pa.int64(), [2, 3, 4], permutation=[2, 0, 1])
    column = pa.ExtensionArray.from_storage(
        kind, pa.FixedSizeListArray.from_arrays(stored.ravel(), 24)
    )
    assert (
        xs(jf.read_arrow(saved(tmp_path / "a", ipc(column))))
        == stored.transpose(0, 3, 1, 2).tolist()
    )


@pytest.mark.parametrize("year", [1, 1500, 2020, 9999])
def test_int96_timestamps_never_wrap(year, tmp_path):
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    data = jf.read_parquet(parquets(tmp_path, [[{"t": datetime.datetime(year, 1, 2)}]], **options))
    if year == 2020:
        assert data[0]["x"]["t"] == np.datetime64("2020-01-02")
    else:
        with pytest.raises(jf.DataError, match=f"{year:04}-01-02"):
            data[0]


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ([np.int8([1]), np.int64([ODD])], [1, ODD]),
        ([[[1]], [[0.5, 2.0]]], [[1.0], [0.5, 2.0]]),
        ([np.float32([0.5]), [0.1]], [0.5, 0.1]),
        ([[{"a": None}], [{"a": "s", "b": 1}]], [{"a": "", "b": 0}, {"a": "s", "b": 1}]),
    ],
)
def test_shards_take_the_widest_type(columns, expected, tmp_path):
    assert xs(jf.read_parquet(parquets(tmp_path, *columns), nulls="zero")) == expected


def test_but_not_if_a_value_would_change(tmp_path):
    rows, error = until_error(iter(jf.read_parquet(parquets(tmp_path, [1, ODD], [0.5]))))
    assert rows == [{"x": 1}] and f"holds {ODD}" in str(error)
    with pytest.raises(jf.SpecError, match="read the files apart"):
        jf.read_parquet(parquets(tmp_path, ["a"], [b"a"]))


def test_an_image_needs_no_path(tmp_path):
    images = [{"bytes": b"a", "path": None}]
    assert xs(jf.read_parquet(parquets(tmp_path, images))) == [{"bytes": b"a", "path": ""}]


@pytest.mark.parametrize("plaintext_footer", [False, True])
def test_encrypted_parquet_is_refused(plaintext_footer, tmp_path):
    from pyarrow.parquet import encryption

    kms = type(
        "Kms", (encryption.KmsClient,), {"wrap_key": lambda _, key, m: base64.b64encode(key)}
    )
    settings = encryption.EncryptionConfiguration(
        "footer", column_keys={"key": ["x"]}, plaintext_footer=plaintext_footer
    )
    keys = encryption.CryptoFactory(lambda _: kms()).file_encryption_properties(
        encryption.KmsConnectionConfig(), settings
    )
    with pytest.raises(jf.DataError, match="is encrypted"):
        jf.read_parquet(parquets(tmp_path, [1], encryption_properties=keys))


def test_a_dictionary_is_not_expanded_for_a_whole_row_group(tmp_path):
    column = pa.DictionaryArray.from_arrays(np.zeros(5000, "i4"), ["a" * 100_000])
    source = node_of(data := jf.read_parquet(parquets(tmp_path, column, store_schema=False))).op
    assert source.load(source.groups[0], Context())[1] < 1 << 20 and data[9]["x"] == "a" * 100_000


def test_an_npy_header_of_any_size(tmp_path):
    with pytest.raises(jf.DataError, match="header is too long"):
        jf.read_npy(saved(tmp_path / "a", b"\x93NUMPY\3\0\xff\xff\xff\x7f{"))


@pytest.mark.parametrize(
    ("reader", "text"),
    [
        (jf.read_csv, "n,x\n" + f"1,{ODD}\n2,nan\n" * 40),
        (jf.read_jsonl, f'{{"x": {ODD}}}\n{{"x": NaN}}\n' * 40),
    ],
)
def test_a_large_integer_beside_nan(reader, text, tmp_path):
    with pytest.raises(jf.DataError, match="cannot hold exactly"):
        reader(path := saved(tmp_path / "a", text))[np.arange(80)]
    assert xs(reader(path, types={"x": "int64"}, nulls="zero")) == [ODD, 0] * 40


@pytest.mark.parametrize(
    ("reader", "head", "empty", "late"),
    [
        (jf.read_csv, "n,x\n", "1,\n", f"1,{ODD}"),
        (jf.read_jsonl, "", '{"x": null}\n', f'{{"x": {ODD}}}'),
    ],
)
def test_a_column_that_starts_empty(reader, head, empty, late, tmp_path, caplog):
    assert reader(saved(tmp_path / "a", head + empty * 3000 + late), nulls="zero")[3000]["x"] == ODD
    assert not caplog.text
    reader(saved(tmp_path / "b", head + empty * 3))
    assert "no value for ['x']" in caplog.text


@pytest.mark.parametrize("stream", [False, True])
def test_what_a_csv_leaves_in_doubt_is_refused_until_an_option_settles_it(tmp_path, stream):
    def read(text, **options):
        return listed(jf.read_csv(saved(tmp_path / str(len(text)), text), stream=stream, **options))

    assert xs(read('n;x\n1;1,5\n2;"3,25"\n')) == [1.5, 3.25]
    assert xs(read('n,x\n1,"Dear Bo\nYes, come"\n')) == ["Dear Bo\nYes, come"]
    lists = "n|x\n1|1,50\n"
    with pytest.raises(jf.DataError, match="'1,50'.*decimal="):
        read(lists)
    assert xs(read(lists, decimal=",")) + xs(read(lists, types={"x": str})) == [1.5, "1,50"]
    stray = "n,x\n" + "1,a\n" * 2000 + '2,"b\n3,c\n4,5"\n'
    with pytest.raises(jf.DataError, match="line 2002.*quoted=False"):
        read(stray)
    assert [len(read(stray, quoted=quoted)) for quoted in (True, False)] == [2001, 2003]
    with pytest.raises(jf.DataError, match="quoted=False"):
        read('x\tn\n"It was\t\n1984\t1\nhe left."\t0\n')
    titled = "Notes;\nx;y\nred;blue\n"
    with pytest.raises(jf.DataError, match="title.*skip_lines="):
        read(titled)
    assert xs(read(titled, skip_lines=1)) == ["red"]


def test_a_further_column_of_one_streamed_csv_is_refused(tmp_path):
    for number in range(12):
        saved(tmp_path / f"{number:02}.csv", "x,late\n1,2\n" if number == 1 else "x\n1\n")
    with pytest.raises(jf.DataError, match="'late'.*columns="):
        list(jf.read_csv(tmp_path, stream=True))
    assert xs(jf.read_csv(tmp_path, ["x"], stream=True)) == [1] * 12


def test_a_decimal_that_a_float_would_round_is_a_bad_record():
    rows = jf.from_table(
        pa.table({"x": pa.array([2**60, None, ODD], pa.decimal128(38))}), nulls="zero"
    )
    assert rows[0]["x"] == 2**60 and rows[1]["x"] == 0
    with pytest.raises(jf.DataError, match=f"{ODD}, which float64 would round"):
        rows[2]


def test_a_column_declared_as_text_takes_numbers(tmp_path):
    path = saved(tmp_path / "a", '{"x": "a"}\n{"x": 3}\n{"x": true}\n')
    assert xs(jf.read_jsonl(path, types={"x": str})) == ["a", "3", "true"]


@hypothesis.given(
    st.lists(st.text(), min_size=1, max_size=9),
    st.sampled_from([None, 2]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from([bytes, gzip.compress]),
    st.sampled_from([7, 1 << 20]),
)
def test_a_json_array_reads_as_json_load_does(
    tmp_path_factory, values, indent, encoding, pack, piece
):
    text = json.dumps([{"x": x} for x in values], indent=indent, ensure_ascii=False)
    path = saved(
        tmp_path_factory.mktemp("json") / "a", pack(text.replace("\n", "\r\n").encode(encoding))
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compression, "CHUNK", piece)
        assert [row["x"] for row in jf.read_jsonl(path)] == values


@pytest.mark.parametrize("end", ['{"x": 3', "", "oops]", '{"x": 3}] more'])
def test_a_broken_json_array(end, tmp_path):
    data = jf.read_jsonl(saved(tmp_path / "a", '[{"x": 1}, {"x": 2}, ' + end))
    rows, error = until_error(iter(data))
    assert rows[:2] == [{"x": 1}, {"x": 2}] and "JSON array" in str(error)


@pytest.mark.parametrize("zero", ["-0", "-0.0", "-0e1", "0.0"])
def test_a_json_zero_has_the_same_sign_in_a_large_batch_as_alone(tmp_path, zero):
    (path := tmp_path / "a.jsonl").write_text(f'{{"x": 0.5}}\n{{"x": {zero}}}\n' * 1000)
    rows = jf.read_jsonl(path)
    expected = np.signbit(json.loads(zero))
    assert np.signbit(rows[1]["x"]) == np.signbit(rows.batch(2000)[0]["x"][1]) == expected
