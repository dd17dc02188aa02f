import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

import jaxfeed as jf
from tests.formats.writing import encoded, picture

PIXELS = picture(240, 320)


def distance(one, other):
    assert one.shape == np.shape(other) and one.dtype == np.uint8
    return np.abs(one.astype(int) - other).mean()


@pytest.mark.parametrize(
    ("format", "mode"),
    [("JPEG", mode) for mode in ("RGB", "L", "CMYK")]
    + [("PNG", mode) for mode in ("RGB", "RGBA", "L", "LA", "P", "1")]
    + [("WEBP", "RGB"), ("BMP", "RGB"), ("GIF", "P")],
)
def test_everything_comes_out_as_rgb(format, mode):
    data = encoded(PIXELS, format, mode)
    assert distance(jf.image.decode(data), Image.open(io.BytesIO(data)).convert("RGB")) < 0.1
    assert jf.image.center_crop(data, (20, 30)).shape == (20, 30, 3)


def test_sixteen_bits_arrays_and_rows():
    Image.fromarray(PIXELS[..., 0].astype("u2") * 257).save(out := io.BytesIO(), "PNG")
    for given in (out.getvalue(), PIXELS[..., 0]):
        assert (jf.image.decode(given) == PIXELS[..., :1]).all()
    row = jf.image.decode({"jpg": encoded(PIXELS, progressive=True), "n": 1}, 8, field="jpg")
    assert row["jpg"].shape == (8, 8, 3) and row["n"] == 1


@pytest.mark.parametrize("size", [300, 100, 50, 24, 11])
@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_a_crop_matches_pillows(size, format):
    found = jf.image.crop(encoded(PIXELS, format), (13, 37, 201, 255), size, flip=True)
    expected = Image.fromarray(PIXELS).resize((size, size), Image.BILINEAR, (37, 13, 292, 214))
    assert distance(found[:, ::-1], expected) < 3


@pytest.mark.parametrize(
    "options", [{}, {"subsampling": 0}, {"progressive": True}, {"restart_marker_rows": 1}]
)
def test_stopping_below_a_crop_changes_no_pixel_and_hides_no_cut(options):
    noise = np.random.default_rng(0).integers(256, size=(70, 50, 3), dtype="u1")
    whole = jf.image.decode(data := encoded(noise, **options))
    for height in range(1, 68):
        assert (jf.image.crop(data, (3, 0, height, 50)) == whole[3 : 3 + height]).all()
    with pytest.raises(jf.DataError, match="cut short"):
        jf.image.crop(data[:-100], (0, 0, 8, 8))


def test_shrinking_does_not_alias():
    stripes = np.zeros((400, 400, 3), np.uint8)
    stripes[:, ::2] = 255
    for format in ("JPEG", "PNG"):
        assert np.ptp(jf.image.decode(encoded(stripes, format), 37)) < 30


def test_the_centre():
    assert (jf.image.center_crop(picture(256, 300)) == picture(256, 300)[16:240, 38:262]).all()


def test_random_crops_cover_their_ranges_and_repeat():
    rows = jf.from_arrays({"image": PIXELS[None]}).repeat(300)
    crops = rows.random_map(lambda r, rng: jf.image.random_resized_crop(r, rng, 64, flip=True), 0)
    images = crops.batch(300)[0]["image"]
    assert (images[7] == crops[7]["image"]).all()
    height, width = ((images[:, -1, -1, n].astype(int) - images[:, 0, 0, n]) / 255 for n in (0, 1))
    assert 0.06 < (height * abs(width)).min() < 0.12 and (height * abs(width)).max() > 0.8
    assert (aspect := abs(width) * 320 / (height * 240)).min() > 0.7 and aspect.max() < 1.4
    assert 0.4 < (width < 0).mean() < 0.6
    flips = rows.random_map(jf.image.random_flip, 0).batch(100)[0]["image"]
    assert {image.tobytes() for image in flips} == {PIXELS.tobytes(), PIXELS[:, ::-1].tobytes()}
    thin = jf.image.random_resized_crop(picture(2, 900), np.random.default_rng(0), 8)
    assert thin.shape == (8, 8, 3)


def huge(format):
    data = bytearray(encoded(picture(), format))
    if format == "JPEG":
        struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, 60_000, 60_000)
    else:
        struct.pack_into(">II", data, 16, 60_000, 60_000)
        struct.pack_into(">I", data, 29, zlib.crc32(data[12:29]))
    return bytes(data)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "no JPEG"),
        (b"<html>", "start with b'<html>'"),
        (encoded(PIXELS)[:900], "cut short"),
        (encoded(PIXELS)[:100], "damaged"),
        (encoded(PIXELS, "PNG")[:900], "cut short"),
        (huge("JPEG"), "over the limit"),
        (huge("PNG"), "over the limit"),
        (PIXELS / 255, "Pass uint8"),
    ],
    ids=range(8),
)
def test_a_bad_image_is_refused_quietly(data, words, capfd):
    with pytest.raises(jf.DataError, match=words):
        jf.image.decode(data)
    assert capfd.readouterr().err == ""


def test_stray_bytes_before_a_marker_are_harmless():
    data = encoded(PIXELS)
    at = data.index(b"\xff\xdb")
    assert (jf.image.decode(data[:at] + b"\0\0" + data[at:]) == jf.image.decode(data)).all()
