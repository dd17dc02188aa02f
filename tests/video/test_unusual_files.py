"""Video and sound from phones, cutters and recorders, against what FFmpeg plays."""

import io

import av
import numpy as np
import pytest
import soundfile

import jaxfeed as jf

TONE = np.sin(np.arange(16_000) / 9, dtype="f4") / 2


def frame(number):
    pixels = np.full((32, 48, 3), 5 * number, "u1")
    pixels[:16, :16] = 250
    return pixels


def video(kind, numbers, options=None, muxer=None, turn=None):
    with av.open(file := io.BytesIO(), "w", format=kind, options=muxer or {}) as container:
        stream = container.add_stream("libx264", 25, width=48, height=32, options=options or {})
        if turn:
            stream.set_display_rotation(turn[0], hflip=turn[1])
        for number in numbers:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame(number))))
        container.mux(stream.encode(None))
    return file.getvalue()


def played(data):
    with av.open(io.BytesIO(data)) as container:
        return np.stack([each.to_ndarray(format="rgb24") for each in container.decode(video=0)])


@pytest.mark.parametrize("mirrors", [False, True])
@pytest.mark.parametrize("quarters", range(4))
def test_frames_are_turned_as_the_file_says(quarters, mirrors):
    data = video("mp4", [3, 9], turn=(90 * quarters, mirrors))
    upright = np.rot90(played(data), quarters, (1, 2))[:, :, :: -1 if mirrors else 1]
    assert np.array_equal(jf.video.decode(data), upright)
    assert np.array_equal(jf.video.decode(data, rotate=False), played(data))


def test_recordings_that_were_joined_keep_their_order():
    data = b"".join(
        video("mpegts", numbers, {"g": "5", "bf": "0"}, {"output_ts_offset": offset})
        for numbers, offset in ((range(16), "0"), (range(16, 32), "0.01"))
    )
    assert np.array_equal(jf.video.decode(data, [3, 12]), played(data)[[3, 12]])


def test_frames_that_a_cut_has_left_without_references_are_not_counted():
    settings = {"x264-params": "keyint=12:min-keyint=12:scenecut=0:bframes=3:b-adapt=0:open-gop=1"}
    with (
        av.open(io.BytesIO(video("mp4", range(30), settings))) as whole,
        av.open(file := io.BytesIO(), "w", format="matroska") as cut,
    ):
        stream = cut.add_stream_from_template(whole.streams.video[0])
        packets = [packet for packet in whole.demux(video=0) if packet.size]
        for packet in packets[[n for n, p in enumerate(packets) if p.is_keyframe][1] :]:
            packet.stream = stream
            cut.mux(packet)
    assert jf.video.length(data := file.getvalue()) == 18
    assert np.array_equal(jf.video.decode(data), played(data))


def sound(kind, rate=16_000):
    soundfile.write(file := io.BytesIO(), TONE, rate, format=kind)
    return file.getvalue()


def test_a_rate_must_be_chosen():
    with pytest.raises(jf.SpecError, match="needs a rate"):
        jf.from_arrays({"audio": [sound("WAV")]}).map(jf.audio.decode)[0]


def test_every_link_of_a_chained_ogg_is_read():
    one = jf.audio.decode(sound("OGG"), None)
    assert np.array_equal(jf.audio.decode(sound("OGG") * 3, None), np.tile(one, 3))
    assert jf.audio.length(sound("OGG") + sound("OGG"), 8000) == 16_000
    assert len(jf.audio.decode(sound("FLAC") * 2, None)) == 32_000
    with pytest.raises(jf.DataError, match="changes its .rate"):
        jf.audio.decode(sound("OGG") + sound("OGG", 8000), 8000)


def test_a_wav_whose_sizes_were_never_filled_in():
    unfinished = sound("WAV")[:4] + bytes(4) + sound("WAV")[8:40] + bytes(4) + sound("WAV")[44:]
    assert np.allclose(jf.audio.decode(unfinished, None), TONE, atol=1e-4)
    for more in (
        unfinished[:40] + (2000).to_bytes(4, "little") + unfinished[44:],
        sound("WAV") * 2,
    ):
        with pytest.raises(jf.DataError, match="bytes follow the samples"):
            jf.audio.decode(more, None)
    assert len(jf.audio.decode(sound("WAV") + b"LIST\4\0\0\0INFO", None)) == 16_000


@pytest.mark.parametrize(
    ("kind", "codec"),
    [("ipod", "aac"), ("adts", "aac"), ("webm", "libopus"), ("ogg", "flac"), ("wav", "mp3")],
)
def test_what_libsndfile_cannot_read(kind, codec):
    with av.open(file := io.BytesIO(), "w", format=kind) as container:
        stream = container.add_stream(codec, 16_000, layout="stereo")
        samples = av.AudioFrame.from_ndarray(np.stack([TONE, 0 * TONE]), "fltp", "stereo")
        samples.sample_rate, samples.pts = 16_000, 0
        container.mux([*stream.encode(samples), *stream.encode(None)])
    found = jf.audio.decode(data := file.getvalue(), 16_000, mono=False)
    assert 15_900 < len(found) == jf.audio.length(data, 16_000) < 18_000
    assert np.allclose(found.std(0), [TONE.std(), 0], atol=0.05)
