"""Iterators that know their position."""

import collections
import contextlib
import functools
import threading
import time
import warnings
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Self, cast

from jaxfeed import arguments, watchdog
from jaxfeed.algorithms.lanes import Lane
from jaxfeed.algorithms.share import Share
from jaxfeed.errors import ClosedError, NoRowsError, StateError, WorkerError
from jaxfeed.iteration import checkpoints, cures, states, stream_reader
from jaxfeed.iteration.compile import compile_plan
from jaxfeed.iteration.epochs import Epochs, lane_epochs
from jaxfeed.iteration.reader import END, Delivery, Finish, Reader
from jaxfeed.ops.lanes import CUT_SHORT, HELD_LANES_ENDED, held_lanes
from jaxfeed.plan.contracts.operation import Change
from jaxfeed.plan.node import Node, stages_of
from jaxfeed.plan.recipes import taken
from jaxfeed.plan.recipes.added_shards import without_passed_lists
from jaxfeed.plan.recipes.places import at_row
from jaxfeed.plan.run import Exchange, Run
from jaxfeed.runtime import advice, cores, lifetime
from jaxfeed.runtime.arena import Arena
from jaxfeed.runtime.executors import Executor, Processes
from jaxfeed.runtime.totals import Totals

_COUNTERS = (
    "failed",
    "bad_records",
    "filled_rows",
    "filtered_rows",
    "dropped_rows",
    "dropped_batches",
    "truncated_rows",
    "empty_rows",
    "unmixed_rows",
    "unused_tokens",
    "skipped_files",
)


