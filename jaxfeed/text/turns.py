"""Finds the assistant's turns in a rendered skeleton: from a prompt's end to a stop token's.

The prompts and the stop tokens are learned once, from trials. Between two stand-ins there is only
the template's own text, so they can be searched for there.
"""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from jaxfeed.errors import DataError, SpecError
from jaxfeed.lazy import lazy
from jaxfeed.text.dialects import (
    ANSWER,
    ANSWERED,
    ARGUMENT,
    ASKED,
    ASKED_AGAIN,
    CALLED,
    NAME,
    NEXT,
    QUESTION,
    RESULT,
    RETURNED,
    Dialect,
)
from jaxfeed.text.markers import Markers, any_of
from jaxfeed.text.messages import CURE, TOOL_ROLES, Message
from jaxfeed.text.skeletons import CALL_KINDS, Owner


class Slot(NamedTuple):
    """Where a stand-in lies in a rendered skeleton."""

    start: int
    stop: int
    owner: Owner


class Turn(NamedTuple):
    """A stretch of a rendered skeleton that the model would generate for one message."""

    start: int
    stop: int
    message: int


class _Prompt(NamedTuple):
    """What comes just before the assistant's turn.

    Attributes:
        header: The generation prompt or, if there is none, what comes before a plain answer.
        closing: What both a prompt and an answer have after the message before.
        missing: What has to be added to make a prompt, since the template writes none.
    """

    header: str
    closing: str
    missing: str = ""


class _Ending(NamedTuple):
    """What may stop a turn, and what is missing if the turn is the last."""

    stops: tuple[str, ...]
    missing: str = ""


def _between(text: str, first: str, second: str = "\0") -> str:
    return text.partition(first)[2].partition(second)[0]


def _unclear(why: str) -> SpecError:
    return SpecError(
        f"The turns of this chat template cannot be told apart: {why}. Pass a template= that marks "
        "them with {% generation %}."
    )


