"""The audio workloads: FLAC and WAV clips, decoded, resampled and padded."""

import collections
import concurrent.futures
import functools
import io
import os
import pathlib
import tarfile
from collections.abc import Iterator
from typing import Any

import numpy as np

import jaxfeed as jf
from bench import peers
from bench.cells import PER_CPU_SECOND, Goal, Workload, throughput, write_once

CLIPS, STORED_RATE, RATE, SECONDS, BATCH = 320, 44_100, 16_000, 8, 16


def _write_clips(suffix: str, path: pathlib.Path) -> None:
    """Writes wavering harmonics and noise, which FLAC shrinks about as much as it does speech."""
    import soundfile

    rng, time = np.random.default_rng(0), np.arange(60 * STORED_RATE) / STORED_RATE
    phase = 2 * np.pi * (140 * time + 5 * np.sin(4 * time))
    voice = 0.2 * np.sin(3 * time) * sum(np.sin(n * phase) / n for n in range(1, 9))
    voice += rng.normal(0, 0.002, len(time))
    with tarfile.open(path, "w") as tar:
        for number in range(CLIPS):
            size = int(rng.uniform(1, SECONDS) * STORED_RATE)
            start = rng.integers(len(voice) - size)
            soundfile.write(file := io.BytesIO(), voice[start:][:size], STORED_RATE, format=suffix)
            member = tarfile.TarInfo(f"{number:04}.{suffix}")
            member.size = len(file.getvalue())
            tar.addfile(member, io.BytesIO(file.getvalue()))


def _path(suffix: str, folder: pathlib.Path) -> pathlib.Path:
    return folder / f"clips-{suffix}.tar"


def _jaxfeed(suffix: str, folder: pathlib.Path) -> jf.Batches:
    rows = jf.read_webdataset(_path(suffix, folder)).shuffle(0).repeat()
    clips = rows.map(lambda row: (jf.audio.decode(row[suffix], RATE),))
    return clips.padded_batch(BATCH, SECONDS * RATE)


def _libraries_alone(suffix: str, threads: int, folder: pathlib.Path) -> Iterator[Any]:
    """Decodes files that are already in memory, straight into the padded batch."""
    import soundfile
    import soxr

    with tarfile.open(_path(suffix, folder)) as tar:
        files = [tar.extractfile(member).read() for member in tar]  # type: ignore[union-attr]

    def batch(indices: Any) -> tuple[Any]:
        out = np.zeros((BATCH, SECONDS * RATE), np.float32)
        for row, index in zip(out, indices, strict=True):
            samples = soxr.resample(
                *soundfile.read(io.BytesIO(files[index]), dtype="float32"), RATE
            )
            row[: len(samples)] = samples
        return (out,)

    order = peers.index_batches(CLIPS, BATCH)
    if threads == 1:
        yield from map(batch, order)
    pool = concurrent.futures.ThreadPoolExecutor(threads)
    pending = collections.deque(pool.submit(batch, next(order)) for _ in range(2 * threads))
    for indices in order:
        pending.append(pool.submit(batch, indices))
        yield pending.popleft().result()


def _workload(suffix: str) -> Workload:
    alone = functools.partial(_libraries_alone, suffix)
    settings = {"one thread": 1, "a thread for each core": os.cpu_count() or 1}
    return Workload(
        f"{suffix.upper()} clips of 1 to {SECONDS} s at 44.1 kHz, resampled to 16 kHz and padded, "
        f"in batches of {BATCH}",
        "clips/s",
        [
            throughput("jaxfeed", "defaults", "soxr", functools.partial(_jaxfeed, suffix)),
            *(
                throughput(
                    "limit",
                    f"soundfile and soxr, {name}",
                    "soxr",
                    functools.partial(alone, threads),
                )
                for name, threads in settings.items()
            ),
        ],
        [Goal(0.9, "limit"), Goal(0.9, "limit", PER_CPU_SECOND)],
        lambda folder: write_once(_path(suffix, folder), functools.partial(_write_clips, suffix)),
    )


WORKLOADS = {"audio": _workload("flac"), "audio-wav": _workload("wav")}
