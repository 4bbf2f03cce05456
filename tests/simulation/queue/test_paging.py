"""Paging of requeued messages, of batches sent to many queues, and of idle queues."""

import pytest

from tests.support.session_client import SessionClient, browse_queue, get_body
from tests.support.simulator import Simulator
from zbroker.config.settings import DestinationPolicy, Settings, UsageSettings
from zbroker.model.destination import parse_destination
from zbroker.model.message import BodyKind, Envelope, Message, MessageFormat
from zbroker.queue import paged_list, requeue_list
from zbroker.queue.paged_list import PageState

pytestmark = pytest.mark.parametrize("seed", range(4))
KIB = 1024
MIB = 1024 * KIB


def create_simulator(seed, memory_bytes=16 * MIB, **policy):
    usage = UsageSettings(memory_bytes=memory_bytes, disk_alarm_free_bytes=0)
    return Simulator(seed, Settings(data_directory="/data", usage=usage, policies=(DestinationPolicy(**policy),)))


def send_numbered(client, destination, numbers, size_bytes=0, is_persistent=True):
    envelope = Envelope(
        parse_destination(destination), f"{client.connection_id}:1:1", MessageFormat.STOMP, BodyKind.TEXT, is_persistent
    )
    messages = [Message(envelope, number + 1, 0, 0, str(number).ljust(size_bytes).encode()) for number in numbers]
    client.session.create_producer("producer").send(messages, None, None)
    client.simulator.run_for(100 * (destination.count(",") + 1))  # missing queues are created one at a time


def list_queues(simulator):
    return [queue for worker in simulator.workers for queue in worker.shard.queues.values()]


def get_queue(simulator, name):
    return next(queue for queue in list_queues(simulator) if queue.destination == parse_destination(name))


def get_usage_bytes(simulator):
    return sum(worker.shard.memory.get_usage_bytes() for worker in simulator.workers)


def page_out_all(queue):
    queue.backlog.page_out(0, [])
    queue.update_memory_usage()


def list_numbers(client):
    return [int(body) for body in client.list_bodies()]


@pytest.fixture
def small_pages(monkeypatch):
    """Has no effect on compiled modules, where each list then has a single page."""
    monkeypatch.setattr(paged_list, "MAX_PAGE_MESSAGES", 8)
    monkeypatch.setattr(requeue_list, "MAX_PAGE_MESSAGES", 8)


def create_interleaved_consumers(simulator, is_persistent):
    """Return 6 consumers that hold the numbers 0 to 119 between them, in random order."""
    consumers = [SessionClient(simulator).subscribe("orders") for _ in range(6)]
    send_numbered(SessionClient(simulator), "orders", range(120), is_persistent=is_persistent)
    queue = get_queue(simulator, "orders")
    queue.set_paused(True)
    simulator.random.shuffle(consumers)
    return queue, consumers


@pytest.mark.usefixtures("small_pages")
@pytest.mark.parametrize("is_persistent", [True, False])
def test_requeues_into_paged_out_pages_keep_order_and_counters(seed, is_persistent):
    simulator = create_simulator(seed)
    queue, consumers = create_interleaved_consumers(simulator, is_persistent)
    expected_counters = {}
    for consumer in consumers:
        consumer.crash()
        for page in queue.backlog.paged_lists[0].pages:
            for message in filter(None, page.slots):
                expected_counters.setdefault(int(message.body), (message.connection_loss_count, message.failure_count))
        page_out_all(queue)
        assert queue.resident_bytes == 0
    assert [int(body) for body in browse_queue(simulator, "orders")] == list(range(120))
    page_out_all(queue)
    queue.set_paused(False)
    consumer, received = SessionClient(simulator).subscribe("orders"), []
    while delivery := consumer.receive():
        message = delivery.message
        received.append(int(get_body(delivery)))
        assert message.redelivery_count == 1
        assert (message.connection_loss_count, message.failure_count) == expected_counters[received[-1]]
        consumer.session.acknowledge(delivery, None)
    assert received == list(range(120))
    assert any(loss_count for loss_count, _ in expected_counters.values())
    assert queue.used_bytes == 0


