"""`jf.text.chat`."""

import json
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxfeed.algorithms.batching import RowError
from jaxfeed.errors import DataError, Error, SpecError
from jaxfeed.plan.contracts.rows_function import RowsFunction
from jaxfeed.rows import columns, ragged, tree
from jaxfeed.rows.columns import Column
from jaxfeed.rows.spec import Schema, Spec
from jaxfeed.text import fields, libraries
from jaxfeed.text.documents import encoded
from jaxfeed.text.masks import masks
from jaxfeed.text.templates import Template
from jaxfeed.text.turns import Span, Turns

_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython", "function")
_ADDED = {"loss_mask": Spec((None,), bool), "tokens": Spec((None,), np.int32)}  # in a row's order


def chat(
    tokenizer: Any,
    *,
    field: str = "messages",
    template: str | None = None,
    tools: str | None = None,
    variables: Mapping[str, Any] | None = None,
) -> Callable[[Any], dict[str, Any]]:
    """Returns a function for `map` that replaces a conversation with `tokens` and `loss_mask`.

    The tokens are those of the model's `apply_chat_template`. The mask is true on what the
    assistant says, tool calls included, and on the token that ends each of its turns.

    Args:
        tokenizer: As for `tokenize`.
        field: The field that holds the list of messages, each with a `role` and a `content`.
        template: A Jinja template, in place of the model's own. It runs in a sandbox.
        tools: The field that lists the tools on offer, if the template is to describe them.
        variables: Further values for the template, such as `bos_token` or `enable_thinking`.
    """
    library = libraries.wrapped(tokenizer, with_config=True)
    known = dict(library.config or {})
    source = known.pop("chat_template", None)
    if isinstance(source, list):
        source = {each["name"]: each["template"] for each in source}
    if isinstance(source, Mapping):
        source = (tools and source.get("tool_use")) or source.get("default")
    if not isinstance(source := source if template is None else template, str) or not source:
        raise SpecError(
            "chat needs a template, and this tokenizer brings none. Pass template=, or give the "
            "name of a chat model or its tokenizer from transformers."
        )
    known |= variables or {}
    compiled = Template(source, known)
    for name in ("bos_token", "eos_token") if library.config is None else ():
        if compiled.lacks(name):
            raise SpecError(
                f"The chat template writes {name}, which this tokenizer does not name. Pass "
                f'variables={{"{name}": text}}, or the tokenizer from transformers.'
            )
    used = {name: value for name, value in known.items() if name in source}
    settings = json.dumps(used, sort_keys=True, default=lambda _: None)
    read = (field,) if tools is None else (field, tools)
    return _Chat(library, compiled, read, library.digest(read, source, settings))


class _Chat(RowsFunction):
    __name__ = "text.chat"

    def __init__(
        self, library: libraries.Library, template: Template, read: tuple[str, ...], version: str
    ) -> None:
        self._library, self._template, self.version = library, template, version
        self._turns, self.reads_as_written = Turns(template, library.markers()), read

    def fields(self, schema: Schema) -> tuple[list[int], Schema]:
        read = [n for name in self.reads_as_written for n in fields.under(schema, name, "chat")]
        messages, *tools = map(tree.subscript, self.reads_as_written)
        irregular = (messages + tree.subscript("tool_calls") + "[", *(each + "[" for each in tools))
        for path in (field.path for field in schema.fields if field.path.startswith(irregular)):
            raise SpecError(
                f"chat needs tools and their calls as they were written, but row{path} comes as a "
                "column, which gives every message the same keys. Put chat straight after the "
                "reader (shuffle, mix and select may come between), and filter, map or save "
                "afterwards."
            )
        return read, fields.replaced(schema, list(self.reads_as_written), _ADDED, "chat")

    def compute(self, schema: Schema, read: Sequence[Column]) -> list[Column]:
        numbers, leaves, rows = self.fields(schema)[0], [None] * len(schema.fields), []
        for values in zip(*map(columns.leaves, read), strict=True):
            for number, value in zip(numbers, values, strict=True):
                leaves[number] = value
            rows.append(schema.structure.build(leaves))
        return self._columns(rows)

    def __call__(self, row: Any) -> dict[str, Any]:
        try:
            made = {name: each[0] for name, each in zip(_ADDED, self._columns([row]), strict=True)}
        except RowError as wrapper:
            raise wrapper.error from None
        given = row.items() if isinstance(row, Mapping) else ()
        kept = {key: value for key, value in given if key not in self.reads_as_written}
        return fields.merged(kept, made, "chat")

    def _columns(self, rows: list[Any]) -> list[Column]:
        texts, spans = list[str](), list[list[Span]]()
        for number, row in enumerate(rows):
            given = (
                map(row.__getitem__, self.reads_as_written) if isinstance(row, Mapping) else [row]
            )
            messages, tools = [*map(_as_python, given), None][:2]
            try:
                tools = json.loads(tools) if isinstance(tools, str) else tools
                texts.append(self._template.render(messages := _checked(messages), tools))
                spans.append(self._turns.spans(messages, tools, texts[-1]))
            except (Error, json.JSONDecodeError) as error:
                raise RowError(number, error) from None
        tokens = [np.asarray(ids, np.int32) for ids in encoded(self._library, texts, True)]
        learned = list(masks(self._library, texts, tokens, spans))
        offsets = ragged.offsets_of(list(map(len, tokens)))
        return [ragged.unchecked(np.concatenate(each), offsets) for each in (learned, tokens)]


def _as_python(value: Any) -> Any:
    """Readers give a list of dicts as a dict of arrays. This turns it back."""
    if isinstance(value, np.ndarray):
        return value.tolist()
    if not isinstance(value, Mapping):
        return value
    inner = {key: _as_python(each) for key, each in value.items()}
    sizes = {len(each) if isinstance(each, list) else None for each in inner.values()}
    if None in sizes or len(sizes) != 1:
        return inner
    return [dict(zip(inner, entries, strict=True)) for entries in zip(*inner.values(), strict=True)]


def _checked(messages: Any) -> list[Any]:
    cure = 'Mend it in a map, or pass on_error="skip".'
    if not isinstance(messages, list | tuple) or not all(isinstance(m, Mapping) for m in messages):
        raise DataError(
            f"The conversation is {reprlib.repr(messages)}, but must be a list of dicts, each with "
            f"a role and a content. {cure}"
        )
    for number, message in enumerate(messages):
        role, content = message.get("role"), message.get("content")
        if not isinstance(role, str) or role not in _ROLES:
            raise DataError(
                f"Message {number} has the role {role!r}, among the keys {list(message)}. The "
                f"roles are {list(_ROLES)}: rename it to one of them in a map."
            )
        may_be_other = message.get("tool_calls") if content is None else role == "tool"
        if not (isinstance(content, str | list) or may_be_other):
            shown = reprlib.repr(content)
            raise DataError(f"The content of message {number} is {shown}, not text. {cure}")
    if not any(message["role"] == "assistant" for message in messages):
        raise DataError(f"The conversation has no assistant turn, so nothing to learn. {cure}")
    return list(messages)
