"""The sizes past which input is refused. `docs/files.md` states them."""

RECORD_BYTES = 1 << 30  # a TFRecord record, a tar member or an image file
LINE_BYTES = 1 << 28
NESTING = 32
PADDED_ENTRIES = 1 << 28  # of one row of uneven lists
ROW_GROUP_BYTES = 1 << 34
PIXELS = 1 << 27
UNPACKED_BYTES, UNPACKED_RATIO = 1 << 30, 250  # their sum, with the file's size times the ratio
