"""Workloads."""

from bench.cells import Workload

WORKLOADS: dict[str, Workload] = {}
