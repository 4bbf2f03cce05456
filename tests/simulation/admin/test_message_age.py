"""The oldest-age metric covers every message that a queue is responsible for."""

import asyncio
from types import SimpleNamespace

import pytest

import zbroker
from tests.support.admin import AdminBroker
from tests.support.simulated_admin import SimulatedWorkerClient
from tests.support.simulated_network import SimulatedNetwork
from zbroker.admin.stats_collector import AgeEstimator, StatsRow, StatsSnapshot
from zbroker.config.settings import DestinationPolicy
from zbroker.management.requests import GetWorkerStats, WorkerStats
from zbroker.queue.paged_list import PageState


def get_row(brokers):
    simulator = brokers.simulators["a"]
    worker_stats = asyncio.run(SimulatedWorkerClient(simulator).request_all(GetWorkerStats(), WorkerStats))
    return next(row for row in StatsSnapshot(simulator.settings, worker_stats).queues if row.name == "queue://q")


def get_queue(brokers):
    workers = brokers.simulators["a"].workers
    entry = workers[0].catalog.entries["queue://q"]
    return workers[entry.worker_index].shard.queues[entry.queue_id]


def create_backlog(**policy):
    """Return the brokers, and the timestamp of the first message, which has the lowest priority."""
    brokers = SimulatedNetwork("a>b", settings={"a": {"policies": (DestinationPolicy(**policy),)}})
    brokers.send("a", "/queue/q", "first", priority="0")
    timestamp_ms = get_row(brokers).oldest_ms
    assert timestamp_ms
    brokers.run_for(5000)
    brokers.send("a", "/queue/q", *"abcd")
    return brokers, timestamp_ms


def test_a_backlog_that_is_paged_out_has_an_age():
    brokers, timestamp_ms = create_backlog()
    queue = get_queue(brokers)
    queue.page_out(0, False)
    assert get_row(brokers).oldest_ms == timestamp_ms
    assert queue.backlog.paged_lists[1].pages[0].state is PageState.PAGED_OUT


@pytest.mark.parametrize("is_prioritized", [False, True])
def test_a_recovered_backlog_has_an_age_after_reading_one_message_per_priority(is_prioritized):
    brokers, timestamp_ms = create_backlog(prioritized_messages=is_prioritized)
    brokers.simulators["a"].crash()
    for _ in range(2):
        assert get_row(brokers).oldest_ms == timestamp_ms
    pages = [page for paged_list in get_queue(brokers).backlog.paged_lists for page in paged_list.pages]
    assert sum(page.message_count for page in pages if page.state is PageState.RESIDENT) == 1 + is_prioritized
    expected = [*"abcd", "first"] if is_prioritized else ["first", *"abcd"]
    assert brokers.create_subscriber("a", "/queue/q").pop_bodies() == expected


def test_a_stalled_store_does_not_block_the_statistics():
    brokers, _ = create_backlog()
    brokers.simulators["a"].crash()
    brokers.simulators["a"].submit_to_store = lambda *_: None
    assert get_row(brokers).depth == 5


@pytest.mark.parametrize("destination", ["/queue/q", "/queue/>"])
def test_unacknowledged_messages_have_an_age(destination):
    brokers, timestamp_ms = create_backlog(prioritized_messages=True)
    brokers.create_subscriber("a", destination, ack="client")
    row = get_row(brokers)
    assert (row.oldest_ms, row.oldest_unacknowledged_ms) == (None, timestamp_ms)


def test_messages_in_the_transaction_of_a_closed_consumer_have_an_age():
    brokers, timestamp_ms = create_backlog()
    client = brokers.connect_client("a")
    client.send_command("SUBSCRIBE", id="1", destination="/queue/q", ack="client-individual")
    headers, _ = client.pop_frames("MESSAGE")[0]
    client.send_command("BEGIN", transaction="t")
    client.send_command("ACK", id=headers["ack"].replace("\\c", ":"), transaction="t")
    client.send_command("UNSUBSCRIBE", id="1")
    assert get_row(brokers).oldest_unacknowledged_ms == timestamp_ms
    client.send_command("COMMIT", transaction="t")
    assert get_row(brokers).oldest_unacknowledged_ms is None


def test_messages_without_a_timestamp_age_while_their_queue_makes_no_progress():
    estimator = AgeEstimator()

    def estimate_timestamps(now_ms, **counters):
        row = StatsRow("queue://q", "queue", depth=1, **counters)
        estimator.fill_timestamps(SimpleNamespace(list_rows=lambda: [row], started_ms=0), now_ms)
        return row.oldest_ms, row.oldest_unacknowledged_ms

    assert estimate_timestamps(1000) == (1000, None)
    assert estimate_timestamps(2000) == (1000, None)
    assert estimate_timestamps(3000, delivered=1, unacknowledged=1) == (3000, 3000)
    assert estimate_timestamps(4000, delivered=2, unacknowledged=2) == (4000, 3000)
    assert estimate_timestamps(5000, delivered=2, unacknowledged=1) == (4000, 5000)


def test_the_metric_is_present_after_a_restart_and_until_the_last_acknowledgement(tmp_path):
    def has_age_metric():
        return b'oldest_age_seconds{destination="queue://q"}' in admin.request("GET", "/metrics").body

    with AdminBroker(tmp_path, workers=2) as admin:
        admin.post_json("send", destination="q", body="x")
        admin.stop()
        admin.start()
        assert has_age_metric()
        with zbroker.connect(admin.uri) as connection:
            message = connection.consumer("q", ack="individual").receive(timeout=30)
            assert has_age_metric()
            message.ack()
            connection.flush()
            assert not has_age_metric()
