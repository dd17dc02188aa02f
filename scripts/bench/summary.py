"""The one table and the one chart that set jaxfeed beside the best of each peer."""

import math
from xml.sax.saxutils import escape

from bench.cells import Figures

Results = dict[str, dict[str, Figures]]  # by workload, and then by cell

PEERS = {"tf.data": "#e8871a", "Grain": "#3a9d5d", "PyTorch": "#c8452f", "SPDL": "#8064b5"}
_COLOURS = {"jaxfeed": "#1f63c6", "limit": "#8a8a8a", **PEERS}
_LEFT, _WIDTH, _BAR = 150, 420, 14


def of_library(cells: dict[str, Figures], library: str) -> list[Figures]:
    """Returns a library's cells. For jaxfeed that is only the first, on its defaults."""
    found = [figures for name, figures in cells.items() if name.startswith(f"{library}:")]
    return found[:1] if library == "jaxfeed" else found


def _best(cells: dict[str, Figures]) -> dict[str, float]:
    rates = {name: [f["rate"] for f in of_library(cells, name)] for name in _COLOURS}
    return {name: max(found) for name, found in rates.items() if found}


def leanest(cells: dict[str, Figures]) -> float | None:
    peaks = (f["peak MB"] for peer in PEERS for f in of_library(cells, peer) if "peak MB" in f)
    return min(peaks, default=None)


def compared(results: Results) -> Results:
    """Returns the workloads in which both jaxfeed and a peer ran on the host."""
    return {n: c for n, c in results.items() if of_library(c, "jaxfeed") and leanest(c) is not None}


def table(results: Results) -> str:
    names = ["Rows a second", *_COLOURS, "Peak MB: jaxfeed / leanest peer", "First batch"]
    lines = ["| " + " | ".join(names) + " |", "|---|" + "--:|" * (len(names) - 1)]
    for name, cells in results.items():
        best, (ours,) = _best(cells), of_library(cells, "jaxfeed")
        rates = [_rounded(best[library]) if library in best else "" for library in _COLOURS]
        memory = f"{ours['peak MB']:.0f} / {leanest(cells):.0f}"
        row = [name, f"**{rates[0]}**", *rates[1:], memory, f"{ours['first batch s']:.2f} s"]
        lines.append("| " + " | ".join(row) + " |")
    return "\n".join(lines)


def _rounded(rate: float) -> str:
    return f"{round(rate, 1 - math.floor(math.log10(rate))):,.0f}"


def chart(results: Results) -> str:
    """Returns an SVG. Each workload's bars are scaled to its fastest."""
    parts, y = [], 36
    for name, cells in results.items():
        best = _best(cells)
        parts.append(f'<text x="8" y="{y + 11}" font-weight="bold">{escape(name)}</text>')
        for library, rate in best.items():
            length = max(_WIDTH * rate / max(best.values()), 1)
            parts += [
                f'<text x="{_LEFT - 6}" y="{y + 11}" text-anchor="end">{library}</text>',
                f'<rect x="{_LEFT}" y="{y}" width="{length:.0f}" height="{_BAR - 2}" '
                f'fill="{_COLOURS[library]}"/>',
                f'<text x="{_LEFT + length + 6:.0f}" y="{y + 11}">{_rounded(rate)}</text>',
            ]
            y += _BAR
        y += _BAR
    title = "Rows a second: jaxfeed on its defaults, and each peer at its best"
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_LEFT + _WIDTH + 80}" height="{y}" '
            'font-family="sans-serif" font-size="12">',
            '<rect width="100%" height="100%" fill="white"/>',
            f'<text x="8" y="20" font-size="14">{title}</text>',
            *parts,
            "</svg>\n",
        ]
    )
