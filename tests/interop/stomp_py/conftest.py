from tests.support.fixtures.python_client import server  # noqa: F401
