"""Dispatch before the sync, through lost connections and power loss. Each invariant is also shown to be checked.

SIMULATION_RUNS sets the seed count.
"""

import os
from functools import partial

import pytest
from msgspec.structs import replace

from tests.support.actors import ConsumerActor, DeliveryChecker, ProducerActor, TransactionalForwarderActor
from tests.support.simulator import Simulator
from zbroker.config.replication import ReplicationSettings
from zbroker.config.settings import DestinationPolicy, Settings, UsageSettings
from zbroker.ipc.commands import AcknowledgeProvisional, EnqueueUnsynced
from zbroker.model.fatal import FatalError
from zbroker.services.pipeline import CommitPipeline
from zbroker.store import requests

TARGETS_BY_DESTINATION = {
    "queue://a": ["a"],
    "queue://b": ["b"],
    "queue://a,b": ["a", "b"],
    "queue://shared": ["shared"],
    "queue://input": ["input"],
    "topic://events": ["durable"],
}
DEFAULT_SEED_COUNT = 16
SETTINGS = Settings(
    data_directory="/data",
    usage=UsageSettings(disk_alarm_free_bytes=0),
    policies=tuple(DestinationPolicy(destination=name, delivery_limit=0) for name in ("queue://>", "topic://>")),
)
REPLICATED_SETTINGS = replace(SETTINGS, replication=ReplicationSettings(uri="etcd://127.0.0.1:2379/group"))

pytestmark = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")


class SlowDiskSimulator(Simulator):
    """Syncs take long enough for consumers to acknowledge first."""

    def submit_to_store(self, worker_index, frame):
        self.schedule_arrival(("disk", worker_index), partial(super().submit_to_store, worker_index, frame))


class EarlyDispatchChecker(DeliveryChecker):
    def __init__(self, is_replicated):
        super().__init__()
        self._is_replicated = is_replicated
        self.transactional_bodies = set()
        self.early_delivery_count = 0
        self.early_confirmation_count = 0

    def record_delivery(self, delivery_key, message, connection):
        super().record_delivery(delivery_key, message, connection)
        if message.store_id < 0:
            self.early_delivery_count += 1
            assert not self._is_replicated, "a replica group dispatched a message before its sync"
            assert delivery_key[1] not in self.transactional_bodies, "a transaction was dispatched before its sync"


class SynchronousProducer(ProducerActor):
    """Keeps a few sends in flight, and checks each confirmation at the instant it arrives."""

    def __init__(self, simulator, checker, name):
        super().__init__(simulator, checker, name, TARGETS_BY_DESTINATION)
        self._max_in_flight = self.random.choice([1, 1, 3])
        self._first_attempts = {}  # by body; the journal sets their store ids

    def connect(self):
        self._first_attempts = {}
        self._resent_bodies = set(self.unconfirmed)
        super().connect()

    def step(self):
        while not self.is_quiescing and len(self.unconfirmed) < self._max_in_flight:
            body = f"{self.name}/{next(self._message_numbers)}"
            self.unconfirmed[body] = self.build_message(self.random.choice(list(TARGETS_BY_DESTINATION)), body)
            if self.random.random() < 0.1:
                self.checker.transactional_bodies.add(body)
            self._send(body)

    def _send(self, body):
        message, producer = self.unconfirmed[body].copy(), self._producer
        if body not in self._resent_bodies:
            self._first_attempts[body] = message

        def send(session):
            on_confirmed = partial(self._on_confirmed, body)
            if body in self.checker.transactional_bodies:
                producer.send([message], session.transactions.begin(body), None)
                self.commit(session, body, on_confirmed)
            else:
                self.send_without_transaction(session, producer, message, on_confirmed)

        self.connection.submit_command(send)

    def send_without_transaction(self, session, producer, message, on_confirmed):
        producer.send([message], None, on_confirmed)

    def commit(self, session, name, on_confirmed):
        session.transactions.commit(name, on_confirmed)

    def _is_safe(self, body, message):
        targets = TARGETS_BY_DESTINATION[message.envelope.destination.qualified_name]
        return message.store_id > 0 or all((target, body) in self.checker.ack_sent for target in targets)

    def _on_confirmed(self, body):
        if body in self._first_attempts:
            message = self._first_attempts[body]
            assert self._is_safe(body, message), "a confirmed message is neither on disk nor acknowledged"
            self.checker.early_confirmation_count += not message.store_id
            for earlier_body, earlier in self._first_attempts.items():
                if earlier_body == body:
                    break
                assert self._is_safe(earlier_body, earlier), "a confirmation overtook an earlier send"
            del self._first_attempts[body]
        targets = TARGETS_BY_DESTINATION[self.unconfirmed.pop(body).envelope.destination.qualified_name]
        self.checker.expected_persistent.update((target, body) for target in targets)


class PromptConsumer(ConsumerActor):
    """Usually settles a delivery at once."""

    def on_deliveries(self, deliveries):
        super().on_deliveries(deliveries)
        if self.random.random() < 0.8:
            self.simulator.call_later_unless_crashed(self.random.random() * 0.1, partial(self._settle, self.connection))

    def _settle(self, connection):
        if connection is self.connection and connection.is_open:
            self.step()


def list_nonempty_queues(simulator):
    queues = [queue for worker in simulator.workers for queue in worker.shard.queues.values()]
    return [queue.destination.name for queue in queues if queue.get_depth() and queue.destination.name != "output"]


