"""Runs a chat template in Jinja's sandbox, with the settings that `transformers` gives it."""

import json
import re
from collections.abc import Mapping
from typing import Any, NoReturn

from jaxfeed import extras
from jaxfeed.errors import DataError, SpecError
from jaxfeed.lazy import lazy


class Template:
    """A template comes from the network with its model, so it may reach only its own data."""

    def __init__(self, source: str, variables: Mapping[str, Any]) -> None:
        self.source, self._variables = source, dict(variables)
        _ = self._compiled

    def __getstate__(self) -> dict[str, Any]:
        return {"source": self.source, "_variables": self._variables}

    @lazy
    def _compiled(self) -> Any:
        jinja2 = extras.load("jinja2", "text", "jf.text.chat")
        if tuple(map(int, re.findall(r"\d+", jinja2.__version__)[:3])) < (3, 1, 6):
            raise ImportError("The sandbox of Jinja before 3.1.6 has holes. Upgrade jinja2.")
        try:
            return _environment().from_string(self.source)
        except jinja2.TemplateSyntaxError as error:
            raise SpecError(f"Line {error.lineno} of the chat template: {error}.") from None

    def lacks(self, name: str) -> bool:
        """Whether the template reads a variable that has no value."""
        from jinja2 import meta

        used = meta.find_undeclared_variables(_environment().parse(self.source))
        return name in used and name not in self._variables

    def render(self, messages: list[Any], tools: Any, asks: bool = False) -> str:
        """With `asks`, the text ends with the prompt for the assistant's next turn."""
        from jinja2.exceptions import SecurityError

        given = {"messages": messages, "tools": tools, "documents": None}
        try:
            return str(self._compiled.render(self._variables | given, add_generation_prompt=asks))
        except SecurityError as error:
            raise SpecError(
                f"The chat template is refused, since it reaches beyond its sandbox: {error}"
            ) from None
        except Exception as error:
            raise DataError(
                f"The chat template does not take this conversation ({error}). Mend the "
                'conversation, or pass on_error="skip".'
            ) from None


def _environment() -> Any:
    from jinja2 import ext, sandbox

    class Generation(ext.Extension):
        """Lets a template mark the assistant's words. They are found without the marks."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    return environment


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts the keys."""
    known = {name: options[name] for name in ("separators", "sort_keys") if name in options}
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **known)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
