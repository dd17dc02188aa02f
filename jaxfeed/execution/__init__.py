"""Runs plans: executors, the rendezvous that orders their results, and iterators."""
