"""Advisory topics."""

import json

from tests.support.stomp_socket_client import get_time_ms

ADVISORY = "/topic/ActiveMQ.Advisory"


def test_consumer_advisory_counts_consumers_as_they_open_and_close(broker, client, name, queue):
    client.subscribe(f"{ADVISORY}.Consumer.Queue.{name}")
    broker.create_consumer(queue)
    broker.create_consumer(queue).disconnect()
    assert [message.headers["consumerCount"] for message in client.receive_messages(3)] == ["1", "2", "1"]


def test_connection_advisory_describes_a_new_client_in_json(broker, client, name):
    client.subscribe(f"{ADVISORY}.Connection")
    broker.connect({"client-id": name})
    while name not in (advisory := client.receive()).text:
        pass
    assert json.loads(advisory.body)["ConnectionInfo"]["clientId"] == name


def test_expiry_advisory_reports_only_the_message_that_expired(broker, client, name, queue):
    client.subscribe(f"{ADVISORY}.Expired.Queue.{name}")
    client.send(queue, "fresh")
    client.send(queue, "stale", {"expires": get_time_ms() - 1000})
    assert broker.drain_queue(queue) == ["fresh"]
    assert client.receive().headers["type"] == "Advisory"
    client.expect_no_frame()
