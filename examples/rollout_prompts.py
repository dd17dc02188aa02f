"""Prompts for GRPO: padded on the left for generation, with the raw fields for a reward function.

The tokens go to the devices. The reference answers are strings, so they stay on the host, where
the reward is worked out. Each prompt is answered several times, and those answers form a group.
"""

import json
import pathlib
import tempfile
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers

import jaxfeed as jf

WORDS = ["<pad>", "user:", "assistant:", "<end>", "please", "double", *map(str, range(10))]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
LENGTH, BATCH, GROUP, STEPS = 8, 8, 16, 40


def write_problems(path: pathlib.Path) -> None:
    with path.open("w") as file:
        for row in range(40):
            question = f"{'please ' * (row % 7)}double {row % 5}"
            prompt = [{"role": "user", "content": question}]
            print(json.dumps({"prompt": prompt, "answer": str(row % 5 * 2)}), file=file)


def make_batches(path: pathlib.Path) -> jf.Batches:
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<pad>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    prompt = jf.text.chat(tokenizer, field="prompt", template=TEMPLATE, generation_prompt=True)
    rows = jf.read_jsonl(path).shuffle(seed=0).repeat().map(prompt)
    return rows.padded_batch(BATCH, pad_to=LENGTH, side="left", overlong="truncate_left")


@jax.jit
def generate(table: jax.Array, tokens: jax.Array, key: jax.Array) -> jax.Array:
    """Every prompt ends at the last slot, so this stand-in for a model finds its number at -3."""
    return jax.random.categorical(key, table[tokens[:, -3]], shape=(GROUP, BATCH))


@jax.jit
def train(table: jax.Array, tokens: jax.Array, answers: jax.Array, rewards: Any) -> Any:
    advantages = (rewards - rewards.mean(axis=0)) / (rewards.std(axis=0) + 1e-6)

    def objective(table: jax.Array) -> Any:
        return -(jax.nn.log_softmax(table)[tokens[:, -3], answers] * advantages).mean()

    return table - 10 * jax.grad(objective)(table)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_problems(path := pathlib.Path(folder, "problems.jsonl"))
        table = jnp.zeros((len(WORDS), len(WORDS)))
        with jf.Infeed(make_batches(path).take(STEPS)) as feed:
            for batch in feed:
                answers = generate(table, batch["tokens"], jax.random.key(feed.step))
                rewards = np.array(WORDS)[answers] == batch["answer"]
                table = train(table, batch["tokens"], answers, rewards.astype(np.float32))
                print(f"step {feed.step:>2}  reward {rewards.mean():.2f}")


if __name__ == "__main__":
    main()
