"""Stretches of long recordings, against the same samples of a whole decode."""

import functools
import io

import av
import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxfeed as jf
from jaxfeed.storage import limits

RATE, SECONDS = 16_000, 12
WITH_VIDEO = {"mp4": "aac", "webm": "libopus", "avi": "pcm_s16le", "mpegts": "aac"}
KINDS = ["WAV", "FLAC", "OGG", "MP3", *WITH_VIDEO]


@functools.cache
def recording(kind, seconds=SECONDS, late=0):
    time = np.arange(seconds * RATE) / RATE
    samples = (0.5 * np.sin(2 * np.pi * (20 + time) * time)).astype("f4")
    if kind not in WITH_VIDEO:
        soundfile.write(file := io.BytesIO(), samples, RATE, format=kind)
        return file.getvalue()
    with av.open(file := io.BytesIO(), "w", format=kind) as container:
        frames = container.add_stream(
            "libvpx" if kind == "webm" else "mpeg4", 1, width=16, height=16
        )
        sound = container.add_stream(WITH_VIDEO[kind], RATE, layout="mono")
        for second, own in enumerate(samples.reshape(seconds, 1, RATE)):
            container.mux(frames.encode(av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), "u1"))))
            frame = av.AudioFrame.from_ndarray(own, "flt", "mono")
            frame.sample_rate, frame.pts = RATE, (second + late) * RATE
            container.mux(sound.encode(frame))
        container.mux([*frames.encode(None), *sound.encode(None)])
    return file.getvalue()


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recordings")
    for kind in KINDS:
        (folder / kind).write_bytes(recording(kind))
    return folder


@functools.cache
def whole(kind):
    return jf.audio.decode(recording(kind), RATE)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=12)
@given(st.integers(0, 950), st.integers(10, 200))
def test_a_stretch_is_that_of_the_whole(root, kind, start, length):
    seconds = start / 100, (start + length) / 100
    found = jf.audio.decode(kind, RATE, seconds=seconds, root=root)
    assert np.array_equal(found, jf.audio.decode(recording(kind), RATE, seconds=seconds))
    first = start * 160 + 1024 * (kind == "mpegts")  # its sound starts a frame before the pictures
    expected = whole(kind)[first : first + length * 160]
    assert found.shape == expected.shape
    error = {"webm": 0.02, "mp4": 0.02, "mpegts": 0.02, "OGG": 1e-4, "MP3": 1e-4}.get(kind, 0)
    assert np.abs(found - expected)[50:-50].max() <= error


@pytest.mark.parametrize("kind", KINDS)
def test_info_lengths_and_the_end(root, kind):
    info = jf.audio.info(kind, root=root)
    rate = 48_000 if kind == "webm" else RATE
    assert info == {"rate": rate, "seconds": pytest.approx(SECONDS, abs=0.15)}
    assert jf.audio.length(kind, RATE, root=root) == len(whole(kind))
    last = info["seconds"] - 2, info["seconds"] + 0.001
    assert len(jf.audio.decode(kind, 22_050, seconds=last, root=root)) == round(2.001 * 22_050)
    for seconds in [(11, 13), (50, 51), (50.0, 50.001), (3, 2), (-1, 1)]:
        with pytest.raises(jf.DataError, match=rf"seconds is \({seconds[0]}, {seconds[1]}\)"):
            jf.audio.decode(kind, RATE, seconds=seconds, root=root)


@pytest.mark.parametrize("kind", KINDS)
def test_no_decoder_complains_of_a_seek(root, kind, capfd):
    for start in np.arange(1, 11, 0.37):
        jf.audio.decode(kind, RATE, seconds=(start, start + 0.1), root=root)
    assert not capfd.readouterr().err


