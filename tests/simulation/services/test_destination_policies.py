"""Dispatch delays, strict order, store limits, slow consumers and their advisories, on a seeded broker."""

import json

import msgspec
import pytest

from tests.support.session_client import MAX_ROUND_TRIP_MS, SessionClient
from tests.support.simulator import Simulator
from zbroker.config.settings import DestinationPolicy, Settings, UsageSettings
from zbroker.model.destination import parse_destination
from zbroker.model.message import BodyKind, Envelope, Message, MessageFormat
from zbroker.session.authenticator import Credentials

with_seeds = pytest.mark.parametrize("seed", range(4))


class PolicyClient(SessionClient):
    """Has an optional client id, and records confirmations and the error that closes it."""

    def __init__(self, simulator, client_id=""):
        self.simulator = simulator
        self.session = simulator.random.choice(simulator.workers).session_factory.create(self, "simulated", True)
        self.connection_id = f"client-{simulator.generation}-{self.session.id}"
        credentials = Credentials(self.connection_id)
        credentials.client_id = client_id
        self.session.login(credentials, None)
        self.producer = self.session.create_producer("producer")
        self.inbox = []
        self.sent_count = self.confirmed_count = 0
        self.close_error = None
        simulator.run_for(MAX_ROUND_TRIP_MS)

    def start_send(self, destination, body, is_persistent=True):
        producer_id = f"{self.connection_id}:1:1"
        envelope = Envelope(
            parse_destination(destination), producer_id, MessageFormat.STOMP, BodyKind.TEXT, is_persistent
        )
        self.sent_count += 1
        self.producer.send([Message(envelope, self.sent_count, 0, 0, body.encode())], None, self._record_confirmation)

    def send(self, destination, *bodies, is_persistent=True):
        for body in bodies:
            self.start_send(destination, body, is_persistent)
            self.simulator.run_for(MAX_ROUND_TRIP_MS)

    def _record_confirmation(self):
        self.confirmed_count += 1

    def acknowledge_inbox(self, transaction=None):
        deliveries, self.inbox = self.inbox, []
        self.session.acknowledge_all(deliveries, transaction)
        self.simulator.run_for(MAX_ROUND_TRIP_MS)

    def list_properties(self, name):
        return [delivery.message.envelope.get_properties()[name] for delivery in self.inbox]

    def close_with_error(self, error):
        self.close_error = error


def create_simulator(seed, destination="queue://>,topic://>", store_bytes=1 << 30, **policy):
    usage = UsageSettings(disk_alarm_free_bytes=0, store_bytes=store_bytes)
    return Simulator(seed, Settings(usage=usage, policies=(DestinationPolicy(destination, **policy),)))


def reload_policy(simulator, **policy):
    policies = (DestinationPolicy("queue://>,topic://>", **policy),)
    for worker in simulator.workers:
        worker.reload(msgspec.structs.replace(worker.settings, policies=policies))
    simulator.run_for(MAX_ROUND_TRIP_MS)


def subscribe_to_advisories(simulator, event):
    return PolicyClient(simulator).subscribe(f"topic://ActiveMQ.Advisory.{event}.>")


@pytest.mark.parametrize(("is_extended", "expected_bodies"), [(True, ["2"]), (False, [])])
def test_prefetch_extension_delivers_before_the_commit(is_extended, expected_bodies):
    simulator = create_simulator(0, use_prefetch_extension=is_extended)
    client = PolicyClient(simulator).subscribe("q", prefetch=1)
    client.send("q", "1", "2")
    client.acknowledge_inbox(client.session.transactions.begin("t"))
    assert client.list_bodies() == expected_bodies
    client.session.transactions.commit("t", None)
    simulator.run_for(MAX_ROUND_TRIP_MS)
    assert client.list_bodies() == ["2"]


@with_seeds
def test_dispatch_starts_at_the_required_consumer_count(seed):
    simulator = create_simulator(seed, consumers_before_dispatch=2, time_before_dispatch_ms=60_000)
    first = PolicyClient(simulator).subscribe("q")
    first.send("q", *"1234")
    browser = PolicyClient(simulator).subscribe("q", browse=True)
    assert (first.list_bodies(), browser.list_bodies()) == ([], list("1234"))
    second = PolicyClient(simulator).subscribe("q")
    assert (first.list_bodies(), second.list_bodies()) == (["1", "3"], ["2", "4"])


@pytest.mark.parametrize("policy", [{"consumers_before_dispatch": 2}, {"time_before_dispatch_ms": 1000}])
def test_dispatch_delay_times_out_and_restarts_with_the_first_consumer(policy):
    simulator = create_simulator(0, **policy)
    PolicyClient(simulator).send("q", "1")
    for _ in range(2):
        client = PolicyClient(simulator).subscribe("q")
        assert client.receive(800) is None
        assert client.receive(300) is not None
        client.crash()


