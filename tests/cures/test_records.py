"""Megatron-LM datasets, tars, ArrayRecord files and CSV lines that are refused."""

import tarfile

import pytest

import jaxfeed as jf
from tests.cures.following import follow, refused
from tests.cures.test_readers import tokens
from tests.formats.writing import array_record, saved, tar
from tests.sources.test_token_files import write_megatron
from tests.support import listed

SEQUENCES = [[1, 2], [3], [4, 5, 6]]
ROWS, PAIRS = [{"tokens": each} for each in SEQUENCES], [[1, 2], [3, 4], [5, 6]]


@pytest.fixture
def prefix(tmp_path):
    return write_megatron(tmp_path / "a", SEQUENCES)


def test_a_megatron_index_is_kept_from_read_tokens(prefix):
    follow("Pass only the .bin files", tokens, f"{prefix}.*", f"{prefix}*.bin", PAIRS)
    follow("or use read_megatron", lambda read: read(f"{prefix}*"), tokens, jf.read_megatron, ROWS)


def test_tokens_beside_another_kind_of_index_are_read_raw(prefix):
    saved(prefix.with_suffix(".idx"), b"TNTIDX\0\0" + bytes(40))
    words = "For raw tokens, use read_tokens"
    follow(words, lambda read: read(f"{prefix}.bin"), jf.read_megatron, tokens, PAIRS)


@pytest.mark.parametrize(
    ("words", "suffix", "spoil"),
    [
        ("Copy it again", ".idx", lambda data: data[:-9]),
        ("Copy or make them again", ".bin", lambda data: data[:-2]),
        ("Copy or make them again", ".idx", lambda data: data[:34] + b"\1" + data[35:]),
    ],
)
def test_a_megatron_file_is_copied_again(prefix, words, suffix, spoil):
    sound = (path := prefix.with_suffix(suffix)).read_bytes()
    saved(path, spoil(sound))
    refused(words, lambda: jf.read_megatron(prefix))
    saved(path, sound)
    assert listed(jf.read_megatron(prefix)) == ROWS


@pytest.mark.parametrize("stream", [False, True])
def test_an_array_record_file_is_copied_again(tmp_path, stream):
    def read(data):
        return jf.read_array_record(saved(tmp_path / "a", data), stream=stream)

    sound = array_record(tmp_path / "sound", [b"a", b"b"]).read_bytes()
    follow("Write or copy it again", read, sound[:999], sound, [b"a", b"b"])


@pytest.mark.parametrize("stream", [False, True])
def test_a_tar_is_made_without_holes(tmp_path, stream):
    def read(data):
        return jf.read_webdataset(saved(tmp_path / "a.tar", data), ["x"], stream=stream)

    info = tarfile.TarInfo("a.x")
    info.size, info.pax_headers = 1, {"GNU.sparse.map": "0,1", "GNU.sparse.size": "3"}
    sparse = info.tobuf() + b"x" + bytes(511 + 1024)
    follow("without --sparse", read, sparse, tar([("a.x", b"x\0\0")]), [{"x": b"x\0\0"}])


def test_a_tar_is_made_with_the_targets_of_its_links(tmp_path):
    def read(dereference):
        with tarfile.open(tmp_path / "a.tar", "w", dereference=dereference) as archive:
            archive.add(link, link.name)
        return jf.read_webdataset(tmp_path / "a.tar", ["x"])

    (link := tmp_path / "a.x").symlink_to(saved(tmp_path / "target", "x"))
    follow("Make the tar with -h", read, False, True, [{"x": b"x"}])


@pytest.mark.parametrize(
    ("words", "line", "mended", "cell"),
    [
        ("quote any that holds the separator", "x,y,z", 'x,"y,z"', "y,z"),
        ("Give each column a cell", "x", "x,y", "y"),
    ],
)
def test_a_csv_line_gets_a_cell_for_each_column(tmp_path, words, line, mended, cell):
    def read(line):
        return jf.read_csv(saved(tmp_path / "a.csv", f"a,b\nv,w\nv,w\n{line}\n"))

    follow(words, read, line, mended, [{"a": "v", "b": "w"}] * 2 + [{"a": "x", "b": cell}])
