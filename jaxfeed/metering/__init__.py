"""Measures where a pipeline spends its time, and gives advice on the bottleneck."""
