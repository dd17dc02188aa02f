"""Turns text and conversations into tokens. Each function here gives a function for `map`."""

from jaxfeed.text.conversations import chat
from jaxfeed.text.documents import tokenize

__all__ = ["chat", "tokenize"]
