"""Input that would take too much memory or disk is handled, or is refused at once."""

import os
import socket
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxfeed as jf
from jaxfeed.storage import compression, disk_budget, index
from tests.formats.writing import example, saved
from tests.support import run_python
from tests.tfds import preparing


def test_a_lack_of_memory_is_not_skipped_as_damage(tmp_path, monkeypatch):
    def fail(**options):
        raise compression.zstd.ZstdError("Allocation error : not enough memory")

    path = saved(tmp_path / "a.txt.zst", compression.zstd.compress(b"row\n"))
    monkeypatch.setattr(compression.zstd, "ZstdDecompressor", fail)
    for stream in (False, True):
        with pytest.raises(MemoryError, match="Memory ran out"):
            list(jf.read_text(path, stream=stream, on_error="skip"))


def test_a_streamed_dictionary_is_expanded_a_few_rows_at_a_time(tmp_path):
    column = pa.DictionaryArray.from_arrays(np.zeros(50_000, "i4"), pa.array(["x" * 10**6]))
    options = {"store_schema": False, "dictionary_pagesize_limit": 1 << 24}
    pq.write_table(pa.table({"s": column}), path := tmp_path / "a.parquet", **options)
    code = f"""
        import resource, jaxfeed as jf
        resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))
        print(len(next(iter(jf.read_parquet({str(path)!r}, stream=True)))["s"]))
    """
    assert run_python(code=code).stdout == "1000000\n"


def test_a_tar_member_that_claims_terabytes(tmp_path):
    (member := tarfile.TarInfo("a.txt")).size = 1 << 45
    path = saved(tmp_path / "a.tar", member.tobuf(tarfile.GNU_FORMAT) + bytes(2048))
    with pytest.raises(jf.DataError, match="cut short"):
        jf.read_webdataset(path)[0]


def test_counts_and_shapes_in_a_tfds_folder(tmp_path):
    shape = {"dimensions": ["100000", "100000"]}
    features = preparing.features(
        x={"tensor": {"dtype": "int64", "optional": True, "shape": shape}}
    )
    preparing.prepared(tmp_path, features, {"train": [example({"y": [1]})]}, "tfrecord", 1)
    with pytest.raises(jf.SpecError, match="optional, and its shape"):
        jf.read_tfds(tmp_path)[0]
    preparing.numbered(tmp_path := tmp_path / "numbered", 1, shards=1)
    info = tmp_path / "dataset_info.json"
    info.write_text(info.read_text().replace('["1"]', f'["{10**11}"]'))
    with pytest.raises(jf.DataError, match="cannot hold 100,000,000,000 records"):
        jf.read_tfds(tmp_path, stream=True)


def test_what_a_killed_process_was_unpacking_is_pruned(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXFEED_CACHE", str(tmp_path))
    ended = int(run_python(code="import os; print(os.getpid())").stdout)
    dead, live = (
        tmp_path / f"v1/a/partial-0-{process}-{socket.gethostname()}"
        for process in (ended, os.getpid())
    )
    dead.mkdir(parents=True), live.mkdir()
    disk_budget.prune(index.root(), 1 << 40)
    assert live.exists() and not dead.exists()


def test_the_cache_is_not_counted_for_every_source(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXFEED_CACHE", str(tmp_path / "cache"))
    counts, entries = [], disk_budget.entries
    monkeypatch.setattr(disk_budget, "entries", lambda root: counts.append(1) or entries(root))
    for number in range(40):
        jf.read_text(saved(tmp_path / f"{number}.txt", "row"))
    assert 0 < len(counts) < 10


@pytest.mark.slow
def test_kernels_whose_cache_was_cut_short_are_compiled_again(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    code = "import jaxfeed as jf; jf.from_arrays([[1], [2, 3]] * 99).shuffle(0).padded_batch(99)[0]"
    assert run_python(code=code).returncode == 0
    indexes = list(tmp_path.rglob("*.nbi"))
    assert indexes
    for path in indexes:
        path.write_bytes(b"")
    assert run_python(code=code).returncode == 0 and all(path.stat().st_size for path in indexes)
