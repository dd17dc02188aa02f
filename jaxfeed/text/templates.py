"""A chat template with its variables. It tells the template's faults from a conversation's."""

import re
from collections.abc import Mapping
from typing import Any

from jaxfeed import extras
from jaxfeed.errors import DataError, SpecError, raise_if_out_of_memory
from jaxfeed.lazy import lazy

_STEPS = 1_000_000  # turns of loops and calls of macros, and 4 more for each pair of messages


class Template:
    """Renders conversations.

    Attributes:
        has_marks: Whether it marks what is to be learned, with `{% generation %}`.
        keywords: The texts that it looks for in messages, such as `</think>`.
        unset: The variables that it reads and has no value for.
    """

    def __init__(self, source: str, variables: Mapping[str, Any]) -> None:
        jinja2 = extras.load("jinja2", "text", "jf.text.chat")
        if tuple(map(int, re.findall(r"\d+", jinja2.__version__)[:3])) < (3, 1, 6):
            raise ImportError("The sandbox of Jinja before 3.1.6 has holes. Upgrade jinja2.")
        from jinja2 import meta, nodes

        from jaxfeed.text import sandbox

        self.source, self.variables = source, dict(variables)
        try:
            tree = sandbox.Sandbox().parse(source)
            _ = self._compiled
        except jinja2.TemplateSyntaxError as error:
            raise SpecError(f"Line {error.lineno} of the chat template: {error}") from None
        self.has_marks = any(name.name == sandbox.MARKS for name in tree.find_all(nodes.Name))
        self.keywords = sandbox.tested_texts(tree)
        self.unset = meta.find_undeclared_variables(tree) - self.variables.keys()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_compiled"}

    @lazy
    def _compiled(self) -> Any:
        from jaxfeed.text import sandbox

        return sandbox.Sandbox().metered(self.source)

    def render(
        self, messages: list[Any], tools: Any, asks: bool = False, marks: tuple[str, str] = ("", "")
    ) -> str:
        """Returns the text, with `marks` around each `{% generation %}` block.

        With `asks`, it ends with the prompt for the assistant's next turn.
        """
        from jaxfeed.text import sandbox

        given = {"messages": messages, "tools": tools, "add_generation_prompt": asks}
        given |= {sandbox.STEPS: [_STEPS + 4 * len(messages) ** 2], sandbox.MARKS: marks}
        try:
            return str(self._compiled.render({"documents": None} | self.variables | given))
        except Exception as error:
            raise_if_out_of_memory(error if isinstance(error, MemoryError) else "")
            raise self._blamed(error) from None

    def _blamed(self, error: Exception) -> Exception:
        from jinja2 import exceptions

        from jaxfeed.text import sandbox

        if isinstance(error, exceptions.SecurityError):
            return SpecError(
                f"The chat template is refused, since it reaches beyond its sandbox: {error} "
                "transformers refuses it too. Pass another template=."
            )
        if (name := re.fullmatch(r"'(\w+)' is undefined", str(error))) and name[1] in self.unset:
            return SpecError(
                f"The chat template needs {name[1]}, which has no value. Pass "
                f'variables={{"{name[1]}": value}}.'
            )
        if type(error) is exceptions.TemplateRuntimeError or isinstance(
            error, sandbox.LimitError | RecursionError
        ):
            return SpecError(f"The chat template is faulty: {error}. Pass another template=.")
        return DataError(
            f"The chat template does not take this conversation ({error}). Mend the "
            'conversation, or pass on_error="skip".'
        )
