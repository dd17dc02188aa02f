"""The plan of every large run: streamed shards, shuffled and batched in lanes.

Each is set beside a loop on one thread that does only the bare work, with no order to keep.
"""

import functools
import io
import itertools
import math
import os
import pathlib
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import jaxfeed as jf
from bench import corpora, images, language
from bench.cells import PER_CPU_SECOND, Cell, Figures, Goal, Workload, peak_megabytes, write_once

_TEXT_SHARDS, _DOCUMENTS, _LENGTH = 128, 1500, 8192
_SHARDS, _PHOTOS, _CLICKS, _COLUMNS = 16, 400, 200_000, 21
_SAMPLES = 100  # of the GIL, each second
_WEIGHTS = {"web": 0.7, "code": 0.3}
_CONSUMER, _TRAINER = "consumer's thread %", "trainer's process %"  # of all CPU time


def _write_shards(
    name: str, count: int, suffix: str, write: Callable[..., None], folder: pathlib.Path
) -> None:
    def write_all(path: pathlib.Path) -> None:
        path.mkdir(exist_ok=True)
        for number in range(count):
            write(path / f"{number:03}{suffix}", number)

    write_once(folder / f"flagship-{name}", write_all)


def files_of(folder: pathlib.Path, name: str) -> list[pathlib.Path]:
    return sorted((folder / f"flagship-{name}").iterdir())


def _write_text(folder: pathlib.Path) -> None:
    import pyarrow as pa

    def write(part: int, path: pathlib.Path, number: int) -> None:
        with pa.output_stream(str(path)) as file:
            file.write(corpora.json_lines(part * _TEXT_SHARDS + number, _DOCUMENTS))

    for part, name in enumerate(_WEIGHTS):
        _write_shards(name, _TEXT_SHARDS, ".jsonl.zst", functools.partial(write, part), folder)


def _write_photos(folder: pathlib.Path) -> None:
    def write(path: pathlib.Path, number: int) -> None:
        with tarfile.open(path, "w") as archive:
            for row in range(number * _PHOTOS, (number + 1) * _PHOTOS):
                archive.add(images.photo_path(folder, row), f"{row}.jpg")
                (caption := tarfile.TarInfo(f"{row}.txt")).size = 7
                archive.addfile(caption, io.BytesIO(b"a photo"))

    write_once(folder / "photos", images.write_photos)
    _write_shards("photos", _SHARDS, ".tar", write, folder)


def _write_clicks(folder: pathlib.Path) -> None:
    import pyarrow as pa
    from pyarrow import parquet

    def write(path: pathlib.Path, number: int) -> None:
        ids = np.random.default_rng(number).integers(100_000, size=(_COLUMNS, _CLICKS), dtype="i4")
        table = pa.table({f"id{n}": column for n, column in enumerate(ids)})
        parquet.write_table(table, path, row_group_size=_CLICKS // 4)

    _write_shards("clicks", _SHARDS, ".parquet", write, folder)


def _text(size: int, lanes: int, folder: pathlib.Path) -> Iterator[int]:
    tokenize = jf.text.tokenize(language.MODEL, eos=language.END)
    parts = {
        name: jf.read_jsonl(files_of(folder, name), ["text"], stream=True)
        .shuffle(0)
        .repeat()
        .map(tokenize)
        .pack(_LENGTH, split=True)
        for name in _WEIGHTS
    }
    return (batch["tokens"].size for batch in jf.mix(parts, _WEIGHTS).batch(size, lanes=lanes))


def _text_by_hand(folder: pathlib.Path) -> Iterator[int]:
    import pyarrow as pa
    from pyarrow import json

    for path in itertools.cycle(files_of(folder, "web")):
        table = json.read_json(pa.input_stream(str(path)), json.ReadOptions(use_threads=False))
        yield len(np.concatenate(language.encode(table["text"].to_pylist())))


def _photos(executor: jf.Executor | None, folder: pathlib.Path) -> Iterator[int]:
    crop = functools.partial(jf.image.random_resized_crop, size=images.SIZE, flip=True, field="jpg")
    rows = jf.read_webdataset(files_of(folder, "photos"), ["jpg"], stream=True).shuffle(0).repeat()
    batches = rows.random_map(crop, seed=0).batch(256, lanes=4)
    return (len(batch["jpg"]) for batch in batches.iterate(executor))


def _photos_by_hand(folder: pathlib.Path) -> Iterator[int]:
    import cv2
    import simplejpeg

    def cropped(file: Any) -> Any:
        pixels = simplejpeg.decode_jpeg(file.read(), fastdct=True, fastupsample=True)
        return cv2.resize(pixels[40:320, 80:380], (images.SIZE, images.SIZE))

    cv2.setNumThreads(0)
    for path in itertools.cycle(files_of(folder, "photos")):
        with tarfile.open(path) as archive:
            jpegs = [member for member in archive if member.name.endswith(".jpg")]
            yield len(np.stack([cropped(archive.extractfile(member)) for member in jpegs]))


def _clicks(folder: pathlib.Path) -> Iterator[int]:
    rows = jf.read_parquet(files_of(folder, "clicks"), stream=True).shuffle(0).repeat()
    return (len(batch["id0"]) for batch in rows.batch(16_384, lanes=4))


def _clicks_by_hand(folder: pathlib.Path) -> Iterator[int]:
    from pyarrow import parquet

    rng = np.random.default_rng(0)
    for path in itertools.cycle(files_of(folder, "clicks")):
        table = parquet.read_table(path, use_threads=False)
        order = rng.permutation(len(table))
        yield max(len(column.to_numpy()[order]) for column in table.columns)


def measure(
    counts_of: Callable[[pathlib.Path], Iterator[int]],
    folder: pathlib.Path,
    seconds: float,
    with_cores: bool = False,
) -> Figures:
    """Open shards and windows hold many batches, so it runs for four times as long as asked."""
    import psutil

    def clocks() -> Any:
        children = sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(True))
        return np.array([time.perf_counter(), time.process_time(), time.thread_time(), children])

    next(counts := counts_of(folder))
    for duration in (1.5 * seconds, 4 * seconds):
        items, before = 0, clocks()
        while time.perf_counter() < before[0] + duration or not items:
            items += next(counts)
    wall, own, consumer, children = clocks() - before
    cpu = own + children
    figures = {"rate": items / wall, PER_CPU_SECOND: items / cpu, "peak MB": peak_megabytes()}
    figures |= {_CONSUMER: 100 * consumer / cpu, _TRAINER: 100 * own / cpu}
    if with_cores and (held := _gil_held(counts, math.ceil(2 * seconds))):
        figures["cores that it can use"] = cpu / wall / held
    return figures


