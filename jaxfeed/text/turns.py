"""Finds which characters of a rendered conversation are the assistant's.

It never searches the text for a role or a message, which another message might quote. It renders
the conversation again with a stand-in for what the assistant says, and compares the two.
"""

import contextlib
import copy
import os
import re
from collections.abc import Sequence
from typing import Any, TypeAlias

from jaxfeed.errors import DataError, SpecError
from jaxfeed.lazy import lazy
from jaxfeed.text.templates import Template

Span: TypeAlias = tuple[int, int]

_STAND_IN = "jaxfeed7c1e0b95d2"
_SILENT = {"role": "assistant", "content": _STAND_IN}


def _unclear(why: str) -> SpecError:
    return SpecError(
        f"The turns of this chat template cannot be told apart: {why}. Pass a template= that "
        "writes each message once and in order, and ends each of the assistant's with a token."
    )


class Turns:
    """Learns how a template ends a turn, and then finds the turns of any conversation."""

    def __init__(self, template: Template, markers: Sequence[str]) -> None:
        self._template = template
        longest_first = sorted(filter(str.strip, markers), key=len, reverse=True)
        self._marker = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    @lazy
    def _ending(self) -> str | None:
        """What ends a turn, or `None` if that is whichever marker follows the assistant's words."""
        exchanges = ([{"role": "user", "content": "?"}, _SILENT] * n for n in (1, 2))
        try:
            one, two = (self._template.render(each, None) for each in exchanges)
        except DataError as error:
            raise _unclear(f"it fails on a question and an answer ({error})") from None
        if (one.count(_STAND_IN), two.count(_STAND_IN)) != (1, 2):
            raise _unclear("it does not write each of the assistant's messages once")
        last, middle = one.split(_STAND_IN)[1], two.split(_STAND_IN)[1]
        if self._marker.match(last) and self._marker.match(middle):
            return None
        ending = os.path.commonprefix([last, middle])  # noqa: RUF071
        if (found := self._marker.search(last)) and found.start() < len(ending):
            ending = ending[: found.end() if found.end() <= len(ending) else found.start()]
        if not ending:
            raise _unclear("nothing marks the end of the assistant's turn")
        return ending.rstrip() or ending

    def spans(self, messages: list[Any], tools: Any, text: str) -> list[Span]:
        """Returns where each turn of the assistant starts in `text`, and where its ending stops."""
        _ = self._ending
        if _STAND_IN in text:
            raise DataError(f"The conversation holds {_STAND_IN!r}, which is reserved. Remove it.")
        spoken = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
        spans = self._plain_spans(messages, spoken, tools, text) or [
            self._span(messages, number, tools, text) for number in spoken
        ]
        if (edges := [edge for span in spans for edge in span]) != sorted(edges):
            raise _unclear("it does not write the messages in order")
        return spans

    def _ending_of(self, following: str) -> str:
        if self._ending is None and (found := self._marker.match(following)):
            return found[0]
        if self._ending is not None and following.startswith(self._ending):
            return self._ending
        raise _unclear("it ends the assistant's turns in different ways")

    def _plain_spans(
        self, messages: list[Any], spoken: list[int], tools: Any, text: str
    ) -> list[Span] | None:
        """Finds all turns with one more rendering, if each is plain text, written as it is."""
        stood_in = list(messages)
        for number in spoken:
            if not isinstance(messages[number].get("content"), str) or len(messages[number]) > 2:
                return None
            stood_in[number] = {"role": "assistant", "content": f"{_STAND_IN}{number}{_STAND_IN}"}
        first, *rest = self._template.render(stood_in, tools).split(_STAND_IN)
        if rest[::2] != list(map(str, spoken)) or not text.startswith(first):
            return None
        spans, at = [], len(first)
        for number, following in zip(spoken, rest[1::2], strict=True):
            said = messages[number]["content"]
            forms = (said, said.strip(), said.lstrip(), said.rstrip())
            written = next((f for f in forms if text.startswith(f + following, at)), None)
            if written is None:
                return None
            spans.append((at, at + len(written) + len(self._ending_of(following))))
            at += len(written) + len(following)
        return spans if at == len(text) else None

    def _span(self, messages: list[Any], number: int, tools: Any, text: str) -> Span:
        """Finds one turn, such as a tool call, if need be without the turns after it."""
        render, earlier = self._template.render, messages[:number]
        for later in (messages[number + 1 :], []):
            with contextlib.suppress(DataError):  # a template may insist on an order of roles
                real = render([*earlier, messages[number], *later], tools)
                before, *after = render([*earlier, _SILENT, *later], tools).split(_STAND_IN)
                if len(after) != 1:
                    continue
                rest = after[0].removeprefix(self._ending_of(after[0]))
                stop = len(real) - len(rest)
                headers = [before, before.rstrip()]
                if not real.startswith(headers[1]):  # the header holds something of the answer
                    prompt = render(earlier, tools, asks=True)
                    headers += [prompt] * (prompt != render(earlier, tools))
                start = next(
                    (len(h) for h in headers if real.startswith(h) and len(h) <= stop), None
                )
                if start is None or not real.endswith(rest):
                    continue
                if text.startswith(real[:stop]):
                    return start, stop
                shift = None if later else self._shift(messages, number, tools)
                if shift is not None and text[start + shift : stop + shift] == real[start:stop]:
                    return start + shift, stop + shift
        raise _unclear(f"message {number} changes how the messages around it are written")

    def _shift(self, messages: list[Any], number: int, tools: Any) -> int | None:
        """Returns how far the later turns move a tool call, by putting a stand-in for its name."""
        if not isinstance(calls := messages[number].get("tool_calls"), list) or not calls:
            return None
        call = copy.deepcopy(calls[0])
        call.get("function", call)["name"] = _STAND_IN
        marked = [*messages[:number], {**messages[number], "tool_calls": [call, *calls[1:]]}]
        alone, whole = (
            self._template.render(marked + later, tools).find(_STAND_IN)
            for later in ([], messages[number + 1 :])
        )
        return None if -1 in (alone, whole) else whole - alone
