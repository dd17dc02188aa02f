"""What a map's function is called with: its parent's rows, as near as need be to how they came."""

import contextlib
import dataclasses
from typing import Any

from jaxfeed.errors import SpecError
from jaxfeed.lazy import lazy
from jaxfeed.ops import originals
from jaxfeed.plan.functions import Function
from jaxfeed.plan.node import Node
from jaxfeed.plan.request import Request
from jaxfeed.rows import collate, leaves, tree, user_columns
from jaxfeed.rows.columns import Column
from jaxfeed.rows.leaves import ImageArray, is_pillow_image


@dataclasses.dataclass(frozen=True, eq=False)
class RowArguments:
    """Reads rows as arrays if it can, and otherwise as the user's code before it gave them."""

    parent: Node
    function: Function

    @lazy
    def _originals(self) -> tuple[int, ...] | None:
        return originals.fields_to_restore(self.function, self.parent)

    @lazy
    def _has_python_rows(self) -> bool:
        return self.parent.traits.has_python_rows and self.function.lengths_from is None

    @lazy
    def _has_images(self) -> bool:
        return any(field.given_as == "image" for field in self.parent.schema.fields)

    def prepare_for_workers(self) -> None:
        _ = self._originals

    def from_columns(self, inputs: list[Column]) -> list[Any]:
        return self._restored(user_columns.rows_of(self.parent.schema, inputs))

    def read(self, request: Request) -> list[Any]:
        if self._has_python_rows and self._originals is None:  # it needs a dataclass, say
            return self._python_rows(request)
        if not (self._has_python_rows and self._has_images):
            try:
                return self.from_columns(self.parent.read(request.as_input()))
            except SpecError:
                if not self._has_python_rows:
                    raise
            request.report.failed_step = None
        return list(map(self._converted, self._python_rows(request)))

    def _python_rows(self, request: Request) -> list[Any]:
        return list(self.parent.read(request.as_input().replace(python_rows=True, columns=(0,)))[0])

    def _restored(self, rows: list[Any]) -> list[Any]:
        fields = self._originals
        return [originals.restored(self.parent.schema, r, fields) for r in rows] if fields else rows

    def _converted(self, row: Any) -> Any:
        """Converts a row as reading its columns would. What does not fit is left as it is."""
        schema = self.parent.schema
        try:
            values = schema.structure.flatten(row)
        except tree.StructureMismatchError:
            return row
        for number, (field, value) in enumerate(zip(schema.fields, values, strict=True)):
            if is_pillow_image(value):
                values[number] = ImageArray.of(value)
            elif not isinstance(value, ImageArray):
                with contextlib.suppress(SpecError):
                    array = leaves.conform(
                        value, field.spec, "row" + field.path, collate.hint(field)
                    )
                    values[number] = array if array.ndim else array[()]
        return self._restored([schema.structure.build(values)])[0]
