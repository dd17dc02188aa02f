import gzip
import struct
import zlib

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

import jaxfeed as jf
from jaxfeed import Spec
from jaxfeed.readers import framing
from tests.formats.writing import array_record, example, framed, header, public, saved
from tests.support import listed, plain, run_python, until_error

RAW = [bytes([n]) * n for n in range(40)]
PACKINGS = {"plain": bytes, "gzip": gzip.compress, "zlib": zlib.compress}


def read(tmp_path, records, features, **options):
    return jf.read_tfrecord(saved(tmp_path / "a.tfrecord", framed(records)), features, **options)


@pytest.mark.parametrize("packing", PACKINGS)
def test_raw_records_whatever_the_name_says(packing, tmp_path, monkeypatch):
    monkeypatch.setattr(framing, "SCAN_BYTES", 50)
    saved(tmp_path / "a", PACKINGS[packing](framed(RAW)))
    saved(tmp_path / "b", PACKINGS[packing](b""))
    assert list(jf.read_tfrecord([tmp_path / "a", tmp_path / "b", tmp_path / "a"])) == RAW * 2


def test_a_plain_file_that_starts_like_gzip(tmp_path):
    assert len(read(tmp_path, [bytes(0x088B1F)], None)[0]) == 0x088B1F


INTS = st.lists(st.integers(-(2**63), 2**63 - 1) | st.integers(-1, 300), max_size=6)
FLOATS = st.lists(st.floats(width=32, allow_nan=False), max_size=6)
ROW = st.fixed_dictionaries({"i": INTS, "f": FLOATS, "é/b": st.lists(st.binary(), max_size=3)})


@hypothesis.given(st.lists(st.tuples(ROW, st.booleans()), min_size=1, max_size=40))
def test_examples_parse_to_what_was_written(tmp_path_factory, rows):
    records = [example({"other": [1]} | row, packed=packed) for row, packed in rows]
    spec = {"i": Spec((None,), "i8"), "f": Spec((None,), "f4"), "é/b": Spec((None,), bytes)}
    found = read(tmp_path_factory.mktemp("t"), records, spec)
    assert listed(found) == [row for row, _ in rows]
    assert listed(found[np.arange(len(rows))]["i"]) == [row["i"] for row, _ in rows]


def test_shapes_dtypes_and_defaults(tmp_path):
    whole = {
        "n": [-3],
        "grid": [1, 2, 3, 4],
        "boxes": [0.5] * 4,
        "wide": [1] * 4,
        "s": ["é".encode()],
    }
    spec = {
        "n": Spec((), "i1"),
        "grid": Spec((2, 2), "u1"),
        "boxes": Spec((None, 2), "bfloat16"),
        "wide": Spec((2, None), bool),
        "s": Spec((), str),
    }
    defaults = {"n": 7, "grid": 9, "s": "none"}
    rows = read(tmp_path, [example(whole), example({"n": []})], spec, defaults=defaults)
    assert rows.spec == spec
    with iter(rows) as items:
        assert listed(items) == [
            {
                "n": -3,
                "grid": [[1, 2], [3, 4]],
                "boxes": [[0.5] * 2] * 2,
                "wide": [[1, 1]] * 2,
                "s": "é",
            },
            {"n": 7, "grid": [[9, 9]] * 2, "boxes": [], "wide": [[], []], "s": "none"},
        ]
        assert items.stats()["filled_rows"] == 1


def test_joined_examples_merge_and_the_last_value_counts(tmp_path):
    record = example({"a": [1], "b": [2]}) + b"\x78\x05" + example({"a": [3]})
    assert listed(read(tmp_path, [record], dict.fromkeys("ab", Spec((), "i8")))) == [
        {"a": 3, "b": 2}
    ]


def test_sequence_examples(tmp_path):
    steps = {
        "frame": [[1.0, 2.0], [3.0, 4.0]],
        "word": [[b"a"], [b"b"], [b""]],
        "ids": [[1], [2, 3]],
    }
    records = [example({"id": [5]}, steps), example({"id": [6]}, packed=False)]
    spec = {
        "frame": Spec((None, 2), "f4"),
        "word": Spec((None,), bytes),
        "ids": Spec((None, None), "i4"),
    }
    rows = read(tmp_path, records, {"id": Spec((), "i8")}, sequences=spec, defaults={"ids": -1})
    assert listed(rows) == [
        {"id": 5, "frame": steps["frame"], "word": [b"a", b"b", b""], "ids": [[1, -1], [2, 3]]},
        {"id": 6, "frame": [], "word": [], "ids": []},
    ]
    with pytest.raises(jf.DataError, match="list of 1 where 2 are expected.*defaults="):
        read(tmp_path, records, None, sequences=spec)[0]
    with pytest.raises(jf.DataError, match="has a step that holds 2 value"):
        read(tmp_path, records, None, sequences={"frame": Spec((None, 3), "f4")})[0]


