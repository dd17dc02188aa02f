"""A function gets what the code before it gave, and cannot mistake an array for a list."""
# ruff: noqa: RUF005

import dataclasses

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

import jaxfeed as jf
from tests.formats.writing import saved
from tests.support import listed

RED = Image.new("RGB", (2, 2), (200, 30, 60))


@dataclasses.dataclass(frozen=True)
class Box:
    corner: list
    area: float


def row(n):
    mode = ["P", "CMYK", "RGB"][n % 3]
    image = RED.quantize() if mode == "P" else RED.convert(mode)
    return {"ids": [1] * n, "n": n, "image": image, "box": Box([n, 2], 0.5), "xs": [np.ones(2)]}


def is_as_given(found):
    given = row(found["n"])
    return (
        all(type(found[key]) is type(given[key]) for key in given)
        and all(found[key] == given[key] for key in ("ids", "box", "image"))
        and type(found["xs"][0]) is np.ndarray
    )


SOURCES = {
    "source": lambda: jf.from_source(list(map(row, range(12)))),
    "map": lambda: jf.arange(12).map(lambda n: row(int(n))),
    "shards": lambda: jf.from_shards([0, 6], lambda start: map(row, range(start, start + 6))),
    "generator": lambda: jf.from_generator(lambda: map(row, range(12))),
    "flat_map": lambda: jf.arange(12).flat_map(lambda n: [row(int(n))]),
}
BETWEEN = {
    "nothing": lambda rows: rows,
    "filter": lambda rows: rows.filter(is_as_given),
    "shuffle": lambda rows: rows.shuffle(3),
    "concatenate": lambda rows: jf.concatenate([rows.take(5), rows.take(7)]),
    "mix": lambda rows: jf.mix([rows.take(5), rows.take(7)], [1, 1], on_exhausted="continue"),
    "zip": lambda rows: jf.zip((rows, jf.arange(12))).map(lambda pair: pair[0]),
    "skip": lambda rows: rows.map(dict, on_error="skip"),
}


@pytest.mark.parametrize("between", BETWEEN)
@pytest.mark.parametrize("source", SOURCES)
def test_a_function_gets_what_was_given(source, between):
    assert listed(BETWEEN[between](SOURCES[source]()).map(is_as_given)) == [True] * 12


@pytest.mark.parametrize("executor", [jf.Threads(2), jf.Processes(1)])
def test_so_it_does_in_lanes(executor):
    rows = SOURCES["shards"]().shuffle(0).repeat().filter(is_as_given).map(is_as_given)
    assert listed(rows.batch(6, lanes=3).take(5).iterate(executor)) == [[True] * 6] * 5


def test_each_part_of_a_join_gives_its_own_kind():
    rows = jf.concatenate([jf.from_source([[1]]), jf.from_arrays([[2, 3]])])
    assert listed(rows.map(lambda ids: isinstance(ids, list))) == [True, False]


def test_a_function_cannot_change_the_image_of_the_next():
    rows = jf.from_source([RED]).filter(lambda image: image.thumbnail((1, 1)) is None)
    assert listed(rows.map(lambda image: image.size)) == [(2, 2)]


def test_images_of_other_colours_become_rgb_and_a_palette_must_be_resolved():
    assert jf.from_source([RED.convert("CMYK")]).batch(1)[0][0, 0, 0].tolist() == [200, 30, 60]
    masks = [RED.quantize()]
    for build in (jf.from_source, jf.from_arrays):
        with pytest.raises(jf.SpecError, match="palette.*convert.*np.asarray"):
            build(masks).batch(1)[0]
    for rows in (
        jf.from_source(masks).map(np.asarray),
        jf.from_source(masks, jf.Spec((2, 2), "u1")),
    ):
        assert rows.batch(1)[0].tolist() == [[[0, 0], [0, 0]]]


ARRAYS = {
    "json": lambda path: jf.read_jsonl(saved(path, '{"x": [5, 6]}')),
    "stream": lambda path: jf.read_jsonl(saved(path, '{"x": [5, 6]}'), stream=True),
    "lists": lambda path: jf.from_arrays({"x": [[5, 6]]}),
    "fixed list": lambda path: jf.from_table(
        pa.table({"x": pa.array([[5, 6]], pa.list_(pa.int32(), 2))})
    ),
    "map": lambda path: jf.arange(1).map(lambda n: {"x": np.array([5, 6])}),
    "cache": lambda path: jf.from_source([{"x": [5, 6]}, {"x": [1]}]).cache(path).take(1),
}


@pytest.mark.parametrize("name", ARRAYS)
def test_adding_a_list_to_ids_is_refused(name, tmp_path):
    rows = ARRAYS[name](tmp_path / "a")
    for join in (
        lambda x: x + [2],
        lambda x: [2] + x,
        lambda x: (x - 1)[:2] + [2],
        lambda x: x + x[:1],
    ):
        with pytest.raises(TypeError, match=r"np\.concatenate.*list\(x\)"):
            list(rows.map(lambda row, join=join: join(row["x"])))
    cures = rows.map(lambda row: ([*row["x"], 2], np.add(row["x"], [2]), (row["x"] + 1).sum()))
    assert listed(cures) == [([5, 6, 2], [7, 8], 13)]


def test_so_it_is_in_nested_lists_and_in_a_batched_function(tmp_path):
    rows = jf.read_jsonl(saved(tmp_path / "a", '{"x": [5, 6], "nested": [[1, 2]]}'))
    with pytest.raises(TypeError, match="np.concatenate"):
        rows.map(lambda row: row["nested"][0] + [2])[0]
    with pytest.raises(TypeError, match="np.concatenate"):
        rows.map(lambda columns: [x + [2] for x in columns["x"]], batched=True)[0]


@pytest.mark.parametrize("modes", [("RGB", "L"), ("L", "RGB")])
def test_images_of_other_modes_reach_a_function_but_no_batch(modes, tmp_path):
    rows = jf.from_shards([0], lambda _: [RED.convert(mode) for mode in modes])
    assert [b.shape for b in rows.map(lambda image: image.convert("RGB")).batch(2)] == [
        (2, 2, 2, 3)
    ]
    for use in (rows.batch, rows.padded_batch, lambda _: rows.cache(tmp_path)):
        with pytest.raises(jf.SpecError, match="shape"):
            list(use(2))


def test_fixed_arrays_and_floats_still_add():
    assert jf.from_arrays(np.ones((1, 2), int)).map(lambda x: np.sum(x + [1]))[0] == 4
    assert jf.from_arrays([[0.5], [1, 2]]).map(lambda x: np.sum(x + [1]))[0] == 1.5
