import functools
import io

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import jaxfeed as jf
from jaxfeed.storage import limits
from tests.formats.writing import encoded, picture

COUNT = 40
KINDS = {
    "h264": ("mp4", "libx264", {"x264-params": "keyint=10:scenecut=0"}),
    "open GOP": ("matroska", "libx264", {"x264-params": "keyint=10:open-gop=1:b-adapt=0"}),
    "hevc": ("mp4", "libx265", {"x265-params": "keyint=10:log-level=none:pools=none"}),
    "intra refresh": ("mp4", "libx264", {"x264-params": "intra-refresh=1:keyint=12"}),
    "vp8": ("webm", "libvpx", {"g": "10"}),
    "vp9": ("webm", "libvpx-vp9", {"g": "10", "cpu-used": "8"}),
    "avi": ("avi", "libx264", {"g": "10"}),
    "mpeg4": ("avi", "mpeg4", {"g": "10"}),
    "transport": ("mpegts", "libx264", {"g": "10"}),
    "raw": ("h264", "libx264", {"g": "10"}),
}


@functools.cache
def video(kind="h264", count=COUNT, first=0):
    """Frames before time 0 are hidden by an edit list, as when a clip is cut without encoding."""
    format, codec, options = KINDS[kind]
    with av.open(file := io.BytesIO(), "w", format=format) as container:
        stream = container.add_stream(codec, 25, options, width=64, height=48)
        for number in range(count):
            frame = av.VideoFrame.from_ndarray(np.roll(picture(), number, 1), "rgb24")
            frame.pts = first + number
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return file.getvalue()


@functools.cache
def every_frame(data):
    with av.open(io.BytesIO(data)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(st.integers(-COUNT, COUNT - 1), min_size=1, max_size=5))
def test_chosen_frames_are_those_of_a_full_decoding(kind, frames):
    assert np.array_equal(jf.video.decode(video(kind), frames), every_frame(video(kind))[frames])


@pytest.mark.parametrize("kind", KINDS)
def test_all_frames_and_slices(kind):
    assert jf.video.length(data := video(kind)) == COUNT
    assert np.array_equal(jf.video.decode(data), every_frame(data))
    assert np.array_equal(jf.video.decode(data, np.s_[3::7]), every_frame(data)[3::7])


def test_frames_that_an_edit_list_hides_do_not_count():
    assert jf.video.length(data := video(first=-4)) == len(every_frame(data)) == COUNT - 4
    assert np.array_equal(jf.video.decode(data, [0, 20]), every_frame(data)[[0, 20]])


def spoiled(data, numbers):
    """Overwrites the packets at these places in the file."""
    with av.open(io.BytesIO(data)) as container:
        packets, out = list(container.demux(video=0)), bytearray(data)
    for packet in (packets[number] for number in numbers):
        out[packet.pos : packet.pos + packet.size] = b"\xff" * packet.size
    return bytes(out)


def test_only_the_packets_that_are_needed_are_decoded(capfd):
    data = spoiled(video(), [*range(10, 20), *range(31, 40)])
    assert np.array_equal(jf.video.decode(data, [30, 5, 22]), every_frame(video())[[30, 5, 22]])
    with pytest.raises(jf.DataError, match="damaged"):
        jf.video.decode(data, [15])
    assert capfd.readouterr().err == ""


def test_sizes_rows_and_sequences_of_images():
    frames = every_frame(video())[:3]
    expected = [Image.fromarray(frame).resize((20, 10), Image.BICUBIC) for frame in frames[::-2]]
    for value in (video(), frames, np.array([encoded(frame, "PNG") for frame in frames], object)):
        row = jf.video.decode(
            {"mp4": value}, [2, 0], (10, 20), field="mp4", interpolation="bicubic"
        )
        assert np.array_equal(row["mp4"], expected)
    assert jf.video.length({"video": frames})["frames"] == 3


def test_lengths_plan_batches_in_processes():
    rows = jf.from_arrays({"video": [video(count=n) for n in (2, 7, 3, 6)]}).map(jf.video.length)
    rows = rows.map(functools.partial(jf.video.decode, size=8), lengths_from="frames")
    with rows.bucket([4, 8], batch_size=2).iterate(jf.Processes(1)) as batches:
        found = {batch["video"].shape: sorted(batch["frames"]) for batch in batches}
    assert found == {(2, 4, 8, 8, 3): [2, 3], (2, 8, 8, 8, 3): [6, 7]}


