"""Memory stays bounded under loads that would far exceed MAX_GROWTH_BYTES if they were kept in memory."""

import os
import signal

import pytest

from tests.support.flow_control import (
    KIB,
    MIB,
    encode_send_frames,
    get_message_number,
    receive_numbers,
    send_numbered_messages,
    start_thread,
)
from tests.support.stomp_socket_client import PERSISTENT

LOW_MEMORY_CONFIG = f"[usage]\nmemory_bytes = {16 * MIB}"
MAX_GROWTH_BYTES = 80 * MIB


@pytest.fixture
def layout():
    return "w1"


def test_consumer_that_never_acknowledges_is_limited_and_blocks_no_other(start_broker):
    broker = start_broker(LOW_MEMORY_CONFIG)
    with broker.assert_memory_growth_below(MAX_GROWTH_BYTES):
        stalled_consumer = broker.stomp.create_consumer("/queue/a", ack="client")
        sender = start_thread(
            send_numbered_messages, broker.stomp.connect(), "/queue/a", range(300), 512 * KIB, PERSISTENT
        )
        is_send_complete = False
        unacked = []
        while not is_send_complete:
            is_send_complete = not sender.is_alive()
            unacked += stalled_consumer.drain()
        assert 8 <= len(unacked) <= 24
        assert broker.find_in_log("a consumer of queue://a holds .* bytes unacknowledged")
        assert receive_numbers(broker.stomp.create_consumer("/queue/a", {"selector": "JMSPriority = 4"}), 200)[
            0
        ] == len(unacked)


def test_delivery_to_a_consumer_at_its_limit_resumes_when_it_acknowledges(start_broker):
    broker = start_broker(LOW_MEMORY_CONFIG)
    send_numbered_messages(broker.stomp.connect(), "/queue/a", range(40), 512 * KIB)
    consumer, received = broker.stomp.create_consumer("/queue/a", ack="client"), []
    while len(received) < 40:
        received += [consumer.receive(), *consumer.drain()]
        consumer.ack(received[-1])
    assert [get_message_number(message) for message in received] == list(range(40))


def test_many_small_backlogs_behind_stalled_consumers_page_out(start_broker):
    broker = start_broker(LOW_MEMORY_CONFIG)
    consumer, producer = broker.stomp.connect(), broker.stomp.connect()
    with broker.assert_memory_growth_below(MAX_GROWTH_BYTES):
        for queue in range(500):
            subscription = {"id": queue, "destination": f"/queue/{queue}", "ack": "client", "activemq.prefetchSize": 1}
            consumer.request("SUBSCRIBE", subscription)
            producer.send(f"/queue/{queue}", "0")
            send_numbered_messages(producer, f"/queue/{queue}", range(1, 5), 100 * KIB)
    assert not broker.find_in_log("blocked")


def test_many_backlogs_are_not_all_loaded_at_once(start_broker):
    broker = start_broker(LOW_MEMORY_CONFIG)
    producer = broker.stomp.connect()
    for queue in range(400):
        send_numbered_messages(producer, f"/queue/many.{queue}", range(4), 128 * KIB, PERSISTENT)
    with broker.assert_memory_growth_below(MAX_GROWTH_BYTES):
        consumer = broker.stomp.create_consumer("/queue/many.>", {"selector": "absent = 1 OR JMSType = 'last'"})
        for queue in range(400):
            producer.send(f"/queue/many.{queue}", str(queue), {"type": "last"})
        assert sorted(receive_numbers(consumer, 400)) == list(range(400))


def test_slow_spool_throttles_producers(start_broker):
    broker = start_broker(LOW_MEMORY_CONFIG)
    producer, store_pid = broker.stomp.connect(), broker.get_pids_by_role()["store"]
    producer.send("/queue/a", "0")
    frames = encode_send_frames("/queue/a", range(1, 2000), 100 * KIB)
    with broker.assert_memory_growth_below(MAX_GROWTH_BYTES + 20 * MIB):
        os.kill(store_pid, signal.SIGSTOP)
        sender = start_thread(producer.write, frames)
        sender.join(1.5)
        os.kill(store_pid, signal.SIGCONT)
        assert receive_numbers(broker.stomp.create_consumer("/queue/a"), 2000) == list(range(2000))


@pytest.mark.parametrize("header", ["correlation-id", "label"])
def test_headers_count_as_memory(start_broker, header):
    broker = start_broker(LOW_MEMORY_CONFIG)
    with broker.assert_memory_growth_below(MAX_GROWTH_BYTES):
        send_numbered_messages(
            broker.stomp.connect(),
            "/queue/a",
            range(1500),
            10,
            lambda number: {header: str(number).ljust(30 * KIB, "x")},
        )


def test_backlog_that_expires_at_once_is_processed_in_batches(start_broker):
    broker = start_broker(LOW_MEMORY_CONFIG)
    with broker.assert_memory_growth_below(MAX_GROWTH_BYTES):
        send_numbered_messages(
            broker.stomp.connect(), "/queue/a", range(1500), 100 * KIB, {"AMQ_SCHEDULED_DELAY": 1000, **PERSISTENT}
        )
        assert receive_numbers(broker.stomp.create_consumer("/queue/a"), 1500) == list(range(1500))


def test_selector_scan_loads_no_pages_while_the_spool_is_full(start_broker):
    broker = start_broker(f"[usage]\nmemory_bytes = {2 * MIB}\ntemp_bytes = {8 * MIB}")
    producer = broker.stomp.connect()
    producer.write(encode_send_frames("/queue/a", range(1500), 10 * KIB, lambda number: {"n": number}))
    broker.wait_for_log("is blocked: the spool")
    selective_consumer = broker.stomp.create_consumer("/queue/a", {"selector": "n = 1499"})
    assert receive_numbers(broker.stomp.create_consumer("/queue/a", {"selector": "n < 1499"}), 1499) == list(
        range(1499)
    )
    assert receive_numbers(selective_consumer, 1) == [1499]
