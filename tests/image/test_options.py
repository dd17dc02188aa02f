import functools
import io

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

import jaxfeed as jf
from jaxfeed.storage import limits
from tests.formats.writing import encoded, picture

FILTERS = {"nearest": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3, "area": 4}
PAIR = {"image": "bilinear", "mask": "nearest"}
sides = st.integers(1, 90)


def noise(*shape, dtype="u1", high=256):
    return np.random.default_rng(0).integers(high, size=shape).astype(dtype)


def saved(image, format="PNG", **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def opened(data):
    return Image.open(io.BytesIO(data))


def palette(indices):
    image = Image.fromarray(indices)
    image.putpalette(noise(768).tolist())
    return saved(image)


def same(found, expected):
    expected = np.atleast_3d(np.asarray(expected))
    return found.dtype == expected.dtype and np.array_equal(found, expected)


@pytest.mark.skipif(int(Image.__version__.split(".")[0]) < 13, reason="The pixels are Pillow 13's.")
@settings(max_examples=200, deadline=None, derandomize=True)
@given(sides, sides, sides, sides, st.sampled_from(list(FILTERS)), st.booleans(), st.integers(1, 5))
def test_resizing_gives_pillows_pixels(height, width, rows, columns, name, flip, channels):
    pixels, box = noise(height + 2, width + 3, channels), (1, 2, height, width)
    found = jf.image.crop(
        pixels, box, (rows, columns), flip=flip, interpolation=name, mode="native"
    )
    for n in range(channels):
        plane = Image.fromarray(pixels[1:-1, 2:-1, n]).resize((columns, rows), FILTERS[name])
        assert np.array_equal(found[..., n], ImageOps.mirror(plane) if flip else plane)


@pytest.mark.parametrize("name", FILTERS)
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_a_jpeg_is_decoded_exactly_however_much_it_shrinks(name, mode):
    data = encoded(noise(200, 300, 3))
    expected = opened(data).convert(mode).crop((30, 11, 280, 160)).resize((20, 24), FILTERS[name])
    options = {"interpolation": name, "mode": mode}
    assert same(jf.image.crop(data, (11, 30, 149, 250), (24, 20), **options), expected)


@pytest.mark.parametrize(
    ("format", "mode"),
    [("JPEG", mode) for mode in ("RGB", "L", "CMYK")]
    + [("PNG", mode) for mode in ("RGB", "RGBA", "L", "LA", "P", "1")],
)
def test_native_keeps_the_files_channels(format, mode):
    data = encoded(noise(30, 40, 4), format, mode)
    assert same(jf.image.decode(data, mode="native"), opened(data))
    assert same(jf.image.decode(opened(data), mode="native"), opened(data))
    small = jf.image.decode(data, (9, 11), mode="native", interpolation="bicubic")
    assert same(small, opened(data).resize((11, 9), Image.BICUBIC))


@pytest.mark.parametrize(("dtype", "format"), [("u2", "PNG"), ("f4", "TIFF"), ("i4", "TIFF")])
def test_depth_maps_keep_their_depth(dtype, format):
    depth = noise(30, 40, dtype=dtype, high=60_000)
    data = saved(depth, format)
    assert same(jf.image.decode(data, mode="native"), depth)
    small = jf.image.decode(data, (9, 11), mode="native")
    assert small.dtype == dtype
    assert np.abs(small[..., 0] - np.asarray(opened(data).resize((11, 9), 2), float)).max() <= 1


@pytest.mark.parametrize("suffix", [".png", ".tiff", ".ppm"])
def test_sixteen_bits_of_colour_are_kept(suffix):
    flow = noise(6, 7, 3, dtype="u2", high=60_000)
    data = cv2.imencode(suffix, flow[..., ::-1])[1].tobytes()
    assert same(jf.image.decode(data, mode="native"), flow)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(10))
def test_exif_turns_the_image_before_the_box_is_cut(format, orientation):
    (tags := Image.Exif())[0x0112] = orientation
    data = saved(noise(40, 56, 3), format, exif=tags)
    upright = np.asarray(ImageOps.exif_transpose(opened(data)))
    assert same(jf.image.decode(data), upright)
    assert same(jf.image.decode(opened(data), exif=True), upright)
    assert same(jf.image.crop(data, (2, 3, 9, 20), exif=True), upright[2:11, 3:23])
    assert same(jf.image.decode(data, exif=False), opened(data))