def run_simulation(seed, simulator_class=SlowDiskSimulator, producer_class=SynchronousProducer, settings=SETTINGS):
    simulator, checker = simulator_class(seed, settings), EarlyDispatchChecker(bool(settings.replication.uri))
    durable = PromptConsumer(simulator, checker, "durable", "topic://events", durable=True, checks_order=True)
    durable.is_quiescing = True
    simulator.run_for(300)  # a subscription gets only what is sent once it exists
    durable.is_quiescing = False
    producers = [producer_class(simulator, checker, f"sender{index}") for index in range(3)]
    actors = [
        durable,
        *producers,
        *(PromptConsumer(simulator, checker, name, name, checks_order=True) for name in "ab"),
        *(PromptConsumer(simulator, checker, name, "shared,other", rejects_messages=True) for name in "xy"),
        PromptConsumer(simulator, checker, "dead-letters", "ActiveMQ.DLQ"),
        TransactionalForwarderActor(simulator, checker, "forwarder", "input", ["output"]),
    ]
    for _ in range(6):
        simulator.run_for(simulator.random.choice([60, 150, 250]))
        simulator.crash()
    for actor in actors:
        actor.is_quiescing = True
    simulator.run_for(1500)
    for _ in range(20):  # the forwarder moves few messages per sync
        if list_nonempty_queues(simulator):
            simulator.run_for(500)

    assert not any(producer.unconfirmed for producer in producers)
    for target, body in checker.expected_persistent:
        if target not in ("input", "output"):
            assert {(target, body), (f"ActiveMQ.DLQ from {target}", body)} & checker.ack_sent, f"{body} was lost"
    assert list_nonempty_queues(simulator) == []
    return checker


@pytest.mark.parametrize("seed", range(int(os.environ.get("SIMULATION_RUNS", DEFAULT_SEED_COUNT))))
def test_invariants_hold_through_power_loss(seed):
    assert run_simulation(seed).early_delivery_count > 0


def test_sends_are_confirmed_by_acknowledgement_before_the_sync():
    assert run_simulation(0).early_confirmation_count > 10


def test_replica_group_dispatches_only_synced_messages():
    assert run_simulation(0, settings=REPLICATED_SETTINGS).early_delivery_count == 0


# Injected faults


class PrematureConfirmationSimulator(SlowDiskSimulator):
    """Reports an acknowledgement as soon as a message reaches its queue."""

    def _start(self):
        super()._start()
        for worker in self.workers:
            worker.channels.register_handler(EnqueueUnsynced, partial(self._enqueue_and_acknowledge, worker))

    @staticmethod
    def _enqueue_and_acknowledge(worker, command):
        for message in command.batch.messages:
            origin = worker.channels.get_id_allocator(-message.store_id)
            worker.channels.send(origin, AcknowledgeProvisional(message.store_id))
        worker.shard._on_enqueue_unsynced(command)


def create_record_filter(edit_record):
    class RecordFilterSimulator(SlowDiskSimulator):
        def submit_to_store(self, worker_index, frame):
            decoded = requests.decode_requests(frame)
            for request in decoded:
                if isinstance(request, requests.WriteRequest):
                    edit_record(request)
            super().submit_to_store(worker_index, requests.encode(decoded))

    return RecordFilterSimulator


def remove_deduplication_entries(record):
    record.sequence_ranges = [each for each in record.sequence_ranges if each.producer_id.startswith("\0")]


def remove_early_dispatch_state(record):
    record.sequence_ranges = [each for each in record.sequence_ranges if not each.producer_id.startswith("\0")]


def remove_unbounded_watermarks(record):
    record.delivery_watermarks = {key: value for key, value in record.delivery_watermarks.items() if value < 1 << 40}


class UnorderedProducer(SynchronousProducer):
    """Gives each send a pipeline of its own."""

    def send_without_transaction(self, session, producer, message, on_confirmed):
        pipeline = CommitPipeline(self.connection.worker.channels, self.connection.worker.store, self.connection)
        pipeline.early_dispatch.is_enabled = True
        session.publish_controller.pipeline = pipeline
        super().send_without_transaction(session, producer, message, on_confirmed)


class EarlyCommitProducer(SynchronousProducer):
    def commit(self, session, name, on_confirmed):
        super().commit(session, name, on_confirmed)
        if (batch := session.publish_controller.pipeline._open_batch) is not None:
            batch.may_dispatch_early = True


class ReplicationUnawareProducer(SynchronousProducer):
    """Re-enables the early dispatch that a replica group prevents."""

    def send_without_transaction(self, session, producer, message, on_confirmed):
        super().send_without_transaction(session, producer, message, on_confirmed)
        if (batch := session.publish_controller.pipeline._open_batch) is not None:
            batch.may_dispatch_early = True


def get_root_cause(error):
    return error if error.__cause__ is None else get_root_cause(error.__cause__)


@pytest.mark.parametrize(
    ("fault", "expected_violation"),
    [
        ({"simulator_class": PrematureConfirmationSimulator}, "neither on disk nor acknowledged"),
        ({"producer_class": UnorderedProducer}, "overtook an earlier send"),
        ({"simulator_class": create_record_filter(remove_deduplication_entries)}, "after its acknowledgement was"),
        ({"simulator_class": create_record_filter(remove_early_dispatch_state)}, "not marked redelivered"),
        ({"simulator_class": create_record_filter(remove_unbounded_watermarks)}, "not marked redelivered"),
        ({"producer_class": UnorderedProducer}, "out of order"),
        ({"producer_class": EarlyCommitProducer}, "a transaction was dispatched before its sync"),
        ({"producer_class": ReplicationUnawareProducer, "settings": REPLICATED_SETTINGS}, "a replica group dispatched"),
    ],
)
def test_simulation_detects_broken_invariant(fault, expected_violation):
    def find_violation(seed):
        try:
            run_simulation(seed, **fault)
        except (Exception, FatalError) as error:
            return str(get_root_cause(error))
        return ""

    assert any(expected_violation in find_violation(seed) for seed in range(200))
