"""Carries a saved position over to a plan that differs from the one that saved it.

settings   what may differ in each operation
outline    what state records of a plan, and how it differs from another plan
forms      rebuilds the earlier plan, and makes a Dataset's mixes and batches run as streams
places     reads positions
refusals   finds what cannot be carried over exactly
carrying   turns the earlier plan's position into the new plan's
handover   the cursor that finishes an open window under the earlier plan
counting   the rows that the parts of one mix have given
taken      the same for a whole plan, for `stats()`
changes    the steps of `set_state(allow=)`
"""