class Iterator:
    """Yields a plan's items. Work starts at the first `next`, and stops at the end or an error.

    After an error, the state still points at the item that failed, so a restored run meets it
    again. Calling `next` once more moves past that item if the plan has random access, tries it
    again if the plan is a stream or feeds several hosts, and raises `ClosedError` if the input is
    live.
    """

    _moves_past_errors = True
    _saves_all_lanes = True  # or its state must stay alike to those of the other shares
    _exchange: Exchange | None = None

    def __init__(
        self, plan: Node | None, executor: Executor, shares: tuple[Share, ...] | None = None
    ) -> None:
        self._plan, self._executor = plan, executor
        self._given_plan = plan  # after a change of recipe, `_plan` is another form of it
        self._saved_plan: Node | None = None  # that form, less the lists of shards it has passed
        self._shares = shares  # the rows wanted of each field, if the plan `can_share`
        self._is_live = plan is None or plan.traits.is_live
        self._step = 0
        self._position: Any = None
        self._reader: Reader | None = None
        self._guard: lifetime.Guard | None = None
        self._pending: Delivery | None = None  # read, but not yet handed over
        self._lock = threading.RLock()  # orders opening against a close from another thread
        self._closed = self._failed = self._at_end = False
        self._ended = False  # the consumer has been told of the end
        self._counts: collections.Counter[str] = collections.Counter()
        self._delivered = 0
        self._waited = 0.0
        self._wait = watchdog.Wait("the next item of an iterator")
        self._totals, self._watch = Totals(), advice.StarvationWatch()

    @property
    def step(self) -> int:
        """The number of items before the next one, whether consumed, skipped or restored past."""
        return self._step

    def __iter__(self) -> Self:
        if self._ended:
            warnings.warn(
                "This iterator is exhausted, so the loop will not run. For several epochs, call "
                "repeat() on the plan, or make a new iterator for each.",
                stacklevel=2,
            )
        return self

    def __next__(self) -> Any:
        wait = self._wait
        began = wait.since = time.perf_counter()
        try:
            item = self._advance(self._hand_over)
        finally:
            wait.since = None
        if item is END:
            self._ended = True
            raise StopIteration
        self._delivered += 1
        self._waited += (now := time.perf_counter()) - began
        if now >= self._watch.due:
            self._watch.look(self._waited, self._delivered, self._advise)
        return item

    def get_state(self) -> dict[str, Any]:
        """Returns the position after what has been consumed, as a small dict that JSON can hold."""
        plan = self._stateful()
        if (is_changed := plan is not self._given_plan) and self._saves_all_lanes:
            root = self._position and self._position.root
            plan = self._saved_plan = without_passed_lists(self._saved_plan or plan, root)
        return states.save(plan, self._step, self._position, is_changed)

    def set_state(self, state: dict[str, Any], allow: Iterable[Change] = ()) -> None:
        """Moves to a saved position without reading what lies before it.

        Args:
            state: What `get_state` returned.
            allow: The ways in which this plan may differ from the one that saved the state:
                `"weights"`, `"sources"`, `"batch_size"`, `"row_length"`, `"duration"`, `"names"`,
                `"functions"` or `"shards"`. No row is lost or repeated by such a change.

        Raises:
            StateError: If it was saved from another plan. The iterator stays where it was.
        """
        self._check_open()
        self._stateful()
        assert self._given_plan is not None
        self._release()  # checking may read the sources, which workers must not be doing too
        plan, step, position = states.load(self._given_plan, state, allow)
        self._saved_plan = None
        if plan is not self._plan:
            self._use_plan(plan)
        self._seek(step, position)

    def _use_plan(self, plan: Node) -> None:
        self._plan = plan

    async def save(self, directory: Any) -> Awaitable[None]:
        """For Orbax's v1 API: takes the state now, and returns the work of writing it."""
        return checkpoints.write(directory, self.get_state())

    async def load(self, directory: Any) -> Awaitable[None]:
        """For Orbax's v1 API: moves to the position that `save` stored."""
        self._restore(directory)
        return checkpoints.nothing()

    def skip(self, n: int) -> None:
        """Moves past the next `n` items, or to the end. A stream computes only what orders them."""
        n = arguments.integer("The number to skip", n, 0)
        self._check_open()
        if self._is_live:
            self._skip_by_reading(n)
        elif n and not self._at_end and self._stateful().random_access:
            self._seek(min(self._step + n, self._stateful().length), None)
        elif n and not self._at_end:
            self._skip_planned(self._stateful(), n)

    def stats(self) -> dict[str, Any]:
        """Returns figures for what this iterator has yielded, and what was left out of it."""
        left_out = self._counts + self._plan.left_out() if self._plan else self._counts
        return {
            "delivered": self._delivered,
            "wait_seconds": self._waited,
            **dict.fromkeys(_COUNTERS, 0),
            **({CUT_SHORT: 0} if self._plan and self._plan.traits.ends_by_lane else {}),
            **{name: count for name, count in left_out.items() if name != HELD_LANES_ENDED},
            **(
                {"sources": self._sources()}
                if self._plan and self._plan.traits.has_named_mix
                else {}
            ),
            **(lane_epochs(self._plan, self._position) if self._plan else {}),
            "threads": self._totals.threads,
            "stages": {label: total.public() for label, total in self._totals.stages().items()},
        }

    def close(self) -> None:
        """Ends all work and frees what it held. `get_state` and `stats` still answer."""
        with self._lock:
            self._closed = True
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _sources(self) -> dict[str, dict[str, Any]]:
        plan, shares = self._plan, self._shares
        assert plan is not None
        root = at_row(self._step) if plan.random_access else self._position and self._position.root
        counts = {stage.own_traits.lanes for stage in stages_of(plan)} - {0}
        held = (
            {Lane(n, each) for each in counts for n in held_lanes(shares, each)} if shares else None
        )
        estimates = functools.cache(lambda: Epochs(plan, self._position, held).by_part)
        return taken.sources(plan, root, held, lambda path: estimates().get(path))

    def _advise(self) -> advice.Advice | None:
        in_processes = isinstance(self._executor, Processes)
        stages = stages_of(self._plan) if self._plan else []
        streamed = {
            s.label: bool(s.op and s.op.is_local(0)) for s in stages if s.own_traits.has_shards
        }
        return advice.advise(self._totals, in_processes, self._executor.n, cores.usable(), streamed)

    def _restore(self, directory: Any, allow: Iterable[Change] = ()) -> None:
        """Takes the state from Orbax, which all hosts do together."""
        self.set_state(checkpoints.read(directory), allow)

    def _skip_by_reading(self, count: int) -> None:
        for _ in range(count):
            if self._advance(lambda item: None) is END:
                return

    def _skip_planned(self, stream: Node, count: int) -> None:
        """Plans the items without reading them, so only what decides their order is computed."""
        self._release()
        run = Run(self._executor, stream, exchange=self._exchange)
        try:
            with watchdog.waiting_for("an iterator to skip") as wait:
                wait.thread = threading.get_ident()
                passed, position, counts = stream_reader.skip(
                    stream, self._position, run, count, self._shares
                )
        finally:
            run.close(lifetime.deadline())
        self._counts += counts
        self._seek(self._step + passed, position)
        self._at_end = passed < count

    def _open(self) -> Reader:
        plan = self._plan
        assert plan is not None
        return self._open_plan(lambda: plan.schema.structure.build)

    def _open_plan(
        self, find_finish: Callable[[], Finish], destination: Arena | None = None
    ) -> Reader:
        plan = self._plan
        assert plan is not None
        try:
            finish = find_finish()
        except NoRowsError as error:  # then the plan is empty, or must say why not
            finish = _raising(error)
        if not self._is_live:
            with contextlib.suppress(NoRowsError):
                plan.digests(0)  # samples the sources now, while no worker is reading them
        start = self._step, self._position
        return compile_plan(
            plan,
            start,
            self._shares,
            self._executor,
            finish,
            destination,
            self._totals,
            self._exchange,
        )

    def _hand_over(self, item: Any) -> Any:
        """The last work on an item, done on the consumer's thread."""
        return item

    def _advance(self, hand_over: Callable[[Any], Any]) -> Any:
        reader = self._reader or self._start()
        if reader is None:
            return END
        try:
            item, position, counts = self._pending = self._pending or reader.read()
            if item is not END:
                item = hand_over(item)
            if counts:
                self._counts += counts
            if item is END and isinstance(position, Exception):
                raise position
        except BaseException as error:
            self._fail(error)
            if isinstance(error, StopIteration):
                raise RuntimeError("A function in the plan raised StopIteration.") from error
            raise
        self._pending = None
        if item is END:
            self._at_end = True
            self._release()
        else:
            self._step, self._position = self._step + 1, position
        return item

    def _stateful(self) -> Node:
        if self._plan is None or self._is_live:
            raise StateError(
                "This input is live: it cannot be read twice, so it has no position to save or "
                "restore. Build the plan from a Dataset, cache() it, or checkpoint the input."
            )
        return self._plan

    def _check_open(self) -> None:
        if self._closed:
            raise ClosedError("The iterator is closed. Make a new one, and give it get_state().")

    def _start(self) -> Reader | None:
        if not self._at_end:
            self._check_open()
        if self._failed and self._is_live:
            raise ClosedError("The live input has failed and cannot go on. Make a new iterator.")
        if self._plan is not None and self._plan.random_access:
            passed = self._failed and self._moves_past_errors
            self._step += passed
            self._counts["failed"] += passed
            self._at_end = self._step >= self._stateful().length
        self._failed = False
        if self._at_end:
            return None
        wait, self._wait.thread = self._wait, threading.get_ident()
        wait.open()
        try:
            reader = self._open()
        except BaseException:
            wait.close()
            raise

        def close() -> None:
            wait.close()
            reader.close(lifetime.deadline())

        with self._lock:
            self._reader, self._guard = reader, lifetime.Guard(self, close)
            closed = self._closed
        if closed:
            self._release()
            self._check_open()
        return reader

    def _fail(self, error: BaseException) -> None:
        if not isinstance(error, Exception) and self._is_live:
            return  # what is in flight cannot be read again, so Ctrl-C leaves it there
        self._release()
        if isinstance(error, Exception) and not self._closed:
            self._failed = not isinstance(error, WorkerError) or self._is_live  # the item is sound
            error.add_note(f"jaxfeed: at step {self._step}; all earlier steps were delivered.")
            if self._failed and not (self._is_live or isinstance(error, StateError)):
                error.add_note(cures.from_saved_state(cast(Node, self._plan), error))

    def _seek(self, step: int, position: Any) -> None:
        self._release()
        self._step, self._position = step, position
        self._ended = self._at_end = self._failed = False

    def _release(self) -> None:
        with self._lock:
            guard, self._guard, self._reader, self._pending = self._guard, None, None, None
        if guard is not None:
            guard.close()


def _raising(error: Exception) -> Finish:
    def finish(leaves: Any) -> Any:
        raise error

    return finish
