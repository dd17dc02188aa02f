"""Plain-text tables."""

from __future__ import annotations


def show(header: list[str], rows: list[list[str]]) -> None:
    """Prints the first column to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for first, *others in (header, *rows):
        cells = map(str.rjust, others, widths[1:])
        print("  ".join([first.ljust(widths[0]), *cells]).rstrip())


def size(nbytes: float | None) -> str:
    if nbytes is None:
        return "varies"
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:,.1f} TB"
