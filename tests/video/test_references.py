"""Video by path and by time, against every frame as PyAV decodes it."""

import functools
import io

import av
import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxfeed as jf
from jaxfeed.video import files, scanned
from tests.formats.writing import encoded, picture
from tests.support import described, listed
from tests.video.test_video import COUNT, KINDS, every_frame, video


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("videos")
    for kind in KINDS:
        (folder / kind).write_bytes(video(kind))
    (folder / "cut").write_bytes(video(first=-3))
    return folder


@pytest.mark.parametrize("kind", [*KINDS, "cut"])
@settings(max_examples=15)
@given(st.lists(st.integers(0, COUNT - 4), min_size=1, max_size=6), st.sampled_from([0, 0.5, 0.9]))
def test_the_frames_on_show_are_those_of_a_whole_decode(root, kind, numbers, late):
    expected = every_frame((root / kind).read_bytes())[numbers]
    seconds = ((np.array(numbers) + late) / 25).astype("f4")
    assert np.array_equal(jf.video.decode(kind, seconds=seconds, root=root), expected)
    assert np.array_equal(jf.video.decode((root / kind).read_bytes(), seconds=seconds), expected)
    assert np.array_equal(jf.video.decode(kind, numbers, root=root), expected)


@pytest.mark.parametrize("kind", KINDS)
def test_info_and_the_last_frame(root, kind):
    info = jf.video.info({"video": kind}, root=root)
    assert info == {"height": 48, "width": 64, "rate": 25, "seconds": pytest.approx(1.6, abs=0.1)}
    assert jf.video.length(kind, root=root) == COUNT
    last = jf.video.decode(kind, seconds=[1.59], root=root)
    assert np.array_equal(last, every_frame(video(kind))[-1:])
    for second in (1.61, 99, -1, np.nan):
        with pytest.raises(jf.DataError, match=f"no frame at {second}"):
            jf.video.decode(kind, seconds=[0, second], root=root)


@pytest.mark.parametrize("format", ["mp4", "matroska"])
def test_frames_at_uneven_times(format):
    times = np.cumsum([0, *np.random.default_rng(0).integers(1, 4, COUNT - 1)])
    with av.open(file := io.BytesIO(), "w", format=format) as container:
        stream = container.add_stream("libx264", 25, {"g": "8"}, width=64, height=48)
        for number, time in enumerate(times.tolist()):
            frame = av.VideoFrame.from_ndarray(np.roll(picture(), number, 1), "rgb24")
            frame.pts = time
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    frames = every_frame(data := file.getvalue())
    for tick in range(times[-1] + 1):
        number = times.searchsorted(tick, "right") - 1
        assert np.array_equal(jf.video.decode(data, seconds=[tick / 25])[0], frames[number])
        assert np.array_equal(jf.video.decode(data, [number])[0], frames[number])


def test_indexed_files_are_never_scanned_and_hold_no_descriptor(root, monkeypatch):
    monkeypatch.delattr(scanned.Scanned, "numbered")
    monkeypatch.delattr(scanned.Scanned, "at_times")
    jf.video.decode(video(), [31])
    for number in range(files._FEWEST_KEPT + psutil.cpu_count() + 1):
        (root / str(number)).write_bytes(video("vp9"))
        jf.video.decode(str(number), seconds=[1], root=root)
    assert len(files._idle) <= max(files._FEWEST_KEPT, psutil.cpu_count())
    assert not [file for file in psutil.Process().open_files() if str(root) in file.path]


def test_a_file_that_is_replaced_is_opened_anew(tmp_path):
    for count in (COUNT, 12):
        (tmp_path / "a.mp4").write_bytes(video(count=count))
        assert jf.video.length("a.mp4", root=tmp_path) == count


@pytest.mark.parametrize("executor", [jf.Threads(3), jf.Processes(1)])
def test_missing_and_damaged_files_are_named_or_skipped(root, executor):
    (root / "damaged").write_bytes(video()[:2000])
    paths = ["h264", "absent", "damaged", "vp9", "../h264", "hevc"]
    decode = functools.partial(jf.video.decode, seconds=[1], root=root)
    rows = jf.from_arrays({"video": paths})
    for number, words in {1: "no file 'absent'", 2: "damaged'", 4: "leaves root"}.items():
        with pytest.raises(jf.DataError) as error:
            rows.map(decode)[number]
        assert words in described(error.value) and f"row {number}" in described(error.value)
    with rows.map(decode, on_error="skip").batch(2, "pad", lanes=2).iterate(executor) as batches:
        assert sum(sum(batch["valid"]) for batch in listed(batches)) == 3


@pytest.mark.parametrize(
    "path", ["..", "a/../../b", "/etc/passwd", "file:///b", "a\0", "x::s3://b"]
)
@pytest.mark.parametrize("decode", [jf.image.decode, jf.video.decode, jf.audio.info])
def test_a_path_must_stay_below_the_root(tmp_path, path, decode):
    with pytest.raises(jf.DataError, match="leaves root"):
        decode(path, root=tmp_path)


def test_a_wrong_root_is_not_skipped(tmp_path):
    with pytest.raises(jf.DataError, match="no file"):
        jf.image.decode("a" * 300, root=tmp_path)
    with pytest.raises(jf.SpecError, match="which is no folder"):
        jf.image.decode("a.png", root=tmp_path / "absent")


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_images_by_path(tmp_path, format):
    (tmp_path / "a b").write_bytes(data := encoded(picture(), format))
    row, rng = {"in": {"image": "c/../a b"}}, np.random.default_rng
    assert jf.image.info(row, field="in/image", root=tmp_path) == {"height": 48, "width": 64}
    assert jf.image.info(data) == {"height": 48, "width": 64}
    cropped = jf.image.random_resized_crop(row, rng(0), 8, field="in/image", root=tmp_path)
    assert np.array_equal(cropped["in"]["image"], jf.image.random_resized_crop(data, rng(0), 8))
    frames = jf.image.decode([str(tmp_path / "a b"), ""], root=tmp_path)
    assert np.array_equal(frames[0], jf.image.decode(data)) and not frames[1].any()
