"""Loads data next to the devices with JAX's colocated Python, as Pathways does.

One controller runs this script. `Loader` lives on every host, and computes that host's share of
each batch. Only arrays travel between them, so the state goes as bytes.
"""

import json
import pathlib
import tempfile
from typing import Any

import jax
import numpy as np
from jax.experimental import colocated_python
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxfeed as jf

BATCH, LENGTH, STATE_BYTES = 16, 32, 1 << 16


def make_batches(folder: str) -> jf.Batches:
    documents = jf.read_jsonl(folder, stream=True).shuffle(0).repeat()
    return documents.pack(LENGTH, split=True).batch(BATCH, lanes=4)


@colocated_python.colocated_python_class
class Loader:
    """Each method takes an array with a row for each device, which says where it is to run."""

    def __init__(self, folder: str, state: Any = None) -> None:
        self.batches = make_batches(folder).iterate(
            share=(jax.process_index(), jax.process_count())
        )
        if state is not None:
            self.batches.set_state(state)

    def next_batch(self, where: jax.Array) -> Any:
        return jax.make_array_from_process_local_data(where.sharding, next(self.batches))

    def get_state(self, where: jax.Array) -> Any:
        text = json.dumps(self.batches.get_state()).encode().ljust(STATE_BYTES)
        rows = np.tile(np.frombuffer(text, np.uint8), (len(where.addressable_shards), 1))
        return jax.make_array_from_process_local_data(where.sharding, rows)


def main() -> None:
    mesh = Mesh(jax.devices(), ("data",))
    on_hosts = NamedSharding(colocated_python.colocated_cpu_devices(mesh), P("data"))
    where = jax.device_put(np.zeros(mesh.size), on_hosts)

    def next_batch(loader: Any) -> Any:
        return jax.device_put(loader.next_batch(where), NamedSharding(mesh, P("data")))

    with tempfile.TemporaryDirectory() as folder:
        for shard in range(4):
            lines = (json.dumps({"tokens": [100 * shard + n] * (n % 9 + 1)}) for n in range(100))
            pathlib.Path(folder, f"{shard}.jsonl").write_text("\n".join(lines))
        loader = Loader(folder)
        for _ in range(3):
            print("tokens", next_batch(loader)["tokens"].shape)
        states = np.asarray(loader.get_state(where))
        state = jf.merge_states(json.loads(row.tobytes()) for row in states)
        resumed, unbroken = next_batch(Loader(folder, state)), next_batch(loader)
        is_same = np.array_equal(resumed["tokens"], unbroken["tokens"])
        print(f"resumed at step {state['step']} with the same batch: {is_same}")


if __name__ == "__main__":
    main()
