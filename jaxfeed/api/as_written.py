"""Lets a function such as `jf.text.chat` have some fields as they were written, not as columns.

Columns need every message of every conversation to have the same keys and types. So the reader
behind the function is replaced by one that gives those fields as Python lists and dicts.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, cast

from jaxfeed.ops.join import RowJoin
from jaxfeed.ops.shuffle import WindowShuffle
from jaxfeed.plan.node import Node, only_chooses
from jaxfeed.readers import nested
from jaxfeed.readers.arrow.row_groups import RowGroups
from jaxfeed.readers.arrow.scanning import GroupScanner
from jaxfeed.readers.streamed import StreamedFiles
from jaxfeed.readers.text.jsonl import JsonDecoder
from jaxfeed.rows import tree
from jaxfeed.sources.hugging_face import HuggingFace
from jaxfeed.sources.hugging_face_stream import HuggingFaceShards


def with_fields_as_written(node: Node, names: tuple[str, ...]) -> Node:
    """Returns `node` itself, unless only stages that choose rows lie between it and its readers."""
    return (_rebuilt(node, names) if names else None) or node


def _rebuilt(node: Node, names: tuple[str, ...]) -> Node | None:
    if node.op and not node.parents:
        if node.schema.structure.kind is dict and not set(names) <= set(node.schema.structure.keys):
            return None  # the function will say which field is missing
        paths = tuple(map(tree.subscript, names))
        named = [field for field in node.schema.fields if field.path.startswith(paths)]
        is_done = all(field.spec.dtype is object for field in named)
        if (source := _reader(node.op, names)) is not None:
            return cast(Node, dataclasses.replace(cast(Any, node), op=source))
        return node if is_done else None
    if only_chooses(node) or isinstance(node.op or node, RowJoin | WindowShuffle):
        parents = [each for parent in node.parents if (each := _rebuilt(parent, names))]
        return node.with_parents(parents) if len(parents) == len(node.parents) else None
    return None


def _reader(source: Any, names: tuple[str, ...]) -> Any:
    if isinstance(decoder := getattr(source, "decoder", None), JsonDecoder):
        return dataclasses.replace(source, decoder=decoder.as_written(names))
    if isinstance(source, RowGroups | HuggingFace):
        schema, leaves = nested.as_written(source.leaves, names)
        return dataclasses.replace(source, schema=schema, leaves=leaves)
    if isinstance(source, HuggingFaceShards):
        call = functools.partial(_rows_without_nulls, source.function.call, names)
        return dataclasses.replace(source, function=dataclasses.replace(source.function, call=call))
    if isinstance(source, StreamedFiles) and (scanner := _reader(source.scanner, names)):
        return dataclasses.replace(source, scanner=scanner)
    if isinstance(source, GroupScanner):
        return dataclasses.replace(source, as_written=names)
    return None


def _rows_without_nulls(
    rows_of: Callable[[int], Any], names: tuple[str, ...], shard: int
) -> Iterator[Any]:
    for row in rows_of(shard):
        yield {k: nested.without_nulls(v) if k in names else v for k, v in row.items()}
