"""`read_tfds`."""

from typing import Any


def read_tfds(path: Any, split: str = "train", columns: Any = None) -> Any:
    raise NotImplementedError
