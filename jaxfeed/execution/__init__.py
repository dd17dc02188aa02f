"""The threads, worker processes and memory that run a plan."""
