"""Keeps the hosts of a live input in step, so that none waits for a batch that another lacks."""

import collections
import zlib
from collections.abc import Callable

import jax

from jaxfeed.errors import DataError, SpecError
from jaxfeed.infeed.hosts.group import HostGroup, name_hosts
from jaxfeed.infeed.hosts.voting import VotingReader
from jaxfeed.iteration.reader import END, Delivery, Reader

_ENDED = 0  # a host that has a batch sends a positive hash of its shapes
_ONE_DROPPED = collections.Counter({"dropped_batches": 1})


class Lockstep(VotingReader):
    """Hands out a live input's batch only if every host has one, of the same shapes.

    Args:
        check: Called once, when the first batch is at hand or is known not to come.
        drops: When one host's input ends, the others stop too, and raise no error.
    """

    def __init__(
        self, batches: Reader, hosts: HostGroup, check: Callable[[], None], drops: bool
    ) -> None:
        super().__init__(batches, hosts)
        self._drops = drops
        self._check: Callable[[], None] | None = check

    def read(self) -> Delivery:
        try:
            leaves, position, counts = delivery = self._batches.read()
        except Exception as error:
            self._tell(error)
            raise
        if isinstance(position, Exception):
            self._tell(position)
            return delivery
        check, self._check = self._check, None
        if check:
            check()
        shapes = [] if leaves is END else [a.shape for a in leaves if isinstance(a, jax.Array)]
        own = _ENDED if leaves is END else zlib.crc32(repr(shapes).encode()) >> 1 | 1
        votes = self._vote(own)
        ended = [process for process, vote in votes.items() if vote == _ENDED]
        if 0 < len(ended) < len(votes) and not self._drops:
            raise DataError(
                f"The input has ended on {name_hosts(ended)}, but other hosts have more batches. "
                'Give every host as many, or pass uneven="drop" to leave the rest out.'
            )
        if leaves is END:
            return delivery
        if ended:
            return END, None, collections.Counter(counts or {}) + _ONE_DROPPED
        if others := [process for process, vote in votes.items() if vote != own]:
            raise SpecError(
                f"The batch has the shapes {shapes} here, but others on {name_hosts(others)}. "
                "Every host must supply the same shapes: pad to a fixed size, and drop or pad a "
                "short last batch."
            )
        return delivery

    def _tell(self, error: Exception) -> None:
        """Tells the other hosts that this one has failed."""
        if self._check:
            self._hosts.refuse(error)
        else:
            self._report_failure()
