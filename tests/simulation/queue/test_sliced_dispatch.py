"""Scans that yield between time slices keep pulls, browses, priorities and groups correct, at a bounded cost."""

import cbor2
import pytest

from tests.support.session_client import MAX_ROUND_TRIP_MS, SessionClient, get_body
from tests.support.simulator import Simulator
from zbroker.config.settings import DestinationPolicy, RedeliverySettings, Settings, UsageSettings
from zbroker.eventloop.run_queue import RunQueue
from zbroker.model.destination import parse_destination
from zbroker.model.message import BodyKind, Envelope, Message, MessageFormat
from zbroker.model.selector import Selector
from zbroker.queue.dispatch import Dispatcher
from zbroker.session import deliveries

pytestmark = pytest.mark.parametrize("seed", range(5))
REDELIVERY = RedeliverySettings(maximum_redeliveries=-1, initial_delay_ms=20, delay_ms=20)


@pytest.fixture
def simulator(seed, monkeypatch):
    monkeypatch.setattr(Simulator, "slice_check_interval", [1, 4, 16][seed % 3])
    usage = UsageSettings(disk_alarm_free_bytes=0)
    policies = (DestinationPolicy(redelivery=REDELIVERY),)
    return Simulator(seed, Settings(data_directory="/data", usage=usage, policies=policies))


def send_numbers(client, numbers, get_group_id=lambda number: None):
    """Send a message for each number, with the number as its body and its property `n`."""
    messages = []
    for number in numbers:
        properties = cbor2.dumps({"n": number})
        envelope = Envelope(
            parse_destination("orders"), "ID:c:1:1", MessageFormat.NATIVE, BodyKind.TEXT, False, 4, properties
        )
        envelope.group_id = get_group_id(number)
        messages.append(Message(envelope, number + 1, 0, 0, b"%d" % number))
    client.session.create_producer("producer").send(messages, None, None)
    client.simulator.run_for(MAX_ROUND_TRIP_MS)


def list_numbers(client):
    return [int(body) for body in client.list_bodies()]


def count_calls(monkeypatch, owner, name):
    """Return a list that gains an item for each call of the function `owner.name`."""
    calls = []
    function = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(None) or function(*arguments))
    return calls


def get_queue_worker(simulator):
    [(worker, queue)] = [
        (worker, queue)
        for worker in simulator.workers
        for queue in worker.shard.queues.values()
        if queue.destination == parse_destination("orders")
    ]
    return worker, queue


def test_scan_evaluates_few_messages_in_each_iteration(simulator, monkeypatch):
    send_numbers(SessionClient(simulator), range(2000))
    evaluations = count_calls(monkeypatch, Selector, "matches")
    counts_per_iteration = []
    run_iteration = RunQueue.run

    def run_and_count(run_queue):
        evaluations.clear()
        run_iteration(run_queue)
        counts_per_iteration.append(len(evaluations))

    monkeypatch.setattr(RunQueue, "run", run_and_count)
    clients = [SessionClient(simulator).subscribe("orders", selector="n > 1998", browse=flag) for flag in (True, False)]
    assert [list_numbers(client) for client in clients] == [[1999], [1999]]
    assert max(counts_per_iteration) < 300


def test_pull_without_timeout_waits_for_the_end_of_the_scan(simulator):
    client = SessionClient(simulator)
    send_numbers(client, range(1000))
    client.subscribe("orders", selector="n = 999", prefetch=0)
    drained = []
    client.on_consumer_drained = drained.append
    for expected_drain_count in (0, 1):
        client.consumer.pull(1, 0)
        simulator.run_for(MAX_ROUND_TRIP_MS)
        assert (list_numbers(client), len(drained)) == ([999], expected_drain_count)


def test_browse_lists_unacknowledged_requeued_and_new_messages_once(simulator):
    producer = SessionClient(simulator)
    send_numbers(producer, range(600))
    SessionClient(simulator).subscribe("orders", prefetch=200)
    SessionClient(simulator).subscribe("orders", prefetch=200).crash()
    browser = SessionClient(simulator).subscribe("orders", selector="n % 7 = 0", browse=True)
    assert list_numbers(browser) == list(range(0, 600, 7))


@pytest.mark.parametrize("consumer_count", [1, 12])
def test_lower_priority_does_not_overtake_an_interrupted_scan(simulator, consumer_count):
    preferred = [
        SessionClient(simulator).subscribe("orders", selector=f"n = {499 - index}", priority=5)
        for index in range(consumer_count)
    ]
    fallback = SessionClient(simulator).subscribe("orders", prefetch=1000)
    send_numbers(fallback, [500])
    send_numbers(fallback, range(500))
    assert [list_numbers(client) for client in preferred] == [[499 - index] for index in range(consumer_count)]
    assert list_numbers(fallback) == [500, *range(500 - consumer_count)]


