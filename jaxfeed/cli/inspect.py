"""`jaxfeed inspect`: prints a plan's nodes, its batch shapes, and the source rows of a step."""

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
        root, source_numbers = node_of(plan), dict[Node, int]()
        tables.show(["stage", "items"], list(_node_lines(root, source_numbers, "")))
        with contextlib.suppress(NoRowsError):
            _show_shapes(root)
        if _STEP.value is not None:
            source_rows = lineage.source_rows(root, _STEP.value)
            print(f"\nStep {_STEP.value} is made of {len(source_rows):,} source row(s):")
            for source, row in source_rows:
                print(
                    f"  [{source_numbers[source]}] {row}"
                    if source in source_numbers
                    else f"  {row}"
                )


def _node_lines(node: Node, source_numbers: dict[Node, int], indent: str) -> Iterator[list[str]]:
    """Yields a table line for each node, sources first. The inputs of a join are indented."""
    for parent in node.parents:
        yield from _node_lines(parent, source_numbers, indent + "  " * (len(node.parents) > 1))
    mark = "" if node.parents else f" [{source_numbers.setdefault(node, len(source_numbers))}]"
    size = {None: "unknown", ENDLESS: "endless"}.get(node.length) or f"{node.length:,}"
    yield [indent + node.label + mark, size]


def _show_shapes(root: Node) -> None:
    fields = root.schema.fields
    for number, shapes in enumerate(variants := root.item_shapes(0, ENDLESS), 1):
        rows, sizes = [], []
        for field, shape in zip(fields, shapes, strict=True):
            spec = Spec(shape, field.spec.dtype)
            has_fixed_size = spec.is_fixed and not spec.is_text
            sizes.append(math.prod(shape or ()) * spec.storage.itemsize if has_fixed_size else None)  # type: ignore[arg-type]
            name = ("batch" if root.batch_axes else "row") + field.path
            rows.append([name, repr(spec), tables.size(sizes[-1])])
        total = None if None in sizes else sum(filter(None, sizes))
        print()
        tables.show(
            [f"shapes {number} of {len(variants)}", "spec", "size"],
            [*rows, ["all", "", tables.size(total)]],
        )
        if len(variants) == 1 and total and isinstance(root.length, int):
            print(f"All {root.length:,} items come to {tables.size(total * root.length)}.")


def run() -> None:
    configs.run(_inspect)
