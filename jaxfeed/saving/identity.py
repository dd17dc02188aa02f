"""What `cache` and `save` share: telling plans apart by their values, and which can be stored."""

import hashlib
import itertools
import json
import os
import pathlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from jaxfeed.errors import SpecError
from jaxfeed.plan import code
from jaxfeed.plan.functions import Function
from jaxfeed.plan.node import Node, stages_of
from jaxfeed.rows.spec import Schema
from jaxfeed.saving.uses import Uses
from jaxfeed.sources.indexable import UserSource

INPUTS = "the input files"


def value_keys(stage: Node, is_portable: bool) -> list[Any]:
    """Returns what changes rows without changing their order, as far as it can be seen."""
    return [
        stage.value_key(is_portable),
        *(value_keys(each, is_portable) for each in stage.parents),
    ]


def bound_hashes(plan: Node, by: str, version: str | None) -> dict[str, str | None]:
    """Hashes, by name, all else that the rows depend on: the inputs, and what functions use.

    A `version` stands for all of that.
    """
    if version is not None:
        return {INPUTS: version}
    sources = [node.value_key(False) for node in stages_of(plan) if not node.parents]
    bound: dict[str, str | None] = {INPUTS: hashed(sources)}
    for where, uses in _uses(plan, with_values=True):
        for name, value in uses.hashes.items():
            if value is None:
                raise SpecError(
                    f"{by} cannot tell when {name} in {where} changes, since it cannot be hashed. "
                    f"Give {by} a version=, or that function or source, and change it as needed."
                )
            bound[f"{name} in {where}"] = value
        folders = list(itertools.islice(filter(os.path.isdir, uses.paths[:1024]), 16))
        joined = (os.path.join(folder, name) for folder in folders for name in uses.constants)
        named = dict.fromkeys([*uses.paths, *uses.constants, *joined])
        if files := [path for path in named if not path.endswith(".log") and os.path.isfile(path)]:
            first = os.path.basename(files[0])
            bound[f"the files named in {where}, such as {first!r}"] = hashed(_stamps(files))
    for number, node in enumerate(stages_of(plan)):
        if places := node.op and node.op.unseen_inputs():
            if any("://" in place for place in places):
                raise SpecError(
                    f"{by} cannot tell when the URLs that {node.name} reads change. Give it a "
                    "version=, and change that when they do."
                )
            bound[f"the files of stage {number} ({node.name})"] = hashed(_stamps(places, True))
    return bound


def changes(stored: Mapping[str, Any], bound: Mapping[str, Any]) -> list[str]:
    """Names what differs. Earlier releases stored fewer things, so only those are compared."""
    names = bound.keys() | stored.keys() if INPUTS in stored else bound.keys() & stored.keys()
    return sorted(name for name in names if stored.get(name) != bound.get(name))


def code_hash(plan: Node) -> str:
    """Hashes the user's code in a plan, on which hosts and replicas must agree."""
    return hashed(
        [sorted(set(map(hashed, uses.code))) for _, uses in _uses(plan, with_values=False)]
    )


def _uses(plan: Node, with_values: bool) -> Iterator[tuple[str, Uses]]:
    """Yields what each function or source uses, unless it has a version."""
    for number, node in enumerate(stages_of(plan)):
        owner = getattr(node.op, "function", None) or getattr(node, "function", None) or node.op
        uses, version = Uses(with_values), getattr(node, "version", "")
        if isinstance(owner, UserSource):
            if (version := owner.version or getattr(owner.source, "fingerprint", None)) is None:
                uses.add("the source", getattr(owner.source, "_fingerprint", owner.source))
        elif (version := getattr(owner, "version", version)) is None:
            call = owner.call if isinstance(owner, Function) else owner
            uses.code.append(code.identity(call, with_closures=False))
            uses.add_function(call)
        if version is None:
            yield f"stage {number} ({node.name})", uses


def _stamps(paths: Iterable[str], with_folders: bool = False) -> list[tuple[int, int]]:
    """Returns the size and the time of each file that is named, or lies in a folder that is."""
    files = []
    for path in paths:
        if os.path.isfile(path):
            files.append(pathlib.Path(path))
        elif with_folders and os.path.isdir(path):
            files += sorted(filter(os.path.isfile, pathlib.Path(path).rglob("*")))
    return [(status.st_size, status.st_mtime_ns) for status in map(os.stat, files)]


def hashed(value: Any) -> str:
    return hashlib.blake2b(json.dumps(value).encode(), digest_size=8).hexdigest()


def check_storable(schema: Schema, by: str) -> None:
    schema.require_arrays()
    for field in schema.fields:
        if field.spec.shape is None or field.spec.storage.names:
            raise SpecError(
                f"{by} cannot store row{field.path}, which is {field.spec}. Give it one rank and "
                "a plain dtype in a map."
            )