@pytest.mark.parametrize("as_file", [palette, saved, lambda mask: mask.astype("i8")])
@pytest.mark.parametrize(
    "function",
    [
        functools.partial(jf.image.random_resized_crop, size=32, flip=True),
        jf.image.random_flip,
        lambda row, rng, field: jf.image.center_crop(row, 17, field=field),
        lambda row, rng, field: jf.image.resize(row, 50, fit="pad", field=field),
    ],
)
def test_a_mask_moves_with_its_image_and_keeps_its_values(as_file, function):
    mask = np.kron(noise(4, 5, high=3) * 100, np.ones((20, 20), "u1"))
    row = {"image": saved(mask), "mask": as_file(mask), "label": 1}
    for seed in range(6):
        found = function(row, np.random.default_rng(seed), field=PAIR)
        labels = found["mask"].reshape(found["image"].shape[:2])
        assert set(labels.flat) <= {0, 100, 200} and found["label"] == 1
        assert found["image"].shape[2] == 3
        assert (np.abs(found["image"][..., 0].astype(int) - labels) < 50).mean() > 0.9


def test_each_field_may_have_its_own_mode():
    row = {"image": encoded(picture()), "depth": saved(noise(48, 64, dtype="u2", high=9000))}
    both = {"image": "bicubic", "depth": "bilinear"}
    found = jf.image.decode(row, 8, field=both, mode={"image": "L"})
    assert found["image"].shape == found["depth"].shape == (8, 8, 1)
    assert found["depth"].dtype == "u2" and found["depth"].max() > 255


@pytest.mark.parametrize(
    "function",
    [
        functools.partial(jf.image.random_resized_crop, size=16, flip=True),
        jf.image.random_flip,
        jf.image.rand_augment,
        jf.image.color_jitter,
    ],
)
def test_frames_get_one_draw(function):
    frames = noise(3, 20, 30, 3)
    files = np.array([*map(saved, frames), b""], object)  # `sliding` pads with empty files
    for seed in range(4):
        each = [function(frame, np.random.default_rng(seed)) for frame in frames]
        assert np.array_equal(function(frames, np.random.default_rng(seed)), each)
        row = function({"steps": {"rgb": files}}, np.random.default_rng(seed), field="steps/rgb")
        assert np.array_equal(row["steps"]["rgb"], [*each, 0 * each[0]])


def test_resize_keeps_the_aspect_ratio():
    image = Image.fromarray(pixels := noise(30, 70, 3))
    assert same(jf.image.resize(pixels, (9, 8)), image.resize((8, 9), 2))
    assert same(jf.image.resize(pixels, 20, fit="cover"), image.resize((46, 20), 2))
    assert same(jf.image.resize(pixels, 21, fit="contain"), ImageOps.contain(image, (21, 21), 2))
    padded = jf.image.resize(pixels, 21, fit="pad", fill=(1, 2, 3))
    assert same(padded, ImageOps.pad(image, (21, 21), 2, (1, 2, 3)))
    assert same(jf.image.center_crop(pixels, (10, 20), fraction=None), pixels[10:20, 25:45])


def test_processes_give_the_same_pixels():
    rows = jf.from_arrays({"image": [encoded(picture())] * 4, "mask": noise(4, 48, 64)})
    crop = functools.partial(jf.image.random_resized_crop, size=8, field=PAIR)
    batches = rows.random_map(crop, 0).random_map(jf.image.rand_augment, 0).batch(4)
    with batches.iterate(jf.Processes(1)) as iterator:
        np.testing.assert_equal(next(iterator), batches[0])


