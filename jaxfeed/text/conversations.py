"""`jf.text.chat`."""

import dataclasses
import datetime
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from jaxfeed import arguments
from jaxfeed.algorithms.batching import RowError
from jaxfeed.errors import DataError, Error, SpecError
from jaxfeed.plan.contracts.rows_function import RowsFunction
from jaxfeed.rows import columns, ragged, tree
from jaxfeed.rows.columns import Column
from jaxfeed.rows.spec import Schema, Spec
from jaxfeed.text import fields, libraries
from jaxfeed.text.dialects import ANSWERED, ASKED, Dialect
from jaxfeed.text.markers import Markers
from jaxfeed.text.masks import Masker
from jaxfeed.text.messages import CURE, Message, messages_of, plain, refuse_unread, tools_of
from jaxfeed.text.templates import Template
from jaxfeed.text.transcripts import Transcriber, Transcript

_DATE = "2024-07-26"  # what Llama's templates write when they are given no date


def chat(
    tokenizer: Any,
    *,
    field: str | tuple[str, str] = "messages",
    template: str | None = None,
    tools: str | None = None,
    variables: Mapping[str, Any] | None = None,
    train_on: Literal["all", "last"] = "all",
    generation_prompt: bool = False,
    date: str | datetime.date = _DATE,
    allow_special: bool = False,
) -> Callable[[Any], dict[str, Any]]:
    """Returns a function for `map` that replaces a conversation with `tokens` and `loss_mask`.

    The mask is true on what the model would have to generate: everything after the template's
    generation prompt, up to and including the token that stops it. A conversation that the
    template cannot write in full raises a `DataError`.

    Args:
        tokenizer: As for `tokenize`.
        field: The field that holds the messages, each with a `role` and a `content`, or with
            ShareGPT's `from` and `value`. Or a pair, such as `("prompt", "completion")`, of
            strings or of lists of messages, of which only the second is learned.
        template: A Jinja template in place of the model's own, or the name of one of the model's.
        tools: The field that lists the tools on offer, if the template is to describe them.
        variables: Further values for the template, such as `enable_thinking`, or `tools` for
            every row.
        train_on: `"last"` learns only the last answer.
        generation_prompt: End `tokens` with the prompt for the assistant's next turn, and give no
            `loss_mask`. The field may then also hold the user's words as a string.
        date: What a template that asks for today's date is told, such as `"2026-01-31"`.
        allow_special: Whether the spelling of a special token in a message becomes that token. By
            default it is ordinary text.
    """
    arguments.choice("train_on", train_on, ("all", "last"))
    said = (field,) if isinstance(field, str) else tuple(field)
    if len(said) != len(set(said)) or len(said) not in ((1,) if generation_prompt else (1, 2)):
        raise SpecError(
            f"field is {field!r}. Name one field or, without generation_prompt=True, a pair."
        )
    library = libraries.wrapped(tokenizer, with_config=True)
    known = {**library.variables, **_checked(variables or {})}
    offered = tools_of(known.pop("tools", None))
    sources = _sources(library, template, bool(tools or offered))
    today = {"strftime_now": _moment(date).strftime}
    compiled = {source: Template(source, today | known) for source in sources}
    for name in ("bos_token", "eos_token") if not library.variables else ():
        if any(name in each.unset for each in compiled.values()):
            raise SpecError(
                f"The chat template writes {name}, which this tokenizer does not name. Pass "
                f'variables={{"{name}": text}}, or the tokenizer from transformers.'
            )
    stops = [*library.stops, known.get("eos_token", "")]
    markers = Markers(library.markers(), library.special_ids(), stops)
    dialects = [Dialect(compiled[source], bool(n)) for n, source in enumerate(sources)]
    read = said if tools is None else (*said, tools)
    used = {name: value for name, value in known.items() if name in sources[-1]}
    settings: list[Any] = [
        read,
        sources[-1],
        json.dumps(used, sort_keys=True, default=lambda _: None),
    ]
    # The options below are left out at their defaults, so that saved state stays valid.
    if offered or train_on != "all" or generation_prompt or date != _DATE:
        settings.append([offered, train_on, generation_prompt, str(_moment(date))])
    if any(map(callable, used.values())):
        settings.append(dialects[-1].trial(ASKED, ANSWERED))
    return _Chat(
        library.digest(*settings),
        [sources[0], bool(allow_special)],
        read,
        len(said),
        offered,
        train_on,
        bool(generation_prompt),
        bool(allow_special),
        [Transcriber(each, markers, bool(generation_prompt)) for each in dialects],
        Masker(library, markers),
        library.decode,
    )


def _checked(variables: Mapping[str, Any]) -> dict[str, Any]:
    if taken := variables.keys() & {"messages", "add_generation_prompt"}:
        raise SpecError(f"variables names {min(taken)!r}. Use field= or generation_prompt=.")
    return {name: value if callable(value) else plain(value) for name, value in variables.items()}


def _moment(date: Any) -> datetime.datetime:
    try:
        return datetime.datetime.fromisoformat(str(date))
    except ValueError:
        raise SpecError(f'date is {date!r}. Give one such as "2026-01-31".') from None


