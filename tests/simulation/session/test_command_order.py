"""A command sees the effect of its connection's earlier commands, on whichever workers they take effect.

Each test writes several commands in one read, so that the broker has no time between them.
"""

import os

import pytest

from tests.support import openwire
from tests.support.openwire_client import connect_openwire_client
from tests.support.simulator import Simulator
from tests.support.stomp_memory_client import InMemoryStompClient, encode_stomp_frame
from zbroker.config.settings import DestinationPolicy, RetentionSettings, Settings, UsageSettings
from zbroker.protocols.openwire import commands

SEED_COUNT = int(os.environ.get("SIMULATION_RUNS", "20"))
SETTINGS = Settings(
    usage=UsageSettings(disk_alarm_free_bytes=0, send_fail_if_no_space=True),
    policies=(
        DestinationPolicy(destination="queue://limited", memory_limit_bytes=4096, keep_in_memory=True),
        DestinationPolicy(destination="topic://retained", retention=RetentionSettings(messages=10)),
    ),
)
NO_LOCAL_SUBSCRIPTION = {"activemq.subscriptionName": "audit", "activemq.noLocal": "true"}


class SimulatedBroker:
    """Adapts a Simulator to the scripted clients. Each new client connects to a random worker."""

    def __init__(self, seed):
        self.simulator = Simulator(seed, SETTINGS)

    @property
    def worker(self):
        return self.simulator.random.choice(self.simulator.workers)

    def run_until_idle(self):
        self.simulator.run_for(300)


@pytest.fixture(params=range(SEED_COUNT))
def broker(request):
    return SimulatedBroker(request.param)


@pytest.fixture(params=["true", "false"])
def persistent(request):
    return request.param


def create_destination(client, destination):
    """Creating a destination pauses the connection, which would hide a reordering."""
    client.send_command("SUBSCRIBE", id="setup", destination=destination)
    client.send_command("UNSUBSCRIBE", id="setup")


@pytest.mark.parametrize("queue", ["/queue/orders", "/temp-queue/replies"])
def test_browser_lists_earlier_sends(broker, persistent, queue):
    client = InMemoryStompClient(broker)
    create_destination(client, queue)
    client.send_bytes(
        encode_stomp_frame("SEND", "a", destination=queue, persistent=persistent),
        encode_stomp_frame("SEND", "b", destination=queue, persistent=persistent),
        encode_stomp_frame("SUBSCRIBE", id="1", destination=queue, browser="true"),
    )
    assert client.pop_bodies() == ["a", "b", ""]


@pytest.mark.parametrize("headers", [{}, {"activemq.subscriptionName": "late"}], ids=["plain", "durable"])
def test_subscriber_skips_earlier_sends(broker, persistent, headers):
    topic = "/topic/retained"
    offline_client = InMemoryStompClient(broker, client_id="offline")
    offline_client.send_command("SUBSCRIBE", id="1", destination=topic, **{"activemq.subscriptionName": "stored"})
    offline_client.disconnect()
    client = InMemoryStompClient(broker, client_id="publisher")
    client.send_bytes(
        encode_stomp_frame("SEND", "before", destination=topic, persistent=persistent),
        encode_stomp_frame("SUBSCRIBE", id="1", destination=topic, **headers),
        encode_stomp_frame("SEND", "after", destination=topic, persistent=persistent),
    )
    assert client.pop_bodies() == ["after"]


def test_send_uses_memory_released_by_earlier_acknowledgement(broker, persistent):
    client = InMemoryStompClient(broker)
    client.send_command("SUBSCRIBE", id="1", destination="/queue/limited", ack="client-individual")
    send = encode_stomp_frame("SEND", "x" * 5000, destination="/queue/limited", persistent=persistent)
    client.send_bytes(send)
    [(headers, _)] = client.pop_frames("MESSAGE")
    client.send_bytes(encode_stomp_frame("ACK", id=headers["ack"]), send)
    assert len(client.pop_bodies()) == 1
    client.send_bytes(send)
    assert len(client.pop_frames("ERROR")) == 1


def test_pull_without_wait_receives_earlier_send(broker, persistent):
    client = connect_openwire_client(broker)
    consumer_id = client.subscribe(prefetch_size=0)
    send = client.build_message(content=b"a", persistent=persistent == "true")
    pull = commands.MESSAGE_PULL.build_struct(consumer_id=consumer_id, timeout=-1)
    client.send_bytes(openwire.encode_frame(send) + openwire.encode_frame(pull))
    assert [message and message.get_bytes("content") for message in client.pop_messages()] == [b"a"]


def test_deletion_removes_earlier_sends_and_keeps_later_ones(broker, persistent):
    client = connect_openwire_client(broker)
    client.send(content=b"first")
    script = [
        client.build_message(content=b"before", persistent=persistent == "true"),
        commands.DESTINATION_INFO.build_struct(
            destination=commands.QUEUE.build_struct(name="orders"), operation_type=1
        ),
        client.build_message(content=b"after", persistent=persistent == "true"),
    ]
    client.send_bytes(b"".join(map(openwire.encode_frame, script)))
    client.subscribe()
    assert client.pop_bodies() == [b"after"]


def open_no_local_subscription(client):
    client.send_command("SUBSCRIBE", id="1", destination="/topic/events", **NO_LOCAL_SUBSCRIPTION)
    return client


def publish_event(client, body, in_transaction):
    if in_transaction:
        client.send_command("BEGIN", transaction="t")
        client.send_command("SEND", body, destination="/topic/events", persistent="true", transaction="t")
        client.send_command("COMMIT", transaction="t")
    else:
        client.send_command("SEND", body, destination="/topic/events", persistent="true")


@pytest.mark.parametrize("in_transaction", [False, True])
@pytest.mark.parametrize("restarts", [False, True])
def test_no_local_durable_subscription_excludes_only_its_subscribers_connection(broker, in_transaction, restarts):
    first_client = open_no_local_subscription(InMemoryStompClient(broker, client_id="app"))
    publish_event(first_client, "while subscribed", in_transaction)
    first_client.send_command("UNSUBSCRIBE", id="1")
    publish_event(first_client, "after closing the consumer", in_transaction)
    assert first_client.pop_bodies() == []
    first_client.disconnect()

    second_client = InMemoryStompClient(broker, client_id="app")
    publish_event(second_client, "from an earlier connection", in_transaction)
    second_client.disconnect()
    if restarts:
        broker.simulator.crash()

    third_client = InMemoryStompClient(broker, client_id="app")
    publish_event(third_client, "before subscribing", in_transaction)
    open_no_local_subscription(third_client)
    publish_event(InMemoryStompClient(broker), "from another client", in_transaction)
    assert third_client.pop_bodies() == ["from an earlier connection", "from another client"]
    third_client.disconnect()

    assert open_no_local_subscription(InMemoryStompClient(broker, client_id="app")).pop_bodies() == [
        "before subscribing"
    ]
