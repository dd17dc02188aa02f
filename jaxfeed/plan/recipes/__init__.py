"""Carries a saved position over to a plan that differs from the one that saved it.

Nothing here names an operation: each states its own `Setting`, and a `Relay` its own position.

    outline       what state records of a plan, and how it differs from another plan
    forms         rebuilds the earlier plan, and makes a Dataset's mixes and batches run as streams
    places        reads the position of a chain of windows
    refusals      finds what cannot be carried over exactly
    carrying      turns the earlier plan's position into the new plan's
    handover      the cursor that finishes an open window under the earlier plan
    taken         the rows that named parts have given, for `stats()`
    added_shards  the epoch of each lane, and the lists of shards that all have passed
    changes       the steps of `set_state(allow=)`
"""
