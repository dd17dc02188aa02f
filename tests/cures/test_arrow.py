"""Arrow files, Parquet files and Delta tables that are refused."""

import base64
import decimal
import functools
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather
from pyarrow.parquet import encryption

import jaxfeed as jf
from jaxfeed.storage import limits
from tests.cures.following import follow, refused
from tests.cures.test_readers import parquet
from tests.formats.writing import saved
from tests.support import listed


def arrow(columns, compression="uncompressed"):
    feather.write_feather(pa.table(columns), out := io.BytesIO(), compression)
    return out.getvalue()


def xs(*values):
    return [{"x": value} for value in values]


ODD, ONE = 2**53 + 1, arrow({"x": [1]})
EXACT = pa.array([decimal.Decimal(ODD)], pa.decimal128(20))
DEEP = functools.reduce(lambda inner, _: {"x": inner}, range(limits.NESTING), 1)
TWICE = pa.table([[1], [2], [3]], names=["x", "y", "y"])
# Each is the advice, a reader, the file before and after the repair, and the rows.
REPAIRS = [
    ("Write or copy it again", jf.read_arrow, ONE[:-9], ONE, xs(1)),
    ("Flatten it", jf.read_arrow, arrow({"x": [DEEP]}), ONE, xs(1)),
    (
        "Write it as int64",
        jf.read_parquet,
        parquet({"x": EXACT}),
        parquet({"x": EXACT.cast("int64")}),
        xs(ODD),
    ),
    (
        "or as a string",
        jf.read_parquet,
        parquet({"x": EXACT}),
        parquet({"x": EXACT.cast("string")}),
        xs(str(ODD)),
    ),
]


@pytest.mark.parametrize("case", REPAIRS, ids=[case[0] for case in REPAIRS])
def test_the_advised_repair_gives_the_rows(case, tmp_path):
    words, read, wrong, right, rows = case
    follow(words, lambda data: read(saved(tmp_path / "a", data)), wrong, right, rows)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("words", "read", "data"),
    [
        ("Omit them", jf.read_arrow, arrow(TWICE)),
        ("Omit them", jf.read_parquet, parquet(TWICE)),
        (
            "has the Arrow type month_day_nano_interval. Leave it out of columns=",
            jf.read_arrow,
            arrow({"x": [1], "y": [pa.MonthDayNano([1, 2, 3])]}),
        ),
    ],
)
def test_a_column_that_cannot_be_read_is_left_out(tmp_path, words, read, data, stream):
    path = saved(tmp_path / "a", data)
    follow(words, lambda columns: read(path, columns, stream=stream), None, ["x"], xs(1))


def test_arrow_files_are_kept_separate(tmp_path):
    parts = [ONE, arrow({"x": [2]})]
    separate = [saved(tmp_path / str(n), part) for n, part in enumerate(parts)]
    joined = saved(tmp_path / "joined", b"".join(parts))
    follow("Keep them as separate files", jf.read_arrow, joined, separate, xs(1, 2))


def test_buffers_that_unpack_to_too_much_are_written_plainly(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "UNPACKED_BYTES", 0)
    monkeypatch.setattr(limits, "UNPACKED_RATIO", 2)
    packed = saved(tmp_path / "a", arrow({"x": [1] * 999}, "zstd"))
    plain = saved(tmp_path / "b", arrow(feather.read_table(packed)))
    follow("unpack it yourself", jf.read_arrow, packed, plain, xs(1) * 999)


def test_files_whose_values_fit_no_one_type_are_read_apart(tmp_path):
    paths = [saved(tmp_path / str(x), parquet({"x": [x]})) for x in (ODD, 0.5)]
    refused("Read the files apart", lambda: jf.read_parquet(paths))
    assert [listed(jf.read_parquet(path)) for path in paths] == [xs(ODD), xs(0.5)]


