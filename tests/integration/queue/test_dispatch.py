"""Consumer selection and delivery order."""

import pytest

from tests.support.stomp_socket_client import PERSISTENT, encode_frame, get_time_ms

EXCLUSIVE = {"activemq.exclusive": "true"}
PREFETCH_ONE = {"activemq.prefetchSize": 1}
FIRST_IN_GROUP = "JMSXGroupFirstForConsumer"


def test_selector_finds_a_match_behind_a_deep_backlog(broker, client, queue):
    client.write(encode_frame("SEND", {"destination": queue, "hue": "grey"}) * 3000)
    client.send(queue, "found", {"hue": "red"})
    assert broker.create_consumer(queue, {"selector": "hue = 'red'"}).receive().text == "found"


def test_selector_sees_the_standard_headers(client, queue):
    selector = "JMSPriority > 5 AND JMSType = 't' AND JMSCorrelationID = 'c' AND JMSXGroupID = 'g'"
    client.subscribe(queue, {"selector": f"{selector} AND JMSDeliveryMode = 'PERSISTENT'"})
    headers = {"priority": 7, "type": "t", "correlation-id": "c", "JMSXGroupID": "g", **PERSISTENT}
    for missing in headers:
        client.send(queue, missing, {key: value for key, value in headers.items() if key != missing})
    client.send(queue, "all", headers)
    assert client.receive().text == "all"


def test_group_fails_over_whole_and_in_order(broker, client, queue):
    owner = broker.create_consumer(queue, {"activemq.prefetchSize": 2}, ack="client")
    client.send_all(queue, list("abcd"), {"JMSXGroupID": "g", **PERSISTENT})
    successor = broker.create_consumer(queue)
    assert [message.headers.get(FIRST_IN_GROUP) for message in owner.receive_messages(2)] == ["true", None]
    owner.close_socket()
    received = [
        (message.text, message.headers.get(FIRST_IN_GROUP), message.headers["JMSXGroupID"])
        for message in successor.receive_messages(4)
    ]
    assert received == [("a", "true", "g"), ("b", None, "g"), ("c", None, "g"), ("d", None, "g")]


def test_busy_group_does_not_block_other_groups(broker, client, queue):
    broker.create_consumer(queue, PREFETCH_ONE, ack="client")
    client.write(encode_frame("SEND", {"destination": queue, "JMSXGroupID": "busy"}) * 1500)
    client.send(queue, "other", {"JMSXGroupID": "other"})
    assert broker.create_consumer(queue).receive().text == "other"


def test_closed_group_may_go_to_another_consumer(broker, client, queue):
    owner = broker.create_consumer(queue)
    client.send(queue, "opens", {"JMSXGroupID": "g"})
    preferred = broker.create_consumer(queue, {"activemq.priority": 5})
    client.send(queue, "closes", {"JMSXGroupID": "g", "JMSXGroupSeq": -1})
    client.send(queue, "reopens", {"JMSXGroupID": "g"})
    assert owner.receive_texts(2) == ["opens", "closes"]
    assert preferred.receive().headers[FIRST_IN_GROUP] == "true"


def test_exclusive_consumer_preempts_earlier_consumers_and_fails_over_in_order(broker, client, queue):
    plain = broker.create_consumer(queue)
    exclusive = broker.create_consumer(queue, EXCLUSIVE | PREFETCH_ONE, ack="client")
    client.send_all(queue, list("abc"), PERSISTENT)
    assert exclusive.receive().text == "a"
    exclusive.close_socket()
    assert plain.receive_texts(3) == list("abc")


def test_exclusive_consumer_of_higher_priority_takes_over(broker, client, queue):
    broker.create_consumer(queue, EXCLUSIVE)
    preferred = broker.create_consumer(queue, EXCLUSIVE | {"activemq.priority": 5})
    client.send_all(queue, list("ab"))
    assert preferred.receive_texts(2) == list("ab")


def test_policy_makes_every_consumer_exclusive(broker, client, name):
    first, _ = (broker.create_consumer(f"/queue/solo.{name}") for _ in range(2))
    client.send_all(f"/queue/solo.{name}", list("abc"))
    assert first.receive_texts(3) == list("abc")


