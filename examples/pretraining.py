"""Pre-trains a tiny model on two mixed, tokenised and packed sources, with Flax, Optax and Orbax.

To resume, on any number of devices, run it again with the same --folder and more --steps. To get
past a loss spike, add --restore=STEP --skip=N: it goes back to STEP and leaves out N batches.
"""

import argparse
import pathlib
import tempfile
import zlib
from typing import Any

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx
from jax.sharding import Mesh
from tokenizers import Tokenizer, models, pre_tokenizers

import jaxfeed as jf
from jaxfeed.orbax import Restore, Save

WORDS, LENGTH, BATCH = 64, 32, 16


def make_batches(folder: pathlib.Path) -> jf.Batches:
    sums, prose = folder / "sums.txt", folder / "prose.txt"
    sums.write_text("".join(f"{a} + {b} = {a + b}\n" for a in range(20) for b in range(20)))
    lines = [f"the cat sat{' and sat' * (i % 5)} on a mat" for i in range(50)]
    prose.write_text("\n".join([*lines, "a damaged \0 line"]))
    words = sorted({"?", "<end>", *sums.read_text().split(), *prose.read_text().split()})
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenize = jf.text.tokenize(tokenizer, eos=words.index("<end>"))  # or a model's name

    def check(line: str) -> str:
        if "\0" in line:
            raise jf.DataError("This is not text.")  # which on_error="skip" leaves out
        return line

    def packed(path: pathlib.Path) -> jf.Stream:
        lines = jf.read_text(path, stream=True).repeat().shuffle(seed=0, window=256)
        return lines.map(check, on_error="skip").map(tokenize).pack(LENGTH, split=True, window=1024)

    parts = {"sums": packed(sums), "prose": packed(prose)}
    return jf.mix(parts, {"sums": 0.7, "prose": 0.3}).batch(BATCH)  # shares of the tokens


@nnx.jit
def train(model: nnx.Sequential, optimizer: nnx.Optimizer[Any], batch: dict[str, Any]) -> Any:
    tokens, segments = batch["tokens"], batch["tokens_segment_ids"]
    counted = (segments[:, 1:] == segments[:, :-1]) & (segments[:, 1:] > 0)  # within a document

    def objective(model: nnx.Sequential) -> Any:
        logits = model(tokens[:, :-1])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])
        return losses.mean(where=counted)

    loss, gradients = nnx.value_and_grad(objective)(model)
    optimizer.update(model, gradients)
    return loss, tokens


def run(folder: pathlib.Path, steps: int, restore: int | None, skip: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Embed(WORDS, 32, rngs=rngs), nnx.Linear(32, WORDS, rngs=rngs))
    optimizer = nnx.Optimizer(model, optax.adam(0.02), wrt=nnx.Param)
    learner = nnx.List([model, optimizer])
    with jf.Infeed(make_batches(folder)) as feed, ocp.CheckpointManager(folder / "run") as manager:
        if (step := restore or manager.latest_step()) is not None:
            weights = ocp.args.StandardRestore(nnx.state(learner))
            items = ocp.args.Composite(model=weights, data=Restore(feed))
            nnx.update(learner, manager.restore(step, args=items)["model"])
            for later in [saved for saved in manager.all_steps() if saved > step]:
                manager.delete(later)  # or Orbax keeps it, and saves nothing until it is passed
        feed.skip(skip)
        while feed.step < steps:
            loss, tokens = train(model, optimizer, next(feed))
            checksum = zlib.crc32(np.asarray(tokens).tobytes())  # to compare runs by
            print(f"step {feed.step:>2}  loss {loss:.3f}  batch {checksum:08x}")
            if feed.step % 10 == 0:
                weights = ocp.args.StandardSave(nnx.state(learner))
                manager.save(feed.step, args=ocp.args.Composite(model=weights, data=Save(feed)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="for data and checkpoints; by default, a temporary one")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--restore", type=int, help="a saved step; by default, the latest")
    parser.add_argument("--skip", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, jax.set_mesh(Mesh(jax.devices(), ("data",))):
        run(pathlib.Path(args.folder or scratch).resolve(), args.steps, args.restore, args.skip)


if __name__ == "__main__":
    main()
