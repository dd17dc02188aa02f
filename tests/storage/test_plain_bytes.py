"""`PlainBuffer` against slices of the bytes that it unpacks."""

import array
import itertools
import weakref

from hypothesis import given
from hypothesis import strategies as st

from jaxfeed.storage.files import File
from jaxfeed.storage.plain_bytes import PlainBuffer

STEPS = st.lists(st.tuples(st.integers(1, 30), st.integers(0, 30), st.booleans()), max_size=12)


@given(st.lists(st.binary(min_size=1, max_size=20), min_size=1), STEPS)
def test_views_are_right_whatever_has_been_let_go(chunks, steps):
    whole, data, at = b"".join(chunks), PlainBuffer(File("unused", 0), chunks), 0
    for count, passed, shrinks in itertools.takewhile(lambda _: at < len(whole), steps):
        assert data.view(at, at + count).tobytes() == whole[at : at + count]
        (data.shrink if shrinks else data.release)(at := at + passed)


def test_shrinking_frees_a_chunk_that_is_mostly_used():
    chunks = [array.array("B", range(100))]
    is_alive, data = weakref.ref(chunks[0]), PlainBuffer(File("unused", 0), map(chunks.pop, [0]))
    data.read(0, 100)
    data.shrink(90)
    assert is_alive() is None and data.read(90, 100) == bytes(range(90, 100))
