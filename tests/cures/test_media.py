"""Sounds, images and videos that are refused for their form or their size."""

import functools
import io

import av
import numpy as np
import pytest
import soxr
from PIL import Image

import jaxfeed as jf
from jaxfeed.storage import limits
from tests.audio.test_stretches import RATE, recording
from tests.cures.following import follow, refused
from tests.formats.writing import encoded, picture, saved
from tests.support import listed
from tests.video.test_unusual_files import sound
from tests.video.test_video import COUNT, every_frame, video

PIXELS = picture(16, 16)
PNG = encoded(PIXELS, "PNG")


def mapped(function, *values, on_error="raise", **options):
    return jf.from_source(values).map(functools.partial(function, **options), on_error=on_error)


@pytest.mark.parametrize(
    ("function", "make", "length"),
    [
        (jf.audio.length, lambda: sound("WAV"), 16_000),
        (lambda *a: len(jf.video.decode(*a)), video, COUNT),
    ],
    ids=["audio", "video"],
)
def test_a_function_that_is_not_random_goes_to_map(function, make, length):
    rows = jf.from_arrays([make()])
    refused("Give it to map, not to random_map", lambda: rows.random_map(function, 0))
    assert listed(rows.map(function)) == [length]


def test_sounds_are_decoded_one_at_a_time_and_samples_are_resampled():
    rows = jf.from_arrays(np.stack([np.frombuffer(sound("WAV"), "u1")] * 2))
    decode = functools.partial(jf.audio.decode, rate=8000)
    refused("Pass one file's bytes at a time", lambda: rows.map(decode, batched=True))
    expected = listed(rows.map(decode))
    assert np.shape(expected) == (2, 8000)
    samples = rows.map(functools.partial(jf.audio.decode, rate=None))
    resample = functools.partial(soxr.resample, in_rate=16_000, out_rate=8000)
    follow("resample them with soxr.resample", samples.map, decode, resample, expected)


@pytest.mark.parametrize("kind", ["mp4", "webm", "FLAC", "WAV"])
def test_a_stretch_is_read_of_a_sound_that_is_too_large(tmp_path, monkeypatch, kind):
    def decode(seconds):
        return jf.audio.decode("a", RATE, seconds=seconds, root=tmp_path)

    saved(tmp_path / "a", recording(kind, 3))
    expected = decode((1, 2)).tolist()
    monkeypatch.setattr(limits, "RECORD_BYTES", 999)
    follow("ask for seconds= of an MP4, Matroska, FLAC or WAV", decode, None, (1, 2), expected)


@pytest.mark.parametrize("kind", ["h264", "open GOP"], ids=["MP4", "Matroska"])
def test_a_time_is_read_of_a_video_that_is_too_large(tmp_path, monkeypatch, kind):
    saved(tmp_path / "a.h264", video("raw")), saved(tmp_path / "a", video(kind))
    monkeypatch.setattr(limits, "RECORD_BYTES", 999)
    refused(
        "ask for seconds= of an MP4, Matroska", lambda: jf.video.decode("a.h264", root=tmp_path)
    )
    found = jf.video.decode("a", seconds=[1], root=tmp_path)
    assert np.array_equal(found, every_frame(video(kind))[[25]])


def test_an_image_that_is_too_large_is_left_out(tmp_path, monkeypatch):
    def decode(on_error):
        return mapped(jf.image.decode, "small", "large", on_error=on_error, root=tmp_path)

    saved(tmp_path / "small", PNG), saved(tmp_path / "large", encoded(picture(), "BMP"))
    monkeypatch.setattr(limits, "RECORD_BYTES", 999)
    follow('leave such rows out with on_error="skip"', decode, "raise", "skip", [PIXELS.tolist()])


