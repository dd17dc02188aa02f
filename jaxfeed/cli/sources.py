"""The table of what each part of a mix has given, or will give."""

import math
from typing import Any

from jaxfeed.cli import tables, texts
from jaxfeed.iteration import forecast, states
from jaxfeed.plan.node import Node
from jaxfeed.plan.recipes import taken

_SAMPLING_ERROR = 0.25


def show_so_far(plan: Node, state: Any, sources: dict[str, dict[str, Any]]) -> None:
    """`sources` is the entry of `stats()`."""
    same, step, position = states.load(plan, state)
    print(f"\nBefore step {step:,}, in all lanes:")
    pairs = zip(dict(taken.named_parts(plan, ())), sources.values(), strict=True)
    given = {path: forecast.Taken(each["rows"], each["epochs"]) for path, each in pairs}
    # State keeps no earlier row lengths. They show only in the documents that a pack has used.
    surplus = {
        path: given[path].rows - rows
        for path, rows in forecast.rows_as_packed_now(same, position).items()
        if not math.isclose(rows, given[path].rows, rel_tol=_SAMPLING_ERROR)
    }
    _show(plan, given, surplus)


def show_forecast(plan: Node, steps: int) -> None:
    print(f"\nIn {steps:,} steps, judging by a sample:")
    _show(plan, forecast.forecast(plan, steps), {})


def _show(
    plan: Node, given: dict[tuple[str, ...], forecast.Taken], surplus: dict[Any, float]
) -> None:
    """`surplus` has the rows that a part would not have given at its present length."""
    parts, lines = dict(taken.named_parts(plan, ())), []
    for path, (rows, epochs) in given.items():
        each = forecast.tokens_per_row(plan, parts[path]) if path else None
        full = rows - sum(n for inner, n in surplus.items() if inner[: len(path)] == path)
        tokens = "" if each is None else f"{round(each * full):,}"
        name = texts.printable("/".join(path)) or "the plan"
        lines.append(
            [name, f"{round(rows):,}", "unknown" if epochs is None else f"{epochs:.4g}", tokens]
        )
    columns = 3 + any(line[3] for line in lines)
    header = ["part", "rows", "epochs", "tokens (estimated)"]
    tables.show(header[:columns], [line[:columns] for line in lines])
