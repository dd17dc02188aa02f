"""What `test_hosts.py` runs on two hosts of four devices. Each case gives an error, then rows."""

import json
import pathlib
import sys
from unittest import mock

import jax
import numpy as np
from jax._src import distributed
from jax.experimental import multihost_utils

import jaxfeed as jf
from tests.infeed.on_each_host import failure, gathered, over

PLAN = jf.arange(16).batch(8)


def fed(batches, sharding=None, **options):
    with jf.Infeed(batches, sharding, **options) as feed:
        return list(map(gathered, feed))


def own_rows(sharding=None):
    index, count = jf.host_shard(sharding)
    return [batch.reshape(count, -1)[index] for batch in PLAN]


def local_on_a_plan():
    return failure(lambda: fed(PLAN, local=True)), fed(PLAN)


def not_initialized():
    with mock.patch.object(distributed.global_state, "client", None):
        error = failure(lambda: fed(PLAN))
    return error, fed(PLAN)


def split_by_hand():
    return failure(lambda: fed(jf.arange(16)[jax.process_index() :: 2].batch(8))), fed(PLAN)


def slow_host():
    """The second host starts only when the first has given up."""
    errors = []
    for host in range(2):
        if host == jax.process_index():
            errors.append(failure(lambda: fed(PLAN, timeout=0.01)))
        multihost_utils.sync_global_devices(f"host {host}")
    return errors[0], fed(PLAN, timeout=60)


def lone_get_state():
    plan = jf.from_shards([0, 4], lambda n: (n + i + i // 4 * 4 for i in range(8)))
    plan = plan.batch(8, "drop", lanes=2)
    with jf.Infeed(plan) as feed:
        first = gathered(next(feed))
        with mock.patch.object(feed._hosts, "_timeout", 0.01):  # the hosts may start far apart
            error = failure(feed.get_state) if jax.process_index() == 0 else None
        multihost_utils.sync_global_devices("given up")
        state = feed.get_state()
    with jf.Infeed(plan) as feed:
        feed.set_state(state)
        return error, [first, *map(gathered, feed)]


def short_last_batch():
    rows = own_rows()
    uneven = [np.tile(rows[0], 2), np.tile(rows[1], 2)[: 4 + 4 * jax.process_index()]]
    return failure(lambda: fed(uneven, local=True)), fed(rows, local=True)


def rows_that_do_not_divide():
    in_turns = over("data", order=[0, 4, 1, 5, 2, 6, 3, 7])
    rows = [batch[jax.process_index() :: 2] for batch in PLAN]
    error = failure(lambda: fed([own[:3] for own in rows], in_turns, local=True))
    return error, fed(rows, in_turns, local=True)


def overlapping():
    return over("data", shape=(4, 2), order=[0, 1, 2, 4, 3, 5, 6, 7])


def reordered_mesh():
    ordered = over("data", shape=(4, 2))
    return failure(lambda: own_rows(overlapping())), fed(own_rows(ordered), ordered, local=True)


def plan_on_any_mesh():
    return failure(lambda: own_rows(overlapping())), fed(PLAN, overlapping())


def opposed():
    return {"x": over("data"), "y": over("data", order=[4, 5, 6, 7, 0, 1, 2, 3])}


def paired(x, y, shardings):
    """Returns the batches of "y", if each of its rows lies beside the same row of "x"."""
    batches = fed([{"x": a, "y": b} for a, b in zip(x, y)], shardings, local=True)
    return [batch["y"] for batch in batches if batch["y"] == batch["x"]]


def fields_alike():
    rows = own_rows(alike := {"x": over("data"), "y": over("data")})
    return failure(lambda: own_rows(opposed())), paired(rows, rows, alike)


def fields_apart():
    x, y = map(own_rows, opposed().values())
    return failure(lambda: own_rows(opposed())), paired(x, y, opposed())


if __name__ == "__main__":
    folder, names, *place = sys.argv[1:]
    address, hosts, host = (flag.partition("=")[2] for flag in place)
    jax.config.update("jax_num_cpu_devices", 4)
    jax.distributed.initialize(address, int(hosts), int(host), coordinator_bind_address=address)
    findings = {name: globals()[name]() for name in names.split(",")}
    pathlib.Path(folder, f"{host}.json").write_text(json.dumps(findings))
