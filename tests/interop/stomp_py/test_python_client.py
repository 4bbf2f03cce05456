from contextlib import closing
from queue import SimpleQueue

import pytest
import stomp

from tests.support.broker import TIMEOUT_S
from tests.support.python_client import get_bodies, receive_messages
from tests.support.stomp_socket_client import StompConnectionFactory


class FrameListener(stomp.ConnectionListener):
    """A stomp.py listener that queues received MESSAGE frames."""

    def __init__(self):
        self.frames = SimpleQueue()

    def on_message(self, frame):
        self.frames.put(frame)


def test_stomp_py_and_the_native_client_exchange_messages_through_eight_workers(server, connection, name):
    listener = FrameListener()
    stomp_connection = stomp.Connection12([("127.0.0.1", server.stomp_port)], auto_content_length=False)
    stomp_connection.set_listener("", listener)
    stomp_connection.connect(wait=True)
    try:
        stomp_connection.subscribe(f"/queue/{name}.out.*", "1")
        for number in range(16):
            queue = f"{name}.in.{number}"
            stomp_connection.send(
                f"/queue/{queue}", "héllo", headers={"colour": "a:b", "reply-to": f"/queue/{name}.out.{number}"}
            )
            [request] = receive_messages(connection.consumer(queue), 1)
            assert (request.body, request.properties) == ("héllo", {"colour": "a:b"})
            connection.reply(request, "wörld", {"number": number})
            frame = listener.frames.get(timeout=TIMEOUT_S)
            assert (frame.body, frame.headers["number"]) == ("wörld", str(number))
    finally:
        stomp_connection.disconnect()


@pytest.mark.parametrize("prefetch", [0, 1, 100])
def test_text_that_is_not_utf8_is_dead_lettered_and_can_be_read_there(server, connection, name, prefetch):
    queue = f"individual-dlq.{name}"
    with closing(StompConnectionFactory(server.stomp_port)) as broker:
        sender = broker.connect()
        sender.write(f"SEND\ndestination:/queue/{queue}\n\n".encode() + b"\xff\xfe\0")
        sender.send(f"/queue/{queue}", "good")
    assert get_bodies(connection.browse(queue))[0] == b"\xff\xfe"
    assert get_bodies(receive_messages(connection.consumer(queue, prefetch=prefetch), 1)) in (["good"], [b"good"])
    [dead_letter] = receive_messages(connection.consumer(f"ActiveMQ.DLQ.Queue.{queue}"), 1)
    assert dead_letter.body == b"\xff\xfe"
    assert "UTF-8" in dead_letter.properties["dlqDeliveryFailureCause"]
