"""A delayed retry keeps the order of its message group, and does not delay other groups."""

import pytest

from tests.support.session_client import SessionClient, browse_queue, get_body
from tests.support.simulator import Simulator
from zbroker.config.settings import DestinationPolicy, RedeliverySettings, Settings, UsageSettings

pytestmark = pytest.mark.parametrize("seed", range(6))
DELAY_MS = 2000
REDELIVERY = RedeliverySettings(maximum_redeliveries=2, initial_delay_ms=DELAY_MS, delay_ms=DELAY_MS)


def create_simulator(seed, redelivery=REDELIVERY):
    policies = (DestinationPolicy(redelivery=redelivery),)
    return Simulator(
        seed, Settings(data_directory="/data", usage=UsageSettings(disk_alarm_free_bytes=0), policies=policies)
    )


def reject_delivery(client, delivery, style):
    session = client.session
    if style == "reject":
        session.reject([delivery], "failed", None)
    elif style == "transaction":
        session.transactions.begin("t").add_rejection(delivery, "failed")
        client.simulator.run_for(20)
        session.transactions.commit("t", None)
    else:
        group_id = delivery.message.envelope.group_id

        def discard_revoked():
            client.inbox = [pending for pending in client.inbox if pending.message.envelope.group_id != group_id]

        session.retry(delivery, "failed", delivery.tag, discard_revoked)


def consume_messages(client, style, should_fail):
    """Return the acknowledged bodies, in order."""
    acknowledged = []
    while delivery := client.receive(11_000):
        if should_fail(delivery):
            reject_delivery(client, delivery, style)
        else:
            acknowledged.append(get_body(delivery))
            client.session.acknowledge(delivery, None)
    return acknowledged


@pytest.mark.parametrize("prefetch", [1, 3, 1000])
@pytest.mark.parametrize("style", ["reject", "transaction", "revoke"])
def test_groups_keep_their_order_through_random_retries(seed, style, prefetch):
    simulator = create_simulator(
        seed, RedeliverySettings(maximum_redeliveries=-1, initial_delay_ms=seed * 10, delay_ms=seed * 10)
    )
    client = SessionClient(simulator)
    for index in range(6):
        for group_id in "xyz":
            client.send("orders", f"{group_id}{index}", group_id=group_id)
    client.subscribe("orders", prefetch=prefetch, can_revoke=style == "revoke")

    acknowledged = consume_messages(client, style, lambda _: simulator.random.random() < 0.4)

    assert sorted(acknowledged, key=lambda body: body[0]) == [
        f"{group}{index}" for group in "xyz" for index in range(6)
    ]


@pytest.mark.parametrize("style", ["reject", "revoke"])
def test_group_continues_after_its_message_is_dead_lettered(seed, style):
    simulator = create_simulator(seed)
    client = SessionClient(simulator)
    client.send("orders", "poison", "second", group_id="g")
    client.send("orders", "other", group_id="h")
    client.subscribe("orders", can_revoke=style == "revoke")

    assert consume_messages(client, style, lambda delivery: get_body(delivery) == "poison") == ["other", "second"]
    assert browse_queue(simulator, "ActiveMQ.DLQ") == ["poison"]


@pytest.mark.parametrize("fault", ["consumer crash", "power loss"])
def test_group_keeps_its_order_through_a_fault_during_the_delay(seed, fault):
    simulator = create_simulator(seed)
    client = SessionClient(simulator)
    client.send("orders", "first", "second", group_id="g")
    reject_delivery(client.subscribe("orders"), client.receive(), "reject")
    simulator.run_for(seed * 3)
    (client if fault == "consumer crash" else simulator).crash()

    assert consume_messages(SessionClient(simulator).subscribe("orders"), "reject", lambda _: False) == [
        "first",
        "second",
    ]


def test_consumer_that_acknowledges_in_batches_receives_a_whole_group_after_the_timeout(seed, caplog):
    simulator = create_simulator(seed)
    client = SessionClient(simulator)
    client.send("orders", "first", "second", group_id="g")
    client.subscribe("orders")
    simulator.run_for(29_000)
    assert client.list_bodies() == ["first"]

    simulator.run_for(1000)
    assert client.list_bodies() == ["first", "second"]
    assert "settled no message for 30000 ms" in caplog.text


@pytest.mark.parametrize(("destination", "group_id"), [("orders", None), ("orders", "g"), ("topic://events", None)])
def test_retry_without_a_policy_backs_off_and_then_dead_letters(seed, destination, group_id):
    simulator = create_simulator(seed, None)
    client = SessionClient(simulator).subscribe(destination, can_revoke=True)
    client.send(destination, "poison", group_id=group_id)

    delays_s = []
    delivery = client.receive()
    while delivery is not None:
        client.session.retry(delivery, "failed", delivery.tag, None)
        start_ms = simulator.now_ms
        if delivery := client.receive(11_000):
            delays_s.append(round((simulator.now_ms - start_ms) / 1000))

    assert delays_s == [1, 2, 4, 8, 10, 10]
    assert browse_queue(simulator, "ActiveMQ.DLQ") == ["poison"]
