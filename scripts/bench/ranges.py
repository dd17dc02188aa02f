"""Media that is read by range, speech in buckets and lanes, and a batched filter."""

import collections
import functools
import http.server
import json
import os
import pathlib
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import jaxfeed as jf
from bench import flagship
from bench.cells import PER_CPU_SECOND, Cell, Figures, Goal, Workload, write_once

_FPS, _LONG, _SHORT = 30, 30_000, 200  # frames
_RATE, _MINUTES, _CLIP_SECONDS = 16_000, 20, 8
_HOSTS, _WIDTHS = 8, [_RATE * seconds for seconds in (3, 6, 9, 13, 20, 30)]
_SPEECH_STEPS = 12_000  # so that what is read ahead at the end is a small part
_FETCHED, _READ, _PADDING = "fetched / needed", "rows read x hosts", "more padding, points"


def _write_videos(folder: pathlib.Path) -> None:
    """LeRobot's settings: a keyframe every two frames, and a quality of 30."""
    import av

    def write(count: int, path: pathlib.Path) -> None:
        scene = np.random.default_rng(0).integers(256, size=(30, 40, 3), dtype=np.uint8)
        scene = scene.repeat(8, 0).repeat(8, 1)
        with av.open(path, "w") as container:
            options = {"g": "2", "crf": "30", "preset": "veryfast"}
            stream: Any = container.add_stream("libx264", _FPS, options, width=320, height=240)
            for number in range(count):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(scene, number, 1))))
            container.mux(stream.encode(None))

    for count in (_LONG, _SHORT):
        write_once(folder / f"{count}.mp4", functools.partial(write, count))


def _write_recording(folder: pathlib.Path) -> None:
    import soundfile

    times = np.arange(_MINUTES * 60 * _RATE) / _RATE
    noise = np.random.default_rng(0).normal(0, 0.02, len(times)) * np.sin(times) ** 2
    samples = 0.3 * np.sin(900 * times) + noise
    write_once(folder / "recording.flac", lambda path: soundfile.write(path, samples, _RATE))


def _frame(count: int, root: Any) -> Callable[[float], Any]:
    return lambda at: jf.video.decode(f"{count}.mp4", seconds=[int(at * count) / _FPS], root=root)


def _frame_by_hand(folder: pathlib.Path) -> Callable[[float], Any]:
    import av

    container = av.open(folder / f"{_LONG}.mp4")
    (stream := container.streams.video[0]).codec_context.thread_count = 1
    converter: Any = av.video.reformatter.VideoReformatter()

    def read(at: float) -> Any:
        container.seek(
            tick := round(int(at * _LONG) / _FPS / (stream.time_base or 1)), stream=stream
        )
        frame = next(own for own in container.decode(stream) if (own.pts or 0) >= tick)
        return converter.reformat(frame, format="rgb24", threads=1).to_ndarray()

    return read


def _clip(root: Any) -> Callable[[float], Any]:
    def read(at: float) -> Any:
        start = at * (_MINUTES * 60 - _CLIP_SECONDS)
        seconds = start, start + _CLIP_SECONDS
        return jf.audio.decode("recording.flac", _RATE, seconds=seconds, root=root)

    return read


def _clip_by_hand(folder: pathlib.Path) -> Callable[[float], Any]:
    import soundfile

    def read(at: float) -> Any:
        start = int(at * (_MINUTES * 60 - _CLIP_SECONDS) * _RATE)
        path = folder / "recording.flac"
        return soundfile.read(path, start=start, frames=_CLIP_SECONDS * _RATE, dtype="float32")

    return read


def _random_reads(open_reader: Callable[..., Any], folder: pathlib.Path, seconds: float) -> Figures:
    read, rng = open_reader(folder), np.random.default_rng(0)
    read(0)
    count, start, cpu = 0, time.perf_counter(), time.process_time()
    while (elapsed := time.perf_counter() - start) < seconds:
        read(rng.random())
        count += 1
    return {"rate": count / elapsed, PER_CPU_SECOND: count / (time.process_time() - cpu)}


def _from_server(
    open_reader: Callable[..., Any], name: str, share: float, folder: pathlib.Path, seconds: float
) -> Figures:
    """A read needs `share` of the file. The server counts the bytes after the first read's."""
    data, sent = (folder / name).read_bytes(), []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self) -> None:
            self.send_response(200)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()

        def do_GET(self) -> None:
            start, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            sent.append(len(body := data[start : last + 1]))
            self.send_response(206)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *details: Any) -> None:
            pass

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    read, places = open_reader(f"http://127.0.0.1:{server.server_port}"), np.random.default_rng(0)
    read(0)
    sent.clear()
    count, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        read(places.random())
        count += 1
    fetched = {_FETCHED: sum(sent) / (count * share * len(data)), "requests": len(sent) / count}
    return {"rate": count / elapsed} | fetched


def _write_manifests(folder: pathlib.Path) -> None:
    def write(path: pathlib.Path) -> None:
        path.mkdir(exist_ok=True)
        for shard in range(64):
            durations = np.random.default_rng(shard).lognormal(2, 0.6, 2000).clip(0.5, 30)
            lines = (json.dumps({"samples": int(_RATE * each)}) for each in durations)
            (path / f"{shard:02}.jsonl").write_text("\n".join(lines))

    write_once(folder / "manifests", write)


