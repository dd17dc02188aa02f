"""The operations, one to a file. Each is defined once, for Datasets and Streams alike."""
