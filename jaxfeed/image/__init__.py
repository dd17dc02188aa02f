"""Functions that decode, crop, resize and flip images, for use in `map` and `random_map`.

Each takes an `image`: encoded bytes, a uint8 array of pixels, or a dict row that holds one of those
under the key `field`. It returns uint8 RGB pixels of shape `(height, width, 3)` or, for a dict row,
a copy of the row with those pixels under `field`. A `size` is `(height, width)`, or one number for
a square. Decoding and resizing release the GIL.
"""

from jaxfeed.image.transforms import center_crop, crop, decode, random_flip, random_resized_crop

__all__ = ["center_crop", "crop", "decode", "random_flip", "random_resized_crop"]
