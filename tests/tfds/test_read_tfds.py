import json
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxfeed as jf
from jaxfeed.readers.examples import array_record
from tests.formats import writing
from tests.support import counts, listed, resumed, run_python, until_error
from tests.tfds.preparing import (
    FORMATS,
    IMAGE,
    TEXT,
    episodes,
    feature,
    features,
    numbered,
    prepared,
    sequence,
    tensor,
)

both_ways = pytest.mark.parametrize("stream", [False, True])
every_format = pytest.mark.parametrize("form", FORMATS)


def ids(rows):
    return [int(row["id"]) for row in rows]


def one_feature(folder, described, *examples, **options):
    prepared(folder, features(x=described), {"train": examples})
    return jf.read_tfds(folder, **options)


def zipped(values, dtype):
    return zlib.compress(np.array(values, dtype).tobytes())


def ragged(values, *levels):
    lengths = {f"x/ragged_row_lengths_{n}": level for n, level in enumerate(levels)}
    return {"x/ragged_flat_values": values, **lengths}


VIDEO = feature("Video", "video", {"shape": {"dimensions": ["-1", "4", "4", "3"]}})
SAMPLES = {"dtype": "int64", "encoding": "NONE", "shape": {"dimensions": ["-1"]}}
ZIPPED = tensor("uint8", None, None, encoding="zlib")
KINDS = {
    "scalar": (tensor("bool"), {"x": [1]}, jf.Spec((), bool), True),
    "uint64": (tensor("uint64", 2), {"x": [-1, 1]}, jf.Spec((2,), "u8"), [2**64 - 1, 1]),
    "float64": (tensor("float64", None), {"x": [0.5]}, jf.Spec((None,), "f8"), [0.5]),
    "last axis": (tensor("int8", 2, None), {"x": [1, 2]}, jf.Spec((2, None), "i1"), [[1], [2]]),
    "string": (tensor("string"), {"x": [b"\xff"]}, jf.Spec((), bytes), b"\xff"),
    "text": (TEXT, {"x": ["é".encode()]}, jf.Spec((), str), "é"),
    "label": (feature("ClassLabel", "classLabel", {}), {"x": [2]}, jf.Spec((), "i8"), 2),
    "box": (
        feature("BBoxFeature", "boundingBox", {}),
        {"x": [0.5] * 4},
        jf.Spec((4,), "f4"),
        [0.5] * 4,
    ),
    "image": (IMAGE, {"x": [b"png"]}, jf.Spec((), bytes), b"png"),
    "video": (VIDEO, {"x": [b"a", b"b"]}, jf.Spec((None,), bytes), [b"a", b"b"]),
    "samples": (feature("Audio", "audio", SAMPLES), {"x": [-3]}, jf.Spec((None,), "i8"), [-3]),
    "audio file": (
        feature("Audio", "audio", SAMPLES | {"lazyDecode": True}),
        {"x": [b"wav"]},
        jf.Spec((), bytes),
        b"wav",
    ),
    "bytes": (
        tensor("int16", None, 1, encoding="bytes"),
        {"x": [b"\1\0\2\0"]},
        jf.Spec((None, 1), "i2"),
        [[1], [2]],
    ),
    "zlib": (
        tensor("float64", 2, encoding="zlib"),
        {"x": [zipped([0.1, 2], "f8")]},
        jf.Spec((2,), "f8"),
        [0.1, 2],
    ),
    "free axes": (
        ZIPPED,
        {"x/value": [zipped([1, 2], "u1")], "x/shape": [2, 1]},
        jf.Spec((None, None), "u1"),
        [[1], [2]],
    ),
    "sequence": (sequence(tensor("int32", 2), 1), {"x": [1, 2]}, jf.Spec((1, 2), "i4"), [[1, 2]]),
    "sequence of bytes": (
        sequence(tensor("uint8", None, encoding="bytes")),
        {"x": [b"\1\2", b"\3\4"]},
        jf.Spec((None, None), "u1"),
        [[1, 2], [3, 4]],
    ),
    "sequences": (
        sequence(sequence(tensor("int32"))),
        ragged([1, 2], [1, 1]),
        jf.Spec((None, None), "i4"),
        [[1], [2]],
    ),
    "optional": (tensor("int8", 2, optional=True), {}, jf.Spec((2,), "i1"), [-128, -128]),
    "optional bytes": (
        tensor("int8", 1, optional=True, encoding="zlib"),
        {},
        jf.Spec((1,), "i1"),
        [-128],
    ),
    "subclass": (feature("Mine", "tensor", {"dtype": "int8"}), {"x": [1]}, jf.Spec((), "i1"), 1),
    "translation": (
        feature("Translation", "translation", {"languages": ["en"]}),
        {"x/en": [b"a"]},
        {"en": jf.Spec((), str)},
        {"en": "a"},
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_feature(kind, tmp_path):
    described, example, spec, value = KINDS[kind]
    rows = one_feature(tmp_path, described, example, example)
    assert rows.spec == {"x": spec}
    assert listed(rows) == listed(jf.read_tfds(tmp_path, stream=True)) == [{"x": value}] * 2
    assert listed(rows.padded_batch(2)) == listed(rows.map(lambda row: row).padded_batch(2))


def test_the_older_form_of_features_json(tmp_path):
    def old(name, content):
        return {"type": f"tensorflow_datasets.core.features.some.{name}", "content": content}

    step = old("FeaturesDict", {"type": old("Tensor", {"shape": [2], "dtype": "int32"})})
    members = {
        "features": old("Sequence", {"feature": step, "length": None}),
        "label": old("ClassLabel", {"num_classes": 3}),
        "image/name": old("Text", {}),
    }
    example = {"features/type": [1, 2], "label": [2], "image/name": [b"a"]}
    prepared(tmp_path, old("FeaturesDict", members), {"train": [example]})
    expected = {"features": {"type": [[1, 2]]}, "label": 2, "image/name": "a"}
    assert listed(jf.read_tfds(tmp_path)) == [expected]


def test_columns_name_nested_features_and_spare_unknown_kinds(tmp_path):
    episodes(tmp_path, [1, 2])
    rows = jf.read_tfds(tmp_path, columns=["id", "steps/count", "steps.seen.image"])
    assert listed(rows)[0] == {"id": 0, "steps": {"count": [1], "seen": {"image": [bytes(5)]}}}
    with pytest.raises(jf.SpecError, match=r"no column 'step'.*'steps/seen/depth'"):
        jf.read_tfds(tmp_path, columns="step")

    odd = features(id=tensor("int64"), mesh=feature("Mesh", "jsonFeature", {"json": "{}"}))
    (tmp_path / "features.json").write_text(json.dumps(odd))
    with pytest.raises(jf.SpecError, match=r"'mesh'.*'Mesh'.*'ClassLabel'.*columns="):
        jf.read_tfds(tmp_path)
    assert ids(jf.read_tfds(tmp_path, columns="id")) == [0, 1]


@pytest.mark.parametrize("name", ["x", "x/y", "x.y"])
def test_nulls_names_a_nested_feature_in_any_spelling(tmp_path, name):
    rows = one_feature(tmp_path, features(y=TEXT), {"x/y": [b"a"]}, {}, nulls={name: "-"})
    assert listed(rows) == [{"x": {"y": "a"}}, {"x": {"y": "-"}}]


def test_uneven_and_missing_values_are_filled_only_on_request(tmp_path):
    described, uneven = sequence(sequence(tensor("int32"))), ragged([1, 2, 3], [1, 2])
    with pytest.raises(jf.DataError, match=r"record 0 of .*list of 1 where 2.*nulls="):
        list(one_feature(tmp_path / "a", described, uneven))
    with iter(jf.read_tfds(tmp_path / "a", nulls={"x": -1})) as rows:
        assert listed(rows) == [{"x": [[1, -1], [2, 3]]}]
        assert counts(rows)["filled_rows"] == 1
    with pytest.raises(jf.DataError, match=r"record 1 of .*'x' is missing.*nulls="):
        list(one_feature(tmp_path / "b", TEXT, {"x": [b"a"]}, {}))
    assert listed(jf.read_tfds(tmp_path / "b", nulls="zero")) == [{"x": "a"}, {"x": ""}]


BAD = {
    "do not make the shape": (tensor("int8", 2), {"x": [1]}),
    "does not fit int8": (tensor("int8"), {"x": [200]}),
    "holds floats": (tensor("int8"), {"x": [0.5]}),
    "not UTF-8": (TEXT, {"x": [b"\xff"]}),
    "not zlib": (tensor("int8", encoding="zlib"), {"x": [b"plain"]}),
    "cut short": (tensor("int8", encoding="zlib"), {"x": [zipped([1], "i1")[:-3]]}),
    "2 bytes, which do not make": (
        tensor("int8", encoding="zlib"),
        {"x": [zipped([0] * 999, "i1")]},
    ),
    "over the limit": (ZIPPED, {"x/value": [zipped([1], "u1")], "x/shape": [2**40, 2**40]}),
    r"is \[-1, -1\]": (ZIPPED, {"x/value": [zipped([1], "u1")], "x/shape": [-1, -1]}),
    "lacks the shape": (ZIPPED, {"x/value": [zipped([1], "u1")]}),
    "do not add up": (sequence(sequence(tensor("int8"))), ragged([1], [2, -1])),
    "not a well-formed": (TEXT, b"\xff"),
}


@both_ways
@pytest.mark.parametrize("why", BAD)
def test_a_bad_value_is_named(why, stream, tmp_path):
    with pytest.raises(jf.DataError, match=f"read_tfds: record 0 of .*set-train.*{why}"):
        list(one_feature(tmp_path, *BAD[why], stream=stream))


@pytest.fixture(scope="module", params=FORMATS)
def twenty(request, tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("twenty"), form=request.param)


@given(
    bounds=st.lists(st.none() | st.integers(-20, 20), min_size=2, max_size=2), stream=st.booleans()
)
def test_a_range_is_a_python_slice(twenty, bounds, stream):
    split = "train[{}:{}]".format(*("" if bound is None else bound for bound in bounds))
    if (expected := list(range(20))[slice(*bounds)]) and bounds != [None, None]:
        assert ids(jf.read_tfds(twenty, split, stream=stream)) == expected
    else:
        with pytest.raises(jf.SpecError, match=r"selects no row|is not a split"):
            jf.read_tfds(twenty, split, stream=stream)


@both_ways
def test_percents_shards_and_sums(twenty, stream):
    for split, expected in {
        "train[:12.5%]": [0, 1],  # halves round to even
        "train[:17.5%]": [0, 1, 2, 3],
        "train[-5%:] + test[:1]+train[18:]": [19, 100, 18, 19],
        "train[1shard]": range(7, 13),
        "train[-1shard:]": range(13, 20),
        "all": [*range(20), *range(100, 106)],
    }.items():
        assert ids(jf.read_tfds(twenty, split, stream=stream)) == list(expected)


def test_bad_splits_say_what_there_is(tmp_path):
    numbered(tmp_path)
    for split, message in {
        "dev[:1]": r"no split 'dev'.*\['train', 'test'\]",
        "train[3]": "not a split.*90%",
        "train[1.5:]": "not a split",
        "train+": "not a split",
        "train[:21]": "past the 20 rows",
        "train[:101%]": "past 100%",
    }.items():
        with pytest.raises(jf.SpecError, match=message):
            jf.read_tfds(tmp_path, split)
    with pytest.raises(TypeError, match="one string"):
        jf.read_tfds(tmp_path, ["train"])


@both_ways
def test_state_is_refused_by_another_split_of_the_same_size(twenty, stream):
    state = iter(jf.read_tfds(twenty, "train[:2]", stream=stream)).get_state()
    with pytest.raises(jf.StateError):
        resumed(jf.read_tfds(twenty, "train[2:4]", stream=stream), state)


def test_a_stream_resumes_at_every_row(twenty, monkeypatch):
    monkeypatch.setattr(array_record, "_STREAMED_BYTES", 1)
    monkeypatch.setattr("jaxfeed.readers.framing.SCAN_BYTES", 80)
    rows = jf.read_tfds(twenty, "train[3:17]+test", stream=True).shuffle(0, window=4).repeat(2)
    expected, iterator = ids(rows), iter(rows)
    assert sorted(expected) == sorted([*range(3, 17), *range(100, 106)] * 2)
    for step in range(len(expected)):
        assert ids(resumed(rows, iterator.get_state())) == expected[step:]
        next(iterator)


@pytest.mark.parametrize("root", ["local", "bucket"])
def test_a_data_folder_gives_the_default_config_and_its_highest_version(root, tmp_path, store):
    for count, name in enumerate(("a/small/1.9.0", "a/small/1.10.0", "a/big/2.0.0", "b/1.0.0"), 3):
        numbered(tmp_path / name, count)
    numbered(tmp_path / "a/small/3.0.0.incompleteABC")
    writing.saved(tmp_path / "b/2.0.0/notes.txt", "unfinished")

    def read(name):
        store.put(f"{tmp_path}/", "/data", recursive=True)
        return jf.read_tfds(tmp_path / name if root == "local" else f"counted://data/{name}")

    assert [len(read(name)) for name in ("a/small", "a/small/1.9.0", "a/big/", "b")] == [4, 3, 5, 6]
    with pytest.raises(jf.SpecError, match=r"several.*\['big', 'small'\]"):
        read("a")
    with pytest.raises(jf.SpecError, match=r"several.*\['a/big', 'a/small', 'b'\]"):
        read("")
    writing.saved(tmp_path / "a/.config/metadata.json", '{"default_config_name": "small"}')
    assert len(read("a")) == 4
    with pytest.raises(FileNotFoundError, match="does not exist"):
        read("c")
    with pytest.raises(FileNotFoundError, match=r"holds no dataset_info\.json"):
        read("b/2.0.0")


@both_ways
def test_a_bucket_reads_as_a_disk_does(twenty, store, stream):
    store.put(f"{twenty}/", "/data", recursive=True)
    assert ids(jf.read_tfds("counted://data", "train[5:]", stream=stream)) == list(range(5, 20))


@both_ways
def test_a_missing_shard_is_named_if_the_split_needs_it(tmp_path, stream):
    (numbered(tmp_path) / "set-train.tfrecord-00001-of-00003").unlink()
    with pytest.raises(FileNotFoundError, match=r"set-train\.tfrecord-00001-of-00003.*again"):
        jf.read_tfds(tmp_path, stream=stream)
    assert ids(jf.read_tfds(tmp_path, "train[:2]", stream=stream)) == [0, 1]


@pytest.mark.parametrize("name", ["features.json", "dataset_info.json"])
@pytest.mark.parametrize("text", ["{", "[1]", "{}", '{"splits": 3, "featuresDict": 3}'])
def test_damaged_metadata_is_named(name, text, tmp_path):
    (numbered(tmp_path) / name).write_text(text)
    with pytest.raises(jf.DataError, match=name):
        jf.read_tfds(tmp_path)


def test_other_templates_and_formats(tmp_path):
    info = json.loads((numbered(tmp_path, 3, shards=1) / "dataset_info.json").read_text())
    info["splits"][0]["filepathTemplate"] = "{SPLIT}_{SHARD_INDEX}.{FILEFORMAT}"
    (tmp_path / "set-train.tfrecord-00000-of-00001").rename(tmp_path / "train_00000.tfrecord")
    (tmp_path / "dataset_info.json").write_text(
        json.dumps(info := info | {"fileFormat": "riegeli"})
    )
    with pytest.raises(jf.SpecError, match=r"'riegeli'.*'array_record'"):
        jf.read_tfds(tmp_path)
    info["alternativeFileFormats"] = ["tfrecord"]
    (tmp_path / "dataset_info.json").write_text(json.dumps(info))
    assert ids(jf.read_tfds(tmp_path)) == [0, 1, 2]


@both_ways
@every_format
def test_a_skipped_record_moves_no_row_to_another_split(form, stream, tmp_path):
    examples = [b"\xff" if n in (1, 4) else {"id": [n]} for n in range(8)]
    prepared(tmp_path, features(id=tensor("int64")), {"train": examples}, form)
    rows, error = until_error(iter(jf.read_tfds(tmp_path, "train[2:]", stream=stream)))
    assert ids(rows) == [2, 3] and "record 4 of" in str(error)
    with iter(jf.read_tfds(tmp_path, "train[2:6]", on_error="skip", stream=stream)) as kept:
        assert ids(kept) == [2, 3, 5]
        assert counts(kept)["bad_records"] == 1


@both_ways
@pytest.mark.parametrize("cut", [0, 5])
def test_a_shard_that_was_cut_short_loses_no_row_in_silence(cut, stream, tmp_path):
    shard = numbered(tmp_path) / "set-train.tfrecord-00000-of-00003"
    shard.write_bytes(shard.read_bytes()[: shard.stat().st_size // 7 * 4 + cut])
    rows, error = until_error(iter(jf.read_tfds(tmp_path, stream=stream)))
    assert ids(rows) == [0, 1, 2, 3]
    assert isinstance(error, jf.DataError) and f"record 4 of '{shard}'" in str(error)
    with iter(jf.read_tfds(tmp_path, on_error="skip", stream=stream)) as kept:
        assert ids(kept) == [0, 1, 2, 3, *range(7, 20)]
        assert counts(kept)["bad_records"] == 3


@both_ways
@every_format
def test_a_shard_with_too_many_records_is_refused(form, stream, tmp_path, monkeypatch):
    monkeypatch.setattr(array_record, "_STREAMED_BYTES", 1)
    info = numbered(tmp_path, 6, form, 1) / "dataset_info.json"
    info.write_text(info.read_text().replace('"6"', '"3"'))
    with pytest.raises(jf.DataError, match="more than the 3 records"):
        list(jf.read_tfds(tmp_path, stream=stream))


@pytest.mark.slow
def test_processes_and_workers_give_the_same_batches(tmp_path):
    episodes(tmp_path, [4, 9, 2, 7])
    columns = ["id", "steps/action", "steps/seen/image"]
    runs = jf.read_tfds(tmp_path, "train[1:]", columns).sliding(3, within="steps", pad=True)
    streamed = jf.read_tfds(tmp_path, "train[1:]", columns, stream=True).map(lambda row: row["id"])
    for plan in (runs.sample(np.arange(len(runs)), 0).repeat(2).batch(4), streamed.batch(2)):
        expected = listed(plan)
        with plan.iterate(jf.Processes(2)) as batches:
            assert listed(batches) == expected
        with jf.Worker(plan, "127.0.0.1:0") as worker:
            assert listed(jf.connect(worker.address)) == expected


def test_tensorflow_is_not_imported(tmp_path):
    code = f"""
        import sys, jaxfeed as jf
        assert len(list(jf.read_tfds({str(numbered(tmp_path))!r}))) == 20
        assert not [name for name in sys.modules if name.startswith("tensorflow")]
    """
    assert (done := run_python(code=code)).returncode == 0, done.stderr


def test_a_pattern_that_matches_several_datasets_is_refused(tmp_path):
    numbered(tmp_path / "1.0.0", shards=2)
    assert len(jf.read_tfds(tmp_path / "1.*")) == 20
    numbered(tmp_path / "1.1.0", shards=3)
    with pytest.raises(jf.SpecError, match="matches 2 folders"):
        jf.read_tfds(tmp_path / "1.*")


def test_columns_that_are_no_names_are_refused(tmp_path):
    with pytest.raises(TypeError, match="columns is 5"):
        jf.read_tfds(numbered(tmp_path), columns=5)
