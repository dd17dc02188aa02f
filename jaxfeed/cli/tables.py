"""Formats the tables and byte sizes that the commands print."""


def show(header: list[str], rows: list[list[str]]) -> None:
    """Prints a table, with the first column aligned left and the others aligned right."""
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
