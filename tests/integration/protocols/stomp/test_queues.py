"""Queues: order, sharing between consumers and browsing."""

from tests.support.stomp_socket_client import PERSISTENT

NUMBERS = [str(number) for number in range(10)]


def test_queue_keeps_messages_in_order_until_a_consumer_arrives(broker, client, queue):
    client.send_all(queue, NUMBERS, PERSISTENT)
    client.disconnect()
    assert broker.drain_queue(queue) == NUMBERS


def test_consumers_receive_in_round_robin_order(broker, client, queue):
    consumers = [broker.create_consumer(queue), broker.create_consumer(queue)]
    client.send_all(queue, NUMBERS)
    assert sorted(consumer.receive_texts(5) for consumer in consumers) == [NUMBERS[0::2], NUMBERS[1::2]]


def test_unsubscribe_stops_delivery_and_leaves_later_messages_queued(broker, client, queue):
    client.unsubscribe(client.subscribe(queue))
    client.send_all(queue, ["a", "b"])
    assert broker.drain_queue(queue) == ["a", "b"]


def test_exclusive_consumer_gets_everything_until_it_disconnects(broker, client, queue):
    active = broker.create_consumer(queue, {"activemq.exclusive": "true"})
    standby = broker.create_consumer(queue, {"activemq.exclusive": "true"})
    client.send_all(queue, NUMBERS)
    assert active.receive_texts(10) == NUMBERS
    active.disconnect()
    client.send(queue, "after")
    assert standby.receive().text == "after"


def test_consumer_with_the_highest_priority_is_served_first(broker, client, queue):
    broker.create_consumer(queue, {"activemq.priority": 1})
    preferred = broker.create_consumer(queue, {"activemq.priority": 9})
    client.send_all(queue, NUMBERS)
    assert preferred.receive_texts(10) == NUMBERS


def test_each_message_group_stays_with_one_consumer(broker, client, queue):
    consumers = [broker.create_consumer(queue), broker.create_consumer(queue)]
    for body in ["a1", "b1", "b2", "b3", "a2", "a3"]:
        client.send(queue, body, {"JMSXGroupID": body[0]})
    assert sorted(consumer.receive_texts(3) for consumer in consumers) == [["a1", "a2", "a3"], ["b1", "b2", "b3"]]


def test_browser_sees_the_queue_then_an_end_marker_and_consumes_nothing(broker, client, queue):
    client.send_all(queue, ["a", "b"])
    subscription = client.subscribe(queue, {"browser": "true"})
    assert client.receive_texts(2) == ["a", "b"]
    end = client.receive()
    assert (end.headers["browser"], end.headers["subscription"]) == ("end", subscription)
    client.unsubscribe(subscription)
    assert broker.drain_queue(queue) == ["a", "b"]
