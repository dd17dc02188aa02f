"""Jinja's sandbox, with the settings that `transformers` gives it and limits on time and size.

A template comes from the network with its model, so it may reach only its own data. This module
imports Jinja, which is an extra, so import it at first use.
"""

import json
from collections.abc import Iterable, Sized
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, nodes, sandbox, visitor
from jinja2.runtime import Context, LoopContext

from jaxfeed.text.documents import MOST_CHARACTERS

STEPS, MARKS = "jaxfeed_steps", "jaxfeed_marks"  # variables that every rendering must be given
_DICT_MEMBERS = frozenset(dir(dict))


class LimitError(Exception):
    """The template takes too many steps, or writes too much."""


class RefusalError(Exception):
    """The template has called `raise_exception`."""


class _Namespace(jinja2.utils.Namespace):
    """Refuses names such as `__class__`, with which it could pose as another object."""

    def __init__(self, /, *pairs: Any, **values: Any) -> None:
        super().__init__()
        for name, value in dict(*pairs, **values).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise jinja2.exceptions.SecurityError(f"a namespace cannot hold {name!r}")
        super().__setitem__(name, value)


class _Generation(ext.Extension):
    """Writes the two entries of `MARKS` around a `{% generation %}` block."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> nodes.Node:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        start, stop = (
            nodes.Output([nodes.Getitem(nodes.Name(MARKS, "load"), nodes.Const(n), "load")])
            for n in (0, 1)
        )
        return nodes.Scope([start, *body, stop])


class _Metered(visitor.NodeTransformer):
    """Makes every loop and macro count its steps, and checks the size of what is assigned."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _filtered(node.iter, "jaxfeed_counted")
        elif isinstance(node, nodes.Macro):
            node.body.insert(0, nodes.ExprStmt(_filtered(nodes.Const("."), "jaxfeed_counted")))
        elif isinstance(node, nodes.Assign) and isinstance(node.node, nodes.Add | nodes.Concat):
            node.node = _filtered(node.node, "jaxfeed_bounded")
        return node


def _filtered(value: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(value, name, [], [], None, None, lineno=value.lineno)


@jinja2.pass_context
def _counted(context: Context, entries: Any) -> Any:
    entries = entries if isinstance(entries, Sized) else list(entries)
    left = context.parent[STEPS]
    left[0] -= len(entries)
    if left[0] < 0:
        raise LimitError("it takes too many steps")
    return entries


def _check_size(size: int) -> None:
    if size > MOST_CHARACTERS:
        raise LimitError(f"it writes over the limit of {MOST_CHARACTERS:,} characters")


def _bounded(value: Any) -> Any:
    if isinstance(value, Sized):
        _check_size(len(value))
    return value


def _joined(pieces: Iterable[str]) -> str:
    kept, size = [], 0
    for piece in pieces:
        kept.append(piece)
        if (size := size + len(piece)) > MOST_CHARACTERS:
            _check_size(size)
    return "".join(kept)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and sorts the keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(message: str) -> NoReturn:
    raise RefusalError(message)


class Sandbox(sandbox.ImmutableSandboxedEnvironment):
    """Compiles one template."""

    intercepted_binops = frozenset({"*", "**"})
    concat = staticmethod(_joined)

    def __init__(self) -> None:
        extensions = [_Generation, ext.loopcontrols]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        self.filters.update(tojson=_to_json, jaxfeed_counted=_counted, jaxfeed_bounded=_bounded)
        self.globals.update(raise_exception=_refuse, namespace=_Namespace)

    def metered(self, source: str) -> jinja2.Template:
        tree = _Metered().visit(self.parse(source))
        return self.from_string(tree.set_environment(self))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        for one, times in ((left, right), (right, left))[: 1 + (operator == "*")]:
            if isinstance(times, int) and isinstance(one, Sized):
                _check_size(len(one) * times)
            elif isinstance(times, int) and isinstance(one, int):
                _check_size(one.bit_length() * (times if operator == "**" else 1))
        return super().call_binop(context, operator, left, right)

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Skips the checks that would take most of a rendering's time, where none could fail."""
        if (kind := type(obj)) is dict and attribute not in _DICT_MEMBERS:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if kind in (_Namespace, LoopContext) and attribute[0] != "_" and hasattr(obj, attribute):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)


def tested_texts(tree: nodes.Template) -> set[str]:
    """Returns the constants that a template compares its data with, or looks for in it."""
    operands: list[nodes.Node] = []
    for compare in tree.find_all(nodes.Compare):
        operands += [compare.expr, *(operand.expr for operand in compare.ops)]
    for call in tree.find_all(nodes.Call):
        operands += call.args[:1] if isinstance(call.node, nodes.Getattr) else []
    for each in tree.find_all(nodes.Filter):
        operands += each.args[:1] if each.name == "replace" else []
    names = {each.name for each in operands if isinstance(each, nodes.Name)}
    for assign in tree.find_all(nodes.Assign):
        operands += [assign.node] if getattr(assign.target, "name", None) in names else []
    values = (each.value for each in operands if isinstance(each, nodes.Const))
    return {value for value in values if isinstance(value, str) and value.strip()}
