"""Messages that are rejected or expire."""

import pytest

from tests.support.stomp_socket_client import DEAD_LETTER_QUEUE, PERSISTENT, encode_frame, get_time_ms

CAUSE = "dlqDeliveryFailureCause"
INDIVIDUAL = "client-individual"


@pytest.mark.parametrize("mode", [PERSISTENT, {}], ids=["persistent", "non-persistent"])
def test_dead_letter_keeps_its_headers_origin_and_cause(broker, client, name, queue, mode):
    client.send(queue, b"\0", {"owner": name, "correlation-id": "c", "expires": get_time_ms() + 600_000, **mode})
    consumer = broker.create_consumer(queue, ack=INDIVIDUAL)
    consumer.nack(original := consumer.receive())
    dead_letter = broker.create_consumer(DEAD_LETTER_QUEUE, {"selector": f"owner = '{name}'"}).receive()
    assert (dead_letter.body, dead_letter.headers["original-destination"], dead_letter.headers["expires"]) == (
        b"\0",
        queue,
        "0",
    )
    assert [dead_letter.headers[key] for key in ("message-id", "correlation-id", "originalExpiration")] == [
        original.headers[key] for key in ("message-id", "correlation-id", "expires")
    ]
    assert "NACK" in dead_letter.headers[CAUSE]


def test_nack_rejects_one_message_even_in_cumulative_mode(broker, client, name):
    queue = f"/queue/own.{name}"
    client.send_all(queue, list("abc"), PERSISTENT)
    consumer = broker.create_consumer(queue, ack="client")
    consumer.nack(consumer.receive_messages(3)[1])
    consumer.disconnect()
    assert (broker.browse(queue), broker.browse(f"/queue/ActiveMQ.DLQ.Queue.own.{name}")) == (["a", "c"], ["b"])


def test_durable_subscription_has_its_topics_dead_letter_queue(broker, client, name):
    subscriber = broker.connect({"client-id": name})
    subscriber.subscribe(f"/topic/own.{name}.*", {"activemq.subscriptionName": "s"}, ack=INDIVIDUAL)
    client.send(f"/topic/own.{name}.x", "a", PERSISTENT)
    subscriber.nack(subscriber.receive())
    assert broker.browse(f"/queue/ActiveMQ.DLQ.Topic.own.{name}.x") == ["a"]


def test_dead_letter_that_fails_again_is_kept_with_its_first_origin(broker, client, name):
    queue = f"/queue/own.{name}"
    client.send(queue, "a", PERSISTENT)
    for source in (queue, f"/queue/ActiveMQ.DLQ.Queue.own.{name}"):
        consumer = broker.create_consumer(source, ack=INDIVIDUAL)
        consumer.nack(consumer.receive())
    assert consumer.receive().headers["original-destination"] == queue


def test_discarded_message_is_logged(configured_broker, broker, client, name):
    queue = f"/queue/discarding.{name}"
    client.send(queue, "a", {"owner": name, **PERSISTENT})
    client.subscribe(queue, ack=INDIVIDUAL)
    client.nack(client.receive())
    assert broker.browse(DEAD_LETTER_QUEUE, {"selector": f"owner = '{name}'"}) == []
    assert f"discarding.{name}" in configured_broker.read_log()


def test_expiry_needs_no_consumer_and_keeps_only_persistent_messages(broker, client, name):
    queue = f"/queue/own.{name}"
    client.send(queue, "fresh")
    for text, mode in [("dropped", {}), ("kept", PERSISTENT)]:
        client.send(queue, text, {"expires": get_time_ms() + 50, **mode})
    dead_letter = broker.create_consumer(f"/queue/ActiveMQ.DLQ.Queue.own.{name}").receive()
    assert (dead_letter.text, "expired" in dead_letter.headers[CAUSE]) == ("kept", True)
    assert broker.browse(queue) == ["fresh"]


def test_dead_letters_stay_in_order_while_their_queue_is_created(broker, client, name):
    queue, texts = f"/queue/own.{name}", [str(index) for index in range(100)]
    broker.create_consumer(queue)
    for text in texts:
        client.write(encode_frame("SEND", {"destination": queue, "expires": 1, **PERSISTENT}, text))
    assert broker.create_consumer(f"/queue/ActiveMQ.DLQ.Queue.own.{name}").receive_texts(100) == texts


def test_broker_redelivers_with_backoff_and_then_dead_letters(broker, client, name):
    queue = f"/queue/retried.{name}"
    client.send(queue, "a", PERSISTENT)
    client.subscribe(queue, ack=INDIVIDUAL)
    attempts, start_ms = [], get_time_ms()
    for _ in range(4):
        client.nack(message := client.receive())
        attempts.append((message.is_redelivered, message.headers.get("redeliveryDelay")))
    assert attempts == [(False, None), (True, "20"), (True, "60"), (True, "100")]
    assert get_time_ms() - start_ms >= 180
    assert broker.browse(f"/queue/ActiveMQ.DLQ.Queue.retried.{name}") == ["a"]


def test_redelivery_goes_only_to_the_subscription_that_rejected(broker, client, name):
    topic = f"/topic/retried.{name}"
    rejecting_subscriber, other_subscriber = subscribers = [
        broker.connect({"client-id": f"{name}{suffix}"}) for suffix in "ab"
    ]
    for subscriber in subscribers:
        subscriber.subscribe(topic, {"activemq.subscriptionName": "s"}, ack=INDIVIDUAL)
    client.send(topic, "a", PERSISTENT)
    rejecting_subscriber.nack(rejecting_subscriber.receive())
    assert rejecting_subscriber.receive().headers["destination"] == topic
    client.send(topic, "b", PERSISTENT)
    assert other_subscriber.receive_texts(2) == ["a", "b"]
