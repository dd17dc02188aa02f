"""An HDF5 source, written as docs/own-source.md describes."""

import h5py
import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxfeed as jf
from jaxfeed.algorithms.share import WHOLE, Share
from jaxfeed.api.plan import node_of
from jaxfeed.iteration.iterator import Iterator
from jaxfeed.testing import check_source

IMAGES = np.random.default_rng(0).integers(0, 256, (64, 4, 4, 3), np.uint8)
LABELS = np.arange(64, dtype=np.int32)


class Hdf5(jf.Source):
    """Each dataset at the top of the file is a field, whose first axis runs over the rows."""

    def __init__(self, path):
        self.path = path
        with h5py.File(path) as file:
            self.spec = {name: jf.Spec(data.shape[1:], data.dtype) for name, data in file.items()}
            self.rows = min(len(data) for data in file.values())

    def __len__(self):
        return self.rows

    def read(self, indices, fields):
        with h5py.File(self.path) as file:
            return {name: file[name][indices] for name in fields or self.spec}


class RecordedHdf5(Hdf5):
    """Notes which rows of each field are read."""

    def __init__(self, path):
        super().__init__(path)
        self.reads = {name: [] for name in self.spec}
        self.fingerprint = "v1"  # so that no row is read to identify the data

    def read(self, indices, fields):
        for name in fields or self.spec:
            self.reads[name] += indices.tolist()
        return super().read(indices, fields)


@pytest.fixture
def path(tmp_path):
    with h5py.File(tmp_path / "train.h5", "w") as file:
        file["image"], file["label"] = IMAGES, LABELS
    return tmp_path / "train.h5"


def batches_of(source):
    return jf.from_source(source).shuffle(seed=0).batch(16)


@pytest.mark.parametrize("processes", [False, True])
def test_it_passes_check_source(path, processes):
    check_source(Hdf5(path), processes=processes)


def test_each_field_arrives_under_its_own_sharding(path):
    mesh = Mesh(np.array(jax.devices()), ("data",))
    shardings = {
        "image": NamedSharding(mesh, PartitionSpec("data")),
        "label": NamedSharding(mesh, PartitionSpec()),
    }
    batches = list(jf.Infeed(batches_of(Hdf5(path)), shardings))
    assert sorted(np.concatenate([batch["label"] for batch in batches])) == list(LABELS)
    for batch in batches:
        assert {name: array.sharding for name, array in batch.items()} == shardings
        np.testing.assert_array_equal(batch["image"], IMAGES[np.asarray(batch["label"])])


@pytest.mark.parametrize("host", range(4))
def test_a_host_reads_its_share_of_the_images_and_all_the_labels(path, host):
    labels = np.stack([batch["label"] for batch in batches_of(Hdf5(path))])
    held = labels[:, 4 * host : 4 * (host + 1)]

    source = RecordedHdf5(path)
    shares = (Share.of(4, [host]), WHOLE)  # of the image and of the label
    batches = list(Iterator(node_of(batches_of(source)), jf.Threads(0), shares))

    np.testing.assert_array_equal([batch["image"] for batch in batches], IMAGES[held])
    np.testing.assert_array_equal([batch["label"] for batch in batches], labels)
    assert sorted(source.reads["image"]) == sorted(held.ravel())
    assert sorted(source.reads["label"]) == list(LABELS)