def test_the_splits_of_a_dataset_dict_are_chosen(tmp_path):
    saved(tmp_path / "dataset_dict.json", "{}")
    one, other = (
        saved(tmp_path / name / "data-00000-of-00001.arrow", arrow({"x": [x]})).parent
        for x, name in enumerate(["train", "test"])
    )
    follow("Pass the folder of one", jf.read_arrow, tmp_path, one, xs(0))
    follow("or a list of those", jf.read_arrow, tmp_path, [one, other], xs(0, 1))


class Kms(encryption.KmsClient):
    def wrap_key(self, key, name):
        return base64.b64encode(key)

    def unwrap_key(self, key, name):
        return base64.b64decode(key)


@pytest.mark.parametrize("plaintext_footer", [False, True])
def test_encrypted_parquet_is_written_plainly(tmp_path, plaintext_footer):
    factory, connection = (
        encryption.CryptoFactory(lambda _: Kms()),
        encryption.KmsConnectionConfig(),
    )
    settings = encryption.EncryptionConfiguration(
        "footer", column_keys={"key": ["x"]}, plaintext_footer=plaintext_footer
    )
    keys = factory.file_encryption_properties(connection, settings)
    path = saved(tmp_path / "a", parquet({"x": [1]}, encryption_properties=keys))
    table = pq.read_table(
        path, decryption_properties=factory.file_decryption_properties(connection)
    )
    plain = saved(tmp_path / "b", parquet(table))
    follow("Decrypt it with pyarrow", jf.read_parquet, path, plain, xs(1))


class TestALargeRowGroup:
    ROWS = pa.table({"x": range(200), "y": range(200)})

    @pytest.fixture
    def files(self, tmp_path):
        return [saved(tmp_path / str(n), parquet(self.ROWS, row_group_size=n)) for n in (200, 50)]

    def test_is_written_smaller(self, files, monkeypatch):
        monkeypatch.setattr(limits, "ROW_GROUP_BYTES", 2000)
        follow("Write it with smaller row groups", jf.read_parquet, *files, self.ROWS.to_pylist())

    def test_is_made_to_fit_in_memory(self, files, monkeypatch):
        def in_little_memory(*arguments, read=pq.ParquetFile.read_row_group, **options):
            if (table := read(*arguments, **options)).nbytes > 2000:
                raise MemoryError
            return table

        monkeypatch.setattr(pq.ParquetFile, "read_row_group", in_little_memory)
        follow("or write it with smaller", jf.read_parquet, *files, self.ROWS.to_pylist())
        read = functools.partial(jf.read_parquet, files[0])
        follow("Read fewer columns", read, None, ["x"], xs(*range(200)))


class TestADeltaTable:
    @pytest.fixture
    def table(self, tmp_path):
        """Has the live files 1 and 2, and has removed file 0."""
        actions = [{"add": {"path": f"{n}.parquet"}} for n in range(3)]
        for n, action in enumerate([*actions, {"remove": actions[0]["add"]}]):
            saved(tmp_path / f"table/_delta_log/{n:020}.json", json.dumps(action))
        for n in range(3):
            saved(tmp_path / f"table/{n}.parquet", parquet({"x": [n]}))
        return tmp_path / "table"

    def test_gets_its_missing_file_or_is_read_by_a_list(self, table):
        sound = (path := table / "2.parquet").read_bytes()
        path.unlink()
        words = "Copy it there, or pass the list of files"
        follow(words, jf.read_parquet, table, [table / "1.parquet"], xs(1))
        saved(path, sound)
        assert listed(jf.read_parquet(table)) == xs(1, 2)

    def test_is_copied_again(self, table):
        def read(commit):
            saved(path, commit)
            return jf.read_parquet(table)

        sound = (path := table / f"_delta_log/{3:020}.json").read_bytes()
        follow("Copy the table again", read, sound[:-5], sound, xs(1, 2))

    def test_is_exported(self, table):
        """Delta's library gives the live rows as an Arrow table, which is written beside it."""
        action = {"add": {"path": "1.parquet", "deletionVector": {"cardinality": 1}}}
        saved(table / f"_delta_log/{4:020}.json", json.dumps(action))
        exported = saved(table.parent / "exported/0.parquet", parquet({"x": [2]})).parent
        follow("Export the table", jf.read_parquet, table, exported, xs(2))
