import pytest

import jaxfeed as jf
from tests.support import listed


def test_a_save_does_not_delete_the_rows_that_it_reads(tmp_path):
    jf.arange(5).save(tmp_path)
    with pytest.raises(jf.SpecError, match="loads its rows from"):
        jf.load(tmp_path).map(abs).save(tmp_path, overwrite=True)
    assert listed(jf.load(tmp_path)) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_file_is_refused_as_the_folder_and_left_whole(tmp_path, overwrite):
    (file := tmp_path / "rows.txt").write_text("mine")
    with pytest.raises(NotADirectoryError, match=r"rows\.txt' is a file.*path of a folder"):
        jf.arange(5).save(file, overwrite=overwrite)
    with pytest.raises(NotADirectoryError, match="is a file"):
        jf.load(file)
    assert file.read_text() == "mine"
