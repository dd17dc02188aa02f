"""Retries the requests to a store that may succeed later, and words the errors of the others."""

import contextlib
import email.utils
import itertools
import logging
import random
import time
import traceback
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from jaxfeed import watchdog
from jaxfeed.errors import DataError
from jaxfeed.storage import urls

T = TypeVar("T")

_ATTEMPTS = 6
_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 300  # of those that a server asks for
_PERMANENT_ERRORS = (FileNotFoundError, PermissionError, IsADirectoryError, TypeError, ValueError)
_GAVE_UP = f"failed {_ATTEMPTS} times."
_jitter = random.Random()


def retrying(what: str, call: Callable[[], T]) -> T:
    """Calls `call` with back-off. Back ends raise many types, so unknown errors are retried."""
    with watchdog.waiting_for(what):
        for attempt in itertools.count(1):
            try:
                return call()
            except Exception as raised:
                error, pause = _explained(raised, what), _retry_after(raised)
            if isinstance(error, _PERMANENT_ERRORS):
                break
            if attempt == _ATTEMPTS:
                error.add_note(f"jaxfeed: {what} {_GAVE_UP}")
                break
            logging.getLogger("jaxfeed").warning(
                "Retrying %s after %s: %s", what, type(error).__name__, error
            )
            back_off = _FIRST_PAUSE_SECONDS * 2 ** (attempt - 1) * _jitter.uniform(0.5, 1.5)
            time.sleep(max(back_off, min(pause, _LONGEST_PAUSE_SECONDS)))
    try:
        raise error
    finally:
        del error  # its traceback refers to this frame


def _explained(error: Exception, what: str) -> Exception:
    """Returns the error to raise. fsspec reports any failed HTTP lookup as a missing file."""
    cause = error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error
    status, _ = _response(cause)
    said = urls.redacted_text(f"{type(cause).__name__}: {cause}")
    if error.__cause__ and _response(error.__cause__)[0] == 400 and type(error) is OSError:
        status = 400  # S3's answer to an expired token has no body to say so
    if status in (401, 403) or (status == 400 and cause is error and error.__cause__):
        return PermissionError(
            f"The store refused {what} with status {status}. Check the credentials in "
            "storage_options= or the environment, or whether a token or a signed URL has expired."
        )
    if status not in (None, 404, 410):
        kind = OSError if status in (408, 429) or status >= 500 else DataError
        return kind(f"The store answered {what} with status {status} ({said}).")
    if status is None and cause is not error and type(cause).__module__.startswith("aiohttp"):
        return ConnectionError(f"The connection failed during {what} ({said}).")
    if isinstance(cause, TimeoutError):
        return TimeoutError(f"The store did not answer {what} in time.")
    text = "".join(traceback.format_exception(error))
    if urls.redacted_text(text) != text:
        return next((k for k in _PERMANENT_ERRORS if isinstance(error, k)), OSError)(said)
    return error


def gave_up(error: Exception) -> bool:
    """Whether `retrying` raised the error. The fault then lies with the store, not the bytes."""
    return any(note.endswith(_GAVE_UP) for note in getattr(error, "__notes__", ()))


def status_of(error: Exception) -> int | None:
    """Returns the HTTP status behind a back end's error, if there is one."""
    return _response(error.__cause__ or error)[0]


def _response(error: BaseException) -> tuple[int | None, Mapping[str, str]]:
    """Returns the status and the headers in an error of an HTTP client, botocore or gcsfs."""
    if type(error) is OSError and str(error).startswith("Forbidden: "):  # all that gcsfs keeps
        return 403, {}
    response: Any = getattr(error, "response", error)
    if isinstance(response, Mapping):
        described = response.get("ResponseMetadata", {})
        return described.get("HTTPStatusCode"), described.get("HTTPHeaders", {})
    status = getattr(response, "status", None) or getattr(response, "status_code", None)
    status = getattr(error, "code", None) if type(error).__name__ == "HttpError" else status
    return status if type(status) is int else None, getattr(response, "headers", None) or {}


def _retry_after(error: Exception) -> float:
    """Returns the seconds that the server asked for in `Retry-After`, or 0."""
    for each in filter(None, (error, error.__cause__)):
        if value := _response(each)[1].get("retry-after"):
            with contextlib.suppress(ValueError):
                if value.strip().isdigit():
                    return int(value)
                return email.utils.parsedate_to_datetime(value).timestamp() - time.time()
    return 0
