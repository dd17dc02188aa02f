"""The nodes that a plan is a tree of, and how they answer a request for rows in any order."""
