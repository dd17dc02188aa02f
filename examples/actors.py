"""Actor threads play episodes of any length, and a learner trains on them through a queue.

The agent walks a corridor, paying 1 a step until it reaches the far end. It learns by REINFORCE.
"""

import threading
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxfeed as jf

CELLS, LONGEST, ACTORS, STEPS = 6, 64, 4, 60


class Policy:
    logits = np.zeros(CELLS, np.float32)  # of stepping right; the learner replaces it


def play(rng: np.random.Generator) -> dict[str, Any]:
    chance = 1 / (1 + np.exp(-Policy.logits))
    cell, cells, rights = 0, list[int](), list[bool]()
    while cell < CELLS and len(cells) < LONGEST:
        cells.append(cell)
        rights.append(bool(rng.random() < chance[cell]))
        cell = cell + 1 if rights[-1] else max(cell - 1, 0)
    return {"cell": cells, "right": rights}


def act(queue: jf.PaddingQueue, seed: int) -> None:
    rng = np.random.default_rng(seed)
    try:
        while True:
            queue.enqueue(play(rng))  # waits while the queue is full, so episodes stay fresh
    except jf.ClosedError:
        return  # the learner has finished
    except Exception as error:
        queue.close(error=error)  # the learner raises it, and does not wait for ever


@jax.jit
def learn(logits: jax.Array, batch: dict[str, jax.Array]) -> tuple[jax.Array, jax.Array]:
    returns = -batch["cell_length"].astype(jnp.float32)
    played = jnp.arange(batch["cell"].shape[1]) < batch["cell_length"][:, None]

    def objective(logits: jax.Array) -> jax.Array:
        taken = jax.nn.log_sigmoid(jnp.where(batch["right"], 1, -1) * logits[batch["cell"]])
        return ((taken * played).sum(1) * (returns - returns.mean())).mean()

    return logits + 0.05 * jax.grad(objective)(logits), returns.mean()


def main() -> None:
    spec = {"cell": jf.Spec((None,), "int32"), "right": jf.Spec((None,), bool)}
    queue = jf.PaddingQueue(64, spec)
    actors = [threading.Thread(target=act, args=(queue, seed)) for seed in range(ACTORS)]
    for actor in actors:
        actor.start()
    logits = jnp.asarray(Policy.logits)
    try:
        batches = queue.batches(32, widths=[16, LONGEST], lengths=True)  # two compilations
        with jf.Infeed(batches.take(STEPS), prefetch=1) as feed:
            for batch in feed:
                logits, mean_return = learn(logits, batch)
                Policy.logits = np.asarray(logits)
                if feed.step % 10 == 1:
                    print(f"step {feed.step:>2}  mean return {mean_return:.1f}")
    finally:
        queue.close(cancel_pending=True)
        for actor in actors:
            actor.join()


if __name__ == "__main__":
    main()
