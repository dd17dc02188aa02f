"""Plan nodes: immutable, random-access descriptions of which rows come in which order."""
