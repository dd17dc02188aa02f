"""Shuffling, mixing, padding, bucketing and packing, as functions of arrays."""