@pytest.mark.parametrize("seed", range(8))
def test_strict_order_gives_all_subscribers_one_order(seed):
    simulator = create_simulator(seed, strict_order=True)
    subscribers = [PolicyClient(simulator).subscribe("topic://t") for _ in range(3)]
    subscribers += [PolicyClient(simulator, f"c{index}").subscribe("topic://t", subscription="s") for index in range(3)]
    producers = [PolicyClient(simulator) for _ in range(4)]
    for index in range(20):
        for producer in producers:
            producer.start_send("topic://t", f"{producer.connection_id} {index}", simulator.random.random() < 0.5)
            simulator.run_for(simulator.random.random())
    simulator.run_for(2 * MAX_ROUND_TRIP_MS)
    expected_bodies = subscribers[0].list_bodies()
    assert all(subscriber.list_bodies() == expected_bodies for subscriber in subscribers)
    for producer in producers:
        indexes = [int(body.split()[1]) for body in expected_bodies if body.split()[0] == producer.connection_id]
        assert (indexes, producer.confirmed_count) == (list(range(20)), 20)


@with_seeds
def test_a_confirmed_strict_order_send_has_reached_every_queue(seed):
    simulator = create_simulator(seed, strict_order=True)
    for index in range(4):
        PolicyClient(simulator, f"c{index}").subscribe("topic://VirtualTopic.t", subscription="s").crash()
    PolicyClient(simulator).subscribe("Consumer.a.VirtualTopic.t").crash()
    producer = PolicyClient(simulator)
    for count in range(1, 11):
        producer.start_send("topic://VirtualTopic.t", "x")
        for _ in range(4000):
            if producer.confirmed_count < count:
                simulator.run_for(0.05)
        depths = [queue.get_depth() for worker in simulator.workers for queue in worker.shard.queues.values()]
        assert depths == [count] * 5


@with_seeds
@pytest.mark.parametrize("policy", [{"store_limit_bytes": 100_000}, {"store_high_water_percent": 10}])
def test_a_store_limit_blocks_only_persistent_sends_until_consumption(seed, policy):
    simulator = create_simulator(seed, "q", 1_000_000, advisory_for_fast_producers=True, **policy)
    advisories = subscribe_to_advisories(simulator, "FastProducer")
    producer, other = PolicyClient(simulator), PolicyClient(simulator)
    while producer.confirmed_count == producer.sent_count < 30:
        producer.send("q", "x" * 10_000)
        simulator.run_store_maintenance()
    assert 10 <= producer.confirmed_count <= 11
    assert next(iter(policy)) in producer.producer.blocked_reason
    assert advisories.list_properties("producerId") == [f"{producer.connection_id}:1:1"]
    other.send("unlimited", "x")
    other.send("q", "x", is_persistent=False)
    assert other.confirmed_count == 2
    consumer = PolicyClient(simulator).subscribe("q")
    simulator.run_for(500)
    assert producer.confirmed_count < producer.sent_count
    consumer.acknowledge_inbox()
    simulator.run_store_maintenance()
    simulator.run_for(500)
    assert producer.confirmed_count == producer.sent_count


def test_a_store_limit_survives_a_restart_and_ends_at_a_reload():
    simulator = create_simulator(0, store_limit_bytes=25_000)
    PolicyClient(simulator).send("q", *["x" * 10_000] * 3)
    simulator.crash()
    producer = PolicyClient(simulator)
    producer.send("q", *["x" * 10_000] * 2)
    assert producer.confirmed_count < 2
    reload_policy(simulator)
    assert producer.confirmed_count == 2


@with_seeds
def test_ack_timeout_aborts_only_a_consumer_that_holds_messages(seed):
    simulator = create_simulator(seed, ack_timeout_ms=1000)
    idle, active, stalled = (PolicyClient(simulator).subscribe(name) for name in ("idle", "active", "stalled"))
    simulator.run_for(3000)
    idle.send("stalled", "1")
    simulator.run_for(800)
    assert stalled.close_error is None
    transaction = active.session.transactions.begin("t")
    for _ in range(15):
        idle.send("active", "x")
        active.acknowledge_inbox(transaction)
    assert (idle.close_error, active.close_error) == (None, None)
    assert "ack_timeout_ms" in str(stalled.close_error)
    assert PolicyClient(simulator).subscribe("stalled").list_bodies() == ["1"]


def test_a_reload_can_abort_idle_consumers_but_not_those_of_advisories():
    simulator = create_simulator(0)
    idle, advisories = PolicyClient(simulator).subscribe("q"), subscribe_to_advisories(simulator, "SlowConsumer")
    reload_policy(simulator, ack_timeout_ms=1000, abort_idle_consumers=True)
    simulator.run_for(2000)
    assert (idle.close_error is None, advisories.close_error is None) == (False, True)


