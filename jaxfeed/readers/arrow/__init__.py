"""Parquet, Arrow and Delta tables."""
