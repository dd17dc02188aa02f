"""What an error in the middle of a run advises, for going on from the last checkpoint."""

from collections.abc import Iterator

from jaxfeed.errors import DataError, SpecError
from jaxfeed.ops.shuffle import WindowShuffle
from jaxfeed.plan.node import Node, function_of, stages_of


def from_saved_state(plan: Node, error: Exception) -> str:
    """Offers only what a restore of this plan would accept."""
    return "jaxfeed: " + " ".join(_sentences(plan, error))


def _sentences(plan: Node, error: Exception) -> Iterator[str]:
    skipped = '"skip"' if isinstance(error, DataError) else type(error).__name__
    may_skip = not isinstance(error, SpecError)  # a result that breaks its spec is never skipped
    allow = 'restore with allow={"functions"}'
    if plan.random_access:
        yield "to go on from saved state, skip(1), or mend the record or the function."
        if may_skip:
            yield (
                f"A map that no shuffle or repeat follows can also be given on_error={skipped}, "
                f"if you {allow}."
            )
        return
    raiser = "a map or a streaming reader" if isinstance(error, DataError) else "a map"
    option = f", or pass on_error={skipped} to {raiser} that raised this" if may_skip else ""
    yield (
        "a Stream tries again. To go on from saved state, add a map or a filter just before this "
        f"stage{option}, and {allow}."
    )
    stages = stages_of(plan)
    if any(map(_shuffles_results, stages)):
        yield (
            "If a shuffle follows the function, its open window may hold the row. Then mend the "
            "function instead, so that it gives some row."
        )
    if plan.traits.has_shards:
        yield (
            "If a shard cannot be read, keep its file as it is, pass exclude= to its reader, and "
            'restore with allow={"shards"}.'
        )
    if any(stage.traits.is_remote_stream for stage in stages):
        yield (
            "If workers compute that stage, restore into their new plan locally, and give the "
            "trainer the state from that iterator's get_state()."
        )
    if any(stage.random_access for stage in stages):
        yield "If it comes from a Dataset, mend the record or the function instead."


def _shuffles_results(stage: Node) -> bool:
    """A window is shuffled before its rows are computed, so it can be open with a bad one in it."""
    is_shuffle = stage.name == WindowShuffle.name and not stage.random_access
    return is_shuffle and any(map(function_of, stages_of(stage)))
