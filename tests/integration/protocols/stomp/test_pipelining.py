"""Clients that pipeline frames without waiting for responses, and the stomp.py client."""

import queue as queues

import pytest
import stomp

from tests.support.stomp_socket_client import PERSISTENT, RECEIVE_TIMEOUT_S, encode_frame

CONNECT = encode_frame("CONNECT", {"accept-version": "1.2"})
TEXTS = [f"{number:0200}" for number in range(1000)]


@pytest.mark.parametrize("mode", [PERSISTENT, {}], ids=["persistent", "non-persistent"])
def test_client_that_sends_and_closes_at_once_loses_nothing(broker, queue, mode):
    consumer = broker.create_consumer(queue)
    client = broker.connect()
    client.write(b"".join(encode_frame("SEND", {"destination": queue, **mode}, text) for text in TEXTS))
    client.close_socket()
    assert consumer.receive_texts(len(TEXTS)) == TEXTS


def test_client_that_sends_before_connected_loses_nothing(broker, queue):
    for number in range(10):
        client = broker.open_socket()
        client.write(CONNECT + encode_frame("SEND", {"destination": f"{queue}.{number}"}, str(number)))
        client.close_socket()
    assert sorted(broker.create_consumer(f"{queue}.*").receive_texts(10)) == list("0123456789")


def test_half_closed_client_still_gets_its_receipts(broker, queue):
    client = broker.open_socket()
    sends = [encode_frame("SEND", {"destination": queue, "receipt": text, **PERSISTENT}) for text in TEXTS[:50]]
    client.write(CONNECT + b"".join(sends))
    client.half_close()
    client.expect_frame("CONNECTED")
    assert [client.expect_frame("RECEIPT").headers["receipt-id"] for _ in sends] == TEXTS[:50]
    client.expect_close()


def test_acknowledgement_just_before_the_close_counts(broker, client, queue):
    client.send_all(queue, ["a", "b"], PERSISTENT)
    client.subscribe(queue, ack="client-individual")
    client.write_frame("ACK", client.build_ack_headers(client.receive_messages(2)[0]))
    client.close_socket()
    assert broker.create_consumer(queue).receive().text == "b"


def test_frames_after_disconnect_are_ignored(broker, client, queue):
    client.write(encode_frame("DISCONNECT") + encode_frame("SEND", {"destination": queue}))
    client.expect_close()
    assert broker.browse(queue) == []


class Inbox(stomp.ConnectionListener):
    """Collects the messages that stomp.py receives."""

    def __init__(self):
        self.frames = queues.Queue()

    def on_message(self, frame):
        self.frames.put(frame)


@pytest.mark.parametrize("kind", [stomp.Connection10, stomp.Connection11, stomp.Connection12])
def test_stomp_py_sends_receives_and_acknowledges(shared_broker, broker, queue, kind):
    connection, inbox = kind([("127.0.0.1", shared_broker.port)]), Inbox()
    connection.set_listener("inbox", inbox)
    connection.connect("any", "login", wait=True)
    connection.subscribe(queue, id="1", ack="client")
    transaction = connection.begin()
    for text in ("żółw", "unacknowledged"):
        connection.send(queue, text, headers={"note": "a:b", **PERSISTENT}, transaction=transaction)
    connection.commit(transaction)
    first = inbox.frames.get(timeout=RECEIVE_TIMEOUT_S)
    assert (first.body, first.headers["note"]) == ("żółw", "a:b")
    names = {"1.0": ["message-id"], "1.1": ["message-id", "subscription"], "1.2": ["ack"]}[connection.version]
    connection.ack(*[first.headers[name] for name in names])
    connection.disconnect()
    assert broker.create_consumer(queue).receive().text == "unacknowledged"