def test_message_is_not_evaluated_for_every_idle_consumer(simulator, monkeypatch):
    clients = [SessionClient(simulator).subscribe("orders", selector=f"n = {index}") for index in range(40)]
    send_numbers(clients[0], [1000])
    evaluations = count_calls(monkeypatch, Selector, "matches")
    for number in range(0, 40, 2):
        send_numbers(clients[0], [1001 + number, number])
    assert len(evaluations) < 200  # 1,200 without the index
    assert [list_numbers(client) for client in clients] == [[] if index % 2 else [index] for index in range(40)]


def retry_delivery(client, delivery):
    def discard_revoked():
        group_id = delivery.message.envelope.group_id
        client.inbox = [pending for pending in client.inbox if pending.message.envelope.group_id != group_id]

    client.session.retry(delivery, "failed", delivery.tag, discard_revoked)


@pytest.mark.parametrize("capacity_bytes", [2000, 1 << 20])
def test_groups_keep_their_order_through_retries_evictions_and_crashes(simulator, capacity_bytes, monkeypatch):
    monkeypatch.setattr("zbroker.queue.message_groups._MIN_EVICTION_BYTES", 0)
    generator = simulator.random
    group_ids = [f"g{generator.randrange(25)}" for _ in range(250)]
    send_numbers(SessionClient(simulator), range(250), group_ids.__getitem__)
    account = get_queue_worker(simulator)[0].shard.memory.account
    account.capacity_bytes = capacity_bytes

    def create_consumer():
        return SessionClient(simulator).subscribe("orders", prefetch=generator.randint(1, 6), can_revoke=True)

    clients = [create_consumer() for _ in range(3)]
    acknowledged = []
    while len(acknowledged) < 250:
        assert simulator.now_ms < 100_000
        index = generator.randrange(3)
        delivery = clients[index].receive(generator.choice([1, 10]))
        if delivery is None or clients[index].session.is_input_paused():
            clients[index].inbox[:0] = [delivery] if delivery else []
        elif generator.random() < 0.02:
            clients[index].session.on_connection_lost()
            clients[index] = create_consumer()
        elif generator.random() < 0.2:
            retry_delivery(clients[index], delivery)
        else:
            acknowledged.append(int(get_body(delivery)))
            clients[index].session.acknowledge(delivery, None)
    assert sorted(acknowledged, key=group_ids.__getitem__) == sorted(range(250), key=group_ids.__getitem__)


def test_group_table_is_bounded_and_keeps_groups_with_unacknowledged_messages(simulator):
    owner = SessionClient(simulator).subscribe("orders", prefetch=1000, can_revoke=True)
    worker, queue = get_queue_worker(simulator)
    account = worker.shard.memory.account
    account.capacity_bytes = 256 << 10
    initial_bytes = account.charged_bytes
    for start in range(0, 3000, 100):
        send_numbers(owner, range(start, start + 100), str)
        while len(owner.inbox) > 1:
            owner.session.acknowledge(owner.inbox.pop(), None)
    [consumer] = queue.dispatcher.consumers
    assert queue.dispatcher.get_group_owner("0") is queue.dispatcher.get_group_owner("2999") is consumer
    assert len(consumer.group_ids) < 600
    assert account.charged_bytes - initial_bytes > 200 * len(consumer.group_ids)
    owner.crash()
    assert account.charged_bytes <= initial_bytes


@pytest.mark.parametrize("group_count", [1, 50])
def test_retry_does_not_rescan_the_backlog(simulator, group_count, monkeypatch):
    client = SessionClient(simulator)
    send_numbers(client, range(1000), lambda number: str(number % group_count))
    client.subscribe("orders", prefetch=1, can_revoke=True)
    examinations = count_calls(monkeypatch, Dispatcher, "_is_eligible")
    for _ in range(100):
        retry_delivery(client, client.receive())
        simulator.run_for(1)
    assert len(examinations) < 2000


def test_message_id_index_is_built_on_demand_in_linear_time(simulator, monkeypatch):
    client = SessionClient(simulator).subscribe("orders", prefetch=1000)
    send_numbers(client, range(1000))
    key_reads = count_calls(monkeypatch, deliveries, "_get_message_id_key")
    unsettled = client.consumer.deliveries
    for delivery in client.inbox[:10] + client.inbox[:9:-1]:
        assert bool(key_reads) == (10 <= delivery.message.sequence - 1 < 999)
        assert unsettled.find_by_message_id("ID:c:1:1", delivery.message.sequence) is delivery
        client.session.acknowledge(delivery, None)
        unsettled.compact()
    assert len(key_reads) < 6000
    assert unsettled.find_by_message_id("ID:c:1:1", 500) is None


def test_selectors_and_suspended_groups_are_charged_until_released(simulator):
    send_numbers(SessionClient(simulator), range(10), lambda number: "group")
    account = get_queue_worker(simulator)[0].shard.memory.account
    client = SessionClient(simulator)
    initial_bytes = account.charged_bytes
    client.subscribe("orders", selector=" OR ".join(f"n = {number}" for number in range(1000)), can_revoke=True)
    assert account.charged_bytes - initial_bytes > 100_000
    retry_delivery(client, client.receive())
    simulator.run_for(MAX_ROUND_TRIP_MS)
    client.crash()
    assert account.charged_bytes <= initial_bytes
