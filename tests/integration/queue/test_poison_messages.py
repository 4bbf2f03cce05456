"""The default delivery limit, with a real broker."""

from tests.support.broker import wait_until


def test_stomp_message_that_drops_its_connection_is_dead_lettered(broker, client, queue):
    client.send_all(queue, ["poison", "neighbour"], {"persistent": "true", "origin": queue})
    for _ in range(12):
        consumer = broker.connect()
        consumer.subscribe(queue, {"activemq.exclusive": "true"}, ack="client-individual")
        assert consumer.receive().text == "poison"
        consumer.close_socket()

    selector = {"selector": f"origin = '{queue}'"}
    assert wait_until(lambda: broker.browse("/queue/ActiveMQ.DLQ", selector)) == ["poison"]
    assert broker.drain_queue(queue) == ["neighbour"]


def test_stomp_disconnect_does_not_count_toward_the_delivery_limit(broker, client, queue):
    client.send_all(queue, ["first", "second"])
    for _ in range(15):
        consumer = broker.connect()
        consumer.subscribe(queue, ack="client-individual")
        assert consumer.receive_texts(2) == ["first", "second"]
        consumer.disconnect()

    assert broker.drain_queue(queue) == ["first", "second"]
