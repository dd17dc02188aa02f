"""Finds, by trials, the forms of a message that a template writes properly, and gives it those.

One template takes only strings and another only parts; one wants a call's arguments as a dict and
another as JSON. In the wrong form, they fail, write nothing, or write Python's `repr`.
"""

import itertools
import json
import re
from typing import Any, NamedTuple

from jaxfeed.errors import DataError, SpecError
from jaxfeed.lazy import lazy
from jaxfeed.text.messages import CURE, REASONING, REASONING_NAMES, TOOL_ROLES, Message, has_parts
from jaxfeed.text.skeletons import stand_in
from jaxfeed.text.templates import Template

QUESTION, ANSWER, NEXT, NAME, ARGUMENT, RESULT, KEY = map(stand_in, range(7))
_GARBLED = re.compile(rf"""['"]text['"]: ?['"]jfq|'{KEY}':|\\"{KEY}""")
_SCHEMA = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}}
_FUNCTION = {"name": "f", "description": "f", "parameters": _SCHEMA | {"required": ["x"]}}


def said(role: str, content: Any) -> Message:
    return {"role": role, "content": content}


def _as_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


ASKED, ANSWERED, ASKED_AGAIN = said("user", QUESTION), said("assistant", ANSWER), said("user", NEXT)
_CALL = {"type": "function", "id": NAME, "function": {"name": NAME, "arguments": {KEY: ARGUMENT}}}
CALLED = said("assistant", "") | {"tool_calls": [_CALL]}
RETURNED = said("tool", RESULT) | {"name": "f", "tool_call_id": NAME}


class _CallForm(NamedTuple):
    """How a template wants a call, and the empty content beside one (`...` for no key)."""

    is_nested: bool = True
    has_json_arguments: bool = False
    no_content: Any = ""


