"""WebDataset tars and image folders."""

import gzip
import io
import tarfile

import pytest

import jaxfeed as jf
from jaxfeed.storage import limits
from tests.formats.writing import encoded, picture, public, saved, tar
from tests.support import described, listed, until_error

MEMBERS = [(f"d.1/{n}.{ext}", b"%d" % n * 600) for n in range(6) for ext in ("JPG", "seg.png")]
SAMPLES = [
    {"__key__": f"d.1/{n}"} | dict.fromkeys(("jpg", "seg.png"), b"%d" % n * 600) for n in range(6)
]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_samples_despite_litter_and_any_order(pack, tmp_path):
    litter = [
        ("d.1/._0.JPG", b"x"),
        (".DS_Store", b"x"),
        ("__MACOSX/d.1/0.JPG", b""),
        ("README", b""),
    ]
    for number, members in enumerate([litter + MEMBERS, MEMBERS[::2] + MEMBERS[1::2]]):
        saved(tmp_path / f"shard-0{number}.tar", pack(tar(members)))
    assert list(jf.read_webdataset(tmp_path / "shard-{00..01}.tar")) == SAMPLES * 2
    assert jf.read_webdataset(tmp_path, ["__key__"])[7] == {"__key__": "d.1/1"}


def test_a_member_is_never_written_where_it_points(tmp_path):
    names = [f"../../{tmp_path.name}-escaped.txt", f"{tmp_path}/absolute.txt", "x" * 300 + ".txt"]
    path = saved(tmp_path / "a.tgz", gzip.compress(tar((name, b"x") for name in names)))
    assert [row["__key__"] + ".txt" for row in jf.read_webdataset(path)] == names
    assert list(tmp_path.iterdir()) == [path] and not list(tmp_path.parent.rglob("*-escaped.txt"))


def test_a_missing_member_is_a_null(tmp_path):
    path = saved(tmp_path / "a", tar(MEMBERS[:2] + MEMBERS[3:]))
    with pytest.raises(jf.DataError, match="sample 1 of .*'jpg' is null or missing"):
        list(jf.read_webdataset(path))
    assert jf.read_webdataset(path, nulls={"jpg": b"\0"})[1] == SAMPLES[1] | {"jpg": b"\0"}
    assert len(jf.read_webdataset(path, on_error="skip")) == 5


@pytest.mark.parametrize("extra", [0, 100, 700, 1536, 2100])
def test_a_cut_tar_is_never_taken_for_a_whole_one(extra, tmp_path):
    path = saved(tmp_path / "a", tar(MEMBERS)[: 4 * 3072 + extra])
    before, error = until_error(iter(jf.read_webdataset(path)))
    assert before == SAMPLES[:4] and "sample 4 of" in str(error) and "cut short" in str(error)


def test_other_faults_of_a_tar(tmp_path, monkeypatch):
    with pytest.raises(jf.DataError, match="joined by cat"):
        list(jf.read_webdataset(saved(tmp_path / "a", tar(MEMBERS) * 2)))
    with pytest.raises(jf.DataError, match="not a tar file"):
        jf.read_webdataset(saved(tmp_path / "b", b"text" * 999))
    monkeypatch.setattr(limits, "RECORD_BYTES", 100)
    with pytest.raises(jf.DataError, match="over the limit of 100"):
        list(jf.read_webdataset(saved(tmp_path / "c", tar(MEMBERS))))


def test_links_in_a_tar(tmp_path):
    saved(tmp_path / "d/a.jpg", b"x")
    (tmp_path / "d/b.jpg").symlink_to("a.jpg")
    (tmp_path / "d/c.jpg").hardlink_to(tmp_path / "d/a.jpg")
    (tmp_path / "d/d.jpg").symlink_to("nowhere")
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.add(tmp_path / "d", "d")
    before, error = until_error(iter(jf.read_webdataset(tmp_path / "a.tar", ["jpg"])))
    assert before == [{"jpg": b"x"}] * 3 and "links to no earlier member" in str(error)


def test_public_tars():
    for path in public("webdataset/*"):
        with tarfile.open(path) as archive:
            theirs = {m.name: archive.extractfile(m).read() for m in archive if m.isfile()}
        rows = [(row.pop("__key__"), row) for row in jf.read_webdataset(path)]
        assert {f"{key}.{ext}": data for key, row in rows for ext, data in row.items()} == theirs