ROW = {"image": picture(), "mask": noise(5, 5), "clip": [saved(picture()), saved(picture(9, 9))]}


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: jf.image.decode(ROW, interpolation="cubic"), jf.SpecError, '"bicubic"'),
        (lambda: jf.image.decode(ROW, mode="grey"), jf.SpecError, '"native"'),
        (lambda: jf.image.decode(ROW, mode={"mask": "L"}), jf.SpecError, "mode names 'mask'"),
        (lambda: jf.image.decode(ROW, field=["image"]), jf.SpecError, "name: interpolation"),
        (lambda: jf.image.decode(ROW, field="x"), jf.SpecError, "no 'x'"),
        (lambda: jf.image.decode(ROW, field="image/x"), jf.SpecError, "before 'x' is a ndarray"),
        (lambda: jf.image.decode(picture(), field=PAIR), jf.SpecError, "a dict row"),
        (lambda: jf.image.decode(ROW, 1 << 14), jf.SpecError, "over the limit"),
        (lambda: jf.image.decode(ROW, field="clip"), jf.DataError, "Frame 1 of 'clip'"),
        (lambda: jf.image.decode([b""]), jf.DataError, "no frames"),
        (lambda: jf.image.decode([b"?"] * (limits.FRAMES + 1)), jf.DataError, "over the limit"),
        (lambda: jf.image.center_crop(ROW, field=PAIR), jf.DataError, r"'mask' has \(5, 5\)"),
        (lambda: jf.image.center_crop(ROW, fraction=None), jf.DataError, "too small"),
        (lambda: jf.image.resize(ROW, 8, fit="fill"), jf.SpecError, '"cover"'),
        (lambda: jf.image.resize(ROW, 8, fit="pad", fill=-1), jf.SpecError, "fill is -1"),
        (lambda: jf.image.resize(noise(1, 9999), 999, fit="cover"), jf.DataError, "over the limit"),
        (
            lambda: jf.image.decode(saved(noise(99, 99))[:999], mode="native", exif=True),
            jf.DataError,
            "cut short",
        ),
    ],
)
def test_mistakes_are_named(call, error, words):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.parametrize("encodes", [False, True])
def test_masks_with_no_axis_of_channels_are_frames_beside_a_clip(encodes):
    masks = noise(3, 20, 30, dtype="u2", high=1000)
    clip = list(map(saved, noise(3, 20, 30, 3))) if encodes else noise(3, 20, 30, 3)
    for change in (
        lambda row: jf.image.resize(row, 8, fit="pad", field=PAIR),
        lambda row: jf.image.random_resized_crop(row, np.random.default_rng(0), 8, field=PAIR),
    ):
        flat, deep = (change({"image": clip, "mask": m})["mask"] for m in (masks, masks[..., None]))
        assert flat.shape == (3, 8, 8) and np.array_equal(flat, deep[..., 0])


@pytest.mark.parametrize(
    "name", ["random_resized_crop", "random_flip", "color_jitter", "rand_augment"]
)
def test_a_number_in_place_of_the_generator_is_named(name):
    with pytest.raises(TypeError, match=r"rng is 224.*random_map"):
        getattr(jf.image, name)(picture(), 224)


@pytest.mark.parametrize("fill", ["white", None])
def test_a_fill_that_is_no_number_is_named(fill):
    with pytest.raises(jf.SpecError, match=f"fill is {fill!r}"):
        jf.image.resize(noise(4, 6, dtype="f4"), 8, fit="pad", fill=fill, mode="native")


def test_a_size_may_be_an_array():
    assert jf.image.resize(picture(), np.array([4, 6])).shape == (4, 6, 3)


@pytest.mark.parametrize("image", [encoded(picture()), np.zeros((9, 9, 3), "u1")], ids=type)
@pytest.mark.parametrize(
    "name", ["random_resized_crop", "random_flip", "color_jitter", "rand_augment"]
)
def test_one_random_draw_for_a_whole_batch_is_refused(name, image):
    batches, function = jf.from_arrays({"image": [image] * 4}).batch(4), getattr(jf.image, name)
    for each in (function, lambda batch, rng: function(batch, rng)):
        with pytest.raises(jf.SpecError, match="same random draw. Call random_map before batch"):
            batches.random_map(each, 0)[0]
    as_clip = batches.random_map(
        lambda batch, rng: function({"image": batch["image"].copy()}, rng, field="image"), 0
    )
    assert len(as_clip[0]["image"]) == 4


def test_a_tuple_of_two_fields_is_explained():
    row = dict.fromkeys(["left", "right"], encoded(picture()))
    with pytest.raises(jf.SpecError, match="path to one nested field"):
        jf.image.decode(row, field=("left", "right"))
