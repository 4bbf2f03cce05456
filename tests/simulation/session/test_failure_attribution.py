"""Only the message that causes a failure is dead-lettered, also with batches and with several consumers."""

import pytest

from tests.support.session_client import MAX_ROUND_TRIP_MS, SessionClient, browse_queue, get_body
from tests.support.simulator import Simulator
from zbroker.config.settings import DestinationPolicy, Settings, UsageSettings

pytestmark = pytest.mark.parametrize("seed", range(3))
DEAD_LETTER_QUEUE = "ActiveMQ.DLQ"
MAX_TIMEOUT_MS = 300_000


def create_simulator(seed, delivery_limit, **bodies_by_queue):
    policies = (DestinationPolicy(delivery_limit=delivery_limit),)
    simulator = Simulator(seed, Settings(usage=UsageSettings(disk_alarm_free_bytes=0), policies=policies))
    for queue, bodies in bodies_by_queue.items():
        SessionClient(simulator).send(queue, *bodies)
    return simulator


def crash_on_poison(simulator, *queues, handler_ms=0, timeout_ms=MAX_TIMEOUT_MS):
    """Run a client that acknowledges nothing, and crashes `handler_ms` after it receives "poison"."""
    client = SessionClient(simulator)
    for queue in queues:
        client.subscribe(queue)
    while (delivery := client.receive(timeout_ms)) and get_body(delivery) != "poison":
        pass
    simulator.run_for(handler_ms)
    client.crash()


def count_runs_until_dead_letter(simulator, run_client):
    for run_count in range(1, 31):
        run_client()
        if dead_letters := browse_queue(simulator, DEAD_LETTER_QUEUE):
            assert dead_letters == ["poison"]
            return run_count
    pytest.fail("no message was dead-lettered in 30 runs")


def test_orderly_close_after_a_batch_fails_only_the_poison_message(seed):
    simulator = create_simulator(seed, 3, orders=["poison", "a", "b"])

    def close_after_batch():
        client = SessionClient(simulator).subscribe("orders")
        client.session.unsubscribe(client.consumer, None, client.inbox[-1].tag)
        simulator.run_for(MAX_ROUND_TRIP_MS)

    assert count_runs_until_dead_letter(simulator, close_after_batch) == 5
    assert SessionClient(simulator).subscribe("orders").list_bodies() == ["a", "b"]


@pytest.mark.parametrize("queues", [("orders", "invoices"), ("invoices", "orders")])
@pytest.mark.parametrize("delivery_limit", [1, 3])
def test_message_prefetched_by_another_consumer_is_not_dead_lettered(seed, queues, delivery_limit):
    simulator = create_simulator(seed, delivery_limit, orders=["poison", "order"], invoices=["first", "second"])
    assert count_runs_until_dead_letter(simulator, lambda: crash_on_poison(simulator, *queues)) <= 5


def test_suspect_is_not_dead_lettered_for_a_new_poison_message_of_another_consumer(seed):
    simulator = create_simulator(seed, 1, invoices=["invoice"])
    for _ in range(2):
        SessionClient(simulator).subscribe("invoices").crash()
    SessionClient(simulator).send("orders", "poison")
    count_runs_until_dead_letter(simulator, lambda: crash_on_poison(simulator, "invoices", "orders"))


def test_settling_a_suspect_releases_the_suspect_of_another_consumer(seed):
    simulator = create_simulator(seed, 1, orders=["order"], invoices=["invoice"])
    for _ in range(2):
        SessionClient(simulator).subscribe("orders").subscribe("invoices").crash()
    client = SessionClient(simulator).subscribe("orders").subscribe("invoices")
    assert client.list_bodies() == ["order"]
    client.session.acknowledge(client.receive(), None)
    assert get_body(client.receive()) == "invoice"


@pytest.mark.parametrize(("delivery_limit", "expected_run_count"), [(1, 4), (10, 12)])
def test_poison_message_inside_a_batch_is_found_without_growing_delays(seed, delivery_limit, expected_run_count):
    simulator = create_simulator(seed, delivery_limit, orders=["a", "b", "poison", "c"])
    run_count = count_runs_until_dead_letter(simulator, lambda: crash_on_poison(simulator, "orders", timeout_ms=4100))
    assert run_count == expected_run_count


@pytest.mark.parametrize("handler_ms", [950, 1500, 4100, 10_000, 100_000])
def test_slow_crash_is_not_attributed_to_a_later_message(seed, handler_ms):
    simulator = create_simulator(seed, 1, orders=["poison", *map(str, range(150))])
    count_runs_until_dead_letter(simulator, lambda: crash_on_poison(simulator, "orders", handler_ms=handler_ms))


def test_isolation_delays_a_large_batch_by_a_bounded_time(seed):
    simulator = create_simulator(seed, 1, orders=map(str, range(500)))
    for _ in range(2):
        SessionClient(simulator).subscribe("orders").crash()
    client = SessionClient(simulator).subscribe("orders")
    simulator.run_for(6100)
    assert len(client.inbox) == 500
