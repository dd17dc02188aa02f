"""Measures jaxfeed beside its peers and the hardware's limit, in one run.

    python scripts/benchmark.py --workloads=arrays,tokens --rounds=5

Each measurement has a fresh process. The cells take turns, so that a noisy spell on the machine
falls on all of them, and the median is reported. A peer that is not installed is left out.
"""

import fcntl
import importlib
import importlib.util
import json
import multiprocessing
import os
import pathlib
import shutil
import socket
import statistics
import struct
import subprocess
import sys

from absl import app, flags
from bench import (
    chats,
    chunked,
    corpora,
    device,
    fixed,
    flagship,
    hosts,
    images,
    language,
    media,
    python,
    ranges,
    records,
    scaling,
    summary,
    tables,
    tfds,
    variable,
    workers,
)
from bench.cells import Figures, Workload

WORKLOADS = (
    flagship.WORKLOADS
    | fixed.WORKLOADS
    | variable.WORKLOADS
    | records.WORKLOADS
    | images.WORKLOADS
    | workers.WORKLOADS
    | hosts.WORKLOADS
    | scaling.WORKLOADS
    | corpora.WORKLOADS
    | tables.WORKLOADS
    | python.WORKLOADS
    | language.WORKLOADS
    | chats.WORKLOADS
    | tfds.WORKLOADS
    | media.WORKLOADS
    | ranges.WORKLOADS
    | chunked.WORKLOADS
    | device.WORKLOADS
)

_WORKLOADS = flags.DEFINE_list("workloads", list(WORKLOADS), "The workloads to run.")
_LIBRARIES = flags.DEFINE_list("libraries", None, "Run only these, such as jaxfeed,limit.")
_SECONDS = flags.DEFINE_float("seconds", 2.0, "The length of a measurement.", lower_bound=0.01)
_ROUNDS = flags.DEFINE_integer("rounds", 3, "Measurements of each cell.", lower_bound=1)
_DATA = flags.DEFINE_string("data", ".bench-data", "The folder for generated data (about 5 GB).")
_CHART = flags.DEFINE_string("chart", None, "Write the summary as an SVG chart to this file.")
_BASELINE = flags.DEFINE_string(
    "baseline", None, "Another checkout of jaxfeed, whose cells take turns with this one's."
)
_CHILD = flags.DEFINE_string("child", None, "Internal: a cell's number, or 'prepare'.")

_OWN_NETWORK = ["unshare", "--map-root-user", "--net"]
_SET_FLAGS, _UP_AND_RUNNING = 0x8914, 0x41  # of a network interface


def has_namespaces() -> bool:
    return bool(shutil.which("unshare")) and not subprocess.run([*_OWN_NETWORK, "true"]).returncode


def in_child(name: str, task: str, checkout: str | None = None) -> Figures:
    root = pathlib.Path(checkout).resolve() if checkout else pathlib.Path(__file__).parent.parent
    command = [
        sys.executable,
        str(root / "scripts/benchmark.py"),
        f"--workloads={name}",
        f"--child={task}",
    ]
    command += [f"--seconds={_SECONDS.value}", f"--data={_DATA.value}"]
    if task != "prepare" and WORKLOADS[name].cells[int(task)].listens:
        command = [*_OWN_NETWORK, *command]
    environment = os.environ | {"PYTHONPATH": str(root)}
    done = subprocess.run(
        command, capture_output=True, text=True, env=environment, timeout=300 + 3 * _SECONDS.value
    )
    if done.returncode:
        sys.exit(f"{name}, task {task}, failed:\n{done.stderr}")
    figures: Figures = json.loads(done.stdout.splitlines()[-1])
    return figures


def be_child(workload: Workload, task: str, folder: pathlib.Path) -> None:
    figures: Figures = {}
    if task == "prepare":
        folder.mkdir(parents=True, exist_ok=True)
        workload.prepare(folder)
    else:
        cell = workload.cells[int(task)]
        if cell.listens:
            fcntl.ioctl(socket.socket(), _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP_AND_RUNNING))
        importlib.import_module(cell.module)
        figures = cell.measure(folder, _SECONDS.value)
    print(json.dumps(figures), flush=True)
    for child in multiprocessing.active_children():
        child.terminate()
    os._exit(0)  # some peers hang while they shut down