def test_lower_priority_consumer_receives_when_the_higher_has_no_credit(broker, client, queue):
    low = broker.create_consumer(queue)
    high = broker.create_consumer(f"{queue}?consumer.priority=5&consumer.prefetchSize=2", ack="client")
    client.send_all(queue, list("abcd"))
    assert (high.receive_texts(2), low.receive_texts(2)) == (["a", "b"], ["c", "d"])


@pytest.mark.parametrize(("pattern", "order"), [("ranked.{}", "bdca"), ("ranked.{}.not", "abcd"), ("{}", "abcd")])
def test_message_priority_applies_if_the_most_specific_policy_enables_it(broker, client, name, pattern, order):
    queue = "/queue/" + pattern.format(name)
    for text, priority, mode in [("a", 0, PERSISTENT), ("b", 9, {}), ("c", 4, {}), ("d", 9, PERSISTENT)]:
        client.send(queue, text, {"priority": priority, **mode})
    assert broker.create_consumer(queue).receive_texts(4) == list(order)


def test_message_priority_orders_a_durable_subscription(broker, client, name):
    topic, durable = f"/topic/ranked.{name}", {"activemq.subscriptionName": "s"}
    subscriber = broker.connect({"client-id": name})
    subscriber.unsubscribe(subscriber.subscribe(topic, durable))
    for priority in "195":
        client.send(topic, priority, {"priority": priority, **PERSISTENT})
    subscriber.subscribe(topic, durable)
    assert subscriber.receive_texts(3) == list("951")


@pytest.mark.parametrize("pattern", ["pulled.{}", "{}?consumer.prefetchSize=0"], ids=["policy", "option"])
def test_prefetch_of_zero_gives_one_message_for_each_acknowledgement(broker, client, name, pattern):
    destination = "/queue/" + pattern.format(name)
    client.send_all(destination, list("abc"))
    consumer = broker.create_consumer(destination, ack="client")
    consumer.ack(consumer.receive())
    assert consumer.receive().text == "b"
    assert broker.create_consumer(destination).receive().text == "c"


def test_browser_applies_its_selector_and_skips_the_expired(broker, client, queue):
    for text, headers in [
        ("a", {"n": 1}),
        ("b", {"n": 2}),
        ("c", {"n": 1, "expires": get_time_ms() - 1}),
        ("d", {"n": 1}),
    ]:
        client.send(queue, text, headers)
    assert broker.browse(queue, {"selector": "n = 1"}) == ["a", "d"]


def test_browser_reads_past_its_prefetch_and_its_acknowledgements_remove_nothing(broker, client, queue):
    client.send_all(queue, list("abc"), PERSISTENT)
    browser = broker.create_consumer(queue, {"browser": "true", **PREFETCH_ONE}, ack="client")
    for text in "abc":
        browser.ack(message := browser.receive())
        assert message.text == text
    assert browser.receive().headers["browser"] == "end"
    assert [
        (message.text, message.is_redelivered) for message in broker.create_consumer(queue).receive_messages(3)
    ] == [(text, False) for text in "abc"]


def test_browser_lists_unacked_messages(broker, client, queue):
    client.send_all(queue, list("abc"))
    broker.create_consumer(queue, PREFETCH_ONE, ack="client").receive()
    assert broker.browse(queue) == list("abc")


def test_only_a_retroactive_subscriber_receives_retained_messages(broker, client, name):
    topic = f"/topic/kept.{name}"
    client.send_all(topic, list("abc"))
    plain = broker.create_consumer(topic)
    by_header = broker.create_consumer(f"{topic}.>", {"activemq.retroactive": "true"})
    by_option = broker.create_consumer(f"{topic}?consumer.retroactive=true")
    client.send(topic, "d")
    assert plain.receive_texts(1) == ["d"]
    assert by_header.receive_texts(3) == by_option.receive_texts(3) == list("bcd")


def test_no_local_excludes_only_messages_of_the_same_connection(broker, client, topic):
    client.subscribe(topic, {"activemq.noLocal": "true"})
    client.send(topic, "own")
    broker.connect().send(topic, "foreign")
    assert client.receive().text == "foreign"
