"""TFDS rows, runs and draws are the same on every executor, host and store, and after a restore."""

import functools
import io
import os
import socket

import fsspec
import numpy as np
import pytest
from PIL import Image

import jaxfeed as jf
from tests.support import as_host, counts, listed, resumed, take
from tests.tfds.preparing import (
    FORMATS,
    IMAGE,
    TEXT,
    episodes,
    features,
    numbered,
    prepared,
    sequence,
    tensor,
)

LENGTHS = [5, 1, 9, 3, 7, 4]
COLUMNS = ["id", "task", "steps/action", "steps/seen/image"]
AUGMENT = functools.partial(jf.image.random_resized_crop, size=6, flip=True, field="steps/image")


def png(seed):
    pixels = np.random.default_rng(seed).integers(0, 256, (8, 12, 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    step = features(image=IMAGE, time=tensor("int64"))
    examples = [
        {
            "task": [b"%d" % n],
            "steps/image": [png([n, t]) for t in range(steps)],
            "steps/time": list(range(steps)),
        }
        for n, steps in enumerate(LENGTHS)
    ]
    described = features(task=TEXT, steps=sequence(step))
    return prepared(tmp_path_factory.mktemp("robot"), described, {"train": examples}, shards=3)


def augmented(runs):
    return runs.repeat(2).random_map(AUGMENT, seed=1).batch(4, remainder="pad")


PLANS = {
    "steps": lambda rows: rows.sliding(3, within="steps", pad=True).shuffle(0),
    "blocks": lambda rows: rows.sliding(2, within="steps").shuffle(0, block=4),
    "drawn": lambda rows: rows.sample(LENGTHS, 3).sliding(3, 2, within="steps").shuffle(0),
    "whole rows": lambda rows: rows.map(lambda row: row).sliding(3, within="steps").shuffle(0),
    "joined": lambda rows: jf.concatenate([rows[4:], rows]).sliding(4, within="steps"),
}


@pytest.fixture(params=PLANS)
def plan(request, folder):
    return augmented(PLANS[request.param](jf.read_tfds(folder)))


def test_hosts_read_their_rows_of_the_same_batches(plan):
    halves = [list(as_host(plan, host, 2)) for host in range(2)]
    for whole, *parts in zip(plan, *halves, strict=True):
        for name in ("image", "time"):
            joined = np.concatenate([part["steps"][name] for part in parts])
            np.testing.assert_array_equal(joined, whole["steps"][name])


def test_a_restore_goes_on_with_the_same_batches_and_counts(plan):
    with iter(plan) as first:
        take(first, 3)
        with resumed(plan, first.get_state()) as second:
            assert listed(second) == listed(first)
            assert counts(second)["dropped_rows"] == counts(first)["dropped_rows"]


@pytest.mark.slow
def test_processes_and_workers_augment_alike(plan):
    expected = listed(plan)
    with plan.iterate(jf.Processes(1)) as batches:
        assert listed(batches) == expected
    with jf.Worker(plan, "127.0.0.1:0") as worker:
        assert listed(jf.connect(worker.address)) == expected


@pytest.mark.parametrize("keep", ["save", "cache"])
def test_saved_rows_and_runs_are_the_same(folder, keep, tmp_path):
    def kept(rows, name):
        if keep == "cache":
            return rows.cache(tmp_path / name)
        rows.save(tmp_path / name)
        return jf.load(tmp_path / name)

    rows = jf.read_tfds(folder)
    runs = rows.sliding(3, within="steps", pad=True)
    assert listed(kept(rows, "rows").sliding(3, within="steps", pad=True)) == listed(runs)
    assert listed(augmented(kept(runs, "runs"))) == listed(augmented(runs))


@pytest.mark.parametrize("other", [(3, 1, False), (2, 2, False), (2, 1, True)])
def test_state_is_refused_by_other_runs(folder, other):
    rows, (length, stride, pad) = jf.read_tfds(folder), other
    with iter(rows.sliding(2, within="steps").repeat()) as runs:
        state = runs.get_state()
    with pytest.raises(jf.StateError):
        resumed(rows.sliding(length, stride, within="steps", pad=pad).repeat(), state)


@pytest.fixture(autouse=True, scope="module")
def only_loopback():
    resolve, connect = socket.getaddrinfo, socket.socket.connect
    allowed = ("127.0.0.1", "::1", "localhost")

    def guarded_resolve(host, *arguments, **options):
        assert host is None or os.fsdecode(host) in allowed
        return resolve(host, *arguments, **options)

    def guarded_connect(self, address):
        assert not isinstance(address, tuple) or address[0] in allowed
        return connect(self, address)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket, "getaddrinfo", guarded_resolve)
        patch.setattr(socket.socket, "connect", guarded_connect)
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            patch.delenv(name)
        yield


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMATS)
def test_a_data_folder_on_s3_reads_as_on_a_disk(s3, form, tmp_path):
    numbered(tmp_path / "set" / "small" / "1.9.0", form=form)
    newest = episodes(tmp_path / "set" / "small" / "1.10.0", LENGTHS, form)
    client, url = fsspec.filesystem("s3", **s3), f"s3://data/{form}/set"
    client.put(f"{tmp_path}/", f"data/{form}/", recursive=True)

    def read(path, **options):
        return jf.read_tfds(path, "train[1:]", COLUMNS, **options)

    def runs(rows):
        return rows.sliding(3, within="steps", pad=True).shuffle(0).batch(4)

    here, there = read(newest), read(url, storage_options=s3)
    assert listed(there) == listed(read(url, storage_options=s3, stream=True)) == listed(here)
    with iter(runs(here)) as first:
        take(first, 1)
        with resumed(runs(there), first.get_state()) as second:
            assert listed(second) == listed(first)
    with runs(there).iterate(jf.Processes(1)) as batches:
        assert listed(batches) == listed(runs(here))

    client.rm(f"{url}/small/1.10.0/set-train.{form}-00001-of-00002")
    with pytest.raises(FileNotFoundError, match="00001-of-00002"):
        read(url, storage_options=s3)
    with pytest.raises(FileNotFoundError, match="does not exist"):
        read(url + "x", storage_options=s3)
