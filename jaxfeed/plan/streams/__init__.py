"""Plan nodes that are read in order, through cursors over windows of rows."""
