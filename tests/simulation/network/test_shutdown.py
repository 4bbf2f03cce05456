"""Stopping a broker or deleting a forwarding queue loses no message that another broker can accept."""

import pytest

from tests.support.network_helpers import BODIES, move_backlog
from tests.support.simulated_network import SimulatedNetwork
from zbroker.config.network import NetworkSettings
from zbroker.eventloop.futures import spawn


@pytest.mark.parametrize(
    ("settings", "expected_depths"),
    [
        ({"persistent": False}, {"a": 10, "b": 1}),
        ({"network": NetworkSettings(drain_on_stop=True)}, {"a": 10, "b": 1}),
        ({}, {"b": 11}),
    ],
)
def test_draining_returns_messages_without_demand(settings, expected_depths):
    brokers = SimulatedNetwork("a>b", settings={"b": settings})
    brokers.send("a", "/queue/q", *BODIES)
    brokers.send("b", "/queue/q", "local")
    move_backlog(brokers, "b")
    for worker in brokers.simulators["b"].workers:
        spawn(worker.network.drain_links())
    brokers.run_until_idle()
    assert brokers.get_queue_depths() == expected_depths


@pytest.mark.parametrize("seed", range(6))
def test_draining_over_two_links_to_one_broker_keeps_the_order(seed):
    bodies = [str(index) for index in range(40)]
    brokers = SimulatedNetwork("a>b", "b>a", seed=seed, prefetch=4, settings={"b": {"persistent": False}})
    brokers.send("a", "/queue/q", *bodies)
    move_backlog(brokers, "b")
    for worker in brokers.simulators["b"].workers:
        spawn(worker.network.drain_links())
    brokers.run_until_idle()
    assert brokers.create_subscriber("a", "/queue/q").pop_bodies() == bodies


def test_a_forwarding_queue_is_kept_if_demand_arrives_during_its_deletion():
    brokers = SimulatedNetwork("a>b")
    brokers.create_subscriber("b", "/topic/t")
    brokers.send("a", "/topic/t", "creates the forwarding queue")
    brokers.links["a>b"].partition()
    brokers.run_until_idle()
    simulator = brokers.simulators["a"]
    key = "queue://zbroker.network.b"
    queue_id = simulator.workers[0].catalog.entries[key].queue_id
    # Holding the lock blocks the deletion until the link has reconnected.
    owner = simulator.workers[simulator.workers[0].catalog.entries[key].worker_index]
    owner.destinations._locks.acquire(key)
    brokers.run_for(35_000)
    brokers.links["a>b"].restore()
    durable_options = {"client_id": "app", "activemq.subscriptionName": "s"}
    brokers.create_subscriber("b", "/topic/t", **durable_options).disconnect()
    brokers.links["a>b"].partition()
    brokers.send("a", "/topic/t", "x")
    owner.destinations._locks.release(key)
    brokers.links["a>b"].restore()
    assert brokers.create_subscriber("b", "/topic/t", **durable_options).pop_bodies() == ["x"]
    assert simulator.workers[0].catalog.entries[key].queue_id == queue_id


@pytest.mark.parametrize("seed", range(10))
def test_draining_returns_a_closing_consumers_messages_although_timers_expire_early(seed, monkeypatch):
    """A process that is descheduled finds its timers expired before it has done any work."""
    brokers = SimulatedNetwork("a>b", seed=seed, settings={"b": {"persistent": False}})
    brokers.send("a", "/queue/q", *BODIES)
    consumer = brokers.create_subscriber("b", "/queue/q", ack="client")
    consumer._handler.close()
    pending_workers = set(brokers.simulators["b"].workers)

    async def drain_and_close(worker):
        runtime = worker.run_queue.runtime
        call_later = runtime.call_later
        monkeypatch.setattr(
            runtime, "call_later", lambda delay_ms, callback: call_later(0 if delay_ms <= 100 else delay_ms, callback)
        )
        await worker.network.drain_links()
        pending_workers.remove(worker)
        if not pending_workers:
            brokers.links["a>b"].partition()

    for worker in list(pending_workers):
        spawn(drain_and_close(worker))
    brokers.run_until_idle()
    assert not pending_workers
    assert brokers.get_queue_depths() == {"a": len(BODIES)}
