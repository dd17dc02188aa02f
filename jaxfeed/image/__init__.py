"""Functions that decode, crop, resize and augment images, for use in `map` and `random_map`.

Each takes an `image`: encoded bytes, an array of pixels, a sequence of frames, or a dict row that
holds one of those under the key `field`. It returns pixels of shape `(height, width, channels)`,
by default uint8 RGB, or, for a dict row, a copy of the row with those pixels under `field`. A
`size` is `(height, width)`, or one number for a square. Decoding and resizing release the GIL.
"""

from jaxfeed.image.augmenting import color_jitter, rand_augment
from jaxfeed.image.transforms import (
    center_crop,
    crop,
    decode,
    info,
    random_flip,
    random_resized_crop,
    resize,
)

__all__ = [
    "center_crop",
    "color_jitter",
    "crop",
    "decode",
    "info",
    "rand_augment",
    "random_flip",
    "random_resized_crop",
    "resize",
]
