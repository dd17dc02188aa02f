"""The parts of `soak.py` that also run as processes of their own."""
