"""Gives rows of many lengths a few shapes: padding, buckets and packing, as array functions."""
