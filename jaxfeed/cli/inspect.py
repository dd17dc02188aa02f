"""`jaxfeed inspect`: shows a plan, or the rows, text and images of one of its steps."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import Any

from absl import flags

from jaxfeed.api.plan import Plan, node_of
from jaxfeed.cli import configs, contact_sheet, data_files, sources, tables, texts
from jaxfeed.errors import NoRowsError, SpecError
from jaxfeed.iteration import checkpoints, lineage
from jaxfeed.plan.node import Node
from jaxfeed.plan.recipes.outline import part_names
from jaxfeed.rows.indices import ENDLESS
from jaxfeed.rows.spec import Spec

_STEP = flags.DEFINE_integer("step", None, "List the source rows of this step, from 0.", 0)

_STATE = flags.DEFINE_string(
    "state", None, "Start from this saved state: a JSON file, or its folder in an Orbax checkpoint."
)

_STEPS = flags.DEFINE_integer("steps", None, "Forecast what so many steps take from each part.", 1)
_ROWS = flags.DEFINE_integer(
    "rows", 4, "How many rows to show as text. With 0, no text is read.", 0
)
_IMAGES = flags.DEFINE_string(
    "images", None, "Write the images of that step, or of the first, to this PNG or JPEG file."
)


def _inspect(path: str | None = None) -> None:
    if path is not None:
        return data_files.show(path, _ROWS.value)
    with configs.plan() as plan:
        root, source_numbers = node_of(plan), dict[Any, int]()
        tables.show(["stage", "items"], list(_node_lines(root, source_numbers, "")))
        with contextlib.suppress(NoRowsError):
            _show_shapes(root)
        state = None if _STATE.value is None else checkpoints.read_path(_STATE.value)
        if _IMAGES.value is not None or (_ROWS.value and texts.decoders(root)):
            _show_item(plan, state)
        if _STEPS.value is not None:
            sources.show_forecast(root, _STEPS.value)
        if _STEP.value is not None or state is not None:
            _show_source_rows(plan, state, source_numbers)


def _show_source_rows(plan: Plan, state: Any, source_numbers: dict[Any, int]) -> None:
    rows, root = plan.source_rows(_STEP.value, state), node_of(plan)
    with iter(plan) as iterator:
        if state is not None:
            iterator.set_state(state)
        step = iterator.step if _STEP.value is None else _STEP.value
        if root.traits.has_named_mix:
            iterator.skip(max(step - iterator.step, 0))
            sources.show_so_far(root, iterator.get_state(), iterator.stats()["sources"])
    print(f"\nStep {step} is made of {len(rows):,} source row(s):")
    shown = rows if _STEP.value is not None and _ROWS.value else []
    for row, value in itertools.zip_longest(rows, lineage.read_all(shown)):
        number = source_numbers.get(lineage.source_of_row(row))
        print(texts.printable(f"  [{number}] {row}" if number is not None else f"  {row}"))
        for line in () if value is None else texts.fields_of(value):
            print(f"      {line}")


def _show_item(plan: Plan, state: Any) -> None:
    """Prints the text of the chosen step, and writes its images if they are asked for."""
    with iter(plan) as iterator:
        if state is not None:
            iterator.set_state(state)
        step = iterator.step if _STEP.value is None else _STEP.value
        if step < iterator.step:
            raise SpecError(f"The state is at step {iterator.step}, past --step={step}.")
        iterator.skip(step - iterator.step)
        if (item := next(iterator, None)) is None:
            raise SpecError(f"The plan ends before step {step}. Give a lower --step.")
    root = node_of(plan)
    noun, paths = "batch" if root.traits.batch_axes else "row", root.schema.structure.paths()
    values = root.schema.structure.flatten(item)
    leaves = {noun + path: value for path, value in zip(paths, values, strict=True)}
    if lines := list(texts.lines(root, leaves, _ROWS.value)):
        marks = f" What is learned lies between {texts.OPEN} and {texts.CLOSE}."
        has_mask = any("loss_mask" in path for path in paths)
        print(f"\nThe text of step {step}.{marks * has_mask}", *lines, sep="\n")
    if _IMAGES.value is not None:
        shown = contact_sheet.write(_IMAGES.value, leaves, root.traits.batch_axes)
        print(f"\nWrote the images of step {step} to {_IMAGES.value}:", *shown, sep="\n  ")


def _node_lines(node: Node, source_numbers: dict[Node, int], indent: str) -> Iterator[list[str]]:
    """Yields a table line for each node, sources first. The inputs of a join are indented."""
    names = part_names(node)
    for number, parent in enumerate(node.parents):
        if names:
            yield [f"{indent}  {names[number]!r}:", ""]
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
            name = ("batch" if root.traits.batch_axes else "row") + field.path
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
    configs.run(_inspect, takes_path=True)
