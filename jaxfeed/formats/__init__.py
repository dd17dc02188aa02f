"""The nodes that read file formats."""
