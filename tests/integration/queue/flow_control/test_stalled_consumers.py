"""A consumer that does not read has bounded output, and consumes only what reached its socket."""

import json
import socket
from urllib.request import urlopen

import pytest

from tests.support.broker import wait_until
from tests.support.flow_control import KIB, MIB, FlowControlBroker
from tests.support.stomp_socket_client import encode_frame

QUEUE_COUNT = 60
MESSAGES_PER_QUEUE = 8
BODY_BYTES = 128 * KIB
MAX_SOCKET_BYTES = 8 * MIB  # the capacity of the kernel's socket buffers


def fetch_json(broker, path):
    with urlopen(broker.http_uri + path) as response:
        return json.load(response)


def get_unsent_bytes(broker):
    return max(item["unsent_bytes"] for item in fetch_json(broker, "/api/connections")["items"])


@pytest.mark.parametrize("layout", ["w1", "w3"])
@pytest.mark.parametrize("names", [["orders.>"], [f"orders.{index}" for index in range(QUEUE_COUNT)]], ids=len)
def test_stalled_auto_consumer_loses_only_messages_in_its_socket_buffers(tmp_path, layout, names):
    with FlowControlBroker(tmp_path, layout, "", http=True) as broker:
        producer = broker.stomp.connect()
        for index in range(QUEUE_COUNT):
            producer.send_all(f"/queue/orders.{index}", ["x" * BODY_BYTES] * MESSAGES_PER_QUEUE, {"persistent": "true"})

        with socket.create_connection(("127.0.0.1", broker.stomp_port)) as stalled:
            subscriptions = [encode_frame("SUBSCRIBE", {"destination": f"/queue/{name}", "id": name}) for name in names]
            stalled.sendall(b"".join([encode_frame("CONNECT", {"accept-version": "1.2"}), *subscriptions]))
            wait_until(lambda: fetch_json(broker, "/api/status")["totals"]["consumers"] >= len(names))
            assert wait_until(lambda: get_unsent_bytes(broker)) < 2 * MIB

        expected_count = QUEUE_COUNT * MESSAGES_PER_QUEUE - MAX_SOCKET_BYTES // BODY_BYTES
        reader = broker.stomp.connect()
        reader.subscribe("/queue/orders.>")
        assert len({frame.headers["message-id"] for frame in reader.receive_messages(expected_count)}) == expected_count
