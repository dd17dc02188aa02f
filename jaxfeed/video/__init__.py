"""Decodes video."""
