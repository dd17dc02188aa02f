"""Decodes sound."""
