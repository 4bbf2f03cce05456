"""Seeded runs of the whole broker through lost connections and power loss. SIMULATION_RUNS sets the seed count."""

import os
from collections import Counter
from functools import partial

import pytest
from msgspec.structs import replace

from tests.support.actors import (
    DEAD_LETTER_QUEUE,
    ConsumerActor,
    DeliveryChecker,
    ProducerActor,
    QueueDeletionActor,
    QueueRemovalRaceActor,
    SparseProducerActor,
    SwitchingConsumerActor,
    TransactionalForwarderActor,
)
from tests.support.simulator import Simulator
from zbroker.config.settings import DestinationPolicy, JournalSettings, Settings, UsageSettings
from zbroker.ipc.commands import RemoveRoute

TARGETS_BY_DESTINATION = {
    "queue://work.a": ["work.a"],
    "queue://work.b": ["work.b"],
    "queue://work.a,ordered": ["work.a", "ordered"],
    "queue://ordered": ["ordered"],
    "queue://input": ["input"],
    "topic://VirtualTopic.news": ["durable", "Consumer.x.VirtualTopic.news"],
}
OUTPUTS = ["output.1", "output.2"]
IDLE_QUEUES = [f"idle.{index}" for index in range(8)]
DELETED_QUEUES = ["deleted.0", "deleted.1"]
DEFAULT_SEED_COUNT = 24


pytestmark = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")


def build_settings(seed):
    """Some seeds page everything out or block producers. All remove idle queues."""
    policies = [
        DestinationPolicy(destination="queue://>"),
        DestinationPolicy(destination="topic://>"),
        DestinationPolicy(destination="queue://output.>", remove_when_idle_ms=5),
        DestinationPolicy(destination="queue://input", remove_when_idle_ms=1),
        DestinationPolicy(destination="queue://idle.>", remove_when_idle_ms=1 + seed % 5),
    ]
    if seed % 3 == 0:
        policies.append(
            DestinationPolicy(destination="queue://work.>", memory_limit_bytes=8000, keep_in_memory=seed % 2 == 0)
        )
    return Settings(
        data_directory="/data",
        journal=JournalSettings(segment_bytes=64 << 10),
        usage=UsageSettings(memory_bytes=200_000 if seed % 4 == 1 else 64 << 20, disk_alarm_free_bytes=0),
        # The actors lose their connections far more often than a delivery limit allows.
        policies=tuple(replace(policy, delivery_limit=0) for policy in policies),
    )


def run_simulation(seed, simulator_class=Simulator):
    simulator = simulator_class(seed, build_settings(seed), max_iteration_delay_ms=2 if seed % 2 else 0.05)
    checker = DeliveryChecker()
    actors = [
        ConsumerActor(simulator, checker, "durable", "topic://VirtualTopic.>", durable=True, checks_order=True),
        ConsumerActor(simulator, checker, "virtual", "Consumer.x.VirtualTopic.news", rejects_messages=True),
    ]
    for actor in actors:
        actor.is_quiescing = True
    simulator.run_for(300)  # subscriptions get only what is sent once they exist
    for actor in actors:
        actor.is_quiescing = False
    actors += [
        *(ProducerActor(simulator, checker, f"sender{number}", TARGETS_BY_DESTINATION) for number in range(2)),
        ConsumerActor(simulator, checker, "plain", "work.a", rejects_messages=True),
        ConsumerActor(simulator, checker, "wildcard", "work.*", rejects_messages=True),
        ConsumerActor(simulator, checker, "composite", "work.a,work.b"),
        ConsumerActor(simulator, checker, "in-order", "ordered", checks_order=True),
        ConsumerActor(simulator, checker, "dead-letters", DEAD_LETTER_QUEUE),
        TransactionalForwarderActor(simulator, checker, "left", "input", OUTPUTS),
        TransactionalForwarderActor(simulator, checker, "right", "input", OUTPUTS),
        ConsumerActor(simulator, checker, "outputs", "output.>"),
        SparseProducerActor(simulator, checker, "idle-sender", IDLE_QUEUES),
        *(
            SwitchingConsumerActor(simulator, checker, f"idle{index}", [*IDLE_QUEUES, "idle.*"], "idle.>")
            for index in range(3)
        ),
        *(QueueRemovalRaceActor(simulator, checker, f"racer{index}", "idle.raced.") for index in range(4)),
        SparseProducerActor(simulator, checker, "deleted-sender", DELETED_QUEUES),
        deleted_receiver := SwitchingConsumerActor(simulator, checker, "deleted", DELETED_QUEUES, "deleted.*"),
        QueueDeletionActor(simulator, checker, "deleter", DELETED_QUEUES),
    ]
    for _ in range(3):
        simulator.run_for(simulator.random.choice([5, 100, 300]))
        simulator.crash()
        checker.expected_non_persistent.clear()
    # A wildcard consumer's deliveries from a deleted queue are counted at its close, which a crash would prevent.
    deleted_receiver.destinations += ["deleted.*", "deleted.*"]
    simulator.run_for(150)
    for actor in actors:
        actor.is_quiescing = True
    progress = None
    while progress != (progress := (sum(checker.delivery_counts.values()), len(checker.expected_persistent))):
        simulator.run_for(400)
    return simulator, checker, actors