def _sources(library: libraries.Library, chosen: str | None, has_tools: bool) -> list[str]:
    """Returns the template for rows without tools and, if some may have them, that for those."""
    named = library.templates or {}
    if isinstance(named, list):
        named = {each["name"]: each["template"] for each in named}
    named = {"default": named} if isinstance(named, str) else named
    if chosen is not None:
        named = {"default": named.get(chosen, chosen)}
    plain_one, for_tools = named.get("default"), named.get("tool_use")
    sources = [plain_one or for_tools, for_tools or plain_one][: 1 + has_tools]
    if not all(isinstance(source, str) and "{" in source for source in sources):
        named_so = f" named {chosen or 'default'!r}" * bool(named)
        raise SpecError(
            f"chat needs a template, and this tokenizer brings none{named_so}. Pass template= as "
            "Jinja's text, or give the name of a chat model or its tokenizer from transformers."
        )
    return list(map(str, sources))


@dataclasses.dataclass(eq=False, repr=False)
class _Chat(RowsFunction):
    """The fields that it reads are `said_fields` that hold messages, and then any for the tools."""

    __name__ = "text.chat"

    version: str
    variant: Any = dataclasses.field()
    reads_as_written: tuple[str, ...] = dataclasses.field()
    said_fields: int
    offered: list[Any] | None
    train_on: str
    asks: bool
    allows_special: bool
    transcribers: list[Transcriber]  # for rows without tools, and with
    masker: Masker
    decode: Callable[[list[int]], str] = dataclasses.field()

    @property
    def _added(self) -> dict[str, Spec]:
        """In a row's order."""
        mask = {} if self.asks else {"loss_mask": Spec((None,), bool)}
        return mask | {"tokens": Spec((None,), np.int32)}

    def fields(self, schema: Schema) -> tuple[list[int], Schema]:
        names = self.reads_as_written
        read = [n for name in names for n in fields.under(schema, name, "chat")]
        if nested := [n for n in names if schema.structure.kind and n not in schema.structure.keys]:
            raise SpecError(f"chat reads only top-level fields. Move {nested[0]!r} there in a map.")
        paths = list(map(tree.subscript, names))
        irregular = [path + '["tool_calls"][' for path in paths[: self.said_fields]]
        irregular += [path + "[" for path in paths[self.said_fields :]]
        for path in (f.path for f in schema.fields if f.path.startswith(tuple(irregular))):
            raise SpecError(
                f"chat needs tools and their calls as they were written, but row{path} comes as a "
                "column, which gives every message the same keys. Put chat before any batched map, "
                "zip, cache or save."
            )
        return read, fields.replaced(schema, list(names), self._added, "chat")

    def compute(self, schema: Schema, read: Sequence[Column]) -> list[Column]:
        numbers, leaves, rows = self.fields(schema)[0], [None] * len(schema.fields), []
        for values in zip(*map(columns.leaves, read), strict=True):
            for number, value in zip(numbers, values, strict=True):
                leaves[number] = value
            rows.append(schema.structure.build(leaves))
        return self._columns(rows)

    def __call__(self, row: Any) -> dict[str, Any]:
        try:
            made = zip(self._added, self._columns([row]), strict=True)
        except RowError as wrapper:
            raise wrapper.error from None
        given = row.items() if isinstance(row, Mapping) else ()
        kept = {key: value for key, value in given if key not in self.reads_as_written}
        return fields.merged(kept, {name: each[0] for name, each in made}, "chat")

    def _columns(self, rows: list[Any]) -> list[Column]:
        transcripts, guarded = [], []
        for number, row in enumerate(rows):
            try:
                transcript, transcriber = self._transcript(row)
            except Error as error:
                raise RowError(number, error) from None
            transcripts.append(transcript)
            guarded.append(set() if self.allows_special else transcriber.guarded)
        tokens, masks = self.masker.tokens_and_masks(transcripts, guarded)
        offsets = ragged.offsets_of(list(map(len, tokens)))
        made = [tokens] if self.asks else [masks, tokens]
        return [ragged.unchecked(np.concatenate(each), offsets) for each in made]

    def _transcript(self, row: Any) -> tuple[Transcript, Transcriber]:
        values = (
            [row[name] for name in self.reads_as_written] if isinstance(row, Mapping) else [row]
        )
        is_pair = self.said_fields == 2
        messages = messages_of(values[0], "user" if is_pair or self.asks else None)
        context = len(messages) * is_pair
        messages += messages_of(values[1], "assistant", context) if is_pair else []
        tools = (tools_of(values[-1]) if len(values) > self.said_fields else None) or self.offered
        if self.asks and not messages:
            raise DataError(f"The conversation is empty. {CURE}")
        transcriber = self.transcribers[tools is not None]
        refuse_unread(messages, transcriber.source)
        learns = [] if self.asks else self._learns(messages, context)
        transcript = transcriber.transcript(messages, tools, learns)
        if not (self.asks or transcript.learned):
            raise DataError(
                f"The chat template marks nothing of this conversation to learn. {CURE}"
            )
        return transcript, transcriber

    def _learns(self, messages: list[Message], context: int) -> list[bool]:
        """Says of each message whether it is learned. The first `context` are not."""
        answers = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
        chosen = answers[-1:] if self.train_on == "last" else answers
        chosen = [n for n in chosen if n >= context and messages[n].get("weight", 1)]
        if not chosen:
            kind = (
                "assistant turn to learn from" if answers else "assistant turn, so nothing to learn"
            )
            raise DataError(
                f"The conversation has no {kind}. For prompts, pass generation_prompt=True. "
                f"Otherwise: {CURE}"
            )
        learns = [False] * len(messages)
        for number in chosen:
            learns[number] = True
        return learns
