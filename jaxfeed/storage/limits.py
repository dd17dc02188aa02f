"""The sizes past which input is refused. `docs/files.md` states them."""

RECORD_BYTES = 1 << 30  # a TFRecord record, a tar member or an image file
LINE_BYTES = 1 << 28
NESTING = 32
PADDED_ENTRIES = 1 << 28  # in one row, after its uneven nested lists are padded
ROW_GROUP_BYTES = 1 << 34
PIXELS = 1 << 27
# A file may decompress to UNPACKED_BYTES plus UNPACKED_RATIO times its own size.
UNPACKED_BYTES, UNPACKED_RATIO = 1 << 30, 250
