"""`why` reports a message group that is suspended for a retry."""

import pytest

from tests.support.session_client import SessionClient
from tests.support.simulated_admin import get_diagnostics
from tests.support.simulator import Simulator
from zbroker.config.settings import DestinationPolicy, RedeliverySettings, Settings, UsageSettings

RETRY_DELAY_MS = 60_000


@pytest.mark.parametrize("seed", range(3))
def test_a_suspended_group_is_reported_until_its_retry_is_due(seed):
    policy = DestinationPolicy(redelivery=RedeliverySettings(initial_delay_ms=RETRY_DELAY_MS))
    settings = Settings(data_directory="/data", usage=UsageSettings(disk_alarm_free_bytes=0), policies=(policy,))
    simulator = Simulator(seed, settings)
    client = SessionClient(simulator)
    for body in ("first", "second"):
        client.send("orders", body, group_id="customer-7")
    client.subscribe("orders", prefetch=1)
    client.session.reject([client.receive(1000)], "failed", None)
    simulator.run_for(100)

    findings = get_diagnostics(simulator, "orders")
    assert '"customer-7" is suspended' in findings["group-retry"]
    assert "unexplained" not in findings

    simulator.run_for(RETRY_DELAY_MS)
    assert "group-retry" not in get_diagnostics(simulator, "orders")
