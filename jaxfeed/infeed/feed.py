"""The iterator whose batches are on the devices."""

import contextlib
import functools
import inspect
import json
import logging
import reprlib
import weakref
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import Any, Literal

import jax

from jaxfeed import arguments
from jaxfeed.algorithms.share import WHOLE
from jaxfeed.api.batches import Batches
from jaxfeed.api.plan import Plan, node_of
from jaxfeed.errors import NoRowsError, SpecError
from jaxfeed.infeed.bundles import Bundler, Unbundler
from jaxfeed.infeed.host_rows import HostRows
from jaxfeed.infeed.hosts.group import HostGroup
from jaxfeed.infeed.hosts.lane_ends import LaneEnds
from jaxfeed.infeed.hosts.lockstep import Lockstep
from jaxfeed.infeed.iterables import IterableReader
from jaxfeed.infeed.link import Link
from jaxfeed.infeed.on_device import OnDevice
from jaxfeed.infeed.placement import Placement
from jaxfeed.infeed.ring import Ring
from jaxfeed.infeed.shardings import Shardings
from jaxfeed.infeed.transfers import Transfers
from jaxfeed.iteration import checkpoints, states
from jaxfeed.iteration.iterator import Iterator
from jaxfeed.iteration.reader import Finish, Reader
from jaxfeed.iteration.repeated_work import advice_on_repeated_work
from jaxfeed.lazy import lazy
from jaxfeed.plan.contracts.operation import DIGESTS, Change
from jaxfeed.plan.node import Node, varies
from jaxfeed.plan.streams.positions import position_text
from jaxfeed.rows.indices import ENDLESS
from jaxfeed.rows.spec import SpecTree
from jaxfeed.runtime import advice, executors, lifetime
from jaxfeed.runtime.totals import Sampler
from jaxfeed.saving import identity


