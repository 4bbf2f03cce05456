"""SEND accepts the JMS names of headers."""

import pytest

from tests.support.openwire_client import InMemoryBroker
from tests.support.stomp_memory_client import InMemoryStompClient


@pytest.fixture
def subscriber():
    client = InMemoryStompClient(InMemoryBroker())
    client.send_command("SUBSCRIBE", id="1", destination="/queue/orders")
    return client


@pytest.mark.parametrize(
    ("jms_name", "value", "stomp_name", "overridden_value", "expected"),
    [
        ("JMSCorrelationID", "order-7", "correlation-id", "other", "order-7"),
        ("JMSDeliveryMode", "PERSISTENT", "persistent", "false", "true"),
        ("JMSDeliveryMode", "2", "persistent", "false", "true"),
        ("JMSDeliveryMode", "non_persistent", "persistent", "true", None),
        ("JMSDeliveryMode", "1", "persistent", "true", None),
        ("JMSExpiration", "9999999999999", "expires", "0", "9999999999999"),
        ("JMSPriority", "7", "priority", "1", "7"),
        ("JMSReplyTo", "replies", "reply-to", "other", "/queue/replies"),
        ("JMSReplyTo", "topic://replies", "reply-to", "/queue/other", "/topic/replies"),
        ("JMSTimestamp", "1234", "timestamp", "1", "1234"),
        ("JMSType", "order", "type", "other", "order"),
    ],
)
def test_jms_name_sets_header_and_overrides_stomp_name(
    subscriber, jms_name, value, stomp_name, overridden_value, expected
):
    for extra_headers in [{}, {stomp_name: overridden_value}]:
        subscriber.send_command("SEND", destination="/queue/orders", **{jms_name: value}, **extra_headers)
        [(headers, _)] = subscriber.pop_frames("MESSAGE")
        assert headers.get(stomp_name) == expected
        assert jms_name not in headers


@pytest.mark.parametrize("name", ["JMSDeliveryMode", "JMSExpiration", "JMSPriority", "JMSTimestamp"])
def test_invalid_value_is_rejected_under_its_jms_name(subscriber, name):
    subscriber.send_command("SEND", destination="/queue/orders", **{name: "high"})
    [(_, error_text)] = subscriber.pop_frames("ERROR")
    assert error_text.startswith(f"{name} is 'high'")
