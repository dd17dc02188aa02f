"""`jaxfeed inspect`."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

from absl import flags

from jaxfeed.api.plan import node_of
from jaxfeed.cli import configs, tables
from jaxfeed.errors import NoRowsError
from jaxfeed.iteration import lineage
from jaxfeed.plan.node import Node
from jaxfeed.rows.indices import ENDLESS
from jaxfeed.rows.spec import Spec

_STEP = flags.DEFINE_integer("step", None, "List the source rows of this step, from 0.", 0)


def _inspect() -> None:
    with configs.plan() as plan:
        root, numbers = node_of(plan), dict[Node, int]()
        tables.show(["stage", "items"], list(_stages(root, numbers, "")))
        with contextlib.suppress(NoRowsError):
            _show_forms(root)
        if _STEP.value is not None:
            found = lineage.source_rows(root, _STEP.value)
            print(f"\nStep {_STEP.value} is made of {len(found):,} source row(s):")
            for source, row in found:
                print(f"  [{numbers[source]}] {row}" if source in numbers else f"  {row}")


def _stages(stage: Node, numbers: dict[Node, int], indent: str) -> Iterator[list[str]]:
    """Yields the stages in the order in which rows pass them. The parts of a join are indented."""
    for parent in stage.parents:
        yield from _stages(parent, numbers, indent + "  " * (len(stage.parents) > 1))
    mark = "" if stage.parents else f" [{numbers.setdefault(stage, len(numbers))}]"
    size = {None: "unknown", ENDLESS: "endless"}.get(stage.length) or f"{stage.length:,}"
    yield [indent + stage.label + mark, size]


def _show_forms(root: Node) -> None:
    fields = root.schema.fields
    for number, form in enumerate(forms := root.item_shapes(0, ENDLESS), 1):
        rows, sizes = [], []
        for field, shape in zip(fields, form, strict=True):
            spec = Spec(shape, field.spec.dtype)
            known = spec.is_fixed and not spec.is_text
            sizes.append(math.prod(shape or ()) * spec.storage.itemsize if known else None)  # type: ignore[arg-type]
            name = ("batch" if root.batch_axes else "row") + field.path
            rows.append([name, repr(spec), tables.size(sizes[-1])])
        total = None if None in sizes else sum(filter(None, sizes))
        print()
        tables.show(
            [f"form {number} of {len(forms)}", "spec", "size"],
            [*rows, ["all", "", tables.size(total)]],
        )
        if len(forms) == 1 and total and isinstance(root.length, int):
            print(f"All {root.length:,} items come to {tables.size(total * root.length)}.")


def run() -> None:
    configs.run(_inspect)
