"""Under a redelivery policy, a group's next message waits until the previous acknowledgement is committed."""

import pytest

from tests.support.session_client import SessionClient, get_body
from tests.support.simulator import Simulator
from zbroker.config.settings import DestinationPolicy, RedeliverySettings, Settings, UsageSettings

pytestmark = pytest.mark.parametrize("seed", range(3))


def acknowledge_first_in_transaction(seed):
    policies = (DestinationPolicy(redelivery=RedeliverySettings(initial_delay_ms=200)),)
    client = SessionClient(Simulator(seed, Settings(usage=UsageSettings(disk_alarm_free_bytes=0), policies=policies)))
    client.send("orders", "created", "paid", group_id="order-7")
    delivery = client.subscribe("orders").receive()
    client.session.acknowledge(delivery, client.session.transactions.begin("t"))
    assert client.receive() is None
    return client, delivery


def test_commit_releases_the_next_message(seed):
    client, _ = acknowledge_first_in_transaction(seed)
    client.session.transactions.commit("t", None)
    assert get_body(client.receive()) == "paid"


def test_rejection_after_a_rollback_keeps_the_order(seed):
    client, delivery = acknowledge_first_in_transaction(seed)
    client.session.transactions.roll_back("t", None)
    client.session.reject([delivery], "failed", None)
    assert get_body(client.receive(1000)) == "created"
    assert client.receive() is None
