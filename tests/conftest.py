import gc
import os
import tempfile
import threading

import hypothesis
import ml_dtypes  # noqa: F401  (teaches NumPy "bfloat16")
import pytest

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "8"

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=60,
    database=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def own_index_cache(tmp_path_factory):
    os.environ["JAXFEED_CACHE"] = str(tmp_path_factory.mktemp("indexes"))
    os.environ["XDG_CONFIG_HOME"] = str(tmp_path_factory.mktemp("config"))


@pytest.fixture(autouse=True, scope="session")
def own_temporary_folder():
    """Holds what killed processes leave. Pytest's own paths are too long for Ray's sockets."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as os.environ["TMPDIR"]:
        yield


@pytest.fixture(autouse=True)
def nothing_left_running():
    yield
    if left := [t for t in threading.enumerate() if t.name.startswith("jaxfeed")]:
        gc.collect()
        for thread in left:
            thread.join(10)
        assert not [thread.name for thread in left if thread.is_alive()]


def pytest_collection_modifyitems(items):
    """Slow tests start many processes, which takes several times as long on a busy machine."""
    for item in items:
        if item.get_closest_marker("slow") and not item.get_closest_marker("timeout"):
            item.add_marker(pytest.mark.timeout(450))


def pytest_make_parametrize_id(val, argname):
    """Keeps files' bytes out of ids: gzip's hold the time, and all workers must find equal ids."""
    return argname if isinstance(val, bytes) else None
