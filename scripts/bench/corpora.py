"""Shards of text that are streamed, split into lanes, restored, saved and loaded."""

import asyncio
import collections
import concurrent
import contextlib
import functools
import itertools
import json
import os
import pathlib
import re
import shutil
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np

import jaxfeed as jf
from bench import local_s3
from bench.cells import (
    PER_CPU_SECOND,
    Cell,
    Figures,
    Goal,
    Workload,
    private_megabytes,
    throughput,
    write_once,
)
from jaxfeed.algorithms.share import Share
from jaxfeed.api.plan import node_of
from jaxfeed.storage.compression import zstd
from jaxfeed.storage.paths import Finder

_SHARDS, _DOCUMENTS, _MANY_SHARDS = 32, 8000, 10_000
_REAL_HOSTS, _EPOCH_SHARDS = 8, 16


def documents(seed: int, count: int) -> list[str]:
    """Made-up prose that compresses about as English does. A document has about 2 KB."""
    words = _words()
    rng = np.random.default_rng(seed)
    sizes = rng.lognormal(5.3, 1, count).astype(int).clip(5, 20_000)
    chosen = words[(len(words) ** rng.random(sizes.sum())).astype(int) - 1]  # Zipf's law
    return [" ".join(each) + "." for each in np.split(chosen, sizes.cumsum()[:-1])]


@functools.cache
def _words() -> Any:
    import pydoc_data.topics

    found = re.findall(r"[A-Za-z]+", " ".join(pydoc_data.topics.topics.values()))
    return np.array([word for word, _ in collections.Counter(found).most_common()], object)


def json_lines(seed: int, count: int) -> bytes:
    return "".join(json.dumps({"text": text}) + "\n" for text in documents(seed, count)).encode()


def write_shards(folder: pathlib.Path) -> None:
    def write(path: pathlib.Path) -> None:
        path.mkdir()
        for number in range(_SHARDS):
            (path / f"{number:02d}.jsonl.zst").write_bytes(
                zstd.compress(json_lines(number, _DOCUMENTS))
            )

    write_once(folder / "shards", write)
    large = b"".join(path.read_bytes() for path in _paths(folder)[:10])
    write_once(folder / "large.jsonl.zst", lambda path: path.write_bytes(large))


def _paths(folder: pathlib.Path) -> list[pathlib.Path]:
    return sorted(folder.glob("shards/*"))


def _tokenise(row: dict[str, str]) -> dict[str, Any]:
    """A token for every fourth byte, as real tokenizers give."""
    return {"tokens": np.frombuffer(row["text"].encode(), np.uint8)[::4].astype(np.int32)}


def _corpus(paths: Any, **options: Any) -> jf.Stream:
    return jf.read_jsonl(paths, stream=True, **options).shuffle(0).repeat()


@contextlib.contextmanager
def _bucket(folder: pathlib.Path, files: dict[str, bytes], delay: float = 0) -> Iterator[Any]:
    """Yields the options for a bucket `data` of these files. Each request waits `delay` first."""
    import fsspec

    with (
        tempfile.TemporaryDirectory(dir=folder) as scratch,
        local_s3.running(pathlib.Path(scratch).resolve()) as options,
    ):
        client = fsspec.filesystem("s3", **options)
        client.mkdir("data")
        client.pipe({f"data/{name}": data for name, data in files.items()}, batch_size=16)
        call = type(client)._call_s3

        async def delayed(*arguments: Any, **named: Any) -> Any:
            await asyncio.sleep(delay)
            return await call(*arguments, **named)

        with mock.patch.object(type(client), "_call_s3", delayed):
            yield options


def _first_batch(folder: pathlib.Path, seconds: float) -> Figures:

    shard = zstd.compress(json_lines(0, 100))
    files = {f"{number:05d}.jsonl.zst": shard for number in range(_MANY_SHARDS)}
    find, listed = Finder.files, list[float]()

    def timed(*arguments: Any) -> Any:
        found = find(*arguments)
        listed.append(time.perf_counter())
        return found

    with (
        _bucket(folder, files) as options,
        tempfile.TemporaryDirectory() as cache,
        mock.patch.object(Finder, "files", timed),
    ):
        os.environ["JAXFEED_CACHE"], began = cache, time.perf_counter()
        rows = _corpus("s3://data/*.jsonl.zst", storage_options=options)
        next(iter(rows.map(_tokenise).pack(2048, split=True).batch(64, lanes=8)))
        ended, written = time.perf_counter(), len(os.listdir(cache))
    return {
        "listing s": listed[0] - began,
        "after it s": ended - listed[0],
        "files written": written,
    }


