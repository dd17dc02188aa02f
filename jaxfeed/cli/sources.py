"""The table of what each part of a mix has given, or will give."""

from typing import Any

from jaxfeed.cli import tables, texts
from jaxfeed.iteration import forecast
from jaxfeed.plan.node import Node
from jaxfeed.plan.recipes import taken


def show_so_far(plan: Node, step: int, sources: dict[str, dict[str, Any]]) -> None:
    """`sources` is the entry of `stats()`."""
    print(f"\nBefore step {step:,}, in all lanes:")
    paths = dict(taken.named_parts(plan, ()))
    pairs = zip(paths, sources.values(), strict=True)
    _show(plan, {path: forecast.Taken(each["rows"], each["epochs"]) for path, each in pairs})


def show_forecast(plan: Node, steps: int) -> None:
    print(f"\nIn {steps:,} steps, judging by a sample:")
    _show(plan, forecast.forecast(plan, steps))


def _show(plan: Node, given: dict[tuple[str, ...], forecast.Taken]) -> None:
    parts, lines = dict(taken.named_parts(plan, ())), []
    for path, (rows, epochs) in given.items():
        each = forecast.tokens_per_row(plan, parts[path]) if path else None
        tokens = "" if each is None else f"{round(each * rows):,}"
        name = texts.printable("/".join(path)) or "the plan"
        lines.append(
            [name, f"{round(rows):,}", "unknown" if epochs is None else f"{epochs:.4g}", tokens]
        )
    columns = 3 + any(line[3] for line in lines)
    tables.show(["part", "rows", "epochs", "tokens"][:columns], [line[:columns] for line in lines])
