"""The `jaxfeed` command. It is the only code in the package that reads flags."""

import importlib
import importlib.metadata
import os
import sys

# Each command's arguments, and what it does.
_COMMANDS = {
    "cache": (
        "[--prune=SIZE]",
        "Lists the disk cache of indexes and unpacked files, or prunes it.",
    ),
    "inspect": (
        "PATH | --config=FILE [--step=N] [--state=PATH] [--steps=N] [--images=FILE]",
        "Shows what data files hold; or a config's plan, and the rows and text of a step.",
    ),
    "profile": (
        "--config=FILE [--seconds=S]",
        "Runs a config's plan, and says which stage holds it back.",
    ),
    "save": (
        "--config=FILE --output=PATH",
        "Computes a config's rows into a folder or a bucket, for jf.load.",
    ),
    "worker": (
        "--config=FILE [--address=HOST:PORT]",
        "Serves a config's batches to trainers, over gRPC.",
    ),
}


def main() -> None:
    if sys.argv[1:] == ["--version"]:
        return print(f"jaxfeed {importlib.metadata.version('jaxfeed')}")
    if len(sys.argv) < 2 or sys.argv[1] not in _COMMANDS:
        listed = "".join(f"\n  {name:10}{summary}" for name, (_, summary) in _COMMANDS.items())
        print(f"Usage: jaxfeed COMMAND [flags] | --version; add --help for the flags.\n{listed}")
        sys.exit(0 if sys.argv[1:] in (["--help"], ["-h"]) else 2)
    os.environ["JAX_PLATFORMS"] = "cpu"  # a config may import JAX
    name = sys.argv.pop(1)
    if {"--help", "-h"} & set(sys.argv):
        print("Usage: jaxfeed {} {}\n\n{}\n".format(name, *_COMMANDS[name]))
    importlib.import_module(f"jaxfeed.cli.{name}").run()
