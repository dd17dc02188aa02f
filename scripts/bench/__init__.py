"""The workloads of scripts/benchmark.py, and the means of measuring them."""
