"""Fine-tunes on conversations, with the loss on the assistant's turns only.

`jf.text.chat` gives the tokens and their mask. Both are packed alike, and the mask's padding is
False. For a real model, pass its name: `jf.text.chat("HuggingFaceTB/SmolLM2-135M-Instruct")`.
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

OPPOSITES = {"hot": "cold", "up": "down", "wet": "dry", "old": "new", "near": "far away"}
WORDS, LENGTH, BATCH, EPOCHS = 32, 16, 8, 4
OPTIMIZER = optax.adam(0.3)
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }} <end> {% endfor %}"


def write_chats(path: pathlib.Path) -> None:
    with path.open("w") as file:
        for i, (word, opposite) in enumerate(list(OPPOSITES.items()) * 32):
            question = {"role": "user", "content": f"{'please ' * (i % 3)}the opposite of {word}"}
            answer = {"role": "assistant", "content": opposite}
            print(json.dumps({"messages": [question, answer]}), file=file)


def make_tokenizer() -> Tokenizer:
    text = " ".join(
        [*OPPOSITES, *OPPOSITES.values(), "? user: assistant: please the opposite of <end>"]
    )
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(text.split())}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return tokenizer


@jax.jit
def train(table: jax.Array, state: Any, batch: dict[str, jax.Array]) -> tuple[Any, ...]:
    tokens = batch["tokens"]
    inputs, targets = (jnp.roll(tokens, 2, axis=1)[:, :-1], tokens[:, :-1]), tokens[:, 1:]
    counted = batch["loss_mask"][:, 1:]  # the mask moves with the targets

    def objective(table: jax.Array) -> Any:
        losses = optax.softmax_cross_entropy_with_integer_labels(table[inputs], targets)
        return losses.mean(where=counted)

    loss, gradient = jax.value_and_grad(objective)(table)
    updates, state = OPTIMIZER.update(gradient, state)
    return table + updates, state, loss, counted.sum()


def run(path: pathlib.Path) -> None:
    write_chats(path)
    rows = jf.read_jsonl(path).shuffle(seed=0).repeat(EPOCHS)
    rows = rows.map(jf.text.chat(make_tokenizer(), template=TEMPLATE))
    batches = rows.pack(LENGTH, fit="best", segments="tokens").batch(BATCH, remainder="pad")

    table = jnp.zeros((WORDS, WORDS, WORDS))  # stands in for a pre-trained model
    state, total = OPTIMIZER.init(table), 0
    with jf.Infeed(batches, executor=jf.Processes(2)) as feed:
        for batch in feed:
            table, state, loss, counted = train(table, state, batch)
            total += int(counted)
            if feed.step % 10 == 1:
                print(f"step {feed.step:>2}  loss {loss:.3f}")
    print(f"trained on {total} answer tokens")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        run(pathlib.Path(folder, "chats.jsonl"))


if __name__ == "__main__":
    main()
