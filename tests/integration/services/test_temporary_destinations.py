"""Temporary queues and topics belong to one connection."""

import pytest

KINDS = pytest.mark.parametrize("kind", ["temp-queue", "temp-topic"])


def get_remote_name(broker, owner, queue, temporary):
    owner.send(queue, "", {"reply-to": temporary})
    return broker.create_consumer(queue).receive().headers["reply-to"]


@KINDS
def test_same_name_on_two_connections_is_two_destinations(broker, kind):
    clients = {text: broker.create_consumer(f"/{kind}/replies") for text in "ab"}
    for text, client in clients.items():
        client.send(f"/{kind}/replies", text)
    assert [client.receive().text for client in clients.values()] == ["a", "b"]


@KINDS
@pytest.mark.parametrize("pattern", ["{}", "/queue/elsewhere,{}"], ids=["alone", "in a composite"])
def test_other_connections_cannot_subscribe(broker, client, queue, kind, pattern):
    destination = pattern.format(get_remote_name(broker, client, queue, f"/{kind}/replies"))
    error = broker.connect().expect_error("SUBSCRIBE", {"id": "1", "destination": destination})
    assert "only by the connection that created it" in error.text


@KINDS
def test_wildcard_does_not_reach_temporary_destinations(broker, kind):
    broker.create_consumer(f"/{kind}/replies")
    error = broker.connect().expect_error("SUBSCRIBE", {"id": "1", "destination": f"/remote-{kind}/>"})
    assert error.headers["code"] == "invalid-destination"


@KINDS
def test_send_is_rejected_after_the_owner_disconnects(broker, client, queue, kind):
    replies = get_remote_name(broker, client, queue, f"/{kind}/replies")
    responder = broker.connect()
    responder.send(replies, "in time")
    client.disconnect()
    assert "does not exist" in responder.expect_error("SEND", {"destination": replies}).text


def test_temporary_queue_keeps_a_reply_until_its_owner_subscribes(broker, client, queue):
    replies = get_remote_name(broker, client, queue, "/temp-queue/replies")
    broker.connect().send(replies, "early", {"persistent": "true"})
    client.unsubscribe(client.subscribe("/temp-queue/replies", ack="client"))
    client.subscribe("/temp-queue/replies")
    assert [(message.text, message.is_redelivered) for message in client.receive_messages(2)] == [
        ("early", False),
        ("early", True),
    ]
