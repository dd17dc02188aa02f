"""Conversations with images, packed under a budget of tokens and one of images.

The images stay encoded while rows are shuffled and packed, and are decoded afterwards. So the
windows are small, and each host decodes only its own rows. Slots with no image come out black.
"""

import io
import pathlib
import tempfile
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image
from pyarrow import parquet
from tokenizers import Tokenizer, models, pre_tokenizers

import jaxfeed as jf

COLOURS = ["red", "green", "blue"]
WORDS = ["?", "user:", "assistant:", "<end>", "<image>", "colours", "none", *COLOURS]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }} {% endfor %}<end> {% endfor %}"
)
IMAGE, PATCHES = WORDS.index("<image>"), 4  # the model gives each image this many tokens
TOKENS, IMAGES, SIZE = 64, 6, (16, 16)


def write_chats(path: pathlib.Path) -> None:
    def png(colour: str) -> bytes:
        Image.new("RGB", (40, 30), colour).save(file := io.BytesIO(), "PNG")
        return file.getvalue()

    def row(shown: list[str]) -> dict[str, Any]:
        asked = [*({"type": "image"} for _ in shown), {"type": "text", "text": "colours ?"}]
        said = [{"type": "text", "text": " ".join(shown) or "none"}]
        messages = [{"role": "user", "content": asked}, {"role": "assistant", "content": said}]
        return {"messages": messages, "images": list(map(png, shown))}

    parquet.write_table(pa.Table.from_pylist([row(COLOURS[: n % 4]) for n in range(80)]), path)


def with_patches(row: dict[str, Any]) -> dict[str, Any]:
    """Gives each image as many tokens as the model will replace with its patches."""
    copies = np.where(row["tokens"] == IMAGE, PATCHES, 1)
    return row | {name: np.repeat(row[name], copies) for name in ("tokens", "loss_mask")}


def decoded(row: dict[str, Any]) -> Any:
    return jf.image.resize(row, SIZE, field="images")


def make_batches(path: pathlib.Path) -> jf.Batches:
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    rows = jf.read_parquet(path).shuffle(seed=0).map(jf.text.chat(tokenizer, template=TEMPLATE))
    budgets = {"tokens": TOKENS, "loss_mask": TOKENS, "images": IMAGES}
    return rows.map(with_patches).pack(budgets, fit="best").map(decoded).batch(8, remainder="pad")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_chats(path := pathlib.Path(folder, "chats.parquet"))
        images = answers = 0
        with jf.Infeed(make_batches(path)) as feed:
            for batch in feed:
                is_real = batch["images_segment_ids"] > 0
                assert (is_real == batch["images"].any(axis=(2, 3, 4))).all()
                assert ((batch["tokens"] == IMAGE).sum(1) == PATCHES * is_real.sum(1)).all()
                images, answers = images + is_real.sum(), answers + batch["loss_mask"].sum()
        print(f"{images} images and {answers} answer tokens, as {batch['images'].shape}")


if __name__ == "__main__":
    main()
