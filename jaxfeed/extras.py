"""Imports the libraries that only some users need."""

import importlib
from typing import Any


def load(module: str, extra: str, needed_by: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{needed_by} needs {error.name}, which is not installed. Install jaxfeed's "
            f'"{extra}" extra: in a clone, pip install ".[{extra}]", or else pip install '
            f'"jaxfeed[{extra}] @ git+URL".',
            name=error.name,
        ) from None
