"""Races between commands, reproduced deterministically on the in-memory broker."""

from types import SimpleNamespace

import pytest

from tests.support.openwire_client import InMemoryBroker
from tests.support.simulated_network import SimulatedNetwork
from tests.support.simulator import Simulator
from tests.support.stomp_memory_client import InMemoryStompClient, encode_stomp_frame
from zbroker.config.settings import DestinationPolicy, RedeliverySettings, Settings, UsageSettings, VirtualTopicSettings
from zbroker.model.destination import parse_destination
from zbroker.session.authenticator import Credentials
from zbroker.session.listener import SessionListener


def create_consumer(broker, destination, **headers):
    client = InMemoryStompClient(broker)
    client.send_command("SUBSCRIBE", id=1, destination=destination, **headers)
    return client


@pytest.fixture
def full_broker():
    """A broker whose queue `full` blocks producers."""
    broker = InMemoryBroker(
        policies=(DestinationPolicy(destination="queue://full", memory_limit_bytes=10_000, keep_in_memory=True),)
    )
    InMemoryStompClient(broker).send_command("SEND", "filler".ljust(11_000), destination="/queue/full")
    return broker


def commit_to_full_queue(client):
    client.send_command("BEGIN", transaction="t")
    client.send_command("SEND", "committed", destination="/queue/full", transaction="t")
    client.send_command("COMMIT", transaction="t")


def test_send_does_not_overtake_a_commit_that_is_blocked(full_broker):
    producer = InMemoryStompClient(full_broker)
    commit_to_full_queue(producer)
    producer.send_command("SEND", "later", destination="/queue/full")
    reader = create_consumer(full_broker, "/queue/full")
    full_broker.advance_clock(1000)
    assert reader.pop_bodies() == ["filler", "committed", "later"]


def test_disconnect_behind_a_waiting_commit_frees_its_messages_and_client_id(full_broker):
    closing_client = InMemoryStompClient(full_broker, client_id="me")
    closing_client.send_command("SUBSCRIBE", id=1, destination="/queue/full", ack="client")
    commit_to_full_queue(closing_client)
    closing_client.send_command("DISCONNECT")
    closing_client.disconnect()
    assert InMemoryStompClient(full_broker, client_id="me").pop_frames("CONNECTED")
    reader = create_consumer(full_broker, "/queue/full")
    full_broker.advance_clock(1000)
    assert reader.pop_bodies() == ["filler", "committed"]


def test_send_does_not_overtake_a_commit_that_creates_the_dead_letter_queue():
    broker = InMemoryBroker()
    reader, client = create_consumer(broker, "/queue/out"), create_consumer(broker, "/queue/in", ack="client")
    client.send_command("SEND", "poison", destination="/queue/in")
    [(headers, _)] = client.pop_frames("MESSAGE")
    client.send_bytes(
        encode_stomp_frame("BEGIN", transaction="t"),
        encode_stomp_frame("NACK", id=headers["ack"], transaction="t"),
        encode_stomp_frame("SEND", "committed", destination="/queue/out", transaction="t"),
        encode_stomp_frame("COMMIT", transaction="t"),
        encode_stomp_frame("SEND", "later", destination="/queue/out"),
    )
    assert reader.pop_bodies() == ["committed", "later"]


def test_cumulative_ack_after_an_abort_covers_the_deliveries_of_the_transaction():
    broker = InMemoryBroker()
    client = create_consumer(broker, "/queue/q", ack="client")
    client.send_bytes(*[encode_stomp_frame("SEND", body, destination="/queue/q") for body in "abc"])
    ids = [headers["ack"] for headers, _ in client.pop_frames("MESSAGE")]
    client.send_command("BEGIN", transaction="t")
    client.send_bytes(
        encode_stomp_frame("ACK", id=ids[0], transaction="t"), encode_stomp_frame("ACK", id=ids[1], transaction="t")
    )
    client.send_command("ABORT", transaction="t")
    client.send_command("ACK", id=ids[1])
    client.disconnect()
    assert create_consumer(broker, "/queue/q").pop_bodies() == ["c"]


