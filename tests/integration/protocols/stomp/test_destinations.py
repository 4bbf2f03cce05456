"""Wildcard, composite and temporary destinations."""

import pytest


def test_star_matches_exactly_one_name_element(client, topic):
    client.subscribe(f"{topic}.*.price")
    for suffix in ["price", "a.b.price", "a.price.old", "a.volume", "a.price", "b.price"]:
        client.send(f"{topic}.{suffix}")
    assert [m.headers["destination"] for m in client.receive_messages(2)] == [f"{topic}.a.price", f"{topic}.b.price"]


def test_greater_than_matches_any_depth(client, topic):
    client.subscribe(f"{topic}.eu.>")
    for suffix in ["us.ny", "europe.fr", "eu.fr", "eu.fr.paris.1"]:
        client.send(f"{topic}.{suffix}", suffix)
    assert client.receive_texts(2) == ["eu.fr", "eu.fr.paris.1"]


def test_wildcard_consumes_from_existing_and_future_queues(broker, client, queue):
    client.send(f"{queue}.old", "old")
    consumer = broker.create_consumer(f"{queue}.*")
    client.send(f"{queue}.new", "new")
    assert sorted(consumer.receive_texts(2)) == ["new", "old"]
    consumer.disconnect()
    assert broker.drain_queue(f"{queue}.old") == []


def test_composite_send_reaches_each_queue_and_topic_once(broker, client, queue, topic):
    subscriber = broker.create_consumer(topic)
    client.send(f"{queue},{queue}.copy,{topic}", "hello")
    client.send(topic, "end")
    assert subscriber.receive_texts(2) == ["hello", "end"]
    assert broker.drain_queue(queue) == broker.drain_queue(f"{queue}.copy") == ["hello"]


def test_composite_subscription_consumes_from_each_queue(client, queue):
    client.subscribe(f"{queue}.a,{queue}.b")
    client.send(f"{queue}.a", "a")
    client.send(f"{queue}.b", "b")
    sources = {message.text: message.headers["destination"] for message in client.receive_messages(2)}
    assert sources == {"a": f"{queue}.a", "b": f"{queue}.b"}


@pytest.mark.parametrize("kind", ["temp-queue", "temp-topic"])
def test_reply_to_a_temporary_destination_reaches_the_requester(broker, client, name, queue, kind):
    replies = f"/{kind}/{name}"
    responder = broker.create_consumer(queue)
    client.subscribe(replies)
    client.send(queue, "ping", {"reply-to": replies})
    responder.send(responder.receive().headers["reply-to"], "pong")
    reply = client.receive()
    assert (reply.text, reply.headers["destination"]) == ("pong", replies)


def test_bare_name_is_a_queue_even_after_a_topic(broker, client, name, queue, topic):
    client.send(f"{topic},{name}", "hello")
    assert broker.browse(queue) == ["hello"]
