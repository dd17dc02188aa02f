"""Finishes a batch on the devices: applies each `Format`, and then the `on_device` function."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxfeed.errors import SpecError
from jaxfeed.infeed.placement import Leaf, Placement
from jaxfeed.infeed.shardings import Shardings, key_of


class OnDevice:
    """Runs device programs from the consumer's thread, so all hosts run them in the same order."""

    def __init__(
        self, function: Callable[..., Any] | None, seed: int | None, shardings: Shardings
    ) -> None:
        self._shardings = shardings
        self._jitted = None if function is None else jax.jit(_with_key(function, seed))

    def apply(self, placement: Placement, leaves: list[Any], step: int) -> Any:
        leaves = list(leaves)
        for number, leaf in enumerate(placement.leaves):
            if leaf.format is not None:
                with jax.enable_x64(self._shardings.x64):
                    leaves[number] = jax.device_put(leaves[number], leaf.format)
        if (jitted := self._jitted) is None:
            return placement.treedef.unflatten(leaves)
        count = np.uint32(step % 2**32)
        with jax.transfer_guard("allow"):  # sending the step is meant, whatever the user's guard
            return self._bypass(placement, leaves, lambda batch: jitted(batch, count))

    def describe(self, placement: Placement, structs: list[Any]) -> Any:
        """Returns the specs of `apply`'s result. Finding its shardings takes a compilation."""
        if (jitted := self._jitted) is None:
            return placement.treedef.unflatten(structs)
        return self._bypass(
            placement, structs, lambda batch: jitted.lower(batch, np.uint32(0)).compile().out_info
        )

    def _bypass(self, placement: Placement, values: list[Any], call: Callable[[Any], Any]) -> Any:
        """Calls `call` without the fields that stay on the host, and adds them to its result."""
        pairs = list(zip(placement.leaves, values, strict=True))
        on_host = [(leaf, value) for leaf, value in pairs if leaf.sharding is None]
        batch = placement.treedef.unflatten([None if p.sharding is None else v for p, v in pairs])
        with self._shardings.user_settings():
            result = call(_pruned(batch) if on_host else batch)
        for leaf, value in on_host:
            result = _inserted(result, leaf, 0, value)
        return result


def _with_key(function: Callable[..., Any], seed: int | None) -> Callable[[Any, Any], Any]:
    def on_device(batch: Any, step: Any) -> Any:
        if seed is None:
            return function(batch)
        return function(batch, jax.random.fold_in(jax.random.key(seed), step))

    return on_device


def _pruned(tree: Any) -> Any:
    """Removes the dict entries that hold no leaf. A `None` in any other container stays."""

    def prune(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        return {key: _pruned(value) for key, value in node.items() if jax.tree.leaves(value)}

    return jax.tree.map(prune, tree, is_leaf=lambda node: isinstance(node, dict))


def _inserted(node: Any, leaf: Leaf, depth: int, value: Any) -> Any:
    """Returns a copy of `node` with `value` at `leaf.path[depth:]`, unless a value is there."""
    if depth == len(leaf.path):
        return value if node is None else node
    entry = leaf.path[depth]
    key = key_of(entry)
    if isinstance(entry, jax.tree_util.DictKey) and (node is None or isinstance(node, dict)):
        node = node or {}
        return {**node, key: _inserted(node.get(key), leaf, depth + 1, value)}
    if isinstance(key, str) and key in getattr(node, "_fields", ()):
        return node._replace(**{key: _inserted(getattr(node, key), leaf, depth + 1, value)})
    if isinstance(key, int) and (node is None or type(node) in (tuple, list)):
        items = [*(node or ()), *[None] * (key + 1 - len(node or ()))]
        if depth + 1 < len(leaf.path) or items[key] is None:
            items[key] = _inserted(items[key], leaf, depth + 1, value)
            return items if type(node) is list else tuple(items)
    raise SpecError(
        f"{leaf.name} stays on the host, but on_device's result has no place for it. Return the "
        "kind of container that it is given: a dict for a dict, and None where a tuple had None."
    )
