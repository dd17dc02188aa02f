"""Learns a property of small graphs, from batches with a fixed budget of nodes and edges.

`pack` joins several graphs into one row, as Jraph does, so the step is compiled only once. The
edges keep their own graph's node numbers, which the step shifts by the segment ids.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxfeed as jf

NODES, EDGES, GRAPHS = 128, 256, 16  # the budget of a row
FEATURES, TRAIN, TEST = 4, 512, 100
TRUE_WEIGHTS = np.array([1.0, -2.0, 0.5, 3.0], np.float32)


def random_graph(seed: int) -> dict[str, Any]:
    rng = np.random.default_rng(seed)
    nodes = rng.normal(size=(rng.integers(3, 20), FEATURES)).astype(np.float32)
    edges = rng.integers(len(nodes), size=(rng.integers(2, 3 * len(nodes)), 2), dtype=np.int32)
    target = (nodes[edges[:, 0]] @ TRUE_WEIGHTS).mean(keepdims=True)
    return {"nodes": nodes, "edges": edges, "target": target}


def batches_of(graphs: jf.Dataset) -> jf.Batches:
    """Each device gets one packed row in a step."""
    budgets = {"nodes": NODES, "edges": EDGES, "target": GRAPHS}
    return graphs.pack(budgets).batch(jax.device_count(), remainder="pad")


def squared_errors(weights: jax.Array, row: dict[str, jax.Array]) -> jax.Array:
    """Segment ids count the graphs from 1, with 0 for padding."""
    graph_of_edge = row["edges_segment_ids"]
    node_counts = jnp.bincount(row["nodes_segment_ids"], length=GRAPHS + 1).at[0].set(0)
    senders = row["edges"][:, 0] + (node_counts.cumsum() - node_counts)[graph_of_edge]
    total = jax.ops.segment_sum(row["nodes"][senders] @ weights, graph_of_edge, GRAPHS + 1)
    count = jnp.maximum(jnp.bincount(graph_of_edge, length=GRAPHS + 1), 1)
    return (row["target_segment_ids"] > 0) * ((total / count)[1:] - row["target"]) ** 2


def graphs_in(batch: dict[str, jax.Array]) -> jax.Array:
    return (batch["target_segment_ids"] > 0).sum()


def mean_error(weights: jax.Array, batch: dict[str, jax.Array]) -> jax.Array:
    return jax.vmap(squared_errors, (None, 0))(weights, batch).sum() / graphs_in(batch)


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
            seen += (count := int(graphs_in(batch)))
            error += count * float(mean_error(weights, batch))
    print(f"mean squared error {error / seen:.4f} on {seen} graphs")


if __name__ == "__main__":
    main()
