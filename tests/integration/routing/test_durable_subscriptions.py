"""Durable subscriptions with selectors, wildcards and each STOMP version."""

import pytest

from tests.support.stomp_socket_client import PERSISTENT

DURABLE = {"activemq.subscriptionName": "audit"}


@pytest.fixture
def open_subscription(broker, name):
    def open_subscription(topic, headers=None, *, ack=None, version="1.2"):
        subscriber = broker.connect({"client-id": name}, version=version)
        subscriber.subscribe(topic, DURABLE | (headers or {}), ack=ack)
        return subscriber

    return open_subscription


@pytest.mark.parametrize("version", ["1.0", "1.1", "1.2"])
def test_unacknowledged_messages_are_redelivered_in_order(client, topic, open_subscription, version):
    subscriber = open_subscription(topic, ack="client-individual", version=version)
    client.send_all(topic, ["a", "b", "c"], PERSISTENT)
    subscriber.ack(subscriber.receive_messages(3)[1])
    subscriber.disconnect()
    client.send(topic, "d", PERSISTENT)
    received = open_subscription(topic, version=version).receive_messages(3)
    assert [(message.text, message.is_redelivered) for message in received] == [("a", True), ("c", True), ("d", False)]


def test_selector_applies_while_the_subscriber_is_offline(client, topic, open_subscription):
    open_subscription(topic, {"selector": "n > 1"}).disconnect()
    for number in (1, 2, 0, 10):
        client.send(topic, str(number), {"n": number, **PERSISTENT})
    assert open_subscription(topic, {"selector": "n > 1"}).receive_texts(2) == ["2", "10"]


@pytest.mark.parametrize(("suffix", "selector"), [("", "n > 0"), (".>", "n > 1")], ids=["selector", "topic"])
def test_changed_subscription_starts_empty(client, topic, open_subscription, suffix, selector):
    open_subscription(topic, {"selector": "n > 1"}).disconnect()
    client.send(topic, "old", {"n": 5, **PERSISTENT})
    subscriber = open_subscription(topic + suffix, {"selector": selector})
    client.send(topic, "new", {"n": 5, **PERSISTENT})
    assert subscriber.receive().text == "new"


def test_wildcard_subscription_collects_from_topics_that_did_not_exist(client, topic, open_subscription):
    open_subscription(f"{topic}.*").disconnect()
    for suffix in ("a", "a.b", "c"):
        client.send(f"{topic}.{suffix}", "", PERSISTENT)
    assert [message.headers["destination"] for message in open_subscription(f"{topic}.*").receive_messages(2)] == [
        f"{topic}.a",
        f"{topic}.c",
    ]


def test_non_persistent_messages_wait_in_order_with_the_others(client, topic, open_subscription):
    open_subscription(topic).disconnect()
    for text, mode in [("a", PERSISTENT), ("b", {}), ("c", PERSISTENT)]:
        client.send(topic, text, mode)
    assert open_subscription(topic).receive_texts(3) == ["a", "b", "c"]


def test_client_id_is_released_when_its_connection_is_lost(client, topic, open_subscription):
    subscriber = open_subscription(topic, ack="client")
    client.send(topic, "a", PERSISTENT)
    subscriber.receive()
    subscriber.half_close()
    subscriber.expect_close()
    assert open_subscription(topic).receive().is_redelivered


def test_subscription_names_are_private_to_a_client_id(broker, client, name, topic, open_subscription):
    open_subscription(topic).disconnect()
    client.send(topic, "a", PERSISTENT)
    other_client = broker.connect({"client-id": f"{name}.other"})
    assert "audit" in other_client.expect_error("UNSUBSCRIBE", {"id": "x", **DURABLE}).text
    assert open_subscription(topic).receive().text == "a"


def test_subscription_allows_one_consumer_at_a_time(topic, open_subscription):
    error = open_subscription(topic).expect_error("SUBSCRIBE", {"id": "second", "destination": topic, **DURABLE})
    assert "in use" in error.text


def test_stomp_1_0_deletes_a_subscription_by_its_destination(client, topic, open_subscription):
    subscriber = open_subscription(topic, version="1.0")
    subscriber.request("UNSUBSCRIBE", {"destination": topic, **DURABLE})
    subscriber.disconnect()
    client.send(topic, "old", PERSISTENT)
    subscriber = open_subscription(topic)
    client.send(topic, "new", PERSISTENT)
    assert subscriber.receive().text == "new"
