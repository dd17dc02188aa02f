"""The columns that Hive, Spark and pyarrow keep in the names of folders, as in `lang=fr/`."""

import itertools
import os
import re
import urllib.parse
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, Self

from jaxfeed.storage.files import File

_FOLDER = re.compile(r"(?<=/)([^/=]+)=([^/]*)(?=/)")
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_NULL = "__HIVE_DEFAULT_PARTITION__"


def _values(file: File) -> dict[str, str]:
    return dict(_FOLDER.findall(file.path))


class Partitions(NamedTuple):
    """Each such column's name, and whether it holds integers. The others hold text."""

    columns: tuple[tuple[str, bool], ...] = ()

    @classmethod
    def of(
        cls, files: Sequence[File], given: Sequence[str], wanted: Collection[str] | None
    ) -> Self:
        """Unless it is `wanted`, it leaves out a column whose one value the user's path spells."""
        found, columns = list(map(_values, files)), []
        spelled = set(_FOLDER.findall(" ".join(map(_whole, given))))
        for name in dict.fromkeys(itertools.chain.from_iterable(found)):
            values = {each.get(name, _NULL) for each in found}
            named = values - {_NULL}
            is_implied = len(named) == 1 and (name, *named) in spelled
            if not is_implied or name in (wanted or ()):
                is_integer = all(map(_INTEGER.fullmatch, named))
                columns.append((name, is_integer))
        return cls(tuple(columns))

    def added_to(self, schema: Any) -> Any:
        """Returns a file's Arrow schema with those of the columns that it lacks."""
        import pyarrow as pa

        for name, is_integer in self.columns:
            if urllib.parse.unquote(name) not in schema.names:
                kind = pa.int64() if is_integer else pa.string()
                schema = schema.append(pa.field(urllib.parse.unquote(name), kind))
        return schema

    def filled(self, table: Any, file: File, names: Collection[str], rows: int) -> Any:
        """Returns a row group with those of the columns that are among `names`, if it lacks any."""
        import pyarrow as pa

        arrays = dict(zip(table.column_names, table.columns, strict=True))
        for name, is_integer in self.columns:
            if (own := urllib.parse.unquote(name)) in names and own not in arrays:
                text = _values(file).get(name, _NULL)
                value = pa.scalar(
                    None if text == _NULL else urllib.parse.unquote(text), pa.string()
                )
                arrays[own] = pa.repeat(value.cast(pa.int64()) if is_integer else value, rows)
        return table if len(arrays) == table.num_columns else pa.table(arrays)


NO_PARTITIONS = Partitions()


def _whole(entry: str) -> str:
    return (entry if "://" in entry else os.path.abspath(entry)) + "/"
