"""Finds files, reads ranges of their bytes from disks and object stores, and caches indexes."""
