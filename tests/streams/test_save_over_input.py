import pytest

import jaxfeed as jf
from tests.support import listed


def test_a_save_does_not_delete_the_rows_that_it_reads(tmp_path):
    jf.arange(5).save(tmp_path)
    with pytest.raises(jf.SpecError, match="loads its rows from"):
        jf.load(tmp_path).map(abs).save(tmp_path, overwrite=True)
    assert listed(jf.load(tmp_path)) == [0, 1, 2, 3, 4]
