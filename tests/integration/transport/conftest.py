from tests.support.fixtures.hosts import lan, local_host  # noqa: F401