@with_seeds
@pytest.mark.parametrize("destination", ["queue://q", "topic://t"])
def test_a_consumer_is_slow_only_while_messages_wait_behind_its_prefetch(seed, destination):
    simulator = create_simulator(seed, slow_consumer_timeout_ms=1000, advisory_for_slow_consumers=True)
    advisories = subscribe_to_advisories(simulator, "SlowConsumer")
    consumer = PolicyClient(simulator).subscribe(destination, prefetch=1)
    consumer.send(destination, "1")
    simulator.run_for(3000)
    assert (consumer.close_error, advisories.inbox) == (None, [])
    consumer.send(destination, "2")
    simulator.run_for(2000)
    assert "slow_consumer_timeout_ms" in str(consumer.close_error)
    assert advisories.list_properties("consumerId") == [consumer.consumer.spec.consumer_id]


@with_seeds
@pytest.mark.parametrize("destination", ["queue://q", "topic://t"])
def test_each_arrival_and_committed_acknowledgement_has_one_advisory(seed, destination):
    simulator = create_simulator(seed, advisory_for_delivery=True, advisory_for_consumed=True)
    delivered = subscribe_to_advisories(simulator, "MessageDelivered")
    consumed = subscribe_to_advisories(simulator, "MessageConsumed")
    client = PolicyClient(simulator)
    client.send(destination, "without a consumer")
    client.subscribe(destination).send(destination, "1", "2")
    assert delivered.list_properties("orignalDestination") == [destination] * 3
    assert delivered.list_properties("originBrokerURL") == ["tcp://127.0.0.1:61616"] * 3
    assert "text" not in json.loads(delivered.list_bodies()[0])["Message"]
    message_ids = [delivery.message.get_message_id() for delivery in client.inbox]
    client.acknowledge_inbox(client.session.transactions.begin("t"))
    assert not consumed.inbox
    client.session.transactions.commit("t", None)
    simulator.run_for(MAX_ROUND_TRIP_MS)
    assert consumed.list_properties("orignalMessageId") == message_ids


def test_a_slow_wildcard_consumer_is_reported_once_for_the_destination_that_it_holds():
    simulator = create_simulator(0, advisory_for_slow_consumers=True)
    advisories = PolicyClient(simulator).subscribe("topic://ActiveMQ.Advisory.SlowConsumer.Topic.t.a")
    consumer = PolicyClient(simulator).subscribe("topic://t.>", prefetch=1)
    consumer.send("topic://t.a", "1", "2")
    simulator.run_for(2000)
    assert (len(advisories.inbox), consumer.close_error) == (1, None)


def test_a_producer_is_fast_when_its_queue_pages_out():
    simulator = create_simulator(0, "q", memory_limit_bytes=100_000, advisory_for_fast_producers=True)
    advisories = subscribe_to_advisories(simulator, "FastProducer")
    producer = PolicyClient(simulator)
    producer.send("q", *["x" * 10_000] * 5)
    assert not advisories.inbox
    producer.send("q", *["x" * 10_000] * 5)
    assert set(advisories.list_properties("producerId")) == {f"{producer.connection_id}:1:1"}


def test_message_advisories_are_off_by_default():
    simulator = create_simulator(0, pending_message_limit=1)
    observers = [
        subscribe_to_advisories(simulator, f"Message{event}") for event in ("Delivered", "Consumed", "Discarded")
    ]
    client = PolicyClient(simulator).subscribe("topic://t", prefetch=1)
    client.send("topic://t", *"1234")
    client.acknowledge_inbox()
    assert not any(observer.inbox for observer in observers)


def test_a_discarded_advisory_has_the_count_and_the_body():
    simulator = create_simulator(
        0, "topic://t", pending_message_limit=1, advisory_for_discarded=True, include_body_for_advisory=True
    )
    advisories = subscribe_to_advisories(simulator, "MessageDiscarded")
    client = PolicyClient(simulator).subscribe("topic://t", prefetch=1)
    client.send("topic://t", *"1234")
    assert [json.loads(body)["Message"]["text"] for body in advisories.list_bodies()] == ["2", "3"]
    assert advisories.list_properties("discardedCount") == [1, 2]
    assert advisories.list_properties("consumerId") == [client.consumer.spec.consumer_id] * 2


@with_seeds
def test_only_a_subscription_that_stays_offline_is_deleted(seed):
    simulator = Simulator(seed, Settings(usage=UsageSettings(disk_alarm_free_bytes=0), offline_durable_timeout_ms=5000))

    def open_subscription(client_id):
        return PolicyClient(simulator, client_id).subscribe("topic://t", subscription="s")

    open_subscription("offline").crash()
    open_subscription("returning").crash()
    open_subscription("online").send("topic://t", "1")
    simulator.run_for(3000)
    open_subscription("returning").crash()
    simulator.run_for(3000)
    assert simulator.count_drops() == 1
    simulator.crash()
    assert [open_subscription(name).list_bodies() for name in ("offline", "returning", "online")] == [[], ["1"], ["1"]]
