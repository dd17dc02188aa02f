"""A conversation's *skeleton* has a stand-in for each piece of its text.

What a template makes of the skeleton shows where it puts each piece, and which it leaves out. So
nothing has to be searched for in the real text, where a message might quote another.
"""

import json
import re
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from jaxfeed.text.markers import TAG, any_of
from jaxfeed.text.messages import REASONING, TOOL_ROLES, Message, has_parts

# Nine letters and digits, since Mistral's templates insist on that for the id of a call.
STAND_IN = re.compile(r"jfq(\d{5,})z")
_THINK = ("<think>", "</think>")

# "result" is a tool's output, and "other" anything that a template may leave out, such as an id.
Kind: TypeAlias = Literal["words", "reasoning", "name", "key", "argument", "result", "other"]
CALL_KINDS = ("name", "key", "argument")


def stand_in(number: int) -> str:
    return f"jfq{number:05}z"


class Owner(NamedTuple):
    """Whose a piece of text is."""

    message: int
    kind: Kind


class Cutter:
    """Says which parts of a text stay in the skeleton.

    Args:
        keywords: What the template looks for, and so has to see.
        guarded: What must never stay, since it would be taken for the template's own markers.
        by_word: Leave all but the words, for a template that changes spaces or punctuation.
    """

    def __init__(self, keywords: set[str], guarded: set[str], by_word: bool) -> None:
        self.by_word = by_word
        self.guarded = re.compile(f"{any_of(guarded)}|{STAND_IN.pattern}")
        self.piece = re.compile(rf"{self.guarded.pattern}|\w+" if by_word else r"(?s)\S(?:.*\S)?")
        tags = {each for each in keywords if re.fullmatch(TAG, each)} | set(_THINK)
        others = {each for each in keywords if by_word and not self.guarded.search(each)}
        self.in_answers = re.compile(f"({any_of(tags | others)})")
        self.elsewhere = re.compile(f"({any_of(others)})")


class Skeleton:
    """Replaces the pieces of a conversation.

    Attributes:
        texts, owners: For each stand-in, by its number, what it stands for and whose that is.
    """

    def __init__(self, messages: Sequence[Message], tools: Any, cutter: Cutter) -> None:
        self.texts, self.owners = list[str](), list[Owner]()
        self._cutter, self._number = cutter, -1
        self._ids: dict[str, str] = {}
        self.tools = self._value(tools, "other")
        self.messages = list(map(self._message, messages))

    def _stand_in(self, text: str, kind: Kind) -> str:
        self.texts.append(text)
        self.owners.append(Owner(self._number, kind))
        return stand_in(len(self.texts) - 1)

    def _text(self, text: str, kind: Kind, is_answer: bool = False) -> str:
        cutter = self._cutter
        parts = (cutter.in_answers if is_answer else cutter.elsewhere).split(text)
        # An answer may bring its reasoning along, which then ends with a tag such as `</think>`.
        closings = (n for n in range(1, len(parts), 2) if re.match(r"</|\[/|<\w+\|>", parts[n]))
        thought = max(closings, default=0) if is_answer else 0
        for n in range(0, len(parts), 2):
            own = "reasoning" if n < thought else kind
            if cutter.by_word:
                parts[n] = cutter.piece.sub(lambda m, k=own: self._stand_in(m[0], k), parts[n])
            elif core := parts[n].strip():
                parts[n] = parts[n].replace(core, self._stand_in(core, own), 1)
        return "".join(parts)

    def _value(self, value: Any, kind: Kind) -> Any:
        """Replaces the strings in a value or, if they are of no kind, only the markers in them."""
        if type(value) is dict:
            return {self._value(k, "other"): self._value(each, kind) for k, each in value.items()}
        if type(value) is list:
            return [self._value(each, kind) for each in value]
        if type(value) is not str:
            return value
        if kind != "other":
            return self._text(value, kind)
        return self._cutter.guarded.sub(lambda found: self._stand_in(found[0], kind), value)

    def _id(self, text: Any) -> Any:
        if type(text) is not str or (self._cutter.by_word and text not in self._ids):
            return self._value(text, "other")
        return self._ids.get(text) or self._ids.setdefault(text, self._stand_in(text, "other"))

    def _message(self, message: Message) -> Message:
        self._number += 1
        role, made = message["role"], dict[str, Any]()
        for key, value in message.items():
            if key == "role":
                made[key] = value
            elif key == "content":
                made[key] = self._content(value, role, "tool_calls" in message)
            elif key == REASONING:
                made[key] = self._text(value, "reasoning")
            elif key == "tool_calls":
                made[key] = list(map(self._call, value))
            elif key == "tool_call_id":
                made[key] = self._id(value)
            else:
                made[key] = self._value(value, "result" if key == "tool_responses" else "other")
        return made

    def _content(self, content: Any, role: str, has_calls: bool) -> Any:
        kind: Kind = "result" if role in TOOL_ROLES else "words"
        if type(content) is str:
            made = self._text(content, kind, is_answer := role == "assistant")
            is_silent = is_answer and not has_calls and made == content
            return made + self._stand_in("", kind) if is_silent else made  # it needs a place
        if not has_parts(content):
            return self._value(content, kind)
        kinds: dict[str, Kind] = {"text": kind, "thinking": "reasoning"}
        return [
            {
                key: self._text(each, kinds[key], role == "assistant")
                if key in kinds and type(each) is str
                else self._value(each if key == "type" else "media", "other")
                for key, each in part.items()
            }
            for part in content
        ]

    def _arguments(self, arguments: dict[str, Any]) -> dict[str, Any]:
        if self._cutter.by_word:  # the template may look for some of the keys
            return dict(self._value(arguments, "argument"))
        keys = {key: self._stand_in(key, "key") for key in sorted(arguments, key=str.lower)}
        return {keys[key]: self._value(each, "argument") for key, each in arguments.items()}

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        function, made = call["function"], dict(self._value(call | {"function": None}, "other"))
        name = self._text(function["name"], "name")
        made["function"] = self._value(function | {"name": None, "arguments": None}, "other")
        made["function"] |= {"name": name, "arguments": self._arguments(function["arguments"])}
        if type(given := call.get("id")) is str and f".{function['name']}:" in given:
            # Kimi's templates write the name only as a part of the id.
            self._ids[given] = made["id"].replace(f".{function['name']}:", f".{name}:")
        return made | ({"id": self._id(given)} if "id" in call else {})


def places(text: str, literals: Sequence[str], pieces: Sequence[str]) -> list[int]:
    """Returns where each of `literals` starts in `text`, where `pieces` should lie between them.

    A piece may be escaped as in JSON. The list stops short where the text is something else.
    """
    if not text.startswith(literals[0]):
        return []
    starts, at = [0], len(literals[0])
    for piece, literal in zip(pieces, literals[1:], strict=True):
        for is_ascii in (None, False, True):
            form = piece if is_ascii is None else json.dumps(piece, ensure_ascii=is_ascii)[1:-1]
            if text.startswith(form, at) and text.startswith(literal, at + len(form)):
                break
        else:
            return starts
        starts.append(at + len(form))
        at = starts[-1] + len(literal)
    return starts if at == len(text) else starts[:-1]
