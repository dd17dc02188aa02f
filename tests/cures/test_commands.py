"""What the `jaxfeed` command refuses."""

import shutil

import numpy as np
import pytest
from PIL import Image

import jaxfeed as jf
from tests.formats.writing import encoded
from tests.support import listed, run_python

pytestmark = pytest.mark.slow

CONFIG = """
import ml_collections
import jaxfeed as jf
{}

def {}():
    return ml_collections.ConfigDict(dict({}=lambda config, scratch: {}))
"""


def config(plan="jf.arange(3)", maker="make_rows", getter="get_config", first=""):
    return CONFIG.format(first, getter, maker, plan)


def complaint(*arguments):
    done = run_python("-m", "jaxfeed", *arguments)
    assert bool(done.returncode) == bool(done.stderr) and "Traceback" not in done.stderr
    return done.stderr


@pytest.fixture
def save(tmp_path):
    def run(text, *flags, output="out"):
        (path := tmp_path / f"config_{len(text)}.py").write_text(text)
        return complaint("save", f"--config={path}", f"--output={tmp_path / output}", *flags)

    return run


def test_a_config_is_put_right(save, tmp_path):
    needing = config(first="import not_installed")
    assert "which is not installed. Install it" in save(needing)
    assert "has no get_config(). Define it" in save(config(getter="configure"))
    assert "holds the function under that name" in save(config(maker="make_batches"))
    assert "Return a plan" in save(config("range(3)"))
    assert "Return the rows, before batch" in save(config("jf.arange(3).batch(2)"))
    (tmp_path / "not_installed.py").touch()  # a config imports from its own folder
    assert not save(needing) and listed(jf.load(tmp_path / "out")) == [0, 1, 2]


def test_parts_are_saved_elsewhere_or_once_the_old_save_is_deleted(save, tmp_path):
    jf.arange(9).save(tmp_path / "out")
    flags = "--part=0", "--parts=1"
    assert "Delete the old save, or change --output" in save(config(), *flags, "--overwrite")
    assert not save(config(), *flags, output="new")
    shutil.rmtree(tmp_path / "out")
    assert not save(config(), *flags)
    assert listed(jf.load(tmp_path / "out")) == listed(jf.load(tmp_path / "new")) == [0, 1, 2]


def test_images_are_decoded_for_the_contact_sheet(tmp_path):
    def drawn(name, stage):
        plan = f"jf.from_arrays(dict(image=[{png!r}])){stage}.batch(1)"
        (tmp_path / name).write_text(config(plan, "make_batches"))
        return complaint("inspect", f"--config={tmp_path / name}", f"--images={tmp_path}/s.png")

    png = encoded(np.full((8, 8, 3), 123, "u1"), "PNG")
    assert "Decode them with jf.image" in drawn("raw.py", "")
    assert not drawn("decoded.py", ".map(jf.image.decode)")
    assert (np.asarray(Image.open(tmp_path / "s.png")) == 123).all(-1).sum() >= 64 * 64


def test_a_file_of_raw_tokens_is_read_with_a_dtype(tmp_path):
    np.arange(4, dtype="u2").tofile(path := tmp_path / "tokens.bin")
    assert "use jf.read_tokens with a dtype" in complaint("inspect", path)
    assert listed(jf.read_tokens(path, length=2, dtype="u2")) == [[0, 1], [2, 3]]
