"""Batches of preference pairs, as DPO and reward models take them.

Each row has a `chosen` and a `rejected` conversation. One `chat` is applied to each side, and `zip`
puts the two side by side, so a pair always stays in one row of one batch.
"""

import json
import pathlib
import tempfile
from typing import Any

import jax
import jax.numpy as jnp
import optax
from tokenizers import Tokenizer, models, pre_tokenizers

import jaxfeed as jf

WORDS = ["?", "user:", "assistant:", "<end>", "help", "me", "gladly", "of", "course", "no", "never"]
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }} <end> {% endfor %}"
SIDES, LENGTH, BATCH = ("chosen", "rejected"), 12, 8


def write_pairs(path: pathlib.Path) -> None:
    def conversation(answer: str) -> list[dict[str, str]]:
        return [{"role": "user", "content": "help me"}, {"role": "assistant", "content": answer}]

    with path.open("w") as file:
        for good, bad in [("gladly", "no"), ("of course", "never"), ("gladly", "no never")] * 40:
            print(
                json.dumps({"chosen": conversation(good), "rejected": conversation(bad)}), file=file
            )


def make_batches(path: pathlib.Path) -> jf.Batches:
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    sides = {
        side: jf.read_jsonl(path, [side]).map(
            jf.text.chat(tokenizer, field=side, template=TEMPLATE)
        )
        for side in SIDES
    }
    return jf.zip(sides).shuffle(seed=0).padded_batch(BATCH, pad_to=LENGTH)


@jax.jit
def train(logits: jax.Array, batch: dict[str, Any]) -> tuple[jax.Array, jax.Array]:
    """One step of DPO, on a model of single words whose reference is uniform."""

    def objective(logits: jax.Array) -> Any:
        gains = jax.nn.log_softmax(logits) + jnp.log(len(WORDS))
        chosen, rejected = (
            gains[batch[side]["tokens"]].sum(axis=1, where=batch[side]["loss_mask"])
            for side in SIDES
        )
        return optax.sigmoid_binary_cross_entropy(chosen - rejected, 1).mean()

    loss, gradient = jax.value_and_grad(objective)(logits)
    return logits - gradient, loss


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_pairs(path := pathlib.Path(folder, "pairs.jsonl"))
        logits = jnp.zeros(len(WORDS))
        with jf.Infeed(make_batches(path)) as feed:
            for batch in feed:
                logits, loss = train(logits, batch)
                print(f"step {feed.step:>2}  loss {loss:.3f}")


if __name__ == "__main__":
    main()
