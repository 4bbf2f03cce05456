"""Seeded simulations of partitions, power failures and migrating consumers. SIMULATION_RUNS sets the seed count."""

import itertools
import os
from collections import Counter

import pytest

from tests.support.actors import ConsumerActor, DeliveryChecker, ProducerActor, TransactionalForwarderActor
from tests.support.simulated_admin import send_admin_request, start_task
from tests.support.simulated_network import SimulatedNetwork
from zbroker.config.settings import DestinationPolicy
from zbroker.management import requests

pytestmark = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")

SEEDS = range(int(os.environ.get("SIMULATION_RUNS", "10")))
TARGETS_BY_DESTINATION = {
    "queue://work.a": ["work.a"],
    "queue://work.b": ["work.b"],
    "topic://VirtualTopic.news": ["first", "second", "Consumer.x.VirtualTopic.news"],
}
TOPOLOGIES = {
    "mesh": (["=".join(pair) for pair in itertools.combinations("abcd", 2)], 1),
    "mesh with unlimited TTL": ([">".join(pair) for pair in itertools.permutations("abc", 2)], -1),
    "chain": (["a=b", "b=c", "c=d"], 3),
    "one-way ring": (["a>b", "b>c", "c>a"], 2),
    "hub": (["b=a", "c=a", "d=a"], 2),
}
# Every broker is within the TTL of broker a, but a message that has left it needs a return to reach all others.
RETURN_TOPOLOGIES = [
    (["a>b"], 1),
    (["a>b", "b>c"], 2),
    (["a>b", "a>c", "b>d", "c>d"], 2),
    (["a>b", "b=c", "c>d"], -1),
    (["b=a", "c=a"], 1),
]


class PersistentProducerActor(ProducerActor):
    """A producer that sends only persistent messages."""

    def build_message(self, destination, body, persistent=True, **fields):
        return super().build_message(destination, body, True, **fields)


class ConfirmingConsumerActor(ConsumerActor):
    """A consumer that records when the broker has confirmed each acknowledgement."""

    def handle_delivery(self, delivery, entry):
        """Without the confirmation, a duplicate would be indistinguishable from a redelivery."""
        super().handle_delivery(delivery, entry)
        self.connection.submit_command(
            lambda session: session.enqueue_result(lambda: self.checker.ack_confirmed.add(entry))
        )


class RoamingConsumerActor(ConfirmingConsumerActor):
    """A consumer that reconnects to a random broker each time."""

    def __init__(self, simulators, *arguments):
        self._simulators = simulators
        super().__init__(simulators[0], *arguments)

    def connect(self):
        self.simulator = self.random.choice(self._simulators)
        super().connect()


class AckRecordingForwarderActor(TransactionalForwarderActor):
    """A transactional forwarder that records each input as acknowledged."""

    def handle_delivery(self, delivery, entry):
        self.checker.ack_sent.add(entry)
        super().handle_delivery(delivery, entry)


class MoveTrackingConsumerActor(RoamingConsumerActor):
    """A roaming consumer that identifies a message by its body, whichever queue it was moved to."""

    def get_delivery_key(self, delivery):
        return "from", super().get_delivery_key(delivery)[1]


def create_network(seed, **settings):
    links, ttl = list(TOPOLOGIES.values())[seed % len(TOPOLOGIES)]
    brokers = SimulatedNetwork(*links, seed=seed, settings=settings, message_ttl=ttl, consumer_ttl=ttl, prefetch=20)
    return brokers, list(brokers.simulators.values()), DeliveryChecker()


def inject_fault(brokers, has_power_failures=True):
    random = brokers.random
    brokers.run_for(random.choice([5, 60, 120]))
    if has_power_failures and random.random() < 0.4:
        random.choice(list(brokers.simulators.values())).crash()
    else:
        link = random.choice(list(brokers.links.values()))
        link.partition(detection_delay_ms=random.choice([0, 100]))
        brokers.scheduler.call_later(random.choice([1, 150]), link.restore)


def assert_all_consumed(brokers, checker, actors):
    for actor in actors:
        actor.is_quiescing = True
    progress = None
    while progress != (progress := (sum(checker.delivery_counts.values()), len(checker.expected_persistent))):
        brokers.run_for(700)

    assert not any(actor.unconfirmed for actor in actors if isinstance(actor, ProducerActor))
    assert len(checker.expected_persistent) > 20
    assert (checker.expected_persistent | checker.expected_non_persistent) - checker.ack_sent == set()
    assert brokers.get_queue_depths() == {}
    assert [in_doubt for name in brokers.simulators for in_doubt in brokers.get_network_status(name, "in_doubt")] == []
    forwarded_count = brokers.count_forwarded_messages()
    brokers.run_until_idle()
    assert brokers.count_forwarded_messages() == forwarded_count
    for simulator in brokers.simulators.values():  # the journals must be empty too
        simulator.run_for(2000)
        simulator.crash()
    for actor in actors:
        actor.is_stopped = True
    brokers.run_until_idle()
    assert brokers.get_queue_depths() == {}


