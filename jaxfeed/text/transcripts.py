"""Writes a conversation with a template, checks that nothing is lost, and finds what is learned."""

import bisect
import contextlib
import copy
import functools
import itertools
import json
import reprlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from jaxfeed.errors import DataError, Error, SpecError
from jaxfeed.lazy import lazy
from jaxfeed.text import skeletons
from jaxfeed.text.dialects import ANSWER, ASKED, CALLED, KEY, NAME, Dialect
from jaxfeed.text.documents import MOST_CHARACTERS
from jaxfeed.text.markers import Markers
from jaxfeed.text.messages import CURE, Message
from jaxfeed.text.skeletons import CALL_KINDS, STAND_IN, Cutter, Owner, Skeleton
from jaxfeed.text.turns import Slot, Turn, Turns, is_spoken

Span: TypeAlias = tuple[int, int]

_LAYOUTS = 512  # that are kept; plain conversations have few different skeletons
_NOUNS = {"words": "words", "reasoning": "reasoning", "result": "tool result"}
_NOUNS |= dict.fromkeys(CALL_KINDS, "tool call")


class Transcript(NamedTuple):
    """A conversation as text, with the spans that are learned and those that came from the row."""

    text: str
    learned: list[Span]
    quoted: list[Span]


class _Layout(NamedTuple):
    """What a template makes of a skeleton.

    Attributes:
        literals: The template's own text, around and between the stand-ins.
        numbers: The stand-ins that lie between the literals.
        turns: Each turn's message, and its two ends, each as a literal's number and a place in it.
        added: What has to follow the template's text: a stop token, or a prompt.
        lost: A stand-in that should have been written and was not.
    """

    literals: list[str]
    numbers: list[int]
    turns: list[tuple[int, Span, Span]]
    added: str
    lost: int | None


