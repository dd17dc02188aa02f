import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT

# Fills a small disk to every level in turn, so that each write gets to be the one that fails.
FILLING = """
import errno, gzip, logging, os, pathlib, shutil, sys
import jaxfeed as jf
from tests.support import listed

logging.disable()
disk, data = map(pathlib.Path, sys.argv[1:])
os.environ["JAXFEED_CACHE"] = str(disk / "store")
lines = [b'{"x": [%d]}' % n if n % 5 else b"bad" for n in range(700)]
(data / "a.jsonl.gz").write_bytes(gzip.compress(b"\\n".join(lines)))
rows = jf.arange(700).map(lambda n: {"x": [n] * (n % 3 + 1), "s": str(n)})
for build, expected in [
    (lambda: rows.cache(disk / "store"), listed(rows)),
    (
        lambda: jf.read_jsonl(data / "a.jsonl.gz", on_error="skip"),
        [{"x": [n]} for n in range(700) if n % 5],
    ),
]:
    failures = 0
    for free in range(0, 20 * 4096, 4096):
        (disk / "ballast").write_bytes(bytes(shutil.disk_usage(disk).free - free))
        try:
            assert listed(build()) == expected
        except OSError as error:
            failures += 1
            assert error.errno == errno.ENOSPC, error
            assert "The disk is full" in error.__notes__[-1] and str(disk) in error.__notes__[-1]
            assert not list(disk.rglob("*partial*"))
        (disk / "ballast").unlink()
        assert listed(build()) == expected
        shutil.rmtree(disk / "store")
    print(failures)
"""


@pytest.mark.slow
def test_a_full_disk_is_named_and_leaves_nothing_to_trust(tmp_path):
    alone = ["unshare", "--map-root-user", "--mount"]
    (disk := tmp_path / "disk").mkdir()
    mount = 'mount -t tmpfs -o size=256k none "$0"'
    if not shutil.which("unshare") or subprocess.run([*alone, "sh", "-c", mount, disk]).returncode:
        pytest.skip("no mount namespaces here")
    python = [sys.executable, "-c", FILLING, disk, tmp_path]
    command = [*alone, "sh", "-c", f'{mount} && exec "$@"', disk, *python]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=100)
    assert done.returncode == 0, done.stderr
    assert [5 < int(failures) < 20 for failures in done.stdout.split()] == [True, True]
