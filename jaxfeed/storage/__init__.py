"""Bytes: where files are, how ranges of them are read, and the cache of their indexes."""
