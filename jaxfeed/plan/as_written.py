"""Lets a function such as `jf.text.chat` have some fields as they were written, not as columns.

Columns need every message of every conversation to have the same keys and types. So the stages
before the function are replaced by ones that give those fields as Python lists and dicts.
"""

import dataclasses
from typing import Any, cast

from jaxfeed.plan.node import Node, rewritten
from jaxfeed.rows import tree
from jaxfeed.rows.spec import Schema


def as_written(node: Node, names: frozenset[str], is_mapped: bool = False) -> Node:
    """Returns `node` with the named fields as Python objects, wherever its stages can give them.

    Before a stage that `is_mapped` to other fields, any list of dicts may be the conversation.
    """
    if not node.parents:
        if node.op is None or node.traits.schema_must_wait:
            return node
        names = names.intersection(node.schema.structure.keys)
        names |= _lists_of_dicts(node.schema) if is_mapped else set()
        source = node.op.with_objects(tuple(sorted(names))) if names else node.op
        return node if source is node.op else dataclasses.replace(cast(Any, node), op=source)
    if node.op is not None and node.op.takes_columns:
        return node
    changed = node.op and node.op.with_objects(tuple(sorted(names)))
    if is_remade := changed is not node.op:
        node = dataclasses.replace(cast(Any, node), op=changed)
    return rewritten(node, lambda parent: as_written(parent, names, is_mapped or is_remade))


def _lists_of_dicts(schema: Schema) -> set[str]:
    """Returns the fields that hold a dict of lists with text among them, as columns hold those."""
    found = set()
    for name, value in schema.field_tree().items() if schema.structure.kind is dict else ():
        specs = [field.spec for field in tree.flatten(value)[1]] if type(value) is dict else []
        if any(spec.dtype is str for spec in specs) and all(spec.shape for spec in specs):
            found.add(name)
    return found