def run(name: str, workload: Workload) -> dict[str, Figures]:
    """Returns the median figures of each cell that can run here."""
    chosen: dict[str, tuple[str, str | None]] = {}
    for number, cell in enumerate(workload.cells):
        if _LIBRARIES.value is not None and cell.library not in _LIBRARIES.value:
            continue
        if importlib.util.find_spec(cell.module) is None:
            print(f'Leaving out {cell.name}: pip install ".[peers]" adds it.', file=sys.stderr)
        elif cell.listens and not has_namespaces():
            print(f"Leaving out {cell.name}: it needs unshare --net.", file=sys.stderr)
        else:
            chosen[cell.name] = str(number), None
            if _BASELINE.value and cell.library == "jaxfeed":
                chosen[f"baseline of {cell.name}"] = str(number), _BASELINE.value
    in_child(name, "prepare")
    rounds = []
    for number in range(_ROUNDS.value):
        print(f"{name}: round {number + 1} of {_ROUNDS.value}", file=sys.stderr)
        turns = list(chosen.items())[:: -1 if number % 2 else 1]  # so that no cell is always first
        rounds.append({cell: in_child(name, *task) for cell, task in turns})
    return {
        cell: {key: statistics.median(r[cell][key] for r in rounds) for key in figures}
        for cell, figures in rounds[0].items()
    }


def report(name: str, workload: Workload, results: dict[str, Figures]) -> None:
    keys = list(dict.fromkeys(key for figures in results.values() for key in figures))
    print(f"\n## {name}: {workload.summary}\n")
    print("| | " + " | ".join(workload.unit if key == "rate" else key for key in keys) + " |")
    print("|---|" + "--:|" * len(keys))
    for cell, figures in results.items():
        print(f"| {cell} | " + " | ".join(_number(figures.get(key)) for key in keys) + " |")
    print()
    for cell in list(results):
        if (before := results.pop(f"baseline of {cell}", None)) and before.get("rate"):
            print(f"{cell}: {results[cell]['rate'] / before['rate']:.2f}x the baseline")
    ours = results.get(workload.cells[0].name)
    for goal in workload.goals:
        others = [f[goal.figure] for cell, f in results.items() if cell.startswith(goal.other)]
        if ours and others:
            ratio = ours[goal.figure] / max(others)
            what = goal.other if goal.figure == "rate" else f"{goal.other}, {goal.figure}"
            _verdict(f"{ratio:.2f}x {what} (goal {goal.ratio:.3g}x)", ratio >= goal.ratio)
    for figure, most in workload.limits.items():
        if ours:
            _verdict(f"{figure}: {_number(ours[figure])} (goal {most})", ours[figure] <= most)
    if ours and (leanest := summary.leanest(results)):
        ratio = ours["peak MB"] / leanest
        _verdict(f"{ratio:.2f}x the leanest peer's memory (goal at most 1.25x)", ratio <= 1.25)
        _verdict(
            f"First batch in {ours['first batch s']:.2f} s (goal 1 s)", ours["first batch s"] <= 1
        )


def _verdict(text: str, is_met: bool) -> None:
    print(f"{text}: {'met' if is_met else 'NOT MET'}", flush=True)


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"


def main(argv: list[str]) -> None:
    if unknown := [*argv[1:], *(name for name in _WORKLOADS.value if name not in WORKLOADS)]:
        raise app.UsageError(f"Unknown: {unknown}. Use --workloads={','.join(WORKLOADS)}.")
    os.environ["JAXFEED_CACHE"] = os.path.join(_DATA.value, "indexes")
    results: summary.Results = {}
    for name in _WORKLOADS.value:
        if _CHILD.value is not None:
            be_child(WORKLOADS[name], _CHILD.value, pathlib.Path(_DATA.value))
        results[name] = run(name, WORKLOADS[name])
        report(name, WORKLOADS[name], results[name])
    if compared := summary.compared(results):
        print(f"\n## Summary\n\n{summary.table(compared)}")
        if _CHART.value:
            pathlib.Path(_CHART.value).write_text(summary.chart(compared))


if __name__ == "__main__":
    app.run(main)