def _from_s3(
    delay: float, read: Callable[[Any], int], folder: pathlib.Path, seconds: float
) -> Figures:
    with _bucket(
        folder, {path.name: path.read_bytes() for path in _paths(folder)}, delay
    ) as options:
        read(options)  # loads the libraries, and warms the server
        began = time.perf_counter()
        return {"rate": read(options) / (time.perf_counter() - began)}


def _stream(reader: Callable[..., Any], options: Any) -> int:
    rows = reader("s3://data/*.zst", stream=True, storage_options=options)
    return sum(len(batch[0]) for batch in jf.zip([rows]).map(_only_leaf, True).batch(256))


def _only_leaf(columns: Any) -> Any:
    return (columns[0]["text"],) if isinstance(columns[0], dict) else columns


def _download(is_parsed: bool, options: Any) -> int:
    import fsspec

    client = fsspec.filesystem("s3", **options)

    def read(name: str) -> int:
        data = zstd.decompress(client.cat_file(name))
        return len(list(map(json.loads, data.splitlines()))) if is_parsed else _DOCUMENTS

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        return sum(pool.map(read, client.glob("data/*.zst")))


def _s3_workload(delay: float) -> Workload:
    def cell(library: str, setting: str, read: Callable[..., int], how: Any) -> Cell:
        return Cell(
            library,
            setting,
            "s3fs",
            functools.partial(_from_s3, delay, functools.partial(read, how)),
        )

    return Workload(
        f"{_SHARDS} .jsonl.zst shards from a local S3 server, with {delay * 1000:g} ms added",
        "documents/s",
        [
            cell("jaxfeed", "read_jsonl", _stream, jf.read_jsonl),
            cell("jaxfeed", "read_text", _stream, jf.read_text),
            cell("limit", "8 threads download and unpack", _download, False),
            cell("by hand", "the same, and json.loads", _download, True),
        ],
        [Goal(0.8, "limit"), Goal(1.0, "by hand")],
        write_shards,
    )


def _one_host(hosts: int, folder: pathlib.Path, seconds: float) -> Figures:
    """The host has one lane, of four rows, however many hosts there are."""
    tokens = [0]

    def counted(row: dict[str, str]) -> dict[str, Any]:
        tokens[0] += len((found := _tokenise(row))["tokens"])
        return found

    rows = _corpus(_paths(folder) * 64).map(counted).pack(2048, split=True)
    node, shares = node_of(rows.batch(4 * hosts, lanes=hosts)), (Share.of(hosts, [0]),) * 3
    with jf.Iterator(node, jf.Threads(), shares) as batches:
        next(batches)
        began = time.perf_counter()
        while (elapsed := time.perf_counter() - began) < seconds:
            next(batches)
    own = batches.step * 4 * 2048
    return {"rate": batches.step / elapsed, "tokenised / its own": tokens[0] / own}


def tokenised_in_an_epoch(folder: pathlib.Path) -> int:
    """Returns how often this host calls the tokenizer while an `Infeed` runs through the shards."""
    calls = itertools.count()

    def counted(row: dict[str, str]) -> dict[str, Any]:
        next(calls)
        return _tokenise(row)

    rows = jf.read_jsonl(_paths(folder)[:_EPOCH_SHARDS], stream=True).shuffle(0).map(counted)
    with jf.Infeed(rows.pack(2048, split=True).batch(256, "pad", lanes=_REAL_HOSTS)) as feed:
        collections.deque(feed, 0)
    return next(calls)


