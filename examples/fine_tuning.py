"""Fine-tunes on prompts and answers, with the loss on the answers only.

A Hugging Face tokenizer runs in worker processes. The mask is a field as long as the tokens, so
both are padded alike, and the mask's padding is False.
"""

import functools
import json
import pathlib
import tempfile
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tokenizers import CompiledTokenizer, Tokenizer, models, pre_tokenizers

import jaxfeed as jf

OPPOSITES = {"hot": "cold", "up": "down", "wet": "dry", "old": "new", "near": "far away"}
WORDS, LENGTH, BATCH, EPOCHS = 32, 16, 16, 4
OPTIMIZER = optax.adam(0.3)


def write_chats(path: pathlib.Path) -> None:
    with path.open("w") as file:
        for i, (word, opposite) in enumerate(list(OPPOSITES.items()) * 32):
            prompt = f"{'please ' * (i % 3)}say the opposite of {word}"
            print(json.dumps({"prompt": prompt, "answer": opposite}), file=file)


def make_tokenizer(chats: jf.Dataset) -> CompiledTokenizer:
    # For one from the hub: Tokenizer.from_pretrained("distilbert/distilgpt2").compile()
    text = " ".join(f"{chat['prompt']} {chat['answer']}" for chat in chats)
    words = sorted({"?", "<|endoftext|>", *text.split()})
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return tokenizer.compile()


def tokenise(chat: dict[str, str], tokenizer: CompiledTokenizer) -> dict[str, Any]:
    prompt = tokenizer.encode(chat["prompt"]).ids
    answer = tokenizer.encode(f" {chat['answer']} <|endoftext|>").ids
    tokens = np.array(prompt + answer, np.int32)
    return {"tokens": tokens, "in_answer": np.arange(len(tokens)) >= len(prompt)}


@jax.jit
def train(table: jax.Array, state: Any, batch: dict[str, jax.Array]) -> tuple[Any, ...]:
    inputs, targets = batch["tokens"][:, :-1], batch["tokens"][:, 1:]
    counted = batch["in_answer"][:, 1:]  # the mask moves with the targets

    def objective(table: jax.Array) -> Any:
        losses = optax.softmax_cross_entropy_with_integer_labels(table[inputs], targets)
        return losses.mean(where=counted)

    loss, gradient = jax.value_and_grad(objective)(table)
    updates, state = OPTIMIZER.update(gradient, state)
    return table + updates, state, loss, counted.sum()


def run(path: pathlib.Path) -> None:
    write_chats(path)
    chats = jf.read_jsonl(path)
    tokenizer = make_tokenizer(chats)
    rows = chats.shuffle(seed=0).map(functools.partial(tokenise, tokenizer=tokenizer))
    batches = rows.repeat(EPOCHS).padded_batch(BATCH, pad_to=LENGTH)

    table = jnp.zeros((WORDS, WORDS))  # stands in for a pre-trained model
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
