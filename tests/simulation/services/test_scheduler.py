"""Seeded runs of delayed, repeating and expiring messages through power loss, store limits and a full disk."""

import os
from collections import Counter

import pytest

from tests.support.actors import DEAD_LETTER_QUEUE, Actor, ActorConnection, DeliveryChecker
from tests.support.simulator import Simulator
from zbroker.config.settings import JournalSettings, Settings, UsageSettings
from zbroker.model.destination import parse_destination
from zbroker.session.consumer_spec import ConsumerSpec

KIB = 1024
STORE_BYTES = 512 * KIB
DISK_BYTES = 4096 * KIB

pytestmark = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")


class JobProducer(Actor):
    """Sends each job once, and records how many deliveries it must cause."""

    def __init__(self, simulator, name, job_count):
        super().__init__(simulator, DeliveryChecker(), name)
        self.remaining_count = job_count
        self.expected_counts = {}
        self.earliest_ms = {}
        self.confirmed = set()
        self._connection_count = 0

    def connect(self):
        self._connection_count += 1
        self.connection = ActorConnection(self, f"{self.name}-{self._connection_count}")
        self._producer = self.connection.session.create_producer(self.name)
        self._is_awaiting_confirmation = False

    def step(self):
        if self.remaining_count and not self._is_awaiting_confirmation:
            self.remaining_count -= 1
            self._send_job(f"{self.name}/{self.remaining_count}")

    def _send_job(self, name):
        now_ms = self.simulator.workers[0].run_queue.runtime.now_ms()
        delay_ms = self.random.choice([1, 30, 400])
        repeat_count = self.random.choice([0, 0, 3, 40])
        is_expiring = self.random.random() < 0.2
        message = self.build_message("queue://expiring" if is_expiring else "queue://jobs", name)
        message.body = name.encode().ljust(self.random.choice([20, 4 * KIB, 12 * KIB]))
        if is_expiring:
            message.expires_ms, repeat_count = now_ms + delay_ms, 0
        else:
            headers = f"AMQ_SCHEDULED_DELAY:{delay_ms}\nAMQ_SCHEDULED_PERIOD:5\nAMQ_SCHEDULED_REPEAT:{repeat_count}\n"
            message.envelope.raw_properties = headers.encode()
        self.expected_counts[name] = repeat_count + 1
        self.earliest_ms[name] = int(self.simulator.now_ms) + delay_ms
        self._is_awaiting_confirmation = True

        def confirm():
            self._is_awaiting_confirmation = False
            self.confirmed.add(name)

        self.connection.submit_command(lambda _: self._producer.send([message], None, confirm))


class JobConsumer(Actor):
    """Counts distinct messages, so a redelivery counts once and a job that fired twice counts twice."""

    def __init__(self, simulator, destination):
        super().__init__(simulator, DeliveryChecker(), destination)
        self.first_delivery_ms = {}
        self._message_keys = set()
        self._deliveries = []
        self._connection_count = 0
        self.is_quiescing = True

    def connect(self):
        self._connection_count += 1
        self.connection = ActorConnection(self, f"{self.name}-{self._connection_count}")
        self.consumer, self._deliveries = None, []
        spec = ConsumerSpec(f"{self.name}:1:1", parse_destination(self.name))
        spec.prefetch = 50
        self.connection.submit_command(lambda session: setattr(self, "consumer", session.subscribe(spec, None, None)))

    def on_deliveries(self, deliveries):
        self._deliveries += deliveries
        for delivery in deliveries:
            name = delivery.message.body.decode().strip()
            key = (name, delivery.message.get_message_id())
            assert key not in self._message_keys or delivery.message.redelivery_count, f"{key} was stored twice"
            self._message_keys.add(key)
            self.first_delivery_ms.setdefault(name, self.simulator.now_ms)

    def step(self):
        deliveries, self._deliveries = self._deliveries, []
        for delivery in deliveries:
            self.connection.submit_command(lambda session, delivery=delivery: session.acknowledge(delivery, None))

    def count_deliveries(self):
        return Counter(name for name, _ in self._message_keys)


def create_simulator(seed, store_bytes, disk_bytes):
    usage = UsageSettings(
        store_bytes=store_bytes, disk_alarm_free_bytes=0, memory_bytes=(300 if seed % 3 else 65536) * KIB
    )
    simulator = Simulator(
        seed, Settings(data_directory="/data", journal=JournalSettings(segment_bytes=64 * KIB), usage=usage)
    )
    simulator.disk.files.pop("/data/journal/reserve")
    simulator.disk.sync_directory("/data/journal")
    simulator.disk.capacity_bytes = disk_bytes
    simulator.crash()

    def maintain_store():
        """The store process does this when idle too."""
        simulator._store.run_maintenance()
        simulator.submit_to_store(0, b"\x90")
        simulator.call_later(5, maintain_store)

    maintain_store()
    return simulator


def count_journal_bytes(simulator):
    return sum(file.get_size_bytes() for path, file in simulator.disk.files.items() if path.endswith(".journal"))


@pytest.mark.parametrize("seed", range(int(os.environ.get("SIMULATION_RUNS", "12"))))
def test_every_job_is_delivered_exactly_as_scheduled_through_power_loss_and_a_full_store(seed):
    is_disk_limited = seed % 2
    simulator = create_simulator(seed, *((1 << 40, DISK_BYTES) if is_disk_limited else (STORE_BYTES, 1 << 40)))
    producer = JobProducer(simulator, "producer", 200)
    for _ in range(2):
        simulator.run_for(simulator.random.choice([20, 300]))
        simulator.crash()
    for _ in range(20):  # until the store is full, with no consumer
        if not simulator.workers[0].store.store_full_reason:
            simulator.run_for(200)
    simulator.run_for(1500)
    assert simulator.workers[0].store.store_full_reason
    # Each of the three starts allows some growth, and a sweep writes one more batch before it sees the limit.
    assert is_disk_limited or count_journal_bytes(simulator) < 3 * STORE_BYTES

    simulator.crash()
    consumers = [JobConsumer(simulator, "jobs"), JobConsumer(simulator, DEAD_LETTER_QUEUE)]
    for _ in range(2):
        simulator.run_for(simulator.random.choice([20, 300]))
        simulator.crash()
    previous_counts, counts = None, Counter()
    while counts != previous_counts:
        simulator.run_for(2500)
        previous_counts, counts = counts, consumers[0].count_deliveries() + consumers[1].count_deliveries()

    assert producer.remaining_count == 0
    assert not simulator.workers[0].store.store_full_reason
    assert counts == {name: producer.expected_counts[name] for name in producer.confirmed | counts.keys()}
    for consumer in consumers:
        for name, delivery_ms in consumer.first_delivery_ms.items():
            assert delivery_ms >= producer.earliest_ms[name], f"{name} was delivered early"
