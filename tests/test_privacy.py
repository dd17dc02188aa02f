"""What jaxfeed stores or serves by default is for its own user alone."""

import gzip

import pytest

import jaxfeed as jf
from jaxfeed.remote import service
from tests.formats.writing import saved


@pytest.mark.parametrize("exists", [False, True])
def test_the_index_cache_is_closed_to_others(tmp_path, monkeypatch, exists):
    monkeypatch.setenv("JAXFEED_CACHE", str(root := tmp_path / "cache"))
    if exists:
        (root / "v1").mkdir(0o755, parents=True)
    assert len(jf.read_text(saved(tmp_path / "a.txt.gz", gzip.compress(b"private")))) == 1
    assert [path.stat().st_mode & 0o777 for path in (root, root / "v1")] == [0o700] * 2


def test_a_folder_that_holds_other_things_too_keeps_its_mode(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXFEED_CACHE", str(tmp_path))
    tmp_path.chmod(0o755)
    jf.read_text(saved(tmp_path / "a.txt", "private"))
    assert [path.stat().st_mode & 0o777 for path in (tmp_path, tmp_path / "v1")] == [0o755, 0o700]


@pytest.mark.parametrize("insecure", [False, True])
def test_a_worker_admits_only_its_own_user_unless_it_is_insecure(tmp_path, monkeypatch, insecure):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "owner"))
    with jf.Worker(jf.arange(3), insecure=insecure) as worker:
        monkeypatch.setattr(service, "BY_ADDRESS", {})  # so that the calls go through gRPC
        assert jf.connect(worker.address)[2] == 2
        monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "other"))
        if insecure:
            assert jf.connect(worker.address)[2] == 2
        else:
            assert (tmp_path / "owner/jaxfeed/worker-token").stat().st_mode & 0o777 == 0o600
            with pytest.raises(jf.WorkerError, match="only its own user"):
                jf.connect(worker.address, timeout=2)
        monkeypatch.undo()


@pytest.mark.parametrize(
    "use",
    [
        lambda url: jf.load([url]),
        jf.load,
        jf.read_text,
        jf.connect,
        jf.arange(1).cache,
        lambda url: (
            jf.from_shards([url], lambda shard: [1 / 0], jf.Spec((), "i8")).batch(1).take(1)
        ),
    ],
)
def test_no_error_quotes_a_password(use):
    with pytest.raises((jf.Error, TypeError, ZeroDivisionError)) as caught:
        list(use("memory://ann:hunter2@bucket/absent"))
    assert "hunter2" not in repr([caught.value, getattr(caught.value, "__notes__", ())])
