"""Transactions that span shards, and that settle messages."""

import pytest

from tests.support.stomp_socket_client import PERSISTENT, encode_frame


def test_commit_reaches_queues_on_every_shard_and_topics(broker, client, queue, topic):
    queues = [f"{queue}.{index}" for index in range(8)]
    subscriber = broker.create_consumer(topic)
    transaction = client.begin()
    for destination in [*queues, topic]:
        client.send_all(destination, ["a", "b"], transaction | PERSISTENT)
    assert broker.browse(f"{queue}.*") == []
    client.commit(transaction)
    assert [broker.browse(queue_name) for queue_name in queues] == [["a", "b"]] * 8
    assert subscriber.receive_texts(2) == ["a", "b"]


def test_interleaved_transactions_end_independently(broker, client, queue):
    first, second, third = client.begin("1"), client.begin("2"), client.begin("3")
    for transaction in (first, second, third):
        client.send(queue, transaction["transaction"], transaction)
    client.commit(third)
    client.abort(second)
    client.commit(first)
    assert broker.browse(queue) == ["3", "1"]


def test_pipelined_transactions_keep_their_order_among_plain_sends(broker, client, queue):
    transaction = {"transaction": "t"}
    client.write(
        b"".join(
            encode_frame("BEGIN", transaction)
            + encode_frame("SEND", {"destination": queue, **transaction, **PERSISTENT}, f"{index}t")
            + encode_frame("COMMIT", transaction)
            + encode_frame("SEND", {"destination": queue}, f"{index}p")
            for index in range(50)
        )
    )
    client.disconnect()
    assert broker.drain_queue(queue) == [f"{index}{kind}" for index in range(50) for kind in "tp"]


def test_acknowledgements_in_a_transaction_release_credit_in_a_prefetch_of_one(broker, client, queue):
    client.send_all(queue, ["a", "b", "c"], PERSISTENT)
    client.subscribe(queue, {"activemq.prefetchSize": 1}, ack="client-individual")
    transaction = client.begin()
    for _ in range(3):
        client.ack(client.receive(), transaction)
    client.commit(transaction)
    client.disconnect()
    assert broker.browse(queue) == []


def test_message_can_be_acknowledged_again_after_an_abort(broker, client, queue):
    client.send(queue, "a", PERSISTENT)
    client.subscribe(queue, ack="client")
    message = client.receive()
    for end_command in (client.abort, client.commit):
        transaction = client.begin()
        client.ack(message, transaction)
        end_command(transaction)
    client.disconnect()
    assert broker.browse(queue) == []


@pytest.mark.parametrize(("end_command", "expected_queued"), [("COMMIT", ["b"]), ("ABORT", ["a", "b"])])
def test_transaction_outlives_the_subscription_whose_message_it_acknowledged(
    broker, client, queue, end_command, expected_queued
):
    client.send_all(queue, ["a", "b"], PERSISTENT)
    subscription = client.subscribe(queue, ack="client-individual")
    transaction = client.begin()
    client.ack(client.receive_messages(2)[0], transaction)
    client.unsubscribe(subscription)
    assert broker.browse(queue) == ["b"]
    client.request(end_command, transaction)
    assert broker.browse(queue) == expected_queued


@pytest.mark.parametrize(
    ("end_command", "expected_queued", "expected_dead_letters"), [("COMMIT", [], ["a"]), ("ABORT", ["a"], [])]
)
def test_nack_in_a_transaction_counts_only_on_commit(
    broker, client, name, end_command, expected_queued, expected_dead_letters
):
    queue, dead_letters = f"/queue/own.{name}", f"/queue/ActiveMQ.DLQ.Queue.own.{name}"
    client.send(queue, "a", PERSISTENT)
    client.subscribe(queue, ack="client-individual")
    transaction = client.begin()
    client.nack(client.receive(), transaction)
    client.request(end_command, transaction)
    client.disconnect()
    assert (broker.browse(queue), broker.browse(dead_letters)) == (expected_queued, expected_dead_letters)


@pytest.mark.parametrize(
    "invalid_headers",
    [{"priority": "high"}, {"destination": "/queue/"}, {"destination": "/queue/a.>"}, {"AMQ_SCHEDULED_DELAY": "x"}],
    ids=str,
)
def test_rejected_send_fails_its_whole_transaction(broker, client, queue, invalid_headers):
    transaction = client.begin()
    client.send(queue, "good", transaction)
    client.expect_error("SEND", {"destination": queue, **transaction, **invalid_headers})
    assert "rolled back" in client.expect_error("COMMIT", transaction).text
    assert broker.browse(queue) == []


def test_transaction_over_the_size_limit_is_rolled_back(broker, client, queue):
    transaction = client.begin()
    client.send(queue, "x" * 600_000, transaction)
    error = client.expect_error("SEND", {"destination": queue, **transaction}, "x" * 600_000)
    assert "limits.max_transaction_bytes" in error.text
    client.expect_error("COMMIT", transaction)
    assert broker.browse(queue) == []


def test_transaction_begun_before_the_first_send_is_still_known_afterwards(broker, queue):
    for index in range(6):  # most of these connections migrate to the queue's worker at the send
        client = broker.connect()
        transaction = client.begin()
        client.send(f"{queue}.{index}", "a", transaction)
        client.commit(transaction)
    assert broker.browse(f"{queue}.*") == ["a"] * 6
