"""An image classifier on a folder with a folder for each class. Bytes cross to the device."""

import functools
import pathlib
from typing import Any

import ml_collections
import numpy as np
from training import convnet, defaults

import jaxfeed as jf

MEAN, DEVIATION = np.array([[123.7, 116.3, 103.5], [58.4, 57.1, 57.4]], np.float32)  # ImageNet's
_PERIODS = (4, 8, 16, 32, 64)


def get_config() -> ml_collections.ConfigDict:
    config = defaults.config(make_batches)
    config.length = 64  # the side of a crop
    config.model = ml_collections.ConfigDict({"width": 32, "layers": 3, "classes": 10})
    config.init, config.loss, config.unit = convnet.init, convnet.loss, "images"
    config.on_device = normalise
    return config


def make_batches(config: ml_collections.ConfigDict, scratch: pathlib.Path) -> jf.Batches:
    folder = config.data or _draw_stripes(scratch / "stripes")
    rows = jf.read_images(folder)
    last = jf.read_images(folder, ["label"])[len(rows) - 1]["label"]
    if last >= config.model.classes:
        raise jf.SpecError(f"{folder!r} has {last + 1} classes. Pass --config.model.classes.")
    crop = functools.partial(
        jf.image.random_resized_crop, size=config.length, scale=(0.5, 1), flip=True
    )
    return rows.shuffle(config.seed).repeat().random_map(crop, config.seed).batch(config.batch_size)


def normalise(batch: dict[str, Any]) -> dict[str, Any]:
    return batch | {"image": (batch["image"] - MEAN) / DEVIATION}


def _draw_stripes(folder: pathlib.Path) -> pathlib.Path:
    """Writes ten classes of noisy stripes, to train on when no data is given."""
    from PIL import Image

    rng = np.random.default_rng(0)
    for direction, places in zip(("across", "down"), np.mgrid[:96, :96], strict=True):
        for period in _PERIODS:
            (own := folder / f"{direction}-{period}").mkdir(parents=True)
            for number in range(30):
                wave = np.sin(2 * np.pi * (places / period + rng.random()))[..., None]
                pixels = 128 + wave * rng.uniform(40, 90, 3) + rng.uniform(-30, 30, (96, 96, 3))
                Image.fromarray(pixels.astype(np.uint8)).save(own / f"{number}.jpg")
    return folder
