"""Rows as people write them: lists, dataclasses, `None`, images and conversations."""

import dataclasses
import io

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from PIL import Image

import jaxfeed as jf
from tests.support import listed, plain

ODD = 2**53 + 1
CHATS = [{"id": n, "turns": [{"role": "user", "text": str(n)}] * (n + 1)} for n in range(4)]
BLUE = Image.new("RGB", (2, 2), (10, 20, 250))


@dataclasses.dataclass
class Pair:
    x: np.ndarray
    label: int

    def total(self):
        return self.x.sum() + self.label


def test_lists_dataclasses_and_none_as_rows():
    assert plain(jf.from_source([[np.ones(2), "a"]] * 2).batch(2)[0]) == ([[1, 1]] * 2, ["a"] * 2)
    pairs = jf.from_source([Pair(np.ones(2), n) for n in range(8)])
    assert listed(pairs.shuffle(0).map(Pair.total)) == [
        n + 2 for n in listed(jf.arange(8).shuffle(0))
    ]
    with jf.Infeed(pairs.map(lambda pair: {"pair": pair, "mask": None}).batch(8)) as feed:
        batch = next(feed)
    assert batch["mask"] is None and batch["pair"].label.tolist() == list(range(8))


@pytest.mark.parametrize("start", [jf.from_source, lambda rows: jf.from_generator(lambda: rows)])
@pytest.mark.parametrize("executor", [jf.Threads(0), jf.Processes(1)])
def test_a_list_of_dicts_reaches_a_function_and_the_source_is_not_changed(start, executor):
    def last(row):
        return row["turns"].pop()["text"]

    chats = start(CHATS).filter(lambda row: len(row["turns"]) > 1)
    assert listed(chats.map(last).batch(3).iterate(executor)) == [["1", "2", "3"]]
    assert [len(chat["turns"]) for chat in CHATS] == [1, 2, 3, 4]


def test_it_cannot_be_batched_stored_or_sent(tmp_path):
    chats = jf.from_source(CHATS)
    for use in (lambda: chats.batch(2)[0], lambda: chats.cache(tmp_path), lambda: jf.Worker(chats)):
        with pytest.raises(jf.SpecError, match=r'row\["turns"\] holds dict'):
            use()


def test_a_row_that_does_not_fit_reaches_the_next_function():
    rows = jf.from_source([{"x": 1}, {"x": None}, {}, {"x": 4}]).repeat(2)
    assert listed(rows.map(lambda row: row.get("x") or 0)) == [1, 0, 0, 4] * 2


def test_hugging_face_conversations():
    import datasets

    chats = jf.from_source(datasets.Dataset.from_list(CHATS))
    assert listed(chats.map(lambda row: row["turns"][-1]["text"])) == ["0", "1", "2", "3"]
    seen = []
    assert len(list(chats.filter(lambda row: not seen.append(row)))) == 4 and seen == CHATS


def test_pillow_images_of_any_mode_are_decoded_to_rgb():
    images = [
        BLUE,
        BLUE.quantize(),
        BLUE.convert("CMYK"),
        BLUE.convert("RGBA"),
        Image.new("L", (2, 2), 7),
    ]
    rows = jf.from_source([{"image": image} for image in images])
    batch = jf.concatenate([rows, rows]).map(jf.image.decode).batch(5)[1]
    assert batch["image"][:, 0, 0].tolist() == [[10, 20, 250]] * 4 + [[7, 7, 7]]
    assert plain(jf.from_source([BLUE]).map(lambda image: image.getpixel((0, 0)))[0]) == (
        10,
        20,
        250,
    )


@pytest.mark.parametrize("dtype", ["i4", "f4"])
def test_pixels_of_unknown_range_are_refused(dtype):
    Image.fromarray(np.ones((2, 2), dtype)).save(file := io.BytesIO(), "TIFF")
    with pytest.raises(jf.DataError, match="32-bit or float"):
        jf.image.decode(file.getvalue())
    with pytest.raises(TypeError, match="one image at a time"):
        jf.image.decode(np.array([file.getvalue()], object))


@pytest.mark.parametrize(
    "column",
    [
        pd.Series([ODD, None], dtype="Int64"),
        pd.DataFrame({"a": [ODD], "b": [0.5]}),
        pa.array([ODD, None]),
        pa.table({"a": [ODD], "b": [0.5]}),
        [ODD, 0.5],
        [[ODD], [0.5]],
        np.ma.masked_less([1, -1], 0),
        [np.ma.masked_less([1, -1], 0)],
    ],
)
def test_a_value_that_would_change_is_refused(column):
    with pytest.raises(jf.DataError, match="rounded|exactly|mask"):
        jf.from_arrays(column)


def test_the_same_columns_pass_where_nothing_changes():
    assert listed(jf.from_arrays(pd.DataFrame({"a": [1], "b": [1e20]}))) == [[1, 1e20]]
    assert listed(jf.from_arrays(np.ma.masked_less([1, 2], 0))) == [1, 2]
    with pytest.raises(jf.DataError, match="exactly"):
        listed(jf.from_source([0.5, ODD]))


def test_no_order_comes_from_a_set():
    assert listed(jf.arange(1).flat_map(lambda _: set("jaxfeed"))) == sorted(set("jaxfeed"))
    with pytest.raises(TypeError, match="no fixed order"):
        jf.concatenate({jf.arange(1), jf.arange(2)})
    with pytest.raises(TypeError, match="no fixed order"):
        jf.mix([jf.arange(1)] * 2, {0.3, 0.7})
