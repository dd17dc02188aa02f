"""Answers a request whose rows, or whose fields, come from several places."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from jaxfeed.plan.request import Request
from jaxfeed.rows import columns
from jaxfeed.rows.columns import Column
from jaxfeed.rows.spec import Array

Read: TypeAlias = Callable[[Request], list[Column]]


def read_rows(
    routes: Sequence[tuple[Read, Request, Array | None]], request: Request
) -> list[Column]:
    """Each route is a function, what to request of it, and which of `request`'s rows it answers."""
    if len(routes) == 1:
        read, part, _ = routes[0]
        return read(part)
    scratch = request.context.scratch
    answers = [read(part.replace(allocate=scratch)) for read, part, _ in routes]
    places = [rows for _, _, rows in routes if rows is not None]
    return [columns.scatter(c, places, request.allocate) for c in zip(*answers, strict=True)]


def read_fields(
    owners: Sequence[tuple[int, int]],
    reads: Sequence[Read],
    request: Request,
) -> list[Column]:
    """For each field, `owners` says which function reads it, and what its number is there."""
    wanted = [owners[column] for column in request.wanted(len(owners))]
    by_owner: dict[tuple[int, int], Column] = {}
    for number, read in enumerate(reads):
        if its_columns := tuple(column for part, column in wanted if part == number):
            answer = read(request.replace(columns=its_columns))
            by_owner.update(zip([(number, column) for column in its_columns], answer, strict=True))
    return [by_owner[owner] for owner in wanted]