@pytest.mark.usefixtures("small_pages")
def test_a_browse_lists_each_message_once_while_others_are_requeued(seed):
    simulator = create_simulator(seed)
    queue, consumers = create_interleaved_consumers(simulator, True)
    for consumer in consumers[:3]:
        consumer.crash()
    browser = SessionClient(simulator).subscribe("orders", browse=True, prefetch=0)
    for pull_count, consumer in zip([70, 9, 9], consumers[3:], strict=True):
        browser.session.pull(browser.consumer, pull_count, None)
        simulator.run_for(100)
        page_out_all(queue)
        consumer.crash()
    assert len(browser.inbox) < 120
    browser.session.pull(browser.consumer, 1000, None)
    simulator.run_for(100)
    assert sorted(list_numbers(browser)) == list(range(120))


def test_a_requeue_at_the_head_rebuilds_one_page(seed):
    simulator = create_simulator(seed)
    send_numbered(SessionClient(simulator), "orders", range(5000))
    SessionClient(simulator).subscribe("orders", prefetch=5000).crash()
    requeued = get_queue(simulator, "orders").backlog.paged_lists[0]
    later_pages = requeued.pages[1:]
    for _ in range(3):
        SessionClient(simulator).subscribe("orders", prefetch=10).crash()
    assert requeued.message_count == 5000
    assert requeued.pages[-len(later_pages) :] == later_pages
    assert len(requeued.pages) <= len(later_pages) + 2


def test_consumers_cannot_each_take_one_large_message_beyond_the_limit(seed):
    simulator = create_simulator(seed)
    producer = SessionClient(simulator)
    for index in range(30):
        send_numbered(producer, f"files.{index}", [index], 2 * MIB)
    send_numbered(producer, "small", [0])
    consumers = [SessionClient(simulator).subscribe(f"files.{index}") for index in range(30)]
    assert get_usage_bytes(simulator) < 40 * MIB
    assert SessionClient(simulator).subscribe("small").inbox

    received = []
    for _ in range(30):
        for consumer in consumers:
            if consumer.inbox:
                received += list_numbers(consumer)
                consumer.session.acknowledge(consumer.inbox.pop(), None)
        simulator.run_for(100)
    assert sorted(received) == list(range(30))


@pytest.mark.parametrize("is_prioritized", [True, False])
@pytest.mark.parametrize("is_persistent", [True, False])
def test_a_batch_for_many_queues_is_paged_out_once(seed, is_persistent, is_prioritized):
    simulator = create_simulator(seed, 1024 * MIB, prioritized_messages=is_prioritized)
    names = [f"copy.{index}" for index in range(40)]
    producer = SessionClient(simulator)
    send_numbered(producer, ",".join(names), range(60), 10 * KIB, is_persistent)
    send_numbered(producer, ",".join(names), [60], 0, is_persistent)
    assert get_usage_bytes(simulator) < 3 * MIB * len(simulator.workers)

    for name in names[-3:]:
        producer.session.delete_destination(parse_destination(name), None)
    consumers = [SessionClient(simulator) for _ in names[:-3]]
    for consumer, name in zip(consumers, names, strict=False):
        assert list_numbers(consumer.subscribe(name)) == list(range(61))
    assert not any(worker.shard.pager._spool_reference_counts for worker in simulator.workers)


def test_a_charge_to_the_account_pages_queues_out(seed):
    simulator = create_simulator(seed)
    send_numbered(SessionClient(simulator), "orders", range(100), 10 * KIB)
    for worker in simulator.workers:
        worker.shard.memory.account.charge(16 * MIB)
    simulator.run_for(100)
    assert get_queue(simulator, "orders").resident_bytes == 0


def test_idle_queues_are_paged_out_before_memory_is_low(seed):
    simulator = create_simulator(seed, 4 * MIB)
    producer = SessionClient(simulator)
    for index in range(50):
        send_numbered(producer, f"idle.{index}", [index], 50 * KIB)
    simulator.run_for(4000)
    assert get_usage_bytes(simulator) <= 4 * MIB * 35 // 100 + 100 * KIB
    assert any(
        get_queue(simulator, f"idle.{index}").backlog.paged_lists[1].pages[0].state is PageState.PAGED_OUT
        for index in range(5)
    )
    assert list_numbers(SessionClient(simulator).subscribe("idle.0")) == [0]
