"""Iterators: they read a plan from a position, and save and restore that position."""
