from tests.storage.conftest import store  # noqa: F401