@pytest.mark.parametrize("kind", ["h264", "vp9", "avi"])
def test_damage_is_refused_quietly_or_skipped(kind, capfd):
    whole = video(kind)
    bad = [whole[: len(whole) * 9 // 10], whole[:300], whole[:9], b"", b"<html>"]
    capfd.readouterr()
    for data in bad:
        with pytest.raises(jf.DataError, match="damaged"):
            jf.video.decode(data, [0])
    assert capfd.readouterr().err == ""
    rows = jf.from_arrays({"video": [*bad, whole]}).map(jf.video.decode, on_error="skip")
    assert [len(row["video"]) for row in rows] == [COUNT]


@pytest.mark.parametrize(
    ("format", "codec"), [("gif", "gif"), ("ogg", "libvpx"), ("mpegts", "libx264")]
)
def test_a_cut_within_a_page_or_packet_is_refused(format, codec):
    with av.open(file := io.BytesIO(), "w", format=format) as container:
        stream = container.add_stream(codec, 25, width=64, height=48)
        stream.pix_fmt = "rgb8" if codec == "gif" else "yuv420p"
        for number in range(COUNT):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(picture(), number, 1))))
        container.mux(stream.encode(None))
    whole = file.getvalue()
    assert len(jf.video.decode(whole)) == COUNT
    for lost in (2, 50, 187, len(whole) // 2 | 1):
        with pytest.raises(jf.DataError, match="cut short"):
            jf.video.decode(whole[:-lost], [0])


def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.mp4").write_bytes(video())
    with pytest.raises(jf.DataError, match="is no MP4"):
        jf.video.decode(b"ffconcat version 1.0\nfile other.mp4\n")


def test_limits_are_checked_before_decoding():
    data = spoiled(video(), range(1, COUNT))
    for arguments in ([range(1 << 40)], [[0] * (limits.FRAMES + 1)], [None, 8000]):
        with pytest.raises(jf.DataError, match="over the limit"):
            jf.video.decode(data, *arguments)
    huge = bytearray(encoded(picture(), "GIF"))
    huge[6:10] = (30_000).to_bytes(2, "little") * 2
    with pytest.raises(jf.DataError, match="over the limit"):
        jf.video.decode(huge)


@pytest.mark.parametrize(
    ("frames", "error", "words"),
    [
        ([0, COUNT], jf.DataError, "40 frames, and none at 40"),
        (np.s_[50:], jf.DataError, "none at slice"),
        (16, jf.SpecError, r"range\(16\)"),
        ([0.5], jf.SpecError, "integer indices"),
        ([], jf.SpecError, "one or more"),
    ],
)
def test_bad_indices_are_named(frames, error, words):
    with pytest.raises(error, match=words):
        jf.video.decode(video(), frames)


def test_frames_that_are_all_padding_are_black():
    run = np.array([encoded(picture(), "PNG"), b"", b""], object)
    assert np.array_equal(jf.video.decode(run, [1, 2]), np.zeros((2, *picture().shape)))
    with pytest.raises(jf.DataError, match="'video' has no frames"):
        jf.video.decode(run[1:])


def test_several_fields_give_the_same_frames():
    masks = np.arange(COUNT, dtype="u2").reshape(-1, 1, 1, 1) * np.full((4, 4, 1), 1000, "u2")
    row, both = {"a": {"video": video()}, "mask": masks}, {"a/video": "area", "mask": "nearest"}
    clip = jf.video.decode(row, [7, 3], 8, field=both)
    alone = jf.video.decode(video(), [7, 3], 8, interpolation="area")
    assert np.array_equal(clip["a"]["video"], alone)
    assert clip["mask"][:, 0, 0].tolist() == [[7000], [3000]]
    for field in (["mask"], {}):
        with pytest.raises(jf.SpecError, match="field is"):
            jf.video.decode(row, field=field)


def test_the_length_replaces_no_field():
    with pytest.raises(jf.SpecError, match="already has a field 'frames'"):
        jf.video.length({"frames": video()}, field="frames")


@pytest.mark.parametrize(
    ("format", "codec", "rate"),
    [("h264", "libx264", 10), ("mpeg2video", "mpeg2video", 30), ("mpeg", "mpeg2video", 25)],
)
def test_times_in_a_file_that_has_no_index(format, codec, rate):
    with av.open(file := io.BytesIO(), "w", format=format) as container:
        stream = container.add_stream(codec, rate, width=64, height=48)
        for number in range(COUNT):
            frame = av.VideoFrame.from_ndarray(np.roll(picture(), number, 1), "rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    info = jf.video.info(data := file.getvalue())
    assert (info["rate"], info["seconds"]) == (rate, pytest.approx(COUNT / rate))
    assert np.array_equal(jf.video.decode(data, seconds=[1]), every_frame(data)[[rate]])


def shown_at(times, format, codec, options=None):
    """Returns a video whose frames start at these numbers of 25ths of a second."""
    with av.open(file := io.BytesIO(), "w", format=format) as container:
        stream = container.add_stream(codec, 25, options, width=64, height=48)
        for number, time in enumerate(times):
            frame = av.VideoFrame.from_ndarray(np.roll(picture(), number, 1), "rgb24")
            frame.pts = time
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return file.getvalue()


@pytest.mark.parametrize(("format", "first"), [("matroska", 125), ("flv", 0), ("mpegts", 0)])
def test_info_ends_with_the_last_frame(format, first):
    data = shown_at(range(first, first + 50), format, "libx264")
    assert jf.video.info(data)["seconds"] == pytest.approx(2)
    assert np.array_equal(jf.video.decode(data, seconds=[1.99]), every_frame(data)[-1:])


@pytest.mark.parametrize(("format", "codec"), [("avi", "mpeg4"), ("mpeg", "mpeg2video")])
def test_times_after_a_pause_in_a_file_that_stores_few(format, codec):
    data = shown_at([n + 25 * (n > 10) for n in range(50)], format, codec, {"bf": "2"})
    assert jf.video.info(data)["seconds"] == pytest.approx(3, abs=0.05)
    assert np.array_equal(jf.video.decode(data, seconds=[0.2, 1.7]), every_frame(data)[[5, 17]])


@pytest.mark.parametrize("b_frames", ["0", "2"])
def test_an_avi_file_whose_clock_ticks_faster_than_its_frames(b_frames):
    original = shown_at(range(50), "mp4", "mpeg4", {"bf": b_frames})
    with av.open(io.BytesIO(original)) as source, av.open(file := io.BytesIO(), "w", "avi") as copy:
        stream = copy.add_stream_from_template(source.streams.video[0])
        for packet in filter(lambda packet: packet.size, source.demux()):
            packet.stream = stream
            copy.mux(packet)
    info = jf.video.info(data := file.getvalue())
    assert (info["rate"], info["seconds"]) == (25, pytest.approx(2))
    assert np.array_equal(jf.video.decode(data, seconds=[1, 1.99]), every_frame(data)[[25, 49]])