@pytest.fixture
def folder(tmp_path):
    for number, name in enumerate(["cat/a.JPG", "cat/deep/b.png", "emu/c.jpeg", "emu/d.jpg"]):
        saved(tmp_path / name, encoded(picture(20 + number)))
    for name in (
        ".DS_Store",
        "cat/._a.JPG",
        "cat/Thumbs.db",
        "__MACOSX/cat/a.JPG",
        "emu/notes.txt",
    ):
        saved(tmp_path / name, b"litter")
    return tmp_path


def test_images_are_labelled_by_their_folders(folder):
    rows = jf.read_images(folder, classes=["cat", "dog", "emu"]).map(jf.image.decode)
    assert [(len(r["image"]), r["label"]) for r in rows] == [(20, 0), (21, 0), (22, 2), (23, 2)]
    named = jf.read_images(
        folder / "*" / "*.jpg", ["label", "class_name", "path"], classes=["emu", "cat"]
    )
    assert listed(named) == [
        {"label": 1, "class_name": "cat", "path": str(folder / "cat/a.JPG")},
        {"label": 0, "class_name": "emu", "path": str(folder / "emu/d.jpg")},
    ]
    with pytest.raises(jf.SpecError, match="class 'emu', which classes= lacks"):
        jf.read_images(folder, classes=["cat"])
    (folder / "dog").mkdir()
    with pytest.raises(jf.DataError, match="'dog' holds no image"):
        jf.read_images(folder)
    saved(folder / "loose.png", b"x")
    with pytest.raises(jf.DataError, match="has no class"):
        jf.read_images(folder)


def test_an_image_is_the_only_record_of_its_file(folder):
    paths = [str(folder / name) for name in ("emu/c.jpeg", "emu/d.jpg")]
    rows = jf.read_images(folder, ["label", "__file__", "__record__"])
    assert listed(rows)[2:] == [{"label": 1, "__file__": p, "__record__": 0} for p in paths]
    found = jf.read_images(folder).batch(2).source_rows(1)
    assert [(row.path, row.record) for row in found] == [(path, 0) for path in paths]


def test_a_broken_image_is_named_or_skipped(folder):
    path = saved(folder / "emu/c.jpeg", encoded(picture())[:-200])
    before, error = until_error(iter(jf.read_images(folder).map(jf.image.center_crop).batch(1)))
    assert len(before) == 2 and str(path) in described(error) and "cut short" in str(error)
    checked = jf.read_images(folder, on_error="skip").map(jf.image.decode)
    for rows in (checked, jf.read_images(folder).map(jf.image.decode, on_error="skip")):
        with iter(rows) as items:
            assert [len(row["image"]) for row in items] == [20, 21, 23]
            assert items.stats()["bad_records"] == 1


def test_only_data_errors_are_skipped():
    with pytest.raises(ZeroDivisionError):
        list(jf.arange(4).map(lambda i: 1 // int(i - 2), on_error="skip"))


def test_a_stream_refuses_a_sample_whose_members_lie_apart(tmp_path):
    path = saved(tmp_path / "a.tar", tar((name, b"x") for name in ["a.x", "b.x", "a.y", "b.y"]))
    assert [row["__key__"] for row in jf.read_webdataset(path)] == ["a", "b"]
    with pytest.raises(jf.DataError, match=r"'a\.y' .* does not lie beside"):
        list(jf.read_webdataset(path, stream=True))


@pytest.mark.parametrize("stream", [False, True])
def test_extended_headers_are_passed_over_only_if_they_hold_just_times(tmp_path, stream):
    names = ["a", "é", "b" * 120, "c", "d"]
    with tarfile.open(path := tmp_path / "a.tar", "w", format=tarfile.PAX_FORMAT) as archive:
        for number, name in enumerate(names):
            member = tarfile.TarInfo(f"{name}.bin")
            member.size, member.mtime = 256 * number, 1.7e9 + number % 4 / 8
            archive.addfile(member, io.BytesIO(b"x" * member.size))
    rows = jf.read_webdataset(path, ["__key__", "bin"], stream=stream)
    found = [(row["__key__"], row["bin"]) for row in rows]
    assert found == [(name, b"x" * 256 * number) for number, name in enumerate(names)]
