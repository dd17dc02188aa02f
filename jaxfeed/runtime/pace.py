"""Sizes jobs by the time and the memory that earlier ones took. Sizes never change the data."""

import collections
import math

# A hand-off between Python threads costs more than a small batch does, so jobs are coarse.
JOB_SECONDS = 0.025
_JOBS_REMEMBERED = 4


class Pace:
    """Chooses how many items, such as rows, windows or batches, the next job of one kind gets.

    Attributes:
        size: That number. It is a power of two and seldom changes, so that memory is reused.
        item_bytes: What an item of the last job held.
        done: The items of all jobs so far.
    """

    def __init__(self, size: int = 1, longest_trial: float = 0.2) -> None:
        self.size, self.item_bytes, self._longest_trial = size, 0, longest_trial
        self._seconds_per_item = collections.deque[float](maxlen=_JOBS_REMEMBERED)
        self._trials: dict[int, list[float]] = {}  # the times of the first two jobs of each size
        self._least, self._has_found_least, self.done = 1, False, 0

    def note(
        self, count: int, seconds: float, target: float = JOB_SECONDS, most: float = math.inf
    ) -> None:
        """Takes in a job's time, to make later ones last `target` seconds with at `most` items.

        It goes by the fastest recent job: a slow one may have loaded a row group for many others.
        """
        self._seconds_per_item.append(max(seconds, 1e-9) / count)
        self._try_doubling(count, seconds)
        self.done += count
        fitting = max(target / min(self._seconds_per_item), self._least)
        if fitting < self.size / 4 or fitting >= self.size * 2 or most < self.size:
            self.size = 1 << (int(max(min(fitting, most), 1)).bit_length() - 1)

    def _try_doubling(self, count: int, seconds: float) -> None:
        """Finds out whether a job takes long because of its items, or whatever its size.

        A request to a store, say, costs the same for one row as for many. So the least size is
        doubled for as long as that makes each item much cheaper.
        """
        if self._has_found_least or not self._least <= count <= self.size or count.bit_count() > 1:
            return
        (timed := self._trials.setdefault(count, [])).append(seconds)
        del timed[3:]
        if len(timed) == 2 and min(timed) > JOB_SECONDS / 2:
            is_trial = count == self._least > 1
            if is_trial and min(timed) > 1.5 * min(self._trials[count // 2]):
                self._least, self._has_found_least = count // 2, True
            elif min(timed) < self._longest_trial:
                self._least = 2 * count