@pytest.mark.parametrize("seed", SEEDS)
def test_every_message_arrives_once_and_none_is_stranded(seed):
    has_power_failures = seed % 4 != 3
    low_memory_policy = DestinationPolicy(destination="work.a", memory_limit_bytes=8000, keep_in_memory=True)
    brokers, simulators, checker = create_network(seed, b={"policies": (low_memory_policy,)})
    actors = [
        ConfirmingConsumerActor(simulators[1], checker, "first", "topic://VirtualTopic.>", durable=True),
        ConfirmingConsumerActor(simulators[-1], checker, "second", "topic://VirtualTopic.news", durable=True),
        RoamingConsumerActor(simulators, checker, "virtual", "Consumer.x.VirtualTopic.news"),
    ]
    for actor in actors:
        actor.is_quiescing = True
    brokers.run_until_idle()  # a subscription receives only messages sent after its demand has propagated
    for actor in actors:
        actor.is_quiescing = False
    producer_class = PersistentProducerActor if has_power_failures else ProducerActor
    actors += [
        producer_class(simulator, checker, f"sender{index}", TARGETS_BY_DESTINATION)
        for index, simulator in enumerate(simulators[:2])
    ]
    actors += [
        RoamingConsumerActor(simulators, checker, "plain", "work.a"),
        RoamingConsumerActor(simulators, checker, "wildcard", "work.*"),
    ]
    for _ in range(8):
        inject_fault(brokers, has_power_failures)
    assert_all_consumed(brokers, checker, actors)


@pytest.mark.parametrize("seed", SEEDS)
def test_messages_return_to_consumers_that_no_forward_route_reaches(seed):
    links, ttl = RETURN_TOPOLOGIES[seed % len(RETURN_TOPOLOGIES)]
    brokers = SimulatedNetwork(*links, seed=seed, message_ttl=ttl, consumer_ttl=ttl, prefetch=20)
    simulators, checker = list(brokers.simulators.values()), DeliveryChecker()
    virtual_queue = "Consumer.x.VirtualTopic.news"
    brokers.create_subscriber("a", f"/queue/{virtual_queue}").disconnect()
    destinations = {"queue://work.a": ["work.a"], "topic://VirtualTopic.news": [virtual_queue]}
    actors = [PersistentProducerActor(simulators[0], checker, "sender", destinations)]
    actors += [
        RoamingConsumerActor(simulators, checker, "wildcard", "work.*"),
        RoamingConsumerActor(simulators, checker, "virtual", virtual_queue),
    ]
    for _ in range(12):
        inject_fault(brokers)
    assert_all_consumed(brokers, checker, actors)


@pytest.mark.parametrize("seed", SEEDS)
def test_transactional_forwarders_produce_one_output_per_input_across_links(seed):
    brokers, simulators, checker = create_network(seed)
    actors = [
        PersistentProducerActor(simulators[0], checker, "sender", {"queue://input": ["input"]}),
        AckRecordingForwarderActor(simulators[1], checker, "near", "input", ["output"]),
        AckRecordingForwarderActor(simulators[-1], checker, "far", "input", ["output"]),
        RoamingConsumerActor(simulators, checker, "reader", "output"),
    ]
    for _ in range(8):
        inject_fault(brokers)
    assert_all_consumed(brokers, checker, actors)
    outputs = Counter(body.partition(" by ")[0] for destination, body in checker.ack_sent if destination == "output")
    assert outputs == {body: 1 for destination, body in checker.delivery_counts if destination == "input"}


@pytest.mark.parametrize("seed", SEEDS)
def test_moves_concurrent_with_forwarding_neither_lose_nor_duplicate_messages(seed):
    brokers, simulators, checker = create_network(seed)
    actors = [
        PersistentProducerActor(simulators[0], checker, "sender", {"queue://from": ["from"]}),
        MoveTrackingConsumerActor(simulators, checker, "before", "from"),
        MoveTrackingConsumerActor(simulators, checker, "after", "to"),
    ]
    moves = []
    for _ in range(8):
        for simulator in simulators:
            if entry := simulator.workers[0].catalog.entries.get("queue://from"):
                move = requests.RemoveMessages(
                    "move", entry.queue_id, entry.key, requests.MessageFilter(), None, "queue://to"
                )
                moves.append(
                    start_task(send_admin_request(simulator, entry.worker_index, move, requests.RemovalResult))
                )
        inject_fault(brokers)
    assert_all_consumed(brokers, checker, actors)
    assert any(outcome and outcome.count for outcomes in moves for outcome, _ in outcomes)
