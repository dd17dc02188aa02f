"""Decodes, crops, resizes and flips images, as functions for `map` and `random_map`.

Each takes an encoded image, an array of pixels, or a dict row whose `field` is one of those, and
returns the same with uint8 RGB pixels of shape `(height, width, 3)`. A `size` is one number for a
square, or `(height, width)`. The work releases the GIL.
"""

from jaxfeed.image.transforms import center_crop, crop, decode, random_flip, random_resized_crop

__all__ = ["center_crop", "crop", "decode", "random_flip", "random_resized_crop"]
