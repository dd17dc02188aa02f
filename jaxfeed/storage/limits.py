"""The sizes past which input is refused. `docs/reference/formats.md` states them."""

RECORD_BYTES = 1 << 30  # a TFRecord record, a tar member or an image file
LINE_BYTES = 1 << 28
NESTING = 32
PADDED_ENTRIES = 1 << 28  # in one row, after its uneven nested lists are padded
ROW_GROUP_BYTES = 1 << 34
PIXELS = 1 << 27  # in an image, or in a frame of video
FRAMES, CLIP_PIXELS = 1 << 16, 1 << 30  # in all the frames that one call returns
SAMPLES = 1 << 28  # in all the channels of a clip of audio, before and after resampling
# A file may decompress to UNPACKED_BYTES plus UNPACKED_RATIO times its own size.
UNPACKED_BYTES, UNPACKED_RATIO = 1 << 30, 250
