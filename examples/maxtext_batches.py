"""Gives the batch fields that MaxText trains on: `inputs` and `targets`, each with its
`_segmentation` and `_position`.

The hosts send only the packed tokens. The shift to targets is done on the devices.
"""

import pathlib
import tempfile

import jax
import jax.numpy as jnp
from tokenizers import Tokenizer, models, pre_tokenizers

import jaxfeed as jf

WORDS = ["<pad>", "<s>", "</s>", "the", "cat", "sat", "on", "a", "mat"]
LENGTH, BATCH = 12, 8


def to_maxtext(batch: dict[str, jax.Array]) -> dict[str, jax.Array]:
    """A token's target is the next one of its own document. A document's last token has none."""
    tokens, segments = batch["tokens"], batch["tokens_segment_ids"]
    following = {name: jnp.pad(each[:, 1:], ((0, 0), (0, 1))) for name, each in batch.items()}
    has_target = (segments > 0) & (following["tokens_segment_ids"] == segments)
    return {
        "inputs": tokens,
        "inputs_segmentation": segments,
        "inputs_position": batch["tokens_positions"],
        "targets": following["tokens"] * has_target,
        "targets_segmentation": segments * has_target,
        "targets_position": batch["tokens_positions"] * has_target,
    }


def make_batches(path: pathlib.Path) -> jf.Batches:
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<pad>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    documents = jf.read_text(path).repeat().map(jf.text.tokenize(tokenizer, bos=1, eos=2))
    return documents.pack(LENGTH, overlong="split").batch(BATCH)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        (path := pathlib.Path(folder, "text.txt")).write_text("the cat sat\non a mat\n")
        with jf.Infeed(make_batches(path), on_device=to_maxtext) as feed:
            for name, rows in next(feed).items():
                print(name, rows[0].tolist())


if __name__ == "__main__":
    main()