def find_unconsumed(checker):
    """The confirmed messages that were neither consumed nor dead-lettered. `input` is checked separately."""
    return {
        (queue_name, body)
        for queue_name, body in checker.expected_persistent | checker.expected_non_persistent
        if queue_name != "input"
        and not {(queue_name, body), (f"{DEAD_LETTER_QUEUE} from {queue_name}", body)} & checker.ack_sent
    }


def check_conservation(simulator, checker):
    unconsumed = find_unconsumed(checker)
    lost = sorted(entry for entry in unconsumed if entry[0] not in DELETED_QUEUES)
    assert not lost, f"confirmed messages were lost: {lost}"
    assert len(unconsumed) <= simulator.count_drops(), "deleted messages were not counted as dropped"


@pytest.mark.parametrize("seed", range(int(os.environ.get("SIMULATION_RUNS", DEFAULT_SEED_COUNT))))
def test_guarantees_hold_through_lost_connections_and_power_loss(seed):
    simulator, checker, actors = run_simulation(seed)

    assert not any(actor.unconfirmed for actor in actors if isinstance(actor, ProducerActor))
    assert len(checker.expected_persistent) > 20
    forwarded = {output: Counter() for output in OUTPUTS}
    for target, body in checker.delivery_counts:
        if target in OUTPUTS:
            forwarded[target][body] += 1
    for target, body in checker.expected_persistent | checker.expected_non_persistent:
        if target == "input":
            assert any(output.startswith(f"{body} by") for output in forwarded[OUTPUTS[0]]), f"{body} was not forwarded"
    check_conservation(simulator, checker)

    # A transaction's acknowledgement and its sends take effect together, once.
    assert forwarded[OUTPUTS[0]] == forwarded[OUTPUTS[1]]
    inputs = Counter(body.split(" by ")[0] for body in forwarded[OUTPUTS[0]])
    assert [body for body, count in inputs.items() if count > 1] == []

    for actor in actors:
        actor.is_stopped = True
        actor.connection.drop()
    simulator.run_for(1000)
    for worker in simulator.workers:
        assert not worker.sessions
        assert worker.shard.memory.local_bytes == 0
        assert all(queue.is_idle() for queue in worker.shard.queues.values())


class EarlyRemoveRouteReplySimulator(Simulator):
    """Has an injected fault: the reply to RemoveRoute can overtake an Enqueue that the same sync releases."""

    def _start(self):
        super()._start()
        for worker in self.workers:
            worker.channels.register_responder(RemoveRoute, partial(self._reply_early, worker))

    @staticmethod
    async def _reply_early(worker, request):
        entry = worker.catalog.entries.get(request.key)
        if entry is not None:
            worker.catalog.remove(entry)
            await worker.channels.barrier(1 << worker.channels.worker_index)
            await worker.store.wait_for_sync()


def test_default_seeds_detect_message_loss_in_idle_removal():
    def loses_idle_queue_message(seed):
        _, checker, _ = run_simulation(seed, EarlyRemoveRouteReplySimulator)
        return any(queue_name.startswith("idle.") for queue_name, _ in find_unconsumed(checker))

    assert any(loses_idle_queue_message(seed) for seed in range(DEFAULT_SEED_COUNT))