def test_an_image_in_another_format_is_decoded_in_a_map_or_left_out():
    def by_pillow(data):
        return np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))

    rows = jf.from_arrays([PNG, encoded(PIXELS, "ICO")])
    refused(
        'Decode it in a map, or leave such rows out with on_error="skip"',
        lambda: rows.map(jf.image.decode),
    )
    assert listed(rows.map(by_pillow).map(jf.image.decode)) == [PIXELS.tolist()] * 2
    assert listed(rows.map(jf.image.decode, on_error="skip")) == [PIXELS.tolist()]


def test_colours_become_floats_after_they_are_augmented():
    def jitter(pixels):
        return jf.image.color_jitter(pixels, np.random.default_rng(0), mode="native")

    refused("Convert to floats afterwards", lambda: jitter(PIXELS / np.float32(255)))
    expected = jf.image.color_jitter(PNG, np.random.default_rng(0))
    assert np.array_equal(jitter(PIXELS) / 255, expected / 255)


def test_fewer_or_smaller_frames_are_taken(monkeypatch):
    monkeypatch.setattr(limits, "CLIP_PIXELS", 10_000)
    for clip in (video(), list(every_frame(video()))):
        refused("Take fewer frames, or a smaller size", functools.partial(jf.video.decode, clip))
        assert np.array_equal(jf.video.decode(clip, range(3)), every_frame(video())[:3])
        assert jf.video.decode(clip, size=8).shape == (COUNT, 8, 8, 3)


def test_the_length_of_a_video_gets_another_name():
    def counted(into):
        return [jf.video.length({"video": video(), "frames": 0}, into=into)[into]]

    follow("Name another with into=", counted, "frames", "count", [COUNT])


def test_a_video_is_given_as_bytes_as_images_or_below_a_root(tmp_path):
    path, frames = str(saved(tmp_path / "a.mp4", video())), every_frame(video())
    words = "Pass a file's bytes, a sequence of images, or a path and root="
    refused(words, lambda: jf.video.decode(path))
    for given, root in ((video(), None), (list(frames), None), (path, tmp_path)):
        assert np.array_equal(jf.video.decode(given, root=root), frames)


def grey(size, level):
    with av.open(file := io.BytesIO(), "w", format="h264") as container:
        stream = container.add_stream("libx264", 25, {"qp": "0"}, width=size, height=size)
        frame = av.VideoFrame.from_ndarray(np.full((size, size, 3), level, "u1"))
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def test_a_video_whose_size_changes_is_given_one():
    def corners(size):
        frames = jf.video.decode(grey(16, 0) + grey(32, 255), size=size)
        return frames[:, 0, 0, 0] > 127

    follow("Give a size", corners, None, 8, [False, True])


@pytest.mark.parametrize("kind", ["h264", "open GOP", "transport"])
def test_times_are_chosen_within_a_video_or_it_is_left_out(kind):
    data, long = video(kind), video(kind, 2 * COUNT)
    words = 'Choose the times by jf.video.info, or leave such rows out with on_error="skip"'
    refused(words, lambda: jf.video.decode(data, seconds=[2]))
    info = jf.video.info(data)
    last = jf.video.decode(data, seconds=[info["seconds"] - 0.5 / info["rate"]])
    assert np.array_equal(last, every_frame(data)[-1:])
    (kept,) = mapped(jf.video.decode, long, data, on_error="skip", seconds=[2])
    assert np.array_equal(kept, every_frame(long)[[50]])


def test_an_array_of_files_is_a_clip_only_if_its_field_is_named():
    rows, crop = jf.from_arrays({"image": [PNG] * 3}), jf.image.center_crop
    expected = [{"image": [crop(PNG, 4).tolist()] * 3}]
    refused("Call this function before batch", lambda: crop(rows.batch(3)[0], 4))
    assert listed(rows.map(functools.partial(crop, size=4)).batch(3)) == expected
    runs = rows.sliding(3)
    refused('pass field="image"', lambda: runs.map(functools.partial(crop, size=4)))
    assert listed(runs.map(functools.partial(crop, size=4, field="image"))) == expected
