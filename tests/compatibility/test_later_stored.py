"""State of versions 2 and 3, and saved rows, must still open. If one fails, mend the code."""

import json
import pathlib

import pytest

import jaxfeed as jf
from tests.compatibility import later_samples, mended_samples, samples
from tests.support import listed, resumed

STORED = pathlib.Path(__file__).parent / "later"


@pytest.mark.parametrize("name", later_samples.CHANGES)
def test_state_resumes_from_before_and_after_a_change(name):
    saved = json.loads((STORED / "states.json").read_text())[name]
    _, plan = later_samples.CHANGES[name]()
    changed = resumed(plan, saved["before"], allow=later_samples.EVERYTHING)
    assert samples.following(changed, 21) == saved["batches"]
    assert samples.following(resumed(plan, saved["after"]), 20) == saved["batches"][1:]


@pytest.mark.parametrize("name", mended_samples.CHANGES)
def test_state_of_version_3_resumes_from_before_and_after_a_mend(name):
    saved = json.loads((STORED / "mended_states.json").read_text())[name]
    (_, plan), count = mended_samples.CHANGES[name](), mended_samples.COUNT
    assert saved["before"]["version"] == saved["after"]["version"] == 3
    changed = resumed(plan, saved["before"], allow=mended_samples.MENDS)
    assert samples.following(changed, count + 1) == saved["batches"]
    assert samples.following(resumed(plan, saved["after"]), count) == saved["batches"][1:]


def test_saved_rows_load():
    assert listed(jf.load(STORED / "saved")) == listed(samples.cached_rows())
