"""Brings conversations, in the forms that people store them in, into one form of plain values.

In that form no key is null. A message's `content` is a string, a list of parts or a tool's value;
its reasoning is under `reasoning_content`; and each call is `{"function": {"name", "arguments"}}`,
with the arguments as a dict.
"""

import dataclasses
import itertools
import json
import re
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from jaxfeed.errors import DataError
from jaxfeed.rows.as_given import StoredStruct

Message: TypeAlias = dict[str, Any]

CURE = 'Mend it in a map, or pass on_error="skip".'
REASONING = "reasoning_content"
REASONING_NAMES = (REASONING, "thinking", "reasoning", "tool_plan")
TOOL_ROLES = ("tool", "ipython", "function")
ROLES = ("system", "developer", "user", "assistant", *TOOL_ROLES)
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}
_CALLS_NAMES = ("tool_calls", "function_call")
# Keys under which other formats keep what was said or thought. Any other may be a mere note.
_THOUGHTS = ("thinking_blocks", "reasoning_details")
_SAID: tuple[str, ...] = (*_THOUGHTS, "refusal", "parts", "images", "audio", "additional_kwargs")
_SAID += ("toolCalls", "function_calls", "invalid_tool_calls")
_SAID_IF_EMPTY = ("text", "value", "output", "result", "response")
_ARGUMENTS_NAMES = ("arguments", "parameters", "args", "input")
_ABOUT_A_CALL = {"function", "name", "type", "index", "id", "call_id", "tool_call_id", "status"}
_SCALARS = frozenset({str, int, float, bool, type(None)})


def plain(value: Any) -> Any:
    """Returns a value as JSON's types. An image becomes a stand-in, since it has methods."""
    if (kind := type(value)) in _SCALARS:
        return value
    if kind is StoredStruct:
        return {key: plain(each) for key, each in value.items() if each is not None}
    if kind is dict or isinstance(value, Mapping):
        return {str(key): plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and value.ndim < 3):
        return plain(value.tolist())
    if base := next((each for each in (str, int, float) if isinstance(value, each)), None):
        return str.__str__(value) if base is str else base(value)
    if dataclasses.is_dataclass(value):
        return {each.name: plain(getattr(value, each.name)) for each in dataclasses.fields(value)}
    if hasattr(value, "isoformat"):  # Arrow takes text such as "2024-05-01" for a time
        return value.isoformat()
    return plain(value.model_dump()) if hasattr(value, "model_dump") else f"<{kind.__name__}>"


def _entries(value: Any) -> Any:
    """Columns hold a list of dicts as a dict of lists, and a string may hold one as JSON."""
    if isinstance(value, dict) and value and all(type(each) is list for each in value.values()):
        return [dict(zip(value, each, strict=True)) for each in zip(*value.values(), strict=True)]
    return value


