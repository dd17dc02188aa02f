"""Finds work that every host would do for all rows, though it keeps only its own."""

from jaxfeed.plan.node import Node, function_of, stages_of


def advice_on_repeated_work(plan: Node) -> str | None:
    """Returns what to change, if several hosts would each read shards or run a function in full."""
    for mix in (stage for stage in stages_of(plan) if stage.own_traits.mixes_batches):
        if mix.traits.ends_by_lane:
            return (
                "Every host computes all lanes, because a mix must know where each of its parts "
                "ends. Give each part with lanes a repeat() before its batch, and end with take()."
            )
        if plan.can_share:
            return next(filter(None, map(advice_on_repeated_work, mix.parents)), None)
    if plan.traits.lanes and plan.can_share:
        return None
    cure = "Pass lanes= to batch, padded_batch or bucket, so that each host computes only its own."
    for stage in stages_of(plan):
        if stage.traits.batch_axes and (function := function_of(stage)):
            return (
                f"Every host computes the rows of all hosts, because {function} takes whole "
                "batches. Move that work before batch, or to Infeed's on_device=. If a filter, a "
                "pack or a streaming reader comes before batch, also pass lanes= there."
            )
    for stage in stages_of(plan):
        if stage.own_traits.has_shards:
            return f"Every host reads all the shards of {stage.name}, for all hosts' rows. {cure}"
        is_whole = getattr(stage, "needs_values", False)
        if stage.traits.runs_users_code and (
            is_whole or (stage.traits.batch_axes and not stage.can_share)
        ):
            return (
                f"Every host computes the rows of all hosts up to {stage.label}, which must see "
                f"them to tell whose they are. {cure}"
            )
    return None