def _real_hosts(hosts: int, folder: pathlib.Path, seconds: float) -> Figures:
    scripts = pathlib.Path(__file__).resolve().parent.parent
    path = os.pathsep.join([str(scripts.parent), str(scripts)])
    environment = {"PYTHONPATH": path, "PYTHONSAFEPATH": "1", "JAX_PLATFORMS": "cpu"}
    with tempfile.TemporaryDirectory() as results:
        launch = [sys.executable, str(scripts / "launch.py"), f"--processes={hosts}", "--"]
        each = [str(scripts / "bench/on_each_host.py"), str(folder), results]
        subprocess.run([*launch, *each], check=True, env=os.environ | environment)
        most = max(int(pathlib.Path(results, str(host)).read_text()) for host in range(hosts))
    share = most / (_EPOCH_SHARDS * _DOCUMENTS)
    return {"rate": 1 / share, "the busiest host's share x H": share * hosts}


def _many_lanes(split: bool, folder: pathlib.Path, seconds: float) -> Figures:
    rows = _corpus(_paths(folder) * 4).map(_tokenise).pack(8192, split, overlong="truncate")
    before, most, real = private_megabytes(), 0.0, list[float]()
    with iter(rows.batch(64, lanes=64)) as batches:
        began = time.perf_counter()
        for batch in itertools.islice(batches, 400):
            real.append(np.count_nonzero(batch["tokens_segment_ids"]) / (64 * 8192))
            most = max(most, private_megabytes())
    rate = 400 * 64 * 8192 / (time.perf_counter() - began)
    return {
        "rate": rate,
        "padding %": 100 - 100 * float(np.mean(real)),
        "MB of 1,074": most - before,
    }


def _flat(paths: Callable[[pathlib.Path], Any], folder: pathlib.Path, seconds: float) -> Figures:
    import psutil

    most, files, began = 0.0, 0, time.perf_counter()
    for _ in _corpus(paths(folder)).batch(4096).take(150):
        most, files = max(most, private_megabytes()), max(files, psutil.Process().num_fds())
    return {
        "rate": 150 * 4096 / (time.perf_counter() - began),
        "private MB": most,
        "open files": files,
    }


def _restores(step: int, folder: pathlib.Path, seconds: float) -> Figures:
    plan = _corpus(_paths(folder)).map(_tokenise).pack(512, split=True).batch(8, lanes=4)
    with iter(plan) as batches:
        batches.skip(step)
        return _restoring(plan, batches.get_state(), seconds)


def _restoring(plan: jf.Batches, state: dict[str, Any], seconds: float) -> Figures:
    with iter(plan) as batches:
        batches.set_state(state)
        next(batches)  # loads the kernels
        count, began, cpu = 0, time.perf_counter(), time.process_time()
        while (elapsed := time.perf_counter() - began) < seconds:
            batches.set_state(state)
            next(batches)
            count += 1
    rates = {"rate": count / elapsed, PER_CPU_SECOND: count / (time.process_time() - cpu)}
    return rates | {"state bytes": len(json.dumps(state))}


def _changes(count: int, folder: pathlib.Path, seconds: float) -> Figures:
    """Every run makes its last change, to the same recipe, at the same step."""
    raw = {name: jf.read_jsonl(_paths(folder)[n::3], stream=True) for n, name in enumerate("abc")}
    sources = {
        n: r.shuffle(0, window=256, shards=1).repeat().map(_tokenise) for n, r in raw.items()
    }

    def recipe(n: int) -> jf.Batches:
        weights = {"a": 1 + n % 5, "b": 3} | ({"c": 2} if n % 4 != 2 else {})
        parts = {name: sources[name].pack(512 + 64 * ((n + 1) % 3), split=True) for name in weights}
        return jf.mix(parts, weights).batch(8 + 4 * (n % 4), lanes=2)

    with iter(recipe(0)) as batches:
        batches.skip(2 * (101 - count))
        state = batches.get_state()
    for n in range(101 - count, 101):
        with iter(plan := recipe(n)) as batches:
            batches.set_state(state, {"weights", "sources", "batch_size", "row_length"})
            batches.skip(2)
            state = batches.get_state()
    return _restoring(plan, state, seconds)


def _hashed_words(row: dict[str, str]) -> dict[str, Any]:
    """A tokenizer in plain Python, which holds the GIL."""
    words = re.findall(r"\w+|\S", row["text"])
    return {"tokens": np.array([zlib.crc32(word.encode()) >> 16 for word in words], np.uint16)}


