"""Exercises a broker with whichever version of the Python client is imported. Its argument is the broker URI."""

import sys
import uuid

import zbroker

TIMEOUT_S = 30


def browse_bodies(connection, destination):
    return [message.body for message in connection.browse(destination)]


def check_send_and_acknowledge(connection, queue):
    bodies = ["text", b"\x00\xff" * 100_000, {"amount": 5}, None]
    properties = {"region": "eu", "count": 3, "rate": 0.5}
    for body in bodies:
        connection.producer(queue).send(body, properties=properties, correlation_id="c1")
    with connection.consumer(queue, ack="individual", selector="region = 'eu'") as consumer:
        messages = [consumer.receive(timeout=TIMEOUT_S) for _ in bodies]
        assert [(message.body, message.properties, message.correlation_id) for message in messages] == [
            (body, properties, "c1") for body in bodies
        ]
        for message in messages[1:]:
            message.ack()
    with connection.consumer(queue, ack="individual") as consumer:
        message = consumer.receive(timeout=TIMEOUT_S)
        assert (message.body, message.redelivered) == ("text", True)
        message.ack()
    connection.flush()
    assert browse_bodies(connection, queue) == []


def check_nack(connection, queue):
    """Unless both ends support retries, a nack without a redelivery policy dead-letters the message."""
    with (
        connection.consumer(queue, ack="individual") as consumer,
        connection.consumer("ActiveMQ.DLQ", ack="individual") as dead_letters,
    ):
        for should_retry in (False, True):
            connection.producer(queue).send(f"retry={should_retry}")
            consumer.receive(timeout=TIMEOUT_S).nack("cannot parse", retry=should_retry)
            dead_letter = dead_letters.receive(timeout=TIMEOUT_S)
            assert dead_letter.body == f"retry={should_retry}"
            assert "cannot parse" in dead_letter.properties["dlqDeliveryFailureCause"]
            dead_letter.ack()


def check_transaction(connection, queue):
    connection.producer(queue).send("input")
    producer = connection.producer(f"{queue}.output")
    with connection.consumer(queue, ack="individual") as consumer:
        transaction = connection.transaction()
        consumer.receive(timeout=TIMEOUT_S).ack(transaction)
        producer.send("rolled back", transaction=transaction)
        transaction.rollback()
        with connection.transaction() as transaction:
            message = consumer.receive(timeout=TIMEOUT_S)
            assert (message.body, message.redelivered) == ("input", True)
            message.ack(transaction)
            producer.send("committed", transaction=transaction)
    assert browse_bodies(connection, queue) == []
    assert browse_bodies(connection, f"{queue}.output") == ["committed"]


def run_scenario(uri):
    with zbroker.connect(uri) as connection:
        for check in (check_send_and_acknowledge, check_nack, check_transaction):
            check(connection, uuid.uuid4().hex)


if __name__ == "__main__":
    run_scenario(sys.argv[1])
