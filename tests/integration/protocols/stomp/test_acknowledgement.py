"""Acknowledgement modes, redelivery, NACK and prefetch."""

import pytest

from tests.support.stomp_socket_client import DEAD_LETTER_QUEUE, PERSISTENT


def test_default_mode_consumes_a_message_on_delivery(broker, client, queue):
    client.send(queue, "a")
    consumer = broker.create_consumer(queue)
    assert consumer.receive().text == "a"
    consumer.disconnect()
    assert broker.drain_queue(queue) == []


@pytest.mark.parametrize("version", ["1.0", "1.1", "1.2"])
def test_client_ack_covers_all_earlier_messages(broker, client, queue, version):
    client.send_all(queue, ["a", "b", "c"])
    consumer = broker.create_consumer(queue, ack="client", version=version)
    consumer.ack(consumer.receive_messages(3)[1])
    consumer.disconnect()
    assert broker.drain_queue(queue) == ["c"]


def test_individual_ack_covers_one_message(broker, client, queue):
    client.send_all(queue, ["a", "b", "c"])
    consumer = broker.create_consumer(queue, ack="client-individual")
    consumer.ack(consumer.receive_messages(3)[1])
    consumer.disconnect()
    assert broker.drain_queue(queue) == ["a", "c"]


def test_unacknowledged_messages_of_a_lost_connection_are_redelivered_and_marked(broker, client, queue):
    client.send_all(queue, ["a", "b"])
    crashing = broker.create_consumer(queue, ack="client")
    originals = crashing.receive_messages(2)
    crashing.close_socket()
    redeliveries = broker.create_consumer(queue).receive_messages(2)
    assert [(m.text, m.is_redelivered) for m in originals] == [("a", False), ("b", False)]
    assert [(m.text, m.is_redelivered) for m in redeliveries] == [("a", True), ("b", True)]
    assert [m.headers["message-id"] for m in redeliveries] == [m.headers["message-id"] for m in originals]


def test_nack_moves_a_persistent_message_to_the_dead_letter_queue(broker, client, name, queue):
    client.send(queue, "poison", {"owner": name, **PERSISTENT})
    consumer = broker.create_consumer(queue, ack="client-individual")
    consumer.nack(consumer.receive())
    dead_letter = broker.create_consumer(DEAD_LETTER_QUEUE, {"selector": f"owner = '{name}'"}).receive()
    assert (dead_letter.text, dead_letter.headers["original-destination"]) == ("poison", queue)
    consumer.disconnect()
    assert broker.drain_queue(queue) == []


def test_prefetch_size_limits_unacknowledged_messages(broker, client, queue):
    client.send_all(queue, ["a", "b", "c", "d"])
    consumer = broker.create_consumer(queue, {"activemq.prefetchSize": 2}, ack="client-individual")
    first, _ = consumer.receive_messages(2)
    consumer.expect_no_frame()
    consumer.ack(first)
    assert consumer.receive().text == "c"
    consumer.expect_no_frame()