def _parsed(value: Any, what: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise DataError(f"{what} is {reprlib.repr(value)}, not JSON ({error}). {CURE}") from None


def without_nulls(value: dict[str, Any]) -> dict[str, Any]:
    return {key: each for key, each in value.items() if each is not None}


def tools_of(value: Any) -> list[Any] | None:
    """Returns the descriptions of the tools on offer, or `None` if there are none."""
    tools = _entries(_parsed(plain(value) or None, "The list of tools"))
    if tools is None or tools == []:
        return None
    tools = [_parsed(each, "A tool") for each in tools] if isinstance(tools, list) else [None]
    if not all(isinstance(each, dict) for each in tools):
        raise DataError(f"The tools are {reprlib.repr(value)}, not a list of dicts. {CURE}")
    return tools


def messages_of(value: Any, role: str | None = None, first: int = 0) -> list[Message]:
    """Returns a conversation's messages. If a `role` is given, a bare string is what it says.

    `first` is the number of the first message, for errors.
    """
    messages = _entries(plain(value))
    if isinstance(messages, str) and role:
        return [{"role": role, "content": messages}]
    if type(messages) is not list or not all(type(each) is dict for each in messages):
        raise DataError(
            f"The conversation is {reprlib.repr(messages)}, but must be a list of dicts, each with "
            f"a role and a content. {CURE}"
        )
    return [_message(each, number) for number, each in enumerate(messages, first)]


def _message(given: Message, number: int) -> Message:
    if len(given) == 2 and type(given.get("content")) is str and given.get("role") in ROLES:
        return given
    message = without_nulls(given)
    if "role" not in message and isinstance(speaker := message.pop("from", None), str):
        message["role"], said = _SHAREGPT_ROLES.get(speaker, speaker), message.pop("value", None)
        if speaker == "function_call":
            message |= {"role": "assistant", "tool_calls": said}
        elif said is not None:
            message["content"] = said
    if (role := message.get("role")) not in ROLES:
        raise DataError(
            f"Message {number} has the role {role!r}, among the keys {list(given)}. The roles are "
            f"{list(ROLES)}: rename it to one of them in a map."
        )
    if message.get("weight", 1) not in (0, 1):
        raise DataError(
            f"Message {number} has the weight {message['weight']!r}, not 0 or 1. {CURE}"
        )
    thoughts = [each for name in REASONING_NAMES if (each := message.pop(name, None))]
    if any(each != thoughts[0] or type(each) is not str for each in thoughts):
        shown = reprlib.repr(thoughts)
        raise DataError(f"The reasoning of message {number} is {shown}, not one text. {CURE}")
    message |= {REASONING: thoughts[0]} if thoughts else {}
    calls = _calls(message.pop("tool_calls", None), number)
    older = message.pop("function_call", None)
    older = _calls(older, number) if any(_words(older)) else []  # a table fills it with blanks
    known = [call["function"] for call in calls]
    if calls := calls + [call for call in older if call["function"] not in known]:
        message["tool_calls"] = calls
    message["content"] = _content(message, number)
    return message


def refuse_unread(messages: list[Message], template: str) -> None:
    """Refuses words and calls under a key that neither jaxfeed nor the template's source knows."""
    for number, message in enumerate(messages):
        if len(message) == 2:
            continue
        is_empty = message["content"] == "" and not message.keys() & {"tool_calls", REASONING}
        for key in sorted(message.keys() & {*_SAID, *(_SAID_IF_EMPTY if is_empty else ())}):
            value = message[key]
            if key == "additional_kwargs" and isinstance(value, dict):  # LangChain's
                is_read = "tool_calls" in message
                value = [value.get(name) for name in (*_CALLS_NAMES, *REASONING_NAMES, *_SAID)]
            else:
                is_read = key in _THOUGHTS and REASONING in message
            is_read = is_read or set(_words(value)) <= set(_words(message["content"]))
            if not (is_read or re.search(_read_as(key), template)):
                raise DataError(
                    f"Message {number} has {reprlib.repr(message[key])} under {key!r}, which the "
                    'chat template does not read. In a map, move it to "content", "tool_calls" or '
                    f'"{REASONING}", or delete the key. Or pass on_error="skip".'
                )


def _words(value: Any) -> Iterator[str]:
    """Yields the texts in a value that are not empty, but for the types of its parts."""
    if isinstance(value, dict):
        value = [each for key, each in value.items() if key != "type"]
    if isinstance(value, list):
        yield from itertools.chain.from_iterable(map(_words, value))
    elif isinstance(value, str) and value:
        yield value


def _read_as(key: str) -> str:
    """Returns the pattern of a template's use of a message's key."""
    return rf"""(\.|\[\s*['"]|get\(\s*['"]){re.escape(key)}\b"""


def _calls(given: Any, number: int) -> list[dict[str, Any]]:
    calls = _parsed(given or None, f"The call in message {number}") or []
    listed = calls if isinstance(calls, list) else [calls]
    return [_call(each, f"A call in message {number}") for each in listed]


def _call(given: Any, what: str) -> dict[str, Any]:
    call = without_nulls(given) if isinstance(given := _parsed(given, what), dict) else {}
    if "function" not in call:
        call["function"] = {
            key: call.pop(key) for key in ("name", *_ARGUMENTS_NAMES) if key in call
        }
    if not isinstance(function := call["function"], dict) or type(function.get("name")) is not str:
        raise DataError(f"{what} is {reprlib.repr(given)}, which names no function. {CURE}")
    function = without_nulls(function)
    named = [function.pop(name) for name in _ARGUMENTS_NAMES if name in function]
    stated, others = list(filter(None, named)), (call | function).keys() - _ABOUT_A_CALL
    if len(stated) > 1 or (others and not named):
        raise DataError(
            f"{what} is {reprlib.repr(given)}, whose arguments are not plain to see. Put them all "
            f'in one dict under "arguments", beside the name. {CURE}'
        )
    arguments = _parsed(stated[0] if stated else {}, f"{what}'s arguments")
    if not isinstance(arguments, dict):
        raise DataError(f"{what} has the arguments {reprlib.repr(arguments)}, not a dict. {CURE}")
    call.setdefault("type", "function")
    return call | {"function": function | {"arguments": arguments}}


def _content(message: Message, number: int) -> Any:
    content = message.get("content")
    if content in (None, []) and ("tool_calls" in message or REASONING in message):
        return ""
    if message["role"] in TOOL_ROLES and not has_parts(content):
        return "" if content is None else content
    if isinstance(content, list):
        content = [{"type": "text", "text": p} if type(p) is str else p for p in content]
        if has_parts(content):
            return [_part(without_nulls(each), number) for each in content]
    if not isinstance(content, str):
        shown = reprlib.repr(content)
        raise DataError(f"The content of message {number} is {shown}, not text. {CURE}")
    return content


def _part(part: dict[str, Any], number: int) -> dict[str, Any]:
    if not part["type"].endswith("text"):
        return part
    if not isinstance(part.get("text"), str):
        raise DataError(f"Message {number} has the part {reprlib.repr(part)}, with no text. {CURE}")
    return part | {"type": "text"}


def has_parts(content: Any) -> bool:
    """Whether `content` is a list such as `[{"type": "image"}, {"type": "text", "text": "Hi"}]`."""
    kinds = ("text", "image", "audio", "video", "thinking", "file", "document")
    return (
        type(content) is list
        and bool(content)
        and all(
            type(part) is dict and any(kind in str(part.get("type")) for kind in kinds)
            for part in content
        )
    )
