import numpy as np
import pytest
from PIL import Image

import jaxfeed as jf
from jaxfeed.cli import contact_sheet
from tests.support import run_python

CONFIG = """
import ml_collections
import numpy as np
import jaxfeed as jf

def make_batches(config, scratch):
    images = np.zeros((8, 16, 16, 3), "u1")
    images[..., 0] = 100 + np.arange(8)[:, None, None]
    return jf.from_arrays({"image": images, "label": np.arange(8)}).batch(4)

def get_config():
    return ml_collections.ConfigDict({"make_batches": make_batches})
"""


def test_inspect_draws_the_step_that_is_asked_for(tmp_path):
    (config := tmp_path / "config.py").write_text(CONFIG)
    command = ["-m", "jaxfeed", "inspect", f"--config={config}", f"--images={tmp_path}/s.png"]
    done = run_python(*command, "--step=1")
    assert 'batch["image"]: 4 of 4' in done.stdout, done.stderr
    pixels = np.asarray(Image.open(tmp_path / "s.png"))
    assert set(pixels[pixels[..., 1] == 0][:, 0]) == {104, 105, 106, 107}
    assert "ends before step 2" in run_python(*command, "--step=2").stderr


def test_floats_masks_clips_and_channels_first(tmp_path):
    ramp = np.linspace(-2, 2, 2 * 3 * 9 * 9).reshape(2, 3, 9, 9)
    leaves = {
        "normalised": ramp.astype(jf.Spec((), "bfloat16").storage),
        "mask": (ramp[:, 0] > 0).astype("u1"),
        "depth": np.where(ramp[:, 0] > 0, np.nan, 5.0),
        "clip": np.zeros((20, 30, 9, 600, 3), "u1"),
        "boxes": np.zeros((2, 50, 4)),
        "text": np.array(["a", "b"], object),
    }
    assert contact_sheet.write(str(tmp_path / "s.jpg"), leaves, 1) == [
        "normalised: 2 of 2, from -2 to 2",
        "mask: 2 of 2, from 0 to 1",
        "depth: 2 of 2, from 5 to 5",
        "clip: 8 of 20, 8 of 30 frames",
    ]
    assert Image.open(tmp_path / "s.jpg").width == 8 * 260 + 4


@pytest.mark.parametrize(("name", "words"), [("s.png", r"\(2, 9\)"), ("s.txt", "ends in .png")])
def test_mistakes_are_named(tmp_path, name, words):
    with pytest.raises(jf.SpecError, match=words):
        contact_sheet.write(str(tmp_path / name), {"tokens": np.zeros((2, 9))}, 1)


def test_captions_have_row_numbers_and_labels_as_plain_text():
    names = np.array(["cat", "two\nlines"], object)
    leaves = {
        "image": np.zeros((2, 9, 9)),
        "label": np.array([7, 8]),
        "name": names,
        "w": np.ones(2),
    }
    first, second, *_ = contact_sheet._captions(leaves, 1)
    assert first == "#0 7 cat" and second.startswith("#1 8 two") and "\n" not in second
