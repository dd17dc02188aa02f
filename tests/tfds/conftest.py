from tests.storage.conftest import local, s3, store  # noqa: F401