class Transcriber:
    """Makes transcripts with one dialect. With `asks`, they end with a prompt and have no turns."""

    def __init__(self, dialect: Dialect, markers: Markers, asks: bool) -> None:
        self._dialect, self._markers, self._asks = dialect, markers, asks
        self._turns, self.source = Turns(dialect, markers), dialect.template.source

    def __reduce__(self) -> Any:
        return Transcriber, (self._dialect, self._markers, self._asks)

    @lazy
    def guarded(self) -> set[str]:
        """What a message must not be able to write: special tokens, and the borders of turns."""
        return self._markers.special | self._turns.boundaries()

    @lazy
    def _cutters(self) -> list[Cutter]:
        keywords = self._dialect.template.keywords
        return [Cutter(keywords, self.guarded, by_word) for by_word in (False, True)]

    def transcript(self, messages: list[Message], tools: Any, learns: Sequence[bool]) -> Transcript:
        """`learns` says of each message whether it is learned, if it is the assistant's."""
        text, refusal = None, None
        for cutter in self._cutters:
            skeleton = Skeleton(messages, tools, cutter)
            if (size := sum(map(len, skeleton.texts))) > MOST_CHARACTERS // 2:
                why = f"has {size:,} characters, over the limit of {MOST_CHARACTERS // 2:,}"
                raise DataError(f"The conversation {why}. {CURE}")
            text = text or self._dialect.render(messages, tools, self._asks)
            try:
                return self._matched(text, skeleton, learns)
            except DataError as error:
                refusal = refusal or error
        assert refusal is not None
        raise refusal

    def _matched(self, text: str, skeleton: Skeleton, learns: Sequence[bool]) -> Transcript:
        key = json.dumps([skeleton.messages, skeleton.tools])
        literals, numbers, turns, added, lost = self._layout(key, tuple(skeleton.owners))
        if lost is not None:
            raise _loss("leaves out", skeleton, lost, list(self._switches(skeleton, lost)))
        starts = skeletons.places(text, literals, [skeleton.texts[n] for n in numbers])
        if len(starts) < len(literals) and "" in skeleton.texts:
            number = skeleton.owners[skeleton.texts.index("")].message
            raise DataError(
                f"Message {number} is an empty answer, which the chat template writes in a way of "
                f"its own, so its mask is not known. {CURE}"
            )
        if len(starts) < len(literals):
            raise _loss(
                "changes", skeleton, numbers[min(max(len(starts) - 1, 0), len(numbers) - 1)]
            )
        learned = [
            (starts[start[0]] + start[1], starts[stop[0]] + stop[1])
            for number, start, stop in turns
            if learns[number]
        ]
        stops = map(int.__add__, starts, map(len, literals))
        return Transcript(text + added, learned, list(zip(stops, starts[1:], strict=False)))

    def _switches(self, skeleton: Skeleton, lost: int) -> Iterator[str]:
        """Yields the variables that make the template write some reasoning, if they are true."""
        names = self._dialect.template.unset if skeleton.owners[lost].kind == "reasoning" else ()
        for name in sorted(name for name in names if "think" in name):
            dialect = copy.copy(self._dialect)
            dialect.template = copy.copy(dialect.template)
            dialect.template.variables = {**dialect.template.variables, name: True}
            with contextlib.suppress(Error):
                if skeletons.stand_in(lost) in dialect.render(
                    skeleton.messages, skeleton.tools, self._asks
                ):
                    yield name

    @lazy
    def _layout(self) -> Callable[[str, tuple[Owner, ...]], _Layout]:
        return functools.lru_cache(_LAYOUTS)(self._laid_out)

    def _laid_out(self, key: str, owners: tuple[Owner, ...]) -> _Layout:
        messages, tools = json.loads(key)
        is_marked = self._dialect.template.has_marks and not self._asks
        marks = ("\0\1", "\0\2") if is_marked else ("", "")
        text, marked = _unmarked(
            self._dialect.render(messages, tools, self._asks, marks=marks), marks
        )
        found = list(STAND_IN.finditer(text))
        if any(int(each[1]) >= len(owners) for each in found):
            raise SpecError(f"The chat template holds text of the form {KEY!r}. Remove it.")
        seen, slots = set[int](), list[Slot]()
        for each in found:
            owner = owners[number := int(each[1])]
            if owner.kind != "other" and not (number in seen and is_spoken(owner, messages)):
                slots.append(Slot(*each.span(), owner))
            seen.add(number)
        lost = (n for n, owner in enumerate(owners) if n not in seen)
        first_lost = next((n for n in lost if not self._may_drop(owners[n], messages, tools)), None)
        turns, added = list[Turn](), ""
        if self._asks:
            added = self._turns.missing_prompt(messages[-1])
        elif is_marked:
            turns = list(_marked_turns(marked, slots, messages))
        elif first_lost is None:
            added = self._turns.missing_stop(messages[-1])
            turns = self._turns.find(text + added, slots, messages)
        starts = [0, *(each.end() for each in found)]

        def place(offset: int) -> Span:
            number = bisect.bisect_right(starts, offset) - 1
            return number, offset - starts[number]

        return _Layout(
            STAND_IN.split(text)[::2],
            [int(each[1]) for each in found],
            [(turn.message, place(turn.start), place(turn.stop)) for turn in turns],
            added,
            first_lost,
        )

    def _may_drop(self, owner: Owner, messages: list[Message], tools: Any) -> bool:
        """Whether the template leaves such a piece out on purpose, as earlier turns' reasoning."""
        if owner.kind == "other":
            return True
        if owner.kind == "name":  # a format for one tool need not name it
            return NAME not in (call := self._written_call) and KEY in call and len(tools or ()) < 2
        if owner.kind == "key":  # a format may give the arguments by position
            return KEY not in self._written_call
        later = messages[owner.message + 1 :]
        is_earlier = self._asks or any(each["role"] in ("user", "assistant") for each in later)
        is_aside = owner.kind == "words" and "tool_calls" in messages[owner.message]
        return is_earlier and (owner.kind == "reasoning" or (is_aside and self._writes_asides))

    @lazy
    def _writes_asides(self) -> bool:
        """Whether words beside a last call are written. gpt-oss treats them as reasoning."""
        return ANSWER in self._dialect.trial(ASKED, CALLED | {"content": ANSWER})

    @lazy
    def _written_call(self) -> str:
        return self._dialect.trial(ASKED, CALLED)


def _loss(verb: str, skeleton: Skeleton, number: int, switches: Sequence[str] = ()) -> DataError:
    message, kind = skeleton.owners[number]
    role = skeleton.messages[message]["role"]
    or_variables = f", or try variables= with {' or '.join(switches)}" * bool(switches)
    return DataError(
        f"The chat template {verb} the {_NOUNS.get(kind, 'text')} of message {message}, whose role "
        f"is {role!r}: {reprlib.repr(skeleton.texts[number])}. Pass a template= that writes it"
        f"{or_variables}. Otherwise: {CURE}"
    )


def _unmarked(text: str, marks: tuple[str, str]) -> tuple[str, list[Span]]:
    """Returns a text without its marks, and the spans that they enclosed."""
    if not marks[0]:
        return text, []
    pieces = text.replace(marks[1], marks[0]).split(marks[0])
    edges = list(itertools.accumulate(map(len, pieces)))
    return "".join(pieces), list(zip(edges[::2], edges[1::2], strict=False))


def _marked_turns(spans: list[Span], slots: list[Slot], messages: list[Message]) -> Iterator[Turn]:
    """Gives each marked span to the message that has words in it, or else to the one before."""
    spoken = [slot for slot in slots if is_spoken(slot.owner, messages)]
    for start, stop in spans if spoken else ():
        last = bisect.bisect_left(spoken, stop, key=lambda slot: slot.start) - 1
        yield Turn(start, stop, spoken[max(last, 0)].owner.message)