def speech(folder: pathlib.Path, lanes: int | None, seen: list[int]) -> jf.Batches:
    """A sample stands for 100, since only the lengths matter here. `seen` counts the rows read."""

    def counted(rows: Any) -> Any:
        seen.append(len(rows["samples"]))
        return rows["samples"] > 0

    rows = jf.read_jsonl(folder / "manifests", stream=True).filter(counted, True, window=512)
    rows = rows.shuffle(0).repeat().map(lambda row: np.ones(row["samples"] // 100, bool))
    return rows.bucket([width // 100 for width in _WIDTHS], 64, lanes=lanes).take(_SPEECH_STEPS)


def _speech(folder: pathlib.Path, seconds: float) -> Figures:
    def padding(lanes: int | None) -> float:
        real, slots = np.sum([(own.sum(), own.size) for own in speech(folder, lanes, [])], axis=0)
        return float(100 - 100 * real / slots)

    began, scripts = time.perf_counter(), pathlib.Path(__file__).parents[1]
    command: list[Any] = [
        sys.executable,
        scripts / "launch.py",
        f"--processes={_HOSTS}",
        "--",
        __file__,
        folder,
    ]
    output = subprocess.check_output(
        command, env=os.environ | {"PYTHONPATH": str(scripts)}, text=True
    )
    rows, most = 64 * _SPEECH_STEPS, max(map(int, re.findall(r"read (\d+)", output)))
    figures = {"rate": rows / (time.perf_counter() - began), _READ: most * _HOSTS / rows}
    return figures | {_PADDING: padding(_HOSTS) - padding(None), "padding %": padding(None)}


def _clicks(keeps: int | None, folder: pathlib.Path) -> Iterator[int]:
    """Counts the rows that are read, of which a filter `keeps` so many in a hundred."""
    rows = jf.read_parquet(flagship.files_of(folder, "clicks"), stream=True)
    if keeps is not None:
        rows = rows.filter(lambda columns: columns["id0"] < 1000 * keeps, batched=True)
    batches = rows.shuffle(0).repeat().batch(16_384, lanes=4)
    return (len(batch["id0"]) * 100 // (keeps or 100) for batch in batches)


def _reads(library: str, setting: str, module: str, open_reader: Callable[..., Any]) -> Cell:
    return Cell(library, setting, module, functools.partial(_random_reads, open_reader))


def _fetches(what: str, prepare: Callable[..., None], *arguments: Any) -> Workload:
    cell = Cell("jaxfeed", "default", "aiohttp", functools.partial(_from_server, *arguments))
    return Workload(
        f"{what} from a server on loopback", "reads/s", [cell], [], prepare, {_FETCHED: 3}
    )


def _filtered(library: str, setting: str, keeps: int | None) -> Cell:
    measure = functools.partial(flagship.measure, functools.partial(_clicks, keeps))
    return Cell(library, setting, "pyarrow", measure)


WORKLOADS = {
    "frames": Workload(
        f"random frames of an H.264 file of {_LONG:,}, 320 x 240",
        "frames/s",
        [
            _reads("jaxfeed", "by path", "av", functools.partial(_frame, _LONG)),
            _reads("short", f"a file of {_SHORT}", "av", functools.partial(_frame, _SHORT)),
            _reads("PyAV", "kept open", "av", _frame_by_hand),
        ],
        [Goal(0.8, "PyAV", PER_CPU_SECOND), Goal(0.95, "short", PER_CPU_SECOND)],
        _write_videos,
    ),
    "clips": Workload(
        f"random clips of {_CLIP_SECONDS} s from a FLAC file of {_MINUTES} minutes",
        "clips/s",
        [
            _reads("jaxfeed", "by path", "soundfile", _clip),
            _reads("soundfile", "start and frames", "soundfile", _clip_by_hand),
        ],
        [Goal(0.8, "soundfile", PER_CPU_SECOND)],
        _write_recording,
    ),
    # A frame needs its keyframe, which is nearly all of the bytes of a pair of frames.
    "frames-fetched": _fetches(
        "those frames", _write_videos, functools.partial(_frame, _LONG), f"{_LONG}.mp4", 2 / _LONG
    ),
    "clips-fetched": _fetches(
        "those clips", _write_recording, _clip, "recording.flac", _CLIP_SECONDS / 60 / _MINUTES
    ),
    "speech": Workload(
        f"streamed utterances in {len(_WIDTHS)} buckets, on {_HOSTS} real hosts",
        "rows/s",
        [Cell("jaxfeed", f"{_HOSTS} lanes", "jax", _speech)],
        [],
        _write_manifests,
        {_READ: 1.2, _PADDING: 5},
    ),
    "clicks-filtered": Workload(
        "the clicks, with a batched filter that keeps nine in ten",
        "rows read/s",
        [_filtered("jaxfeed", "filtered", 90), _filtered("unfiltered", "the same plan", None)],
        [Goal(0.8, "unfiltered", PER_CPU_SECOND)],
        flagship.WORKLOADS["clicks"].prepare,
    ),
}


def _be_host(folder: str, *place: str) -> None:
    import jax

    address, hosts, host = (flag.partition("=")[2] for flag in place)
    jax.distributed.initialize(address, int(hosts), int(host), coordinator_bind_address=address)
    with jf.Infeed(speech(pathlib.Path(folder), _HOSTS, seen := list[int]())) as feed:
        collections.deque(feed, 0)
    print("read", sum(seen), flush=True)


if __name__ == "__main__":
    _be_host(*sys.argv[1:])
