"""SQL-92 selectors on subscriptions."""


def test_queue_selector_leaves_other_messages_for_other_consumers(broker, client, queue):
    selective_consumer = broker.create_consumer(queue, {"selector": "hue = 'red'"})
    for hue in ["blue", "red", "green"]:
        client.send(queue, hue, {"hue": hue})
    assert selective_consumer.receive().text == "red"
    assert broker.drain_queue(queue) == ["blue", "green"]


def test_selector_compares_a_header_with_a_number_numerically(client, topic):
    client.subscribe(topic, {"selector": "weight > 20"})
    for weight in ["3", "20", "100", "21"]:
        client.send(topic, weight, {"weight": weight})
    assert client.receive_texts(2) == ["100", "21"]


def test_selector_combines_in_like_and_is_null(client, topic):
    client.subscribe(topic, {"selector": "(region IN ('eu', 'us') OR sku LIKE 'A_-%') AND hold IS NULL"})
    client.send(topic, "neither", {"region": "asia", "sku": "A12-3"})
    client.send(topic, "on hold", {"region": "eu", "hold": "yes"})
    client.send(topic, "by region", {"region": "us"})
    client.send(topic, "by sku", {"region": "asia", "sku": "A1-23"})
    assert client.receive_texts(2) == ["by region", "by sku"]


def test_malformed_selector_is_rejected(client, queue):
    client.expect_error("SUBSCRIBE", {"id": "bad", "destination": queue, "selector": "hue = = 'red"})
