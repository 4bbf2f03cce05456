"""Tests that synchronous senders share one sync, and that the group commit delay is bounded."""

import pytest

from tests.support.openwire_client import InMemoryBroker
from tests.support.stomp_memory_client import InMemoryStompClient, encode_stomp_frame
from zbroker.store import requests
from zbroker.store.group_commit import GroupCommit, SenderBackoff

SYNC_MS = 4


class SlowSyncBroker(InMemoryBroker):
    """An in-memory broker whose store takes SYNC_MS to confirm each record."""

    def __init__(self):
        self.record_message_counts = []
        super().__init__()

    def monotonic_s(self):
        return self.time_ms / 1000

    def send_to_store(self, encoded):
        [write] = requests.decode_requests(encoded)
        self.record_message_counts.append(sum(section.message_count for section in write.sections))
        self.last_sender_count = write.sender_count
        self.call_later(SYNC_MS, lambda: InMemoryBroker.send_to_store(self, encoded) or self.request_iteration())


def send_message(client):
    client.send_command("SEND", "x", destination="/queue/orders", persistent="true", receipt="r")


def send_continuously(broker, clients, duration_ms):
    for _ in range(duration_ms):
        broker.advance_clock(1)
        for client in clients:
            if client.pop_frames("RECEIPT"):
                send_message(client)


@pytest.fixture
def active_senders():
    broker = SlowSyncBroker()
    clients = [InMemoryStompClient(broker) for _ in range(8)]
    for client in clients:
        send_message(client)
    send_continuously(broker, clients, 20 * SYNC_MS)
    broker.record_message_counts.clear()
    return broker, clients


def test_eight_synchronous_senders_share_every_sync(active_senders):
    broker, clients = active_senders
    send_continuously(broker, clients, 10 * SYNC_MS)
    assert broker.record_message_counts == [8] * 10


def test_stopped_sender_delays_the_others_once_by_less_than_one_sync(active_senders):
    broker, clients = active_senders
    send_continuously(broker, clients[1:], 11 * SYNC_MS - 1)
    assert broker.record_message_counts == [7] * 10


def collect_commit_delays(turnaround_s, sync_s, round_count=2000):
    group_commit, backoff, now_s, delays_s = GroupCommit(), SenderBackoff(), 0.0, []
    for _ in range(round_count):
        group_commit.begin_commit(now_s)
        now_s += sync_s
        group_commit.record_sync(now_s)
        group_commit.expect_sender(backoff, 1)
        delays_s.append(group_commit.get_remaining_delay_s(now_s))
        now_s += turnaround_s
        group_commit.record_arrival(backoff, now_s)
    return [delay_s for delay_s in delays_s if delay_s > 0]


def test_new_sender_is_awaited_from_its_third_send():
    assert len(collect_commit_delays(0.0004, 0.001, round_count=10)) == 8


def test_sender_slower_than_the_commit_window_is_rarely_awaited():
    assert len(collect_commit_delays(0.0007, 0.001)) < 15


@pytest.mark.parametrize("burst_size", [2, 3, 10, 30])
def test_bursty_sender_rarely_delays_the_next_commit(burst_size):
    group_commit, backoff, now_s, delay_count = GroupCommit(), SenderBackoff(), 0.0, 0
    for _ in range(1000):
        for _ in range(burst_size):
            group_commit.record_arrival(backoff, now_s)
            group_commit.begin_commit(now_s)
            group_commit.record_sync(now_s)
            group_commit.expect_sender(backoff, 1)
        delay_count += group_commit.get_remaining_delay_s(now_s) > 0
        now_s += 1
        group_commit.begin_commit(now_s)
    assert delay_count < 10 + 1000 * burst_size / 200


def test_penalty_decays_when_a_sender_shares_a_commit():
    group_commit, backoff = GroupCommit(), SenderBackoff()
    backoff.rounds_to_ignore, backoff.penalty_rounds = 0, 256
    for _ in range(9):
        group_commit.record_sync(0)
        group_commit.expect_sender(backoff, 1)
        group_commit.record_arrival(SenderBackoff(), 0)
        group_commit.record_arrival(backoff, 0)
        group_commit.begin_commit(0)
    assert backoff.penalty_rounds == 0


def test_sender_count_counts_connections_not_queues():
    broker = SlowSyncBroker()
    clients = [InMemoryStompClient(broker) for _ in range(2)]
    send_frames = [
        encode_stomp_frame("SEND", "x", destination=f"/queue/{n}", persistent="true", transaction="t")
        for n in range(20)
    ]
    for _ in range(10):
        for client in clients:
            client.send_bytes(
                encode_stomp_frame("BEGIN", transaction="t"),
                *send_frames,
                encode_stomp_frame("COMMIT", transaction="t", receipt="r"),
            )
        unconfirmed_clients = clients
        while unconfirmed_clients := [client for client in unconfirmed_clients if not client.pop_frames("RECEIPT")]:
            broker.advance_clock(1)
    assert (broker.record_message_counts[-1], broker.last_sender_count) == (40, 2)


def test_delay_is_capped_after_a_slow_sync():
    assert max(collect_commit_delays(0.0001, 60.0)) == pytest.approx(0.005)
