"""Learns a property of small graphs, from batches with a fixed budget of nodes and edges.

Each batch joins several graphs into one, as Jraph does, so the step is compiled only once. The
last node and the last graph of a batch are padding, and padding edges point at that node.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxfeed as jf

NODES, EDGES, GRAPHS = 128, 256, 16  # the budget of a batch, with its padding
POOL, FEATURES, TRAIN, TEST = 128, 4, 512, 100
TRUE_WEIGHTS = np.array([1.0, -2.0, 0.5, 3.0], np.float32)


def random_graph(seed: int) -> dict[str, Any]:
    rng = np.random.default_rng(seed)
    nodes = rng.normal(size=(rng.integers(3, 20), FEATURES)).astype(np.float32)
    edges = rng.integers(len(nodes), size=(rng.integers(2, 3 * len(nodes)), 2), dtype=np.int32)
    return {"nodes": nodes, "edges": edges, "target": (nodes[edges[:, 0]] @ TRUE_WEIGHTS).mean()}


def joined(graphs: list[dict[str, Any]]) -> dict[str, Any]:
    batch: dict[str, Any] = {
        "nodes": np.zeros((NODES, FEATURES), np.float32),
        "edges": np.full((EDGES, 2), NODES - 1, np.int32),
        "graph_of_node": np.full(NODES, GRAPHS - 1, np.int32),
        "target": np.zeros(GRAPHS, np.float32),
        "is_graph": np.arange(GRAPHS) < len(graphs),
    }
    node = edge = 0
    for number, graph in enumerate(graphs):
        nodes, edges = graph["nodes"], graph["edges"]
        batch["nodes"][node : node + len(nodes)] = nodes
        batch["edges"][edge : edge + len(edges)] = edges + node
        batch["graph_of_node"][node : node + len(nodes)] = number
        batch["target"][number] = graph["target"]
        node, edge = node + len(nodes), edge + len(edges)
    return batch


def within_budget(pool: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Takes the graphs of a padded pool in order, and starts a new batch when one does not fit."""
    graphs: list[dict[str, Any]] = []
    used, budget = np.zeros(3, int), (NODES - 1, EDGES, GRAPHS - 1)
    for row, target in enumerate(pool["target"]):
        size = np.array([pool["nodes_length"][row], pool["edges_length"][row], 1])
        if (size > budget).any():
            raise ValueError(f"A graph has {size[0]} nodes and {size[1]} edges. Raise the budget.")
        if (used + size > budget).any():
            yield joined(graphs)
            graphs, used = [], 0 * used
        nodes, edges = pool["nodes"][row, : size[0]], pool["edges"][row, : size[1]]
        graphs.append({"nodes": nodes, "edges": edges, "target": target})
        used += size
    yield joined(graphs)


def batches_of(graphs: jf.Dataset) -> jf.Batches:
    """Each device gets one joined graph in a step."""
    pools = jf.from_source(graphs.padded_batch(POOL, lengths=True))  # a row is a pool of graphs
    return pools.flat_map(within_budget).batch(jax.device_count(), remainder="pad")


def squared_errors(weights: jax.Array, batch: dict[str, jax.Array]) -> jax.Array:
    senders, receivers = batch["edges"].T
    graph_of_edge = batch["graph_of_node"][receivers]
    total = jax.ops.segment_sum(batch["nodes"][senders] @ weights, graph_of_edge, GRAPHS)
    count = jax.ops.segment_sum(jnp.ones(EDGES), graph_of_edge, GRAPHS)
    return batch["is_graph"] * (total / jnp.maximum(count, 1) - batch["target"]) ** 2


def mean_error(weights: jax.Array, batch: dict[str, jax.Array]) -> jax.Array:
    return jax.vmap(squared_errors, (None, 0))(weights, batch).sum() / batch["is_graph"].sum()


@jax.jit
def train(weights: jax.Array, batch: dict[str, jax.Array]) -> tuple[jax.Array, jax.Array]:
    loss, gradient = jax.value_and_grad(mean_error)(weights, batch)
    return weights - 0.5 * gradient, loss


def main() -> None:
    graphs = jf.arange(TRAIN + TEST).map(random_graph)
    weights = jnp.zeros(FEATURES)
    with jf.Infeed(batches_of(graphs[:TRAIN].shuffle(seed=0).repeat(2))) as feed:
        for batch in feed:
            weights, loss = train(weights, batch)
            if feed.step % 10 == 1:
                print(f"step {feed.step:>3}  loss {loss:.4f}")

    seen, error = 0, 0.0
    with jf.Infeed(batches_of(graphs[TRAIN:])) as feed:
        for batch in feed:
            seen += (count := int(batch["is_graph"].sum()))
            error += count * float(mean_error(weights, batch))
    print(f"mean squared error {error / seen:.4f} on {seen} graphs")


if __name__ == "__main__":
    main()