@pytest.mark.parametrize("kind", ["mp4", "webm"])
def test_a_videos_sound_keeps_the_time_of_its_frames(kind):
    late = jf.audio.decode(recording(kind, late=1), RATE, seconds=(0, 6))
    assert np.abs(late[: RATE // 2]).max() == 0
    assert np.abs(late[2 * RATE : 5 * RATE] - whole(kind)[RATE : 4 * RATE]).max() < 0.1


@pytest.mark.parametrize("kind", ["FLAC", "OGG"])
def test_a_stretch_of_files_that_were_joined(kind):
    data = recording(kind, 2) + recording(kind, 3)
    expected = jf.audio.decode(data, RATE)[RATE : 4 * RATE]
    assert np.array_equal(jf.audio.decode(data, RATE, seconds=(1, 4)), expected)


@pytest.mark.parametrize("kind", ["FLAC", "mp4"])
def test_the_limit_is_on_what_is_asked_for(root, kind, monkeypatch):
    monkeypatch.setattr(limits, "SAMPLES", 2 * RATE)
    assert len(jf.audio.decode(kind, RATE, seconds=(9, 10), root=root)) == RATE
    with pytest.raises(jf.DataError, match="over the limit"):
        jf.audio.decode(kind, RATE, seconds=(0, 10), root=root)


@pytest.mark.parametrize(("kind", "subtype"), [("OGG", "VORBIS"), ("WAV", "GSM610")])
def test_stretches_where_the_decoder_cannot_seek_truly(tmp_path, kind, subtype):
    noise = np.random.default_rng(0).normal(0, 0.1, 5 * 44_100)
    soundfile.write(tmp_path / "a", noise, 44_100, subtype, format=kind)
    expected = jf.audio.decode("a", None, root=tmp_path)
    for tenth in (1, *range(40, 49)):
        seconds, first = (tenth / 10, (tenth + 1) / 10), tenth * 4410
        for found in (
            jf.audio.decode("a", None, seconds=seconds, root=tmp_path),
            jf.audio.decode((tmp_path / "a").read_bytes(), None, seconds=seconds),
        ):
            assert np.abs(found - expected[first : first + 4410]).max() < 1e-4


def encoded(format, codec, rate=48_000, start=0, is_kept=lambda second: True):
    """Returns 4 s of a chirp, with only the packets whose times are kept."""
    time = np.arange(4 * rate) / rate
    samples = (0.5 * np.sin(2 * np.pi * (200 + 130 * time) * time)).astype("f4")
    with av.open(file := io.BytesIO(), "w", format=format) as container:
        stream, packets = container.add_stream(codec, rate, layout="mono"), []
        for at in range(0, len(samples), 1000):
            frame = av.AudioFrame.from_ndarray(samples[None, at : at + 1000], "flt", "mono")
            frame.sample_rate, frame.pts = rate, at + start * rate
            packets += stream.encode(frame)
        container.mux([p for p in packets + stream.encode(None) if is_kept(p.pts / rate)])
    return file.getvalue()


@pytest.mark.parametrize(
    ("format", "codec", "options"),
    [
        ("oga", "flac", {"rate": 44_100}),
        ("opus", "libopus", {"start": 5}),
        ("webm", "libopus", {"start": 5}),
        ("webm", "libopus", {"is_kept": lambda second: not 0.6 < second < 1.1}),
        ("matroska", "libmp3lame", {"rate": 16_000}),
        ("avi", "pcm_s16le", {"rate": 16_000}),
        ("mpeg", "mp2", {}),
        ("mp2", "mp2", {"rate": 44_100}),
    ],
)
def test_stretches_and_info_agree_with_the_whole(format, codec, options):
    data = encoded(format, codec, **options)
    expected, info = jf.audio.decode(data, None), jf.audio.info(data)
    assert info["seconds"] == pytest.approx(len(expected) / info["rate"], abs=0.002)
    assert info["seconds"] == pytest.approx(4, abs=0.05)
    for start in (0.25, 2, 3.5, 3.75):
        found = jf.audio.decode(data, None, seconds=(start, start + 0.2))
        first = round(start * info["rate"])
        assert np.abs(found - expected[first : first + len(found)]).max() < 0.01


def test_an_encoding_that_cannot_be_decoded_is_named_and_can_be_skipped():
    files = [encoded("caf", "alac"), encoded("caf", "pcm_s16le")]
    decode = functools.partial(jf.audio.decode, rate=None)
    with pytest.raises(jf.DataError, match="encoding that libsndfile cannot decode"):
        decode(files[0])
    (kept,) = jf.from_arrays(np.array(files, object)).map(decode, on_error="skip")
    assert np.array_equal(kept, decode(files[1]))
