from tests.support.fixtures.hosts import lan, local_host, start_broker  # noqa: F401