def _gil_held(counts: Iterator[int], seconds: int) -> float | None:
    """Returns the share of the time for which a thread holds the GIL, if py-spy may look."""
    if not (spy := shutil.which("py-spy", path=os.path.dirname(sys.executable))):
        return None
    with tempfile.NamedTemporaryFile("r") as stacks:
        options = f"--gil --idle --nonblocking -f raw -r {_SAMPLES} -d {seconds} -p {os.getpid()}"
        command = [spy, "record", *options.split(), "-o", stacks.name]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as sampler:
            while sampler.poll() is None:
                next(counts)
        return sum(int(line.rpartition(" ")[2]) for line in stacks) / _SAMPLES / seconds


def _cells(module: str, setting: str, ours: Any, by_hand: Any) -> list[Cell]:
    return [
        Cell("jaxfeed", setting, module, functools.partial(measure, ours, with_cores=True)),
        Cell("by hand", "one thread", module, functools.partial(measure, by_hand)),
    ]


def _goals(rate: float | None = None, per_cpu: float | None = None) -> list[Goal]:
    ratios = {"rate": rate, PER_CPU_SECOND: per_cpu}
    return [Goal(ratio, "by hand", figure) for figure, ratio in ratios.items() if ratio]


WORKLOADS = {
    "text-host": Workload(
        "two corpora, tokenised, packed and mixed, in the 4 lanes that one host of 16 holds",
        "tokens/s",
        _cells("tokenizers", "default", functools.partial(_text, 64, 4), _text_by_hand),
        _goals(rate=0.9, per_cpu=0.7),
        _write_text,
        {_CONSUMER: 5, "peak MB": 450},
    ),
    "text-readme": Workload(
        "the same, with all 64 lanes on one host",
        "tokens/s",
        _cells("tokenizers", "default", functools.partial(_text, 1024, 64), _text_by_hand),
        _goals(per_cpu=0.65),
        _write_text,
        {"peak MB": 1200},
    ),
    "photos": Workload(
        "JPEGs from tars, cropped at random, in 4 lanes",
        "images/s",
        _cells("cv2", "default", functools.partial(_photos, None), _photos_by_hand),
        _goals(rate=2.0, per_cpu=1.05),
        _write_photos,
    ),
    "photos-processes": Workload(
        "the same, in worker processes",
        "images/s",
        _cells("cv2", "Processes(2)", functools.partial(_photos, jf.Processes(2)), _photos_by_hand),
        _goals(rate=1.8),
        _write_photos,
        {_TRAINER: 5},
    ),
    "clicks": Workload(
        f"Parquet rows of {_COLUMNS} integers, in batches of 16,384 and 4 lanes",
        "rows/s",
        _cells("pyarrow", "default", _clicks, _clicks_by_hand),
        _goals(per_cpu=0.5),
        _write_clicks,
        {_CONSUMER: 5},
    ),
}
