"""The nodes that plans start from: memory, and files."""