class Turns:
    """Knows how a template starts and ends the assistant's turns."""

    def __init__(self, dialect: Dialect, markers: Markers) -> None:
        self._dialect, self._markers = dialect, markers

    @lazy
    def _after_user(self) -> _Prompt:
        return self._prompt([ASKED], QUESTION)

    @lazy
    def _after_tool(self) -> _Prompt:
        return self._prompt([ASKED, CALLED, RETURNED], RESULT)

    def _prompt(self, earlier: list[Message], last: str) -> _Prompt:
        trial, markers = self._dialect.trial, self._markers
        silent, asking = (_between(trial(*earlier, asks=asks), last) for asks in (False, True))
        gap = _between(trial(*earlier, ANSWERED), last, ANSWER)
        closing = markers.common_start(gap, asking)
        if (header := asking.removeprefix(markers.common_start(silent, asking))).strip():
            return _Prompt(header.lstrip(), closing)
        if self._always_prompts:
            gap = asking
        elif (missing := gap.removeprefix(closing)).strip():
            return _Prompt(missing.lstrip(), closing, missing.rstrip(" "))
        return _Prompt(gap[gap.find(tags[0]) :] if (tags := markers.tags(gap)) else gap, closing)

    @lazy
    def _always_prompts(self) -> bool:
        """Whether every text ends with the assistant's header, even if none is asked for."""
        trial, tags = self._dialect.trial, self._markers.tags
        text = trial(ASKED, ANSWERED, ASKED_AGAIN)
        own = set(tags(_between(text, QUESTION, ANSWER))) - set(tags(_between(text, ANSWER, NEXT)))
        return not own.isdisjoint(tags(_between(trial(ASKED, ANSWERED), ANSWER)))

    @lazy
    def _answer_ending(self) -> _Ending:
        trial, markers = self._dialect.trial, self._markers
        last = _between(trial(ASKED, ANSWERED), ANSWER)
        middle = _between(trial(ASKED, ANSWERED, ASKED_AGAIN), ANSWER, NEXT)
        if stop := self._stop_in(common := markers.common_start(last, middle)):
            return _Ending((stop,))
        if own := self._stop_in(last):  # as gpt-oss, which ends its last turn with another token
            return _Ending((own, *markers.tags(middle)[:1]))
        if following := markers.tags(middle):  # as GLM, which stops at the next header
            return _Ending(
                (following[0],), middle[len(common) : middle.find(following[0])] + following[0]
            )
        if "\n" not in common:
            raise _unclear("nothing marks the end of the assistant's turn")
        return _Ending((common,))

    @lazy
    def _call_ending(self) -> _Ending:
        trial, markers = self._dialect.trial, self._markers
        text = trial(ASKED, CALLED)
        anchor = max((NAME, ARGUMENT), key=text.find)
        last = _between(text, anchor)
        middle = _between(trial(ASKED, CALLED, RETURNED), anchor, RESULT) or last
        if set(markers.tags(middle)) & set(self._answer_ending.stops):
            return self._answer_ending
        following = [tag for tag in markers.tags(middle) if tag not in last]
        if self._answer_ending.missing and following:
            return _Ending((following[0],), following[0])
        common = markers.common_start(last, middle).partition(self._header)[
            0
        ]  # not the next turn's
        return _Ending((self._stop_in(common),) if markers.tags(common) else ())

    def _stop_in(self, ending: str) -> str:
        """Returns the token in a turn's ending that stops the model: a known one, or the last."""
        tags = self._markers.tags(ending)
        if known := [tag for tag in tags if tag in self._markers.stops]:
            return known[0]
        if self._always_prompts:
            raise _unclear('its stop token is not known. Name it in variables={"eos_token": text}')
        return tags[-1] if tags else ending.rstrip()

    @lazy
    def _stop(self) -> re.Pattern[str]:
        return re.compile(any_of([*self._answer_ending.stops, *self._call_ending.stops]))

    def boundaries(self) -> set[str]:
        """Returns the markers and tags that begin and end turns."""
        text = self._dialect.trial(ASKED, ANSWERED, ASKED_AGAIN).partition(QUESTION)[2]
        return {tag for tag in self._markers.tags(text) if "think" not in tag.lower()}

    def missing_prompt(self, last: Message) -> str:
        """Returns the header that a template with no generation prompt leaves out."""
        return (self._after_tool if last["role"] in TOOL_ROLES else self._after_user).missing

    def missing_stop(self, last: Message) -> str:
        """Returns the stop token that a template writes only as the next message's header."""
        if last["role"] != "assistant":
            return ""
        return (self._call_ending if "tool_calls" in last else self._answer_ending).missing

    def find(self, text: str, slots: Sequence[Slot], messages: Sequence[Message]) -> list[Turn]:
        """Returns the turns. `slots` has the assistant's stand-ins only where they first are."""
        turns, lower, is_open = list[Turn](), 0, False
        end = Slot(len(text), len(text), Owner(-1, "other"))
        for before, slot, after in zip([end, *slots], slots, [*slots[1:], end], strict=False):
            if not is_spoken(slot.owner, messages):
                lower = slot.stop
                continue
            number = slot.owner.message
            if not is_open:
                follows_tool = before.owner.kind in ("result", *CALL_KINDS)
                start = self._start(text, lower, slot.start, follows_tool, number)
            elif number != before.owner.message:
                start = before.stop
            stop = self._stop.search(text, slot.stop, after.start)
            goes_on = is_spoken(after.owner, messages)
            if goes_on and after.owner.message == number:
                # A tool's result, even one with no words, may lie between a call and the answer.
                is_open = not (
                    stop and slot.owner.kind in CALL_KINDS and after.owner.kind == "words"
                )
                if is_open:
                    continue
            is_open = goes_on and not stop and self._header not in text[slot.stop : after.start]
            if not (stop or is_open):
                raise DataError(
                    f"The chat template writes no stop token after message {number}. {CURE}"
                )
            turns.append(Turn(start, lower := stop.end() if stop else slot.stop, number))
        if any(a.message > b.message for a, b in itertools.pairwise(turns)):
            raise _unclear("it does not write the messages in order")
        return turns

    @lazy
    def _header(self) -> str:
        return self._markers.units(self._after_user.header + "\0")[0]

    def _start(self, text: str, lower: int, upper: int, follows_tool: bool, number: int) -> int:
        """Returns the end of as much of the prompt as there is in `text[lower:upper]`."""
        gap = text[lower:upper]
        for prompt in [self._after_tool, self._after_user][not follows_tool :]:
            first = self._markers.units(prompt.header + "\0")[0]
            places = (found.start() for found in re.finditer(re.escape(first), gap))
            matches = [
                (len(self._markers.common_start(prompt.header, gap[at:])), at) for at in places
            ]
            if matches and max(matches)[0]:
                return lower + sum(max(matches))
        if follows_tool and (closing := self._after_tool.closing) and closing in gap:
            return lower + gap.rindex(closing) + len(closing)  # the turn goes on, with no header
        if gap.strip():
            raise DataError(f"The chat template writes no prompt before message {number}. {CURE}")
        return lower if lower else upper


def is_spoken(owner: Owner, messages: Sequence[Message]) -> bool:
    """Whether a piece of text is the assistant's."""
    return owner.kind not in ("result", "other") and messages[owner.message]["role"] == "assistant"
