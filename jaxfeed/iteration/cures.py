"""What an error in the middle of a run advises, for going on from the last checkpoint."""

from jaxfeed.errors import DataError, SpecError
from jaxfeed.plan.node import Node, stages_of


def from_saved_state(plan: Node, error: Exception) -> str:
    """Offers only what a restore of this plan would accept."""
    skipped = '"skip"' if isinstance(error, DataError) else type(error).__name__
    may_skip = not isinstance(error, SpecError)  # a result that breaks its spec is never skipped
    allow = 'restore with allow={"functions"}'
    if plan.random_access:
        cures = ["to go on from saved state, skip(1), or mend the record or the function."]
        cures += [
            f"A map that no shuffle or repeat follows can also be given on_error={skipped}, if you "
            f"{allow}."
        ] * may_skip
        return "jaxfeed: " + " ".join(cures)
    reader = " or a streaming reader" * isinstance(error, DataError)
    option = f", or pass on_error={skipped} to a map{reader} that raised this"
    cures = [
        "a Stream tries again. To go on from saved state, add a map or a filter before this stage"
        f"{option * may_skip}, and {allow}."
    ]
    cures += [
        "To leave out a whole shard, keep its file as it is, pass exclude= to its reader, and "
        'restore with allow={"shards"}.'
    ] * plan.traits.has_shards
    cures += ["If it comes from a Dataset, mend the record or the function instead."] * any(
        stage.random_access for stage in stages_of(plan)
    )
    return "jaxfeed: " + " ".join(cures)
