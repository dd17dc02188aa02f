"""The facts about a plan that follow from those of its stages."""

from collections.abc import Iterable
from typing import NamedTuple


class Traits(NamedTuple):
    """What a node says of itself, or together with all the nodes before it.

    Attributes:
        batch_axes: 0 if the items are rows, 1 if they are batches, 2 if they are stacks of batches.
        random_stages: The most random functions on any path from a source. It seeds the next one.
        lanes: The number of lanes, or 0 before a batch that has them.
        ends_by_lane: The items end when lanes do, which a host cannot tell from its own lanes.
        lanes_agree: A batch's shape depends on all lanes, so hosts tell each other of theirs.
        mixes_batches: A `mix` takes whole batches, from parts that each have their own lanes.
        is_live: Some input cannot be read twice.
        may_block: The rows come from other threads, which may not have started yet.
        schema_must_wait: Learning the schema or the shapes means waiting for those threads.
        runs_users_code: A user's function or source is called.
        has_shards: Shards are read from front to back.
        reshapes: The rows' values decide how many rows there are, or which go together.
        has_mix: There is a `mix`.
        has_named_mix: There is one whose parts have names.
        has_named_stream_that_ends: A part of a named mix of Streams may end.
        has_schedule: A mix changes its weights, so digests depend on how far it is read.
        labels: The fields that a `mix(label=)` has added, which `pack` gives to each token.
        has_python_rows: The rows can be read as a user's code gave them. It is not inherited.
        is_remote_stream: A worker computes this node in order. It is not inherited.
    """

    batch_axes: int = 0
    random_stages: int = 0
    lanes: int = 0
    ends_by_lane: bool = False
    lanes_agree: bool = False
    mixes_batches: bool = False
    is_live: bool = False
    may_block: bool = False
    schema_must_wait: bool = False
    runs_users_code: bool = False
    has_shards: bool = False
    reshapes: bool = False
    has_mix: bool = False
    has_named_mix: bool = False
    has_named_stream_that_ends: bool = False
    has_schedule: bool = False
    labels: tuple[str, ...] = ()
    has_python_rows: bool = False
    is_remote_stream: bool = False

    def after(self, parents: Iterable["Traits"]) -> "Traits":
        """Returns the traits of a node that says these of itself, given its parents' traits."""
        every = Traits(), *parents
        before = Traits._make(map(max, zip(*every, strict=True)))
        return Traits._make(map(max, self, before))._replace(
            batch_axes=before.batch_axes + self.batch_axes,
            random_stages=before.random_stages + self.random_stages,
            labels=tuple(sorted({name for each in (self, *every) for name in each.labels})),
            has_python_rows=self.has_python_rows,
            is_remote_stream=self.is_remote_stream,
        )
