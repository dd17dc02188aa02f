"""Sound files of which a plain decoder would give a part, or that it would call damaged."""

import io

import numpy as np
import pytest
import tifffile
from PIL import Image

import jaxfeed as jf

PIXELS = np.random.default_rng(0).integers(0, 255, (6, 8, 13), "u1")


def tiff(pixels, **options):
    tifffile.imwrite(file := io.BytesIO(), pixels, **options)
    return file.getvalue()


def animation(kind):
    first, second = (Image.fromarray(PIXELS[..., n]) for n in range(2))
    first.save(file := io.BytesIO(), kind, save_all=True, append_images=[second])
    return file.getvalue()


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (tiff(PIXELS[..., :4], photometric="rgb", extrasamples=["unspecified"]), "4 bands"),
        (tiff(PIXELS.T[:3].astype("u2"), photometric="rgb", planarconfig="separate"), "planes"),
        (tiff(PIXELS, photometric="minisblack"), "several pages"),
        (tiff(PIXELS, photometric="minisblack", planarconfig="contig"), "more bands"),
        (tiff(PIXELS[..., 0].astype("i1")), "int8"),
        (tiff(PIXELS[..., 0].astype("u4")), "uint32"),
        (tiff(PIXELS[..., 0].astype("u2"), photometric="miniswhite"), "0 for white"),
        (tiff(PIXELS, imagej=True, truncate=True), "several pages"),
        (animation("GIF"), "animated GIF"),
        (animation("PNG"), "animated PNG"),
        (b"\0\0\0\x18ftypheic" + bytes(99), "format HEIC"),
    ],
)
def test_what_cannot_be_read_whole_is_named(data, words):
    with pytest.raises(jf.DataError, match=words):
        jf.image.decode(data, mode="native")


def test_a_preview_is_no_further_page():
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        writer.write(PIXELS[..., :3])
        writer.write(PIXELS[::2, ::2, :3])
    assert np.array_equal(jf.image.decode(file.getvalue()), PIXELS[..., :3])


def test_avif_is_found_decoded_and_turned(tmp_path):
    (tags := Image.Exif())[0x0112] = 6
    Image.new("RGB", (32, 16), (200, 30, 60)).save(tmp_path / "a.avif", exif=tags)
    pixels = jf.read_images(tmp_path).map(jf.image.decode)[0]["image"]
    assert pixels.shape == (32, 16, 3) and np.allclose(pixels, [200, 30, 60], atol=4)


def test_a_grid_of_files_is_refused_with_advice():
    with pytest.raises(TypeError, match="along one axis"):
        jf.image.decode({"image": np.array([[b"a"] * 3] * 2, object)})
