"""Turns text and conversations into tokens."""
