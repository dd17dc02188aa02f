"""The base of the readers whose hosts agree, before each batch, whether to hand it out."""

from jaxfeed.errors import DataError
from jaxfeed.infeed.hosts.group import HostGroup, name_hosts
from jaxfeed.iteration.reader import Reader

_FAILED = -1


class VotingReader:
    """Wraps this host's batches. For each one, every host calls `_vote` or `_report_failure`."""

    def __init__(self, batches: Reader, hosts: HostGroup) -> None:
        self._batches, self._hosts = batches, hosts
        self._stopped = False

    def stop(self) -> None:
        self._stopped = True
        self._batches.stop()

    def close(self, until: float) -> None:
        self._stopped = True
        self._batches.close(until)

    def _vote(self, own: int) -> dict[int, int]:
        """Exchanges a number that is not negative. Returns each host's, or raises if one failed."""
        votes = dict(zip(self._hosts.processes, self._hosts.gather(own), strict=True))
        if failed := [process for process, vote in votes.items() if vote == _FAILED]:
            raise DataError(f"The input failed on {name_hosts(failed)}. See the error there.")
        return votes

    def _report_failure(self) -> None:
        if not self._stopped:
            self._hosts.gather(_FAILED)