class Infeed(Iterator):
    """Yields batches as global `jax.Array`s, moving the next ones while the step runs.

    Its state covers the batches that were consumed, not those that were read ahead. It keeps the
    mesh and the 64-bit mode that are in force when it is built.

    Args:
        batches: `Batches`, or any iterable of trees of arrays, such as a PyTorch `DataLoader`.
        sharding: A `Sharding`, `Format`, `Device` or `jf.HOST`, or a tree prefix of them. By
            default, rows are split over all devices and scalars are replicated. One for several
            fields is cut to each one's rank, and strings stay on the host.
        executor: Computes `Batches`.
        prefetch: How many batches to keep on the devices ahead of the consumer. Small ones
            may be moved several at a time, and then count as one.
        on_device: A function of the batch, jitted and applied to each. Fields that stay on the
            host are not passed to it.
        seed: If given, `on_device` is called as `fn(batch, key)`, with a key for each step.
        local: On several hosts, a live input must say whether each supplies only its own rows
            (`True`; see `host_shard`) or every whole batch (`False`). One host ignores it.
        uneven: What happens if a live input ends sooner on some hosts. `"drop"` leaves out the
            other hosts' remaining batches.
        spec: For an iterable, a tree of `Spec`s that describes a batch and may have free axes.
            Without it, the first batch decides.
        timeout: On several hosts, the seconds to wait for the others to ask for their first batch
            or, with lanes, to call `get_state`.
    """

    def __init__(
        self,
        batches: Batches | Iterable[Any],
        sharding: Any = None,
        *,
        executor: executors.Executor | None = None,
        prefetch: int = 2,
        on_device: Callable[..., Any] | None = None,
        seed: int | None = None,
        local: bool | None = None,
        uneven: Literal["error", "drop"] = "error",
        spec: SpecTree | None = None,
        timeout: float | None = 600,
    ) -> None:
        _check_input(batches, spec)
        plan = node_of(batches) if isinstance(batches, Batches) else None
        super().__init__(plan, executors.checked(executor))
        self._depth = arguments.integer("prefetch", prefetch, 0)
        if on_device is not None:
            arguments.function("on_device", on_device)
        if seed is not None:
            if not 0 <= (seed := arguments.integer("seed", seed)) < 2**32:
                raise SpecError(f"seed={seed} does not fit a JAX key. Use 0 to 2**32 - 1.")
            if on_device is None:
                raise SpecError(f"seed={seed} is only for on_device. Seed the plan's own stages.")
        elif on_device is not None and _needs_key(on_device):
            raise SpecError("on_device takes a second argument, which is a key. Pass seed=.")
        self._shardings, self._seed, self._local = Shardings(sharding), seed, local
        devices, timeout = self._shardings.devices(), arguments.timeout(timeout)
        processes = {device.process_index for device in devices}
        together = len(processes) > 1 and jax.process_index() in processes
        self._hosts = HostGroup(devices, timeout) if together else None
        self._checked = False  # that the hosts stand at the same place
        self._has_warned = False
        self._drops = arguments.choice("uneven", uneven, ("error", "drop")) == "drop"
        self._whole_step = 0  # the last step at which this host knew every lane's position
        self._moves_past_errors = self._hosts is None  # the others would not have met the error
        self._on_device = OnDevice(on_device, seed, self._shardings)
        self._apply = self._on_device.apply
        if on_device is not None:
            self._apply = Sampler(self._totals).stage(advice.ON_DEVICE, self._apply)
        self._link = Link(self._shardings)
        self._iterable: IterableReader | None = None
        with self._sharing_errors():
            self._host_rows = HostRows.of(plan, processes, local)
            compares = self._is_live and self._hosts is not None
            self._place = functools.partial(Placement, self._shardings, self._host_rows, compares)
            if plan is None:
                self._iterable_ring = Ring(self._link)
                self._iterable = IterableReader(
                    batches, spec, self._shardings, self._place, self._iterable_ring, self._totals
                )
            elif plan.length != 0 and not plan.traits.schema_must_wait:
                with contextlib.suppress(NoRowsError):
                    _ = self._placement  # refuses now the shapes that cannot be sharded

    @lazy
    def specs(self) -> list[Any]:
        """A tree of sharded `jax.ShapeDtypeStruct`s for each set of shapes that a batch can have.

        A field that stays on the host is described by a `jf.Spec`. For an iterable with no `spec=`,
        this waits for the first batch.
        """
        try:
            placement = self._placement
        except NoRowsError:
            return []
        return [self._on_device.describe(placement, structs) for structs in placement.structs()]

    def stats(self) -> dict[str, Any]:
        """Adds `route`, which is `"dma"` or `"plain"`, and for the latter `route_reason`."""
        reason = self._link.refusal
        route = {"route": "dma"} if reason is None else {"route": "plain", "route_reason": reason}
        return super().stats() | route

    def get_state(self) -> dict[str, Any]:
        """Returns the position. With lanes on several hosts, all must call it at the same step."""
        if self._hosts is not None and self._lacks_lanes():
            self._check_hosts_once()  # which gives this feed keys of its own
            own = self._position
            stored = json.loads(position_text(own[:2]))
            whole = self._hosts.merge_states(self._step, stored, states.merged)
            self._position = states.parsed(self._stateful(), whole, own.whole_shards)
            self._whole_step = self._step
        return super().get_state()

    def set_state(self, state: dict[str, Any], allow: Iterable[Change] = ()) -> None:
        """Moves to a saved position. On several hosts, each must be given the same state."""
        self._check_open()
        self._stateful()
        with self._sharing_errors():
            super().set_state(state, allow)
        self._whole_step = self._step

    def close(self) -> None:
        """Ends all work, and frees the batches that were moved ahead."""
        super().close()
        if self._iterable is not None:
            self._iterable.close(lifetime.deadline())

    @lazy
    def _placement(self) -> Placement:
        if self._iterable is not None:
            return self._iterable.placement()
        plan = self._plan
        assert plan is not None
        shapes, row_axis = plan.item_shapes(0, ENDLESS), plan.traits.batch_axes - 1
        return self._place(plan.schema.spec_tree(), shapes, row_axis)

    @contextlib.contextmanager
    def _sharing_errors(self) -> Generator[None]:
        """An error that keeps this host from starting must not leave the others waiting for it."""
        try:
            yield
        except Exception as error:
            if self._hosts is not None:
                self._hosts.refuse(error)
            raise

    def _restore(self, directory: Any, allow: Iterable[Change] = ()) -> None:
        """Checks at once, since Orbax makes the hosts wait for one that has failed."""
        with self._sharing_errors():
            state = checkpoints.read(directory)
        self.set_state(state, allow)
        self._check_hosts_once()

    def _use_plan(self, plan: Node) -> None:
        """A change of recipe may give the last batch another size."""
        with contextlib.suppress(NoRowsError):
            shapes = plan.item_shapes(0, ENDLESS)
            if shapes != self._stateful().item_shapes(0, ENDLESS):
                self._placement = self._place(
                    plan.schema.spec_tree(), shapes, plan.traits.batch_axes - 1
                )
                vars(self).pop("specs", None)
        super()._use_plan(plan)

    def _seek(self, step: int, position: Any) -> None:
        super()._seek(step, position)
        self._checked = False

    def _divides_lanes(self) -> bool:
        return self._host_rows is HostRows.SHARE and bool(self._plan and self._plan.traits.lanes)

    def _lacks_lanes(self) -> bool:
        return self._divides_lanes() and self._step != self._whole_step

    def _skip_planned(self, stream: Node, count: int) -> None:
        if (
            self._divides_lanes() and stream.traits.ends_by_lane
        ):  # the hosts must find the end together
            return self._skip_by_reading(count)
        if self._divides_lanes():
            self._choose_shares()
        if stream.traits.lanes_agree:
            self._check_hosts_once()
        super()._skip_planned(stream, count)

    def _start(self) -> Reader | None:
        self._check_hosts_once()
        return super()._start()

    def _check_hosts_once(self) -> None:
        if self._hosts is not None and not (self._checked or self._is_live or self._closed):
            self._check_hosts()
            self._checked = True
            if self._divides_lanes() and self._stateful().traits.lanes_agree:
                self._exchange = self._hosts.exchange(self._stateful())

    def _check_hosts(self) -> None:
        """Raises on all hosts unless they have the same plan, position and shardings."""
        assert self._hosts is not None
        facts: dict[str, Any] = {"the step": self._step, "the seed of on_device": str(self._seed)}
        names = {name: f'the "{name}" digest ({covers})' for name, covers in DIGESTS.items()}
        if self._is_live:
            facts["local="] = self._local
        else:
            position = None if self._lacks_lanes() else self._position
            state = states.save(self._stateful(), self._step, position)
            facts |= {names[name]: digest for name, digest in state["digests"].items()}
            facts["the position"] = state.get("position")
            facts["the code of the plan's functions"] = identity.code_hash(self._stateful())
        if self._plan is None or self._plan.length != 0:
            with contextlib.suppress(NoRowsError):
                facts |= self._placement.describe() | (self._placement.first_checksums or {})
        plan = self._plan
        self._hosts.agree(
            facts, lambda name: name == names["data"] and plan is not None and varies(plan)
        )

    def _open(self) -> Reader:
        if self._iterable is not None:
            staged: Reader = self._iterable
            ring = self._iterable_ring
        else:
            ring = Ring(self._link)
            staged = self._open_plan(functools.partial(self._preparer, ring), ring)
        moving = self._link, ring, self._depth, self._totals
        if self._hosts is None and not self._is_live and self._depth:
            bundler = Bundler(staged, ring)
            return Unbundler(Transfers(bundler, *moving), bundler, self._shardings)
        transfers = Transfers(staged, *moving)
        if (
            self._hosts is not None
            and self._divides_lanes()
            and self._stateful().traits.ends_by_lane
        ):
            return LaneEnds(transfers, self._hosts)
        if self._hosts is None or not self._is_live:
            return transfers
        # A reader must not keep its iterator alive.
        return Lockstep(
            transfers,
            self._hosts,
            functools.partial(Infeed._check_hosts, weakref.proxy(self)),
            self._drops,
        )

    def _choose_shares(self) -> None:
        shares = tuple(leaf.share for leaf in self._placement.leaves)
        if set(shares) == {WHOLE} or self._plan is None or self._is_live:
            return
        if self._host_rows is HostRows.SHARE:
            self._shares = shares
        warning = advice_on_repeated_work(self._plan) or self._placement.advice_on_whole_fields(
            self._plan.traits.lanes
        )
        if warning and not self._has_warned:
            self._has_warned = True
            logging.getLogger("jaxfeed").warning("%s", warning)

    def _preparer(self, ring: Ring) -> Finish:
        """Returns the function that checks a batch and stages it in `ring`."""
        placement = self._placement
        self._choose_shares()
        prepare = Sampler(self._totals).stage(advice.STAGING, placement.prepare)
        return lambda leaves: (placement, prepare(leaves, ring))

    def _hand_over(self, item: Any) -> Any:
        return self._apply(self._placement, item, self._step)


def _needs_key(function: Callable[..., Any]) -> bool:
    try:
        parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
    except (TypeError, ValueError):
        return False
    return sum(p.kind <= p.POSITIONAL_OR_KEYWORD and p.default is p.empty for p in parameters) == 2


def _check_input(batches: Any, spec: Any) -> None:
    if isinstance(batches, Batches):
        if spec is not None:
            raise SpecError("Infeed's spec= is for other iterables; Batches know their own.")
    elif isinstance(batches, Plan):
        raise TypeError(
            f"Infeed takes batches, but {batches!r} holds rows. Call .batch(size) on it; if each "
            "row is a batch already, pass iter(rows)."
        )
    elif (
        isinstance(batches, Mapping | str | bytes)
        or hasattr(batches, "__array__")
        or not (isinstance(batches, Iterable) or hasattr(batches, "__getitem__"))
    ):
        raise TypeError(
            f"Infeed takes Batches or an iterable of batches, not {reprlib.repr(batches)}. For "
            "arrays, pass jf.from_arrays(arrays).batch(size); for a generator function, call it."
        )