@pytest.mark.parametrize(
    ("record", "words"),
    [
        (example({"y": [1]}), "'x' is missing"),
        (example({"x": [1, 2]}), "holds 2 value(s)"),
        (example({"x": [1.0]}), "holds floats, not int16"),
        (example({"x": [70_000]}), "70000, which does not fit int16"),
        (example({"x": [1]})[:-1], "not a well-formed"),
        (b"plain text", "not a well-formed"),
    ],
)
def test_a_bad_example_is_named_or_skipped(record, words, tmp_path):
    records = [example({"x": [n]}) for n in range(9)]
    offset, records[5] = len(framed(records[:5])), record
    before, error = until_error(iter(read(tmp_path, records, {"x": Spec((), "i2")}).batch(2)))
    assert len(before) == 2 and isinstance(error, jf.DataError) and words in str(error)
    assert f"record 5 of '{tmp_path}/a.tfrecord' (offset {offset})" in str(error)
    with iter(read(tmp_path, records, {"x": Spec((), "i2")}, on_error="skip")) as rows:
        assert [row["x"] for row in rows] == [0, 1, 2, 3, 4, 6, 7, 8]
        assert rows.stats()["bad_records"] == 1


def flipped(data, place):
    return data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]


AT = len(framed(RAW[:20]))


@pytest.mark.parametrize(
    ("data", "words", "goes_on"),
    [
        (flipped(framed(RAW), AT + 15), "its CRC is wrong", True),
        (flipped(framed(RAW), AT + 2), "its length has a wrong CRC", True),
        (framed(RAW)[: AT + 20], "cut short", False),
        (framed(RAW)[: AT + 5], "cut short", False),
        (gzip.compress(framed(RAW[:20]))[:-4], "cut short", False),
        (zlib.compress(framed(RAW[:20]))[:-2], "cut short", False),
        (framed(RAW[:20]) + header(1 << 40), "over the limit", False),
    ],
    ids=range(7),
)
def test_damage_comes_after_the_good_records(data, words, goes_on, tmp_path):
    path = saved(tmp_path / "a", data)
    before, error = until_error(iter(jf.read_tfrecord(path).batch(4)))
    assert len(before) == 5 and words in str(error)
    assert f"record 20 of '{path}' (offset {AT}" in str(error)
    assert list(jf.read_tfrecord(path, on_error="skip")) == RAW[:20] + RAW[21:] * goes_on


def test_another_kind_of_file_is_refused_at_once(tmp_path):
    with pytest.raises(jf.DataError, match="is not a TFRecord file"):
        jf.read_tfrecord(saved(tmp_path / "a", "name,age\n" * 9))


@pytest.mark.parametrize(
    "options",
    [
        {"features": {}},
        {"features": {"x": "int64"}},
        {"features": {"x": Spec((None, None), "i8")}},
        {"features": {"x": Spec((), "c8")}},
        {"features": {"x": Spec((2,), "i8")}, "defaults": {"x": [1, 2, 3]}},
        {"features": {"x": Spec((), "i8")}, "defaults": {"y": 1}},
        {"sequences": {"x": Spec((), "i8")}},
        {"on_error": "ignore"},
    ],
)
def test_bad_options_are_refused_before_any_file_is_read(options):
    with pytest.raises((jf.SpecError, TypeError)):
        jf.read_tfrecord("nowhere", **options)


def test_a_directory_prepared_by_tfds(tmp_path):
    folder = tmp_path / "digits" / "1.0.0"
    saved(folder / "dataset_info.json", "{}")
    saved(folder / "digits-test.tfrecord-00000-of-00001", framed([b"t"]))
    for n in range(3):
        saved(folder / f"digits-train.tfrecord-0000{n}-of-00003", framed([b"%d" % n]))
    for found in (
        jf.read_tfrecord(folder / "*-train.*"),
        jf.read_tfrecord(tmp_path, split="train"),
    ):
        assert list(found) == [b"0", b"1", b"2"]
    with pytest.raises(jf.SpecError, match=r"splits \['test', 'train'\]"):
        jf.read_tfrecord(folder)
    (folder / "digits-train.tfrecord-00001-of-00003").unlink()
    with pytest.raises(FileNotFoundError, match="lacks shard 1 of 3"):
        jf.read_tfrecord(folder, split="train")


