"""The threads, processes and memory that run a plan, and the timing of their work."""
