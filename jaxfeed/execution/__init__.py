"""Threads, memory and ordering: what a running plan holds."""
