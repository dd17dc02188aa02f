"""Compares `read_tfds` with what TensorFlow Datasets itself reads."""

import hashlib
import importlib.util
import io
import json
import os
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import jaxfeed as jf
from tests.formats.writing import public
from tests.support import ROOT, listed
from tests.tfds.preparing import FORMATS


def flat(row, prefix=""):
    if not isinstance(row, dict):
        return {prefix[:-1]: row}
    return {k: v for key, entry in row.items() for k, v in flat(entry, f"{prefix}{key}/").items()}


def check_splits(folder, ids, stream):
    for split, expected in ids.items():
        if expected is None:
            with pytest.raises(jf.SpecError, match="read_tfds"):
                jf.read_tfds(folder, split, stream=stream)
        else:
            rows = jf.read_tfds(folder, split, "id", stream=stream)
            assert [row["id"] for row in rows] == expected, split


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", ["photos", "episodes"])
def test_public_datasets_read_as_tfds_reads_them(name, stream):
    (path,) = public("tfds/expected.json")
    expected = json.loads(path.read_text())["datasets"][name]
    folder = path.parent / name
    check_splits(folder, expected["ids"] | dict.fromkeys(expected["refused_by_tfds"]), stream)
    for row, leaves in zip(
        jf.read_tfds(folder, stream=stream).take(3), expected["first_train_rows"], strict=True
    ):
        assert flat(row).keys() == leaves.keys()
        for key, value in flat(row).items():
            leaf = leaves[key]
            if "image" in leaf:
                files = np.atleast_1d(np.array(value, object))
                pixels = np.stack([Image.open(io.BytesIO(file)) for file in files])
                assert pixels.size == np.prod(leaf["shape"])
                if "sha256" in leaf:
                    assert hashlib.sha256(pixels.tobytes()).hexdigest() == leaf["sha256"]
                else:
                    assert pixels.mean() == pytest.approx(leaf["mean"], abs=1)
            elif leaf["dtype"] == "string":
                assert value == leaf["values"]
            else:
                assert (value.dtype, list(value.shape)) == (leaf["dtype"], leaf["shape"])
                assert value.tolist() == leaf["values"]


@pytest.fixture(scope="module")
def by_tfds(tmp_path_factory):
    """`TFDS_PYTHON` may name the interpreter of another environment, which has TFDS."""
    python = os.environ.get("TFDS_PYTHON")
    if not python and not all(map(importlib.util.find_spec, ("tensorflow", "tensorflow_datasets"))):
        pytest.skip("needs TensorFlow and TensorFlow Datasets")
    offline = ["unshare", "--map-root-user", "--net"]  # both would look for Google's cloud
    if not shutil.which("unshare") or subprocess.run([*offline, "true"]).returncode:
        pytest.skip("needs unshare --net")
    folder, script = tmp_path_factory.mktemp("tfds"), ROOT / "tests/tfds/with_tfds.py"
    command = [*offline, python or sys.executable, script, folder]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return folder, *pickle.loads((folder / "read.pickle").read_bytes())


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("form", FORMATS)
def test_every_kind_of_feature_reads_as_tfds_reads_it(by_tfds, form, stream):
    folder, rows, ids = by_tfds
    check_splits(folder / form / "everything", ids, stream)
    uneven = {"words": "", "cube": 0}
    found = jf.read_tfds(folder / form / "everything", nulls=uneven, stream=stream)
    for ours, theirs in zip(map(flat, found), map(flat, rows), strict=True):
        assert ours.keys() == theirs.keys()
        for key, value in ours.items():
            if theirs[key].dtype == object:
                as_bytes = np.frompyfunc(lambda s: s.encode() if type(s) is str else s, 1, 1)
                value = np.array(as_bytes(np.array(value, object)), object)
            assert (value.dtype, value.shape) == (theirs[key].dtype, theirs[key].shape), key
            assert value.tolist() == theirs[key].tolist(), key


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMATS)
def test_runs_of_steps_are_those_of_whole_rows(by_tfds, form):
    rows = jf.read_tfds(by_tfds[0] / form / "everything", nulls={"words": "", "cube": 0})
    whole = rows.map(lambda row: row).sliding(3, within="steps", pad=True)
    assert listed(rows.sliding(3, within="steps", pad=True)) == listed(whole)
