"""The `jaxfeed` command. It is the only code in the package that reads flags."""

import importlib
import os
import sys

_COMMANDS = {
    "cache": "Lists the disk cache of indexes and unpacked files, or prunes it.",
    "inspect": "Shows a config's plan, its shapes, and the source rows of a step.",
    "profile": "Runs a config's plan, and says which stage holds it back.",
    "save": "Computes a config's rows into a folder or a bucket, for jf.load.",
    "worker": "Serves a config's batches to trainers, over gRPC.",
}


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in _COMMANDS:
        listed = "".join(f"\n  {name:10}{summary}" for name, summary in _COMMANDS.items())
        print(f"Usage: jaxfeed COMMAND [flags]; add --help for the flags.\n{listed}")
        sys.exit(0 if sys.argv[1:] in (["--help"], ["-h"]) else 2)
    os.environ["JAX_PLATFORMS"] = "cpu"  # a config may import JAX
    importlib.import_module(f"jaxfeed.cli.{sys.argv.pop(1)}").run()
