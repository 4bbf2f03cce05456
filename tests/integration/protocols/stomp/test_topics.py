"""Topics, durable subscriptions and virtual topics."""

from tests.support.stomp_socket_client import PERSISTENT

DURABLE = {"activemq.subscriptionName": "audit"}


def test_every_subscriber_gets_what_is_sent_after_it_subscribes(broker, client, topic):
    early = broker.create_consumer(topic)
    client.send(topic, "a", PERSISTENT)
    late = broker.create_consumer(topic)
    client.send_all(topic, ["b", "c"], PERSISTENT)
    assert early.receive_texts(3) == ["a", "b", "c"]
    assert late.receive_texts(2) == ["b", "c"]


def test_durable_subscription_collects_messages_while_its_client_is_offline(broker, client, name, topic):
    subscriber = broker.connect({"client-id": name})
    subscriber.subscribe(topic, DURABLE)
    subscriber.disconnect()
    client.send_all(topic, ["a", "b"], PERSISTENT)
    subscriber = broker.connect({"client-id": name})
    subscriber.subscribe(topic, DURABLE)
    assert subscriber.receive_texts(2) == ["a", "b"]


def test_unsubscribe_removes_a_durable_subscription_only_when_it_gives_the_name(broker, client, name, topic):
    subscriber = broker.connect({"client-id": name})
    subscriber.unsubscribe(subscriber.subscribe(topic, DURABLE))
    client.send(topic, "kept", PERSISTENT)
    subscription = subscriber.subscribe(topic, DURABLE)
    assert subscriber.receive().text == "kept"

    subscriber.unsubscribe(subscription)
    client.send(topic, "discarded", PERSISTENT)
    subscriber.unsubscribe(subscription, DURABLE)
    subscriber.subscribe(topic, DURABLE)
    client.send(topic, "new", PERSISTENT)
    assert subscriber.receive().text == "new"


def test_virtual_topic_gives_one_copy_to_each_consumer_queue_and_plain_subscriber(broker, client, name):
    topic = f"/topic/VirtualTopic.{name}"
    workers = [broker.create_consumer(f"/queue/Consumer.A.VirtualTopic.{name}") for _ in range(2)]
    other = broker.create_consumer(f"/queue/Consumer.B.VirtualTopic.{name}")
    plain = broker.create_consumer(topic)
    client.send_all(topic, ["a", "b"])
    assert sorted(worker.receive().text for worker in workers) == ["a", "b"]
    assert other.receive_texts(2) == plain.receive_texts(2) == ["a", "b"]


def test_virtual_topic_queue_collects_messages_while_it_has_no_consumer(broker, client, name):
    topic, queue = f"/topic/VirtualTopic.{name}", f"/queue/Consumer.A.VirtualTopic.{name}"
    client.send(topic, "before the queue existed")
    broker.create_consumer(queue).disconnect()
    client.send(topic, "while away")
    assert broker.drain_queue(queue) == ["while away"]
