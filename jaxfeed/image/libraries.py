"""Loads the libraries of the `image` extra when they are first needed."""

import functools
from typing import Any

from jaxfeed import extras


@functools.cache
def library(name: str) -> Any:
    return extras.load(name, "image", "jf.image")
