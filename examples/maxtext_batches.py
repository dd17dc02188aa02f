"""Replaces MaxText's input pipeline: a mixture, a ramp-up of the batch size, evaluation, a loss for
each source, and checkpoints. Run it again with the same --folder and more --steps to resume.

Batches have MaxText's fields: `inputs` and `targets`, each with its `_segmentation` and
`_position`. The hosts send only the packed tokens, and the devices shift them to targets.
"""

import argparse
import pathlib
import tempfile
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from tokenizers import Tokenizer, models, pre_tokenizers

import jaxfeed as jf
from jaxfeed.orbax import IteratorHandler, Restore, Save

TEXTS = {"books": "the cat sat", "web": "on a mat"}  # sorted, as `label=` numbers them
WORDS = ["<pad>", "<s>", "</s>", *" ".join(TEXTS.values()).split()]
WEIGHTS, LENGTH, LANES = {"books": 1, "web": 3}, 12, 2
BATCH_SIZES = {0: 8, 4: 16}  # by the step at which each starts


def to_maxtext(batch: dict[str, jax.Array]) -> dict[str, jax.Array]:
    """A token's target is the next one of its own document. A document's last token has none."""
    tokens, segments = batch["tokens"], batch["tokens_segment_ids"]
    following = [jnp.pad(each[:, 1:], ((0, 0), (0, 1))) for each in (tokens, segments)]
    has_target = (segments > 0) & (following[1] == segments)
    return {
        "inputs": tokens,
        "inputs_segmentation": segments,
        "inputs_position": batch["tokens_positions"],
        "targets": following[0] * has_target,
        "targets_segmentation": segments * has_target,
        "targets_position": batch["tokens_positions"] * has_target,
        "source": batch["source"],
    }


def write_data(folder: pathlib.Path) -> None:
    for name, text in TEXTS.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        for shard in range(4):
            (folder / name / f"{shard}.txt").write_text(f"{text}\n" * 100)


def make_batches(folder: pathlib.Path, is_training: bool) -> jf.Batches:
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<pad>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()

    def packed(name: str) -> jf.Stream:
        rows = jf.read_text(folder / name, columns=["text", "__record__"], stream=True)
        rows = rows.filter(lambda row: (row["__record__"] % 10 > 0) == is_training)  # held out
        rows = rows.shuffle(seed=0).repeat() if is_training else rows
        tokens = rows.map(lambda row: row["text"]).map(jf.text.tokenize(tokenizer, bos=1, eos=2))
        return tokens.pack(LENGTH, overlong="split")

    parts = {name: packed(name) for name in WEIGHTS}
    mixed = jf.mix(parts, WEIGHTS, on_exhausted="continue", label="source")
    if is_training:
        return mixed.batch(BATCH_SIZES, lanes=LANES)
    return mixed.batch(BATCH_SIZES[0], remainder="pad", lanes=LANES)  # padding has no targets


@jax.jit
def totals(logits: jax.Array, batch: dict[str, jax.Array]) -> jax.Array:
    """Returns each source's summed loss, and its number of targets. The model is a table."""
    losses = -jax.nn.log_softmax(logits)[batch["inputs"], batch["targets"]]
    counted = batch["targets_segmentation"] > 0
    by_row = jnp.stack([losses.sum(1, where=counted), counted.sum(1)])
    return by_row @ jax.nn.one_hot(batch["source"], len(WEIGHTS))


@jax.jit
def train(logits: jax.Array, batch: dict[str, jax.Array]) -> jax.Array:
    gradient: jax.Array = jax.grad(lambda own: jnp.divide(*totals(own, batch).sum(1)))(logits)
    return logits - 20 * gradient


def evaluate(logits: jax.Array, folder: pathlib.Path) -> None:
    with jf.Infeed(make_batches(folder, is_training=False), on_device=to_maxtext) as feed:
        losses, counts = jnp.stack([totals(logits, batch) for batch in feed]).sum(0)
    for name, loss, count in zip(TEXTS, losses, counts, strict=True):
        print(f"evaluation of {name}: loss {loss / count:.3f} on {count:.0f} targets")


def run(folder: pathlib.Path, steps: int) -> None:
    write_data(folder)
    handlers = {"items": ocp.StandardCheckpointHandler(), "iter": IteratorHandler()}
    model: Any = {"logits": jnp.zeros((len(WORDS), len(WORDS)))}
    with (
        jf.Infeed(make_batches(folder, is_training=True), on_device=to_maxtext) as feed,
        ocp.CheckpointManager(folder / "run", item_handlers=handlers) as manager,
    ):
        if (step := manager.latest_step()) is not None:
            items = ocp.args.Composite(items=ocp.args.StandardRestore(model), iter=Restore(feed))
            model = jax.device_get(manager.restore(step, args=items)["items"])
        while feed.step < steps:
            model["logits"] = train(model["logits"], batch := next(feed))
            checksum = zlib.crc32(jax.device_get(batch["inputs"]).tobytes())  # to compare runs by
            print(f"step {feed.step:>2}  rows {len(batch['inputs']):>2}  batch {checksum:08x}")
            if feed.step % 5 == 0:
                items = ocp.args.Composite(items=ocp.args.StandardSave(model), iter=Save(feed))
                manager.save(feed.step, args=items)
    evaluate(model["logits"], folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="for data and checkpoints; by default, a temporary one")
    parser.add_argument("--steps", type=int, default=12)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        run(pathlib.Path(args.folder or scratch).resolve(), args.steps)


if __name__ == "__main__":
    main()
