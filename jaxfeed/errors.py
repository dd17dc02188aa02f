"""The exceptions that jaxfeed raises."""


class Error(Exception):
    """The base of jaxfeed's own exceptions."""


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
