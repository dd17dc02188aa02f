"""What `cache` and `save` share: telling plans apart by their values, and which can be stored."""

import logging
from collections.abc import Mapping
from typing import Any

from jaxfeed.errors import SpecError
from jaxfeed.plan import code
from jaxfeed.plan.functions import Function
from jaxfeed.plan.node import Node, function_of, stages_of
from jaxfeed.rows.spec import Schema
from jaxfeed.sources.indexable import UserSource


def value_keys(stage: Node, is_portable: bool) -> list[Any]:
    """Returns what changes rows without changing their order, as far as it can be seen."""
    return [
        stage.value_key(is_portable),
        *(value_keys(each, is_portable) for each in stage.parents),
    ]


def bound_hashes(plan: Node) -> dict[str, str | None]:
    return {name: code.content_hash(value) for name, value in _bound_objects(plan).items()}


def _bound_objects(plan: Node) -> dict[str, Any]:
    """Returns, by name, the objects that the plan's functions and sources without a version use."""
    bound: dict[str, Any] = {}
    for number, node in enumerate(stages_of(plan)):
        owner = function_of(node) or getattr(node, "function", None) or node.op
        if isinstance(owner, Function):
            version, objects = owner.version, code.bound_objects(owner.call)
        elif isinstance(owner, UserSource):
            version = owner.version or getattr(owner.source, "fingerprint", None)
            objects = {"the source": getattr(owner.source, "_fingerprint", owner.source)}
        else:
            version, objects = getattr(node, "version", ""), code.bound_objects(owner)
        if version is None:
            bound |= {f"{name} in stage {number} ({node.name})": v for name, v in objects.items()}
    return bound


def warn_of_changes(what: str, stored: Mapping[str, Any], bound: Mapping[str, Any]) -> None:
    """It does not refuse, because an object may differ only in a counter or a cache of its own."""
    if changed := [name for name, now in bound.items() if now is None or stored.get(name) != now]:
        logging.getLogger("jaxfeed").warning(
            "%s is used as it is, but %s may have changed since it was built. Give that function "
            "or source a version=, and change it whenever its results change.",
            what,
            ", ".join(changed[:5]),
        )


def check_storable(schema: Schema, by: str) -> None:
    schema.require_arrays()
    for field in schema.fields:
        if field.spec.shape is None or field.spec.storage.names:
            raise SpecError(
                f"{by} cannot store row{field.path}, which is {field.spec}. Give it one rank and "
                "a plain dtype in a map."
            )
