"""Functions that decode video, for use in `map`.

Each takes `video`: a file's bytes, or a dict row that holds those under the key `field`. For a dict
row it returns a copy of the row, with the result in it. Decoding and resizing release the GIL.
"""

from jaxfeed.video.decoding import decode, info, length

__all__ = ["decode", "info", "length"]