class Dialect:
    """A template, as it behaves for rows that offer tools or for those that do not."""

    def __init__(self, template: Template, has_tools: bool) -> None:
        self.template, self._has_tools = template, has_tools
        self._reasoning_names = [name for name in REASONING_NAMES if name in template.source]
        self._taken: dict[tuple[str, str], bool] = {}

    def render(self, messages: list[Message], tools: Any, asks: bool = False, **marks: Any) -> str:
        """Renders messages that are in the form of `messages.py`."""
        adapted = [self._adapted(message, n) for n, message in enumerate(messages)]
        return self.template.render(adapted, tools or self._basics[0], asks, **marks)

    def trial(self, *messages: Message, asks: bool = False) -> str:
        """Renders stand-ins, or returns "" if the template does not take them."""
        try:
            return self.render(list(messages), None, asks)
        except DataError:
            return ""

    @lazy
    def _basics(self) -> tuple[Any, bool]:
        """The tools of a trial or of a row that has none, and whether contents must be parts."""
        offered: Any = [{"type": "function", "function": _FUNCTION}]
        complaint = "it does not write both once, in order"
        for tools, in_parts in itertools.product(
            [offered] if self._has_tools else [None, []], (False, True)
        ):
            messages = [_in_form(each, in_parts) for each in (ASKED, ANSWERED, ASKED_AGAIN)]
            try:
                text = self.template.render(messages, tools)
            except DataError as error:
                complaint = str(error).partition("(")[2].rpartition(")")[0]
                continue
            is_whole = re.findall(f"{QUESTION}|{ANSWER}", text) == [QUESTION, ANSWER]
            if is_whole and not _GARBLED.search(text):
                return tools, in_parts
        raise SpecError(
            f"The chat template fails on a plain question and answer: {complaint}. Give it what "
            "it needs in tools= or variables=, or pass another template=."
        )

    def _written(self, messages: list[Message]) -> str:
        """Renders messages in the forms that they have, or returns "" if they come out wrong."""
        try:
            text = self.template.render(messages, self._basics[0])
        except DataError:
            return ""
        return "" if _GARBLED.search(text) else text

    @lazy
    def _call_form(self) -> _CallForm:
        asked = _in_form(ASKED, self._basics[1])
        forms = itertools.product((True, False), (False, True), ("", ..., None))
        for form in itertools.starmap(_CallForm, forms):
            if ARGUMENT in self._written([asked, self._with_calls(CALLED, form)]):
                return form
        return _CallForm()

    def takes(self, role: str, form: str) -> bool:
        """Whether the role's content may be a "string", a tool's "value", or parts of a type."""
        if (role, form) not in self._taken:
            forms = {"string": NEXT, "value": {KEY: NEXT}, "text": _as_parts(NEXT)}
            content = forms.get(form) or [{"type": form, form: KEY}, *_as_parts(NEXT)]
            text = self._written(self._around(role, content))
            is_seen = form in forms or text != self._written(self._around(role, forms["text"]))
            self._taken[role, form] = NEXT in text and is_seen
        return self._taken[role, form]

    def _around(self, role: str, content: Any) -> list[Message]:
        """Returns a conversation that has such a message where it belongs."""
        asked, answered = (_in_form(each, self._basics[1]) for each in (ASKED, ANSWERED))
        if role in TOOL_ROLES:
            called = self._with_calls(CALLED, self._call_form)
            return [asked, called, RETURNED | said(role, content), answered]
        own = said(role, content)
        return {"user": [own, answered], "assistant": [asked, own]}.get(
            role, [own, asked, answered]
        )

    def _adapted(self, message: Message, number: int) -> Message:
        role, content = message["role"], message["content"]
        if len(message) == 2 and type(content) is str and self.takes(role, "string"):
            return message
        if (
            REASONING in message
            and REASONING not in self._reasoning_names
            and self.takes(role, "thinking")
        ):
            thought = {"type": "thinking", "thinking": message[REASONING]}
            content = [thought, *(content if has_parts(content) else _as_parts(content))]
        message = message | {"content": self._content(role, content, number)}
        if REASONING in message:
            message |= dict.fromkeys(self._reasoning_names, message[REASONING])
        if "tool_calls" in message:
            return self._with_calls(message | {"content": content and message["content"]}, None)
        return message

    def _content(self, role: str, content: Any, number: int) -> Any:
        if has_parts(content):
            content = [self._part(role, part, number) for part in content]
            if self.takes(role, "text") or any(part["type"] != "text" for part in content):
                return content
            content = "".join(part["text"] for part in content)
        elif type(content) is not str:
            if self.takes(role, "value"):
                return content
            if not (self.takes(role, "string") or self.takes(role, "text")):
                raise DataError(f"The chat template does not write message {number}. {CURE}")
            content = json.dumps(content, ensure_ascii=False)
        needs_parts = not self.takes(role, "string") and self.takes(role, "text")
        return _as_parts(content) if needs_parts else content

    def _part(self, role: str, part: dict[str, Any], number: int) -> dict[str, Any]:
        if (kind := part["type"]) == "text" or self.takes(role, kind):
            return part
        if self.takes(role, short := kind.removeprefix("input_").removesuffix("_url")):
            return {"type": short}
        raise DataError(
            f"The chat template does not write the part of type {kind!r} in message {number}, "
            f"whose role is {role!r}. Use a template that does. Otherwise: {CURE}"
        )

    def _with_calls(self, message: Message, form: _CallForm | None) -> Message:
        form, calls = form or self._call_form, []
        for call in message["tool_calls"]:
            function = dict(call["function"])
            if form.has_json_arguments:
                function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
            calls.append(call | ({"function": function} if form.is_nested else function))
        message = message | {"tool_calls": calls, "content": message["content"] or form.no_content}
        return {key: each for key, each in message.items() if each is not ...}


def _in_form(message: Message, in_parts: bool) -> Message:
    return message | {"content": _as_parts(message["content"])} if in_parts else message
