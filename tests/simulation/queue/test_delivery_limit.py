"""A message that crashes its consumers is dead-lettered, and the messages prefetched with it are not."""

import pytest

from tests.support.session_client import MAX_ROUND_TRIP_MS, SessionClient, browse_queue, get_body
from tests.support.simulator import Simulator
from zbroker.config.settings import DestinationPolicy, RedeliverySettings, Settings, UsageSettings
from zbroker.model.errors import AccessDeniedError

pytestmark = pytest.mark.parametrize("seed", range(4))
DEAD_LETTER_QUEUE = "ActiveMQ.DLQ"


def create_simulator(seed, *bodies, **policy):
    settings = Settings(
        data_directory="/data", usage=UsageSettings(disk_alarm_free_bytes=0), policies=(DestinationPolicy(**policy),)
    )
    simulator = Simulator(seed, settings)
    SessionClient(simulator).send("orders", *bodies)
    return simulator


def run_consumers(simulator, destination="orders", handler_ms=0, max_crashes=30, **options):
    """Restart a consumer that crashes on "poison". Return the crash count and the acknowledged bodies."""
    acknowledged = []
    for crash_count in range(max_crashes):
        client = SessionClient(simulator).subscribe(destination, **options)
        while delivery := client.receive():
            simulator.run_for(handler_ms)
            if get_body(delivery) == "poison":
                break
            acknowledged.append(get_body(delivery))
            client.session.acknowledge(delivery, None)
        client.crash()
        if delivery is None:
            return crash_count, acknowledged
    return max_crashes, acknowledged


@pytest.mark.parametrize(("destination", "prefetch"), [("orders", 1000), ("orders", 1), ("*", 1000)])
def test_only_the_poison_message_is_dead_lettered_after_ten_isolated_failures(seed, destination, prefetch):
    simulator = create_simulator(seed, "a", "poison", "b", "c")
    destination = "orders,other" if destination == "*" else destination

    assert run_consumers(simulator, destination, prefetch=prefetch) == (12, ["a", "b", "c"])
    assert browse_queue(simulator, DEAD_LETTER_QUEUE) == ["poison"]


def test_other_prefetched_messages_stay_below_the_redelivery_maximum_of_a_jms_client(seed):
    simulator = create_simulator(seed, "poison", "neighbour")
    run_consumers(simulator, max_crashes=12)

    assert SessionClient(simulator).subscribe("orders").receive().message.redelivery_count == 2


def test_each_of_several_poison_messages_is_dead_lettered(seed):
    simulator = create_simulator(seed, "poison", "a", "poison", "b", delivery_limit=3)

    assert run_consumers(simulator) == (8, ["a", "b"])
    assert browse_queue(simulator, DEAD_LETTER_QUEUE) == ["poison", "poison"]


def test_slow_crash_is_attributed_once_the_isolation_timeout_has_grown(seed):
    simulator = create_simulator(seed, "poison", "a", delivery_limit=2)

    assert run_consumers(simulator, handler_ms=10_000) == (6, ["a"])
    assert browse_queue(simulator, DEAD_LETTER_QUEUE) == ["poison"]


@pytest.mark.parametrize(
    ("policy", "expected_crashes"),
    [
        ({"redelivery": RedeliverySettings(maximum_redeliveries=2)}, 5),
        ({"redelivery": RedeliverySettings(maximum_redeliveries=-1)}, 30),
        ({"delivery_limit": 0}, 30),
    ],
)
def test_policy_sets_the_limit(seed, policy, expected_crashes):
    assert run_consumers(create_simulator(seed, "poison", **policy))[0] == expected_crashes


def test_isolation_does_not_deadlock_a_consumer_that_acknowledges_in_batches(seed):
    simulator = create_simulator(seed, *"abcde")
    for _ in range(2):
        SessionClient(simulator).subscribe("orders").crash()

    client = SessionClient(simulator).subscribe("orders")
    assert client.list_bodies() == ["a"]
    simulator.run_for(1200)  # the isolation timeout, then one message per 50 ms
    assert client.list_bodies() == list("abcde")


def test_orderly_close_counts_only_the_messages_reported_as_seen(seed):
    simulator = create_simulator(seed, "seen", "prefetched")
    for _ in range(10):
        assert browse_queue(simulator, DEAD_LETTER_QUEUE) == []
        client = SessionClient(simulator).subscribe("orders")
        client.session.unsubscribe(client.consumer, None, client.receive().tag)
        simulator.run_for(MAX_ROUND_TRIP_MS)

    assert (browse_queue(simulator, DEAD_LETTER_QUEUE), browse_queue(simulator, "orders")) == (["seen"], ["prefetched"])


@pytest.mark.parametrize("close_cause", ["disconnect", "operator", "revoked", "power loss"])
def test_other_close_causes_do_not_count_as_message_failures(seed, close_cause):
    simulator = create_simulator(seed, "a", "b", delivery_limit=1)
    for _ in range(5):
        client = SessionClient(simulator).subscribe("orders")
        assert client.list_bodies() == ["a", "b"]
        match close_cause:
            case "disconnect":
                client.session.close(None)
            case "operator":
                client.session.evict()
            case "revoked":
                client.session.close_with_error(AccessDeniedError("the user was removed"))
            case "power loss":
                simulator.crash()
        simulator.run_for(MAX_ROUND_TRIP_MS)

    assert browse_queue(simulator, DEAD_LETTER_QUEUE) == []