def test_patterns_that_differ_only_after_the_final_wildcard_do_not_disturb_each_other():
    broker = InMemoryBroker()
    remaining_subscriber = create_consumer(broker, "/topic/a.>")
    create_consumer(broker, "/topic/a.>.b").disconnect()
    InMemoryStompClient(broker).send_command("SEND", "event", destination="/topic/a.x")
    assert remaining_subscriber.pop_bodies() == ["event"]
    remaining_subscriber.disconnect()


def test_any_composite_has_a_valid_advisory_topic():
    broker = InMemoryBroker()
    subscriber = create_consumer(broker, "/topic/ActiveMQ.Advisory.Consumer.>")
    create_consumer(broker, "/queue/a,/topic///x").disconnect()
    assert [headers["consumerCount"] for headers, _ in subscriber.pop_frames("MESSAGE")] == ["1", "0"]


@pytest.mark.parametrize("seed", range(12))
def test_temporary_queue_survives_another_connections_delete_that_races_its_creation(seed):
    simulator = Simulator(seed, Settings(usage=UsageSettings(disk_alarm_free_bytes=0)))
    owner, other_session = (
        simulator.workers[index].session_factory.create(SessionListener(), "simulated", True) for index in (0, -1)
    )
    owner.login(Credentials("owner"), None)
    other_session.login(Credentials("other_session"), None)
    simulator.run_for(50)
    for index in range(5):
        queue = parse_destination(f"temp-queue://t{index}")
        owner.create_destination(queue, None)
        simulator.run_for(simulator.random.random())
        other_session.delete_destination(queue, None)
        simulator.run_for(100)
        assert all(queue.qualified_name in worker.catalog.entries for worker in simulator.workers)


@pytest.mark.parametrize(("topic", "bodies"), [("/topic/first", ["again"]), ("/topic/other", [])])
def test_a_delayed_redelivery_reaches_its_subscription_but_not_a_replacement_on_another_topic(topic, bodies):
    broker = InMemoryBroker(policies=(DestinationPolicy(destination="topic://>", redelivery=RedeliverySettings()),))
    durable = {"id": 1, "activemq.subscriptionName": "s", "ack": "client"}
    client = InMemoryStompClient(broker, client_id="app")
    client.send_command("SUBSCRIBE", destination="/topic/first", **durable)
    client.send_command("SEND", "again", destination="/topic/first", persistent="true")
    client.send_command("NACK", id=client.pop_frames("MESSAGE")[0][0]["ack"])
    client.send_command("UNSUBSCRIBE", id=1)
    client.send_command("SUBSCRIBE", destination=topic, **durable)
    broker.advance_clock(2000)
    assert client.pop_bodies() == bodies


@pytest.mark.parametrize("source", ["Consumer.A.VirtualTopic.t", "Consumer.*.VirtualTopic.t"])
@pytest.mark.parametrize("seed", range(20))
def test_every_worker_has_the_selectors_of_a_virtual_topic_before_the_receipt(seed, source):
    settings = {"a": {"virtual_topics": (VirtualTopicSettings(selector_aware=True),)}}
    network = SimulatedNetwork(("a>b", {}), seed=seed, settings=settings)
    network.create_subscriber("a", "/queue/Consumer.A.VirtualTopic.t")
    workers = network.simulators["a"].workers
    client = InMemoryStompClient(SimpleNamespace(worker=workers[0], run_until_idle=lambda: None))
    network.run_until_idle()
    for command, count in [("SUBSCRIBE", 2), ("UNSUBSCRIBE", 1)] * 5:
        client.send_command(command, id=1, destination=f"/queue/{source}", receipt="r")
        while not client.pop_frames("RECEIPT"):
            network.run_for(0.02)
        entries = [worker.catalog.entries["queue://Consumer.A.VirtualTopic.t"] for worker in workers]
        assert [len(entry.consumer_selectors) for entry in entries] == [count] * len(workers)
