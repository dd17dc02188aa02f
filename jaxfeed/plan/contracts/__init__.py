"""What a source or an operation implements. The rest of the package runs what is declared here.

    Source, ColumnSource   rows that can be read in any order: a user's own, and the library's
    ShardSource            rows that are read from the front of each shard to its back
    IndexMap               an operation that only chooses rows of a Dataset
    RowOp                  an operation that turns each row into one other row
    BlockOp, BatchOp       an operation that turns each window of rows into other rows, or batches

Epochs, hosts' shares, timing, saved state and workers are handled by the nodes that run them.
"""
