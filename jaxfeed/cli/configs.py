"""The `--config` flag: a file whose `get_config()` has `make_batches(config, scratch_folder)`."""

from __future__ import annotations

import contextlib
import os
import pathlib
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

from absl import app, flags
from ml_collections import config_flags

from jaxfeed.api.plan import Plan
from jaxfeed.errors import Error
from jaxfeed.execution.executors import Executor, Processes, Threads

_CONFIG = config_flags.DEFINE_config_file("config", None, "The config file.")


def executor_flags(module: str, about_threads: str) -> Callable[[], Executor]:
    """Defines `--threads` and `--processes` for a command's module, and returns their reader."""
    threads = flags.DEFINE_integer("threads", None, about_threads, 1, module_name=module)
    about = "Compute in so many processes instead."
    processes = flags.DEFINE_integer("processes", None, about, 1, module_name=module)
    flags.mark_flags_as_mutual_exclusive(["threads", "processes"])
    return lambda: Processes(processes.value) if processes.value else Threads(threads.value)


@contextlib.contextmanager
def plan() -> Iterator[Any]:
    if not callable(getattr(config := _CONFIG.value, "make_batches", None)):
        raise app.UsageError("The config has no make_batches(config, scratch_folder). Add one.")
    with tempfile.TemporaryDirectory(prefix="jaxfeed-") as scratch:
        if not isinstance(made := config.make_batches(config, pathlib.Path(scratch)), Plan):
            raise app.UsageError(f"make_batches returned a {type(made).__name__}. Return a plan.")
        yield made


def run(command: Callable[[], None]) -> None:
    """Runs a command under absl. As a script can, a config can import what lies beside it."""
    for word, following in zip(sys.argv, [*sys.argv[1:], ""], strict=True):
        if (name := word.partition("=")[0]) == "--config":
            path = word.partition("=")[2] if word != name else following
            if not os.path.isfile(path := path.partition(":")[0]):
                sys.exit(f"Error: --config={path!r} is no file. Check the path.")
            sys.path.insert(0, os.path.dirname(os.path.abspath(path)))

    def main(argv: list[str]) -> None:
        if len(argv) > 1:
            raise app.UsageError(f"Unexpected argument {argv[1]!r}.")
        try:
            command()
        except BrokenPipeError:  # as under `head`; Python would complain of it again at exit
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        except (Error, OSError, ModuleNotFoundError) as error:
            sys.exit("\n".join([f"Error: {error}", *getattr(error, "__notes__", ())]))

    if {"--help", "-h"} & set(sys.argv):
        print(flags.FLAGS.module_help(command.__module__).strip(), "\n  --config: The config file.")
        return
    flags.mark_flag_as_required("config")
    app.run(main)