def _saves(executor: jf.Executor, folder: pathlib.Path, seconds: float) -> Figures:
    rows = jf.read_jsonl(_paths(folder)[:16], stream=True).map(_hashed_words)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        began = time.perf_counter()
        rows.save(scratch, executor=executor)
        return {"rate": 16 * _DOCUMENTS / (time.perf_counter() - began)}


def _stored(is_saved: bool, folder: pathlib.Path) -> Any:
    rows = jf.read_jsonl(_paths(folder), stream=True).map(_tokenise, version=1)
    if is_saved:
        rows.save(folder / "saved")
    stored = jf.load(folder / "saved") if is_saved else rows.cache(folder / "cached")
    batches = stored.shuffle(0).repeat().padded_batch(64, 1024, overlong="truncate")
    return ((batch["tokens"],) for batch in batches)


def _write_stored(folder: pathlib.Path) -> None:
    write_shards(folder)
    _stored(True, folder)
    _stored(False, folder)


def _cells(measure: Callable[..., Figures], settings: dict[str, Any]) -> list[Cell]:
    return [
        Cell("jaxfeed", name, "jaxfeed", functools.partial(measure, v))
        for name, v in settings.items()
    ]


WORKLOADS = {
    "lanes": Workload(
        "one host's steps, with a lane for each of H simulated hosts",
        "steps/s",
        _cells(_one_host, {f"H = {hosts}": hosts for hosts in (1024, 64, 8)}),
        [Goal(0.9, "jaxfeed: H = 8")],
        write_shards,
    ),
    "real-hosts": Workload(
        "one epoch with 8 lanes, on jax.distributed processes",
        "rows for each that the busiest host tokenises",
        _cells(_real_hosts, {f"{_REAL_HOSTS} hosts": _REAL_HOSTS, "one host": 1}),
        [Goal(_REAL_HOSTS / 1.2, "jaxfeed: one host")],
        write_shards,
    ),
    "many-lanes": Workload(
        "64 lanes on one host, packed to 8,192",
        "tokens/s",
        _cells(_many_lanes, {"split=True": True, "whole documents": False}),
        [],
        write_shards,
    ),
    "flat": Workload(
        "a shuffled stream of more shards, and of larger ones",
        "documents/s",
        _cells(
            _flat,
            {
                "32 shards": _paths,
                "ten times as many": lambda folder: _paths(folder) * 10,
                "ten times as large": lambda folder: [folder / "large.jsonl.zst"] * _SHARDS,
            },
        ),
        [],
        write_shards,
    ),
    "restore-shards": Workload(
        "set_state and one batch, with 4 lanes of packed shards",
        "restores/s",
        _cells(_restores, {"step 10,000": 10_000, "at step 10": 10}),
        [Goal(0.8, "jaxfeed: at step 10")],
        write_shards,
    ),
    "recipes": Workload(
        "set_state and one batch after changes of recipe, with 2 lanes of 3 sources",
        "restores/s",
        _cells(_changes, {"100 changes": 100, "one change": 1}),
        [Goal(0.9, "jaxfeed: one change")],
        write_shards,
    ),
    "save": Workload(
        "saving shards through a tokenizer in plain Python",
        "documents/s",
        _cells(_saves, {"Processes(2)": jf.Processes(2), "one core": jf.Threads(0)}),
        [Goal(1.7, "jaxfeed: one core")],
        write_shards,
    ),
    "load": Workload(
        "shuffled, padded batches of saved tokens",
        "rows/s",
        [
            throughput("jaxfeed", name, "jaxfeed", functools.partial(_stored, name == "load"))
            for name in ("load", "cache")
        ],
        [Goal(0.8, "jaxfeed: cache")],
        _write_stored,
    ),
}
if shutil.which("weed"):
    WORKLOADS |= {
        "first-batch": Workload(
            f"the first packed batch from {_MANY_SHARDS:,} shards on a local S3 server",
            "",
            [Cell("jaxfeed", "defaults", "s3fs", _first_batch)],
            [],
        ),
        "s3": _s3_workload(0),
        "s3-far": _s3_workload(0.05),
    }
