"""Tells pyarrow's complaints about a file's bytes from failures of the disk or the store."""

from jaxfeed.errors import raise_if_out_of_memory
from jaxfeed.storage import retries


def is_damage(error: Exception) -> bool:
    """pyarrow reports bad bytes as `OSError` too, but with no error number."""
    import pyarrow as pa

    raise_if_out_of_memory(error)
    is_own = isinstance(error, pa.ArrowException | UnicodeError)
    return is_own or (type(error) is OSError and error.errno is None and not retries.gave_up(error))
