"""What the commands share: the `--config` flag, the executor flags, and error handling.

A config file defines `get_config()`, whose result has `make_batches(config, scratch_folder)` and,
for `jaxfeed save`, `make_rows` with the same arguments.
"""

import contextlib
import os
import pathlib
import signal
import sys
import tempfile
import types
from collections.abc import Callable, Iterator

from absl import app, flags
from ml_collections import config_flags

from jaxfeed.api.plan import Plan
from jaxfeed.errors import Error
from jaxfeed.runtime.executors import Executor, Processes, Threads

_CONFIG = config_flags.DEFINE_config_file("config", None, "The config file.")
_HOW_TO_ADD = (
    "Define get_config(), and have it return an ml_collections.ConfigDict that holds the function "
    "under that name."
)


class Terminated(SystemExit):
    """Raised in the main thread on SIGTERM, so that `with` blocks tidy up."""


def _terminate(number: int, frame: types.FrameType | None) -> None:
    signal.signal(number, signal.SIG_DFL)  # a second one ends the process at once
    raise Terminated(128 + number)


def executor_flags(module: str, threads_help: str) -> Callable[[], Executor]:
    """Defines `--threads` and `--processes`, and returns a function that builds the executor."""
    threads = flags.DEFINE_integer("threads", None, threads_help, 1, module_name=module)
    processes_help = "Compute in this many processes instead."
    processes = flags.DEFINE_integer("processes", None, processes_help, 1, module_name=module)
    flags.mark_flags_as_mutual_exclusive(["threads", "processes"])
    return lambda: Processes(processes.value) if processes.value else Threads(threads.value)


@contextlib.contextmanager
def plan(maker: str = "make_batches") -> Iterator[Plan]:
    """Yields the plan that the config's function makes, and then deletes its scratch folder."""
    if not callable(make := getattr(config := _CONFIG.value, maker, None)):
        raise app.UsageError(f"The config has no {maker}(config, scratch_folder). {_HOW_TO_ADD}")
    with tempfile.TemporaryDirectory(prefix="jaxfeed-") as scratch:
        if not isinstance(result := make(config, pathlib.Path(scratch)), Plan):
            raise app.UsageError(f"{maker} returned a {type(result).__name__}. Return a plan.")
        yield result


def run(command: Callable[..., None], needs_config: bool = True, takes_path: bool = False) -> None:
    """Runs a command under absl. Like a script, the config can import modules from its folder.

    If it `takes_path`, it is given that argument, or else a config.
    """
    for word, following in zip(sys.argv, [*sys.argv[1:], ""], strict=True):
        if (name := word.partition("=")[0]) == "--config":
            path = word.partition("=")[2] if word != name else following
            if not os.path.isfile(path := path.partition(":")[0]):
                sys.exit(f"Error: --config={path!r} is no file. Check the path.")
            sys.path.insert(0, os.path.dirname(os.path.abspath(path)))

    def main(argv: list[str]) -> None:
        if len(argv) > 1 + takes_path:
            raise app.UsageError(f"Unexpected argument {argv[1 + takes_path]!r}.")
        if takes_path and (len(argv) > 1) == (_CONFIG.value is not None):
            sys.exit("Error: Give either the path of some data, or --config, which --state needs.")
        signal.signal(signal.SIGTERM, _terminate)
        try:
            command(*argv[1:])
        except BrokenPipeError:  # as when piped to `head`; silence the second failure at exit
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        except (Error, OSError, ModuleNotFoundError) as error:
            sys.exit("\n".join([f"Error: {error}", *getattr(error, "__notes__", ())]))

    if {"--help", "-h"} & set(sys.argv):
        print(flags.FLAGS.module_help(command.__module__).strip())
        print("  --config: The config file.\n" * needs_config, end="")
        return
    if needs_config and not takes_path:
        flags.mark_flag_as_required("config")
    app.run(main, flags_parser=_parse_flags)


def _parse_flags(argv: list[str]) -> list[str]:
    """Parses the flags, which runs the config file."""
    try:
        return list(app.parse_flags_with_usage(argv))
    except ModuleNotFoundError as error:
        sys.exit(
            f"Error: the config imports {error.name!r}, which is not installed. Install it. The "
            "configs that come with jaxfeed need its train extra."
        )
    except AttributeError as error:
        if error.name != "get_config":
            raise
        sys.exit(
            "Error: the config file has no get_config(). Define it, and have it return an "
            "ml_collections.ConfigDict that holds make_batches (or make_rows, to save)."
        )
