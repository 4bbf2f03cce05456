from tests.support.fixtures.hosts import lan, local_host, start_broker  # noqa: F401
from tests.support.fixtures.python_client import proxy, server, thread_pool  # noqa: F401
