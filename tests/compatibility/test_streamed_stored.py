"""States from the middle of every streaming reader's shards. If one fails, mend the code."""

import json
import pathlib
import tarfile

import pytest

from tests.compatibility import streamed_samples as samples
from tests.support import resumed, take

pytestmark = pytest.mark.slow

STORED = pathlib.Path(__file__).parent / "later"


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    with tarfile.open(STORED / "shards.tar.xz") as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("shards"), filter="data")
    return folder


@pytest.mark.parametrize("lanes", samples.LANES)
@pytest.mark.parametrize("name", samples.NAMES)
def test_state_resumes_and_a_fresh_run_gives_the_same_batches(shards, name, lanes):
    saved = json.loads((STORED / "streamed_states.json").read_text())[f"{name} {lanes}"]
    plan = samples.plan(shards, name, lanes)
    with iter(plan) as batches:
        batches.set_state(batches.get_state() | {"version": 2})  # whose lanes take whole shards
        unbroken = [batch["id"] for batch in take(batches, samples.STEPS[-1] + 6)]
    for step, each in zip(samples.STEPS, saved, strict=True):
        with resumed(plan, each["state"]) as batches:
            assert samples.following(batches) == each["following"] == unbroken[step : step + 6]
