import functools
import io
import struct

import av
import numpy as np
import pytest
import soundfile
import soxr
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxfeed as jf

FORMATS = ["WAV", "AIFF", "RF64", "FLAC", "OGG", "OGG/OPUS", "MP3"]

NATIVE = functools.partial(jf.audio.decode, rate=None)


def sound(samples, channels=1):
    swell = np.linspace(0, 0.2, samples)[:, None]
    return (np.random.default_rng(0).normal(size=(samples, channels)) * swell).astype("f4")


def encoded(samples, format="WAV", rate=48000):
    format, _, subtype = format.partition("/")
    soundfile.write(file := io.BytesIO(), samples, rate, subtype or None, format=format)
    return file.getvalue()


class Pipe:
    data = b""

    def write(self, more):
        self.data += more


def piped(format, codec, samples, **options):
    """Returns what FFmpeg writes when it cannot go back to fill in the length."""
    with av.open(pipe := Pipe(), "w", format=format) as file:
        stream = file.add_stream(codec, 48000, options, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples.T, "flt", "mono")
        frame.rate = 48000
        file.mux([*stream.encode(frame), *stream.encode(None)])
    return pipe.data


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("channels", [1, 2])
def test_it_gives_what_soundfile_and_soxr_give(format, channels):
    data = encoded(sound(9001, channels), format)
    expected = soundfile.read(io.BytesIO(data), dtype="float32", always_2d=True)[0]
    same = functools.partial(np.testing.assert_allclose, atol=1e-6, strict=True)
    same(jf.audio.decode(data, None, mono=False), expected)
    same(jf.audio.decode(data, 16000), soxr.resample(expected.mean(1), 48000, 16000))
    same(jf.audio.decode(data, 8000, mono=False), soxr.resample(expected, 48000, 8000))
    assert jf.audio.length(data) == 9001


RATES = st.sampled_from([8000, 11025, 16000, 22050, 32000, 44100, 48000])


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.integers(0, 700), RATES, RATES, st.integers(1, 3))
def test_the_length_from_the_header_is_exact(samples, stored, rate, channels):
    data = encoded(sound(samples, channels), rate=stored)
    assert len(jf.audio.decode(data, rate)) == jf.audio.length(data, rate)
    assert abs(jf.audio.length(data, rate) - samples * rate / stored) <= 0.5


@pytest.mark.parametrize(
    ("format", "codec", "options"),
    [
        ("wav", "pcm_s16le", {}),
        ("flac", "flac", {}),
        ("mp3", "libmp3lame", {}),
        ("mp3", "libmp3lame", {"abr": "1", "b": "96000"}),
    ],
)
def test_a_file_that_does_not_state_its_length_is_read_to_its_end(format, codec, options, capfd):
    data = piped(format, codec, sound(144_000), **options)
    found = jf.audio.decode(data, None)
    assert 144_000 <= len(found) == jf.audio.length(data) < 146_000
    assert found[-9000:].std() > 0.1 and capfd.readouterr().err == ""


def test_joined_mp3s_are_read_to_their_end():
    assert len(jf.audio.decode(encoded(sound(20_000), "MP3") * 2, None)) >= 40_000


def test_rows():
    row = {"audio": {"bytes": encoded(sound(30))}, "n": 1}
    found = jf.audio.decode(row, 16000, field="audio/bytes")
    assert found["audio"]["bytes"].shape == (10,) and found["n"] == 1
    assert jf.audio.length(row, field=("audio", "bytes"), into="size") == {**row, "size": 30}


def test_buckets_are_planned_from_headers_alone():
    clips = jf.from_arrays({"audio": [encoded(sound(30 + 3 * n)) for n in range(97)]}).repeat(30)
    decoded = []

    def decode(row):
        decoded.append(row["samples"])
        return jf.audio.decode(row, 16000)

    sized = clips.map(functools.partial(jf.audio.length, rate=16000))
    lazy, eager = (
        rows.bucket([32, 64, 128], batch_size=4, lengths=True)
        for rows in (sized.map(decode, lengths_from="samples"), sized.map(decode))
    )
    with lazy.iterate(jf.Threads(0)) as batches:
        next(batches)
        batches.skip(499)
        assert len(decoded) < 20
        np.testing.assert_equal(next(batches), list(eager)[500])


def test_processes_give_the_same_samples():
    rows = jf.from_arrays({"audio": [encoded(sound(90), format) for format in FORMATS]})
    batches = rows.map(functools.partial(jf.audio.decode, rate=16000)).batch(len(FORMATS))
    with batches.iterate(jf.Processes(1)) as iterator:
        np.testing.assert_equal(next(iterator), batches[0])


@pytest.mark.parametrize("format", FORMATS)
def test_damage_is_refused_quietly_or_skipped(format, capfd):
    whole = encoded(sound(100_000), format)
    middle = len(whole) // 2
    bad = [whole[: len(whole) * 2 // 3], whole[:20], b"", b"<html>"]
    if format.startswith("OGG"):
        bad += [whole[:-1], whole[:-100], whole[: whole.rindex(b"OggS") + 2]]
    if format in ("FLAC", "OGG", "OGG/OPUS", "MP3"):
        bad.append(whole[:middle] + bytes(900) + whole[middle + 900 :])
    for data in bad:
        with pytest.raises(jf.DataError, match="damaged"):
            jf.audio.decode(data, None)
    assert capfd.readouterr().err == ""
    rows = jf.from_arrays({"audio": [*bad, whole]}).map(NATIVE, on_error="skip")
    assert [len(row["audio"]) for row in rows] == [100_000]


def test_too_many_samples_are_refused_from_the_header():
    data = bytearray(encoded(sound(100), "FLAC"))
    struct.pack_into(">I", data, 22, 1 << 30)
    for function in (jf.audio.decode, jf.audio.length):
        with pytest.raises(jf.DataError, match="1073741824 samples, over the limit"):
            function(data, None)
        with pytest.raises(jf.DataError, match="over the limit"):
            function(encoded(sound(9000), rate=1), 48000)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        (["a.wav"], TypeError, "root="),
        ([sound(9)], TypeError, "need no decoding"),
        ([{"wav": b""}], jf.SpecError, r"\['wav'\]"),
        ([b"", 0], jf.SpecError, "rate"),
        ([b"", np.random.default_rng(0)], TypeError, "not random"),
    ],
)
def test_mistakes_are_named(arguments, error, words):
    with pytest.raises(error, match=words):
        jf.audio.decode(*arguments)


def test_bad_names_of_fields_are_refused():
    row = {"audio": encoded(sound(10)), "samples": "kept"}
    with pytest.raises(jf.SpecError, match="already has a field 'samples'"):
        jf.audio.length(row)
    with pytest.raises(jf.SpecError, match="Give one name"):
        jf.audio.decode(row, field=["audio"])
