"""These tests stop or crash their broker, so each starts its own."""

from contextlib import closing

import pytest

from tests.support.broker import RunningBroker
from tests.support.stomp_socket_client import StompConnectionFactory


@pytest.fixture
def running_broker(tmp_path, request):
    """Configured by the CONFIG of the test's module, if it has one."""
    with RunningBroker(tmp_path, config=getattr(request.module, "CONFIG", "")) as running_broker:
        yield running_broker


@pytest.fixture
def broker(running_broker):
    with closing(StompConnectionFactory(running_broker.stomp_port)) as connection_factory:
        yield connection_factory
