"""The exceptions that jaxfeed raises."""

import re

_PASSWORD = re.compile(r"(?<=//)[^/\s:]*:[^/\s]*@")
_NO_MEMORY = re.compile(r"allocation error|(out of|not enough|insufficient|allocate) memory", re.I)


class Error(Exception):
    """The base of jaxfeed's own exceptions. A URL in its message loses any password."""

    def __init__(self, *arguments: object) -> None:
        super().__init__(*(_PASSWORD.sub("", a) if isinstance(a, str) else a for a in arguments))


class SpecError(Error, ValueError):
    """A structure, shape, dtype or argument does not fit the plan."""


class DataError(Error, ValueError):
    """A file or a value cannot be used as it is."""


class MissingFileError(DataError, FileNotFoundError):
    """A path or a pattern names no file."""


class StateError(Error, ValueError):
    """An iterator's state cannot be saved, or does not belong to this plan."""


class ClosedError(Error):
    """The object was closed before or during the call."""


class WorkerError(Error):
    """Workers could not be reached, or kept dying. No batch has been lost."""


class ExhaustedError(Error):
    """The sending side has closed, and too little is left to satisfy the call."""


class NoRowsError(SpecError):
    """A spec would have to come from the first row, and there is none."""


def raise_if_out_of_memory(error: Exception | str) -> None:
    """Codecs report a failed allocation as they do damage, and damaged data may be skipped."""
    if isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)):
        raise MemoryError(
            f"Memory ran out ({error}). Give the process more, or hold less: fewer threads, lanes "
            "or open shards."
        ) from None