@pytest.mark.parametrize("options", ["group_size:1", "group_size:7,zstd"])
def test_array_record_uses_the_same_parser(options, tmp_path):
    records = [example({"x": list(range(1, n))}) for n in range(30)]
    paths = [
        array_record(tmp_path / f"a.array_record-0000{n}-of-00002", records, options)
        for n in range(2)
    ]
    assert list(jf.read_array_record(tmp_path)) == records * 2
    rows = jf.read_array_record(paths, {"x": Spec((None,), "i4")})
    assert listed(rows[::-1]) == [{"x": list(range(1, n))} for n in range(30)][::-1] * 2


def test_a_damaged_array_record_file(tmp_path):
    records = [b"record %03d" % n for n in range(30)]
    data = array_record(tmp_path / "a", records, "group_size:1,uncompressed").read_bytes()
    path = saved(tmp_path / "b", flipped(data, data.index(records[9])))
    before, error = until_error(iter(jf.read_array_record(path).batch(4)))
    assert len(before) == 2 and f"record 9 of '{path}'" in str(error)
    assert list(jf.read_array_record(path, on_error="skip")) == records[:9] + records[10:]
    with pytest.raises(jf.DataError, match="cut short"):
        jf.read_array_record(saved(tmp_path / "c", data[:1000]))


def test_public_files():
    from array_record.python.array_record_module import ArrayRecordReader

    for path in public("array_record/*"):
        assert list(jf.read_array_record(path)) == ArrayRecordReader(str(path)).read_all()
    for path in public("tfrecord/*"):
        data = (gzip.decompress if path.suffix == ".gz" else bytes)(path.read_bytes())
        assert framed(jf.read_tfrecord(path)) == data and struct.unpack_from("<Q", data)[0]


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_what_tensorflow_writes_parses_as_tensorflow_parses_it(compression, tmp_path):
    tf = pytest.importorskip("tensorflow")
    rng, records, path = np.random.default_rng(0), [], str(tmp_path / "a")
    with tf.io.TFRecordWriter(path, compression) as writer:
        for n in range(200):
            record = tf.train.SequenceExample()
            feature = record.context.feature
            feature["ids"].int64_list.value.extend(rng.integers(-(2**63), 2**63, n % 7) >> n % 60)
            feature["grid"].float_list.value.extend(rng.normal(size=6))
            feature["name"].bytes_list.value.append(rng.bytes(n % 9))
            if n % 3:
                feature["label"].int64_list.value.append(-n)
            for _ in range(n % 4):
                step = record.feature_lists.feature_list["frames"].feature.add()
                step.float_list.value.extend(rng.normal(size=2))
            records.append(record.SerializeToString())
            writer.write(records[-1])
    fixed = tf.io.FixedLenFeature
    theirs = tf.io.parse_example(
        records,
        {
            "ids": tf.io.RaggedFeature(tf.int64),
            "grid": fixed((2, 3), tf.float32),
            "name": fixed((), tf.string),
            "label": fixed((), tf.int64, 7),
        },
    )
    frames = {"frames": tf.io.FixedLenSequenceFeature((2,), tf.float32, allow_missing=True)}
    _, padded, sizes = tf.io.parse_sequence_example(records, None, frames)
    spec = {
        "ids": Spec((None,), "i8"),
        "grid": Spec((2, 3), "f4"),
        "name": Spec((), bytes),
        "label": Spec((), "i8"),
    }
    rows = jf.read_tfrecord(
        path, spec, sequences={"frames": Spec((None, 2), "f4")}, defaults={"label": 7}
    )
    ours = rows[np.arange(200)]
    assert listed(ours.pop("ids")) == theirs["ids"].to_list()
    assert listed(ours.pop("frames")) == [
        plain(f[:n]) for f, n in zip(padded["frames"], sizes["frames"])
    ]
    assert plain(ours) == {name: theirs[name].numpy().tolist() for name in ours}


@pytest.mark.slow
@pytest.mark.timeout(240)
def test_the_parsers_survive_fuzzing_with_bounds_checks_on():
    done = run_python("tests/formats/fuzz.py", 6000)
    assert done.returncode == 0, done.stderr
