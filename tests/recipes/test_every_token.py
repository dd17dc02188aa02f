"""Random plans, stopped, restored and changed at random, against a count of their tokens."""

import collections
import itertools
import json
from typing import NamedTuple

import hypothesis
import numpy as np
from hypothesis import strategies as st

import jaxfeed as jf
from tests.streams import corpora
from tests.support import resumed

DOCUMENTS_APART = 1000  # the parts' ids


class Part(NamedTuple):
    kind: str
    sizes: list[int]
    seed: int | None
    keeps_odd: bool
    epochs: int


class Recipe(NamedTuple):
    weights: list[int]
    rows_in_lane: int
    steps: int


PARTS = st.builds(
    Part,
    st.sampled_from(["streamed", "indexed", "shards"]),
    st.lists(st.integers(0, 25), min_size=1, max_size=5).filter(lambda sizes: sum(sizes) > 1),
    st.none() | st.integers(0, 3),
    st.booleans(),
    st.integers(1, 3),
)
RECIPES = st.builds(
    Recipe,
    st.lists(st.integers(1, 4), min_size=3, max_size=3),
    st.integers(1, 3),
    st.integers(0, 6),
)


def documents(part, first, folder):
    if part.kind == "shards":
        edges = np.cumsum([first, *part.sizes]).tolist()
        rows = jf.from_shards(
            range(len(part.sizes)), lambda n: ({"id": i} for i in range(edges[n], edges[n + 1]))
        )
    else:
        rows = jf.read_jsonl(
            corpora.write(folder, part.sizes, first), stream=part.kind == "streamed"
        )
    if part.seed is not None:
        rows = rows.shuffle(part.seed, **({} if part.kind == "indexed" else {"window": 7}))
    rows = rows if part.keeps_odd else rows.filter(lambda row: row["id"] % 2 == 0)
    return rows.repeat(part.epochs).map(corpora.tokenise)


def expected(parts):
    counts = collections.Counter()
    for first, part in zip(itertools.count(0, DOCUMENTS_APART), parts):
        for document in range(first, first + sum(part.sizes), 1 if part.keeps_odd else 2):
            counts.update(corpora.tokens_of(document).tolist() * part.epochs)
    return counts


@hypothesis.given(
    st.lists(PARTS, min_size=1, max_size=3),
    st.sampled_from([None, 2, 3, 8]),
    st.sampled_from(["parts", "mix", "nothing"]),
    st.booleans(),
    st.lists(RECIPES, min_size=1, max_size=4),
)
def test_every_token_comes_as_often_as_the_plan_says(
    tmp_path_factory, parts, lanes, packs, splits, recipes
):
    folder = tmp_path_factory.mktemp("parts")
    sources = {
        str(n): documents(part, n * DOCUMENTS_APART, folder / str(n))
        for n, part in enumerate(parts)
    }

    def packed(rows, where):
        return rows.pack(24, splits, window=5) if packs == where else rows

    def plan(recipe):
        named = {name: packed(rows, "parts") for name, rows in sources.items()}
        mixed = jf.mix(named, dict(zip(named, recipe.weights)), on_exhausted="continue")
        size = recipe.rows_in_lane * (lanes or 2)
        return packed(mixed, "mix").padded_batch(size, 24, remainder="pad", lanes=lanes)

    found, state = collections.Counter(), iter(plan(recipes[0])).get_state()
    for number, recipe in enumerate(recipes, 1):
        with resumed(plan(recipe), state, allow={"weights", "batch_size"}) as batches:
            for batch in itertools.islice(batches, recipe.steps if number < len(recipes) else None):
                tokens = batch["tokens"][batch["valid"]]
                found.update(tokens[tokens > 0].tolist())
            state = json.loads(json.dumps(batches.get_state()))
    assert found == expected(parts)
