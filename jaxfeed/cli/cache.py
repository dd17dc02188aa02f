"""`jaxfeed cache`: lists the disk cache of indexes and unpacked files, or prunes it."""

import time

from absl import flags

from jaxfeed.cli import configs, tables
from jaxfeed.storage import disk_budget, index

_PRUNE = flags.DEFINE_string(
    "prune", None, "Delete unused entries, oldest first, down to this size: 0, 500MB, 20GiB."
)


def _cache() -> None:
    root = index.root()
    if _PRUNE.value is not None:
        deleted, stored = disk_budget.prune(root, disk_budget.parse_size("--prune", _PRUNE.value))
        print(f"Deleted {len(deleted):,} entries, {tables.size(sum(e.nbytes for e in deleted))}.")
    elif stored := disk_budget.entries(root):
        rows = [
            [
                repr(entry.source),
                tables.size(entry.nbytes),
                "in use" if entry.is_in_use else time.ctime(entry.last_used),
            ]
            for entry in stored
        ]
        tables.show(["made from", "size", "last used"], rows)
    total, in_use = sum(e.nbytes for e in stored), sum(e.is_in_use for e in stored)
    print(
        f"{str(root)!r} holds {len(stored):,} entries ({in_use:,} in use), {tables.size(total)}. "
        f"Its limit is {tables.size(disk_budget.limit(root))}."
    )


def run() -> None:
    configs.run(_cache, needs_config=False)
