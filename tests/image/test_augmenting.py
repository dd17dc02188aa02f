import colorsys

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

import jaxfeed as jf
from tests.formats.writing import picture

PIXELS = picture(60, 80) // 2 + np.random.default_rng(0).integers(9, 60, (60, 80, 3), "u1")


class Draws:
    """Stands in for the generator, to choose what is drawn."""

    def __init__(self, *values):
        self._values = np.array(values)

    def random(self, shape):
        return self._values.reshape(shape)


def affine(*matrix):
    return lambda image: image.transform(image.size, Image.AFFINE, matrix, Image.BILINEAR)


# Pillow's version of each operation, at magnitude 15 of 30.
OPERATIONS = [
    affine(1, 0.15, 0, 0, 1, 0),
    affine(1, 0, 0, 0.15, 1, 0),
    affine(1, 0, -18, 0, 1, 0),
    affine(1, 0, 0, 0, 1, -13),
    lambda image: image.rotate(15, Image.BILINEAR),
    lambda image: image,
    lambda image: ImageEnhance.Brightness(image).enhance(1.45),
    lambda image: ImageEnhance.Color(image).enhance(1.45),
    lambda image: ImageEnhance.Contrast(image).enhance(1.45),
    lambda image: ImageEnhance.Sharpness(image).enhance(1.45),
    lambda image: ImageOps.posterize(image, 6),
    lambda image: ImageOps.solarize(image, 127.5),
    ImageOps.autocontrast,
    ImageOps.equalize,
]


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("number", range(14))
def test_each_operation_of_rand_augment_is_pillows(number, mode):
    found = jf.image.rand_augment(PIXELS, Draws((number + 0.5) / 14, 0.9), 1, 15, mode=mode)
    expected = np.atleast_3d(OPERATIONS[number](Image.fromarray(PIXELS).convert(mode)))
    assert found.dtype == np.uint8 and found.shape == expected.shape
    is_close = np.abs(found.astype(int) - expected) <= 2
    assert is_close.mean() > 0.94 if number < 5 else is_close.all()  # a warp blends its edges


def test_masks_and_depth_move_but_keep_their_values():
    mask = np.kron(np.arange(12).reshape(3, 4) * 10**10, np.ones((20, 20), int))
    depth = (mask // 10**7).astype("u2")
    row = {"image": (mask // 10**9).astype("u1"), "mask": mask, "depth": depth}
    fields, fill = {"image": None, "mask": "nearest", "depth": "bilinear"}, {"mask": -1}
    for number in range(14):
        draws = Draws((number + 0.5) / 14, 0.1)
        found = jf.image.rand_augment(row, draws, 1, 20, field=fields, fill=fill)
        if number < 5:
            assert -1 in found["mask"] and set(found["mask"].flat) <= {-1, *mask.flat}
            inside = found["mask"].clip(0)
            assert (found["image"][..., 0] == inside // 10**9).mean() > 0.85
            assert (found["depth"] == inside // 10**7).mean() > 0.85
        else:
            assert (found["mask"] == mask).all() and (found["depth"] == depth).all()


def test_color_jitter_applies_its_draws_in_their_order():
    found = jf.image.color_jitter(PIXELS, Draws(1, 0, 0.75, 0, 0.3, 0.2, 0.1, 0), 0.9, 0.5, 0.4)
    image = ImageEnhance.Color(Image.fromarray(PIXELS)).enhance(1.2)
    image = ImageEnhance.Brightness(ImageEnhance.Contrast(image).enhance(0.5)).enhance(1.9)
    assert np.abs(found.astype(int) - image).max() <= 4


@pytest.mark.parametrize(("draw", "turn"), [(0, -0.3), (0.5, 0), (1, 0.3)])
def test_hue_turns_round_the_circle(draw, turn):
    pixels = np.random.default_rng(0).integers(256, size=(9, 9, 3), dtype="u1")
    found = jf.image.color_jitter(pixels, Draws(*[draw] * 8), 0, 0, 0, 0.3)
    hsv = [colorsys.rgb_to_hsv(*pixel) for pixel in pixels.reshape(-1, 3).astype(float)]
    expected = [colorsys.hsv_to_rgb((h + turn) % 1, s, v) for h, s, v in hsv]
    assert np.abs(found.reshape(-1, 3) - np.array(expected)).max() < 0.51


@pytest.mark.parametrize("function", [jf.image.color_jitter, jf.image.rand_augment])
def test_draws_vary_and_repeat_and_leave_the_input_alone(function):
    (pixels := PIXELS.copy()).flags.writeable = False
    rows = jf.from_arrays(pixels[None]).repeat(20).random_map(function, 0)
    assert len({image.tobytes() for image in rows}) > 15
    assert np.array_equal(rows.batch(20)[0], list(rows))
    assert function(pixels[:1, :1], np.random.default_rng(0)).shape == (1, 1, 3)


def test_alpha_is_kept():
    rgba = np.dstack([PIXELS, PIXELS[..., 0]])
    found = jf.image.color_jitter(rgba, np.random.default_rng(0), mode="native")
    assert (found[..., :3] == jf.image.color_jitter(PIXELS, np.random.default_rng(0))).all()
    assert (found[..., 3] == rgba[..., 3]).all()


@pytest.mark.parametrize(
    ("function", "options", "words"),
    [
        (jf.image.color_jitter, {"hue": 0.6}, "hue is 0.6"),
        (jf.image.color_jitter, {"contrast": float("nan")}, "contrast is nan"),
        (jf.image.rand_augment, {"magnitude": 31}, "from 0 to 30"),
        (jf.image.rand_augment, {"num_ops": -1}, "num_ops"),
        (jf.image.rand_augment, {"fill": (1, 2)}, "3 channel"),
    ],
)
def test_bad_amounts_are_refused(function, options, words):
    with pytest.raises(jf.SpecError, match=words):
        function(PIXELS, np.random.default_rng(0), **options)


def test_floats_are_not_passed_through_in_silence():
    with pytest.raises(jf.DataError, match="only uint8"):
        jf.image.color_jitter(PIXELS / 255, np.random.default_rng(0), mode="native")
