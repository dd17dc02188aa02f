"""Which rows each host's devices hold under a sharding."""

import collections
from typing import Any

import jax
from jax.sharding import Sharding

from jaxfeed import arguments
from jaxfeed.algorithms.share import WHOLE, Share
from jaxfeed.errors import SpecError
from jaxfeed.infeed.shardings import Shardings


def shares(sharding: Any, rank: int, axis: int) -> dict[int, Share]:
    """Returns, by process, the rows that its devices hold of a leaf whose rows lie along `axis`."""
    if rank <= axis:
        return {device.process_index: WHOLE for device in sharding.device_set}
    size = sharding.num_devices  # however an axis is split, the number of parts divides this
    held = collections.defaultdict(set)
    for device, index in sharding.devices_indices_map((size,) * rank).items():
        held[device.process_index].add(index[axis].indices(size)[0])
    run = sharding.shard_shape((size,) * rank)[axis]
    return {
        process: Share.of(size // run, (start // run for start in starts))
        for process, starts in held.items()
    }


def own_share(sharding: Sharding, rank: int, axis: int) -> Share:
    """A host that has none of the devices takes the first host's rows, to keep in step."""
    if sharding.is_fully_addressable:
        return WHOLE
    found = shares(sharding, rank, axis)
    return found.get(jax.process_index(), found[min(found)])


def host_shard(sharding: Any = None, *, axis: int = 0) -> tuple[int, int]:
    """Returns `(index, count)`: this host supplies part `index` of `count` of each batch's rows.

    Give them to another library's sampler, and its loader to `Infeed(..., local=True)`. Hosts that
    hold the same rows, as on a model axis, get the same index.

    Args:
        sharding: As for `Infeed`. Fields that every host holds whole are ignored.
        axis: The axis along which the rows lie.
    """
    axis, found = arguments.integer("axis", axis, 0), set()
    for each in Shardings(sharding).resolved(axis):
        rank = max(len(getattr(each, "spec", ())), axis + 1)
        distinct = set(shares(each, rank, axis).values())
        finest = max(share.parts for share in distinct)
        runs = sorted(share.rows(finest).tolist() for share in distinct)
        if sum(map(len, runs)) != finest or len(set(map(len, runs))) > 1:
            raise SpecError(
                f"Under {each}, the hosts' rows overlap or differ in number, so no (index, count) "
                "describes them. Reorder the mesh's devices, or let a plan read the rows."
            )
        found.add((runs.index(own_share(each, rank, axis).rows(finest).tolist()), len(runs)))
    if len(split := found - {(0, 1)}) > 1:
        raise SpecError(
            f"The fields' shardings give this host different rows: {sorted(split)}. Split every "
            "field's rows alike, or cut each field by the host_shard of its own sharding."
        )
    return min(split, default=(0, 1))
