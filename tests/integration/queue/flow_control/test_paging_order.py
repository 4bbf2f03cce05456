"""Delivery order is the same whether a backlog is resident, paged out or recovered."""

import pytest

from tests.support.flow_control import KIB, get_message_number, receive_numbers, send_numbered_messages
from tests.support.stomp_socket_client import DEAD_LETTER_QUEUE, PERSISTENT, get_time_ms

MESSAGE_COUNT = 1500
BODY_BYTES = 2 * KIB
ALL_NUMBERS = list(range(MESSAGE_COUNT))


def build_headers(number):
    return {"n": number, "priority": number * 7 % 10}


def build_group_headers(number):
    return {"JMSXGroupID": "early" if number < MESSAGE_COUNT - 10 else "late"}


def create_expiry_header_builder(expires_ms):
    return lambda number: {"expires": expires_ms if number % 3 else 0}


def sort_by_priority(numbers):
    return sorted(numbers, key=lambda number: -build_headers(number)["priority"])


@pytest.fixture(params=["paged", "recovered"])
def create_backlog(request, policy_broker, stomp, name):
    """Return a factory of queues: paged out with every third message non-persistent, or recovered and appended to."""

    def create_queue(prefix="paged", headers=build_headers):
        queue = f"/queue/{prefix}.{name}"
        if request.param == "paged":
            send_numbered_messages(
                stomp.connect(),
                queue,
                ALL_NUMBERS,
                BODY_BYTES,
                lambda number: headers(number) | ({} if number % 3 == 1 else PERSISTENT),
            )
        else:
            send_numbered_messages(
                stomp.connect(), queue, ALL_NUMBERS[:1000], BODY_BYTES, lambda number: headers(number) | PERSISTENT
            )
            policy_broker.kill_child("store")
            send_numbered_messages(
                stomp.connect(),
                queue,
                ALL_NUMBERS[1000:],
                BODY_BYTES,
                lambda number: headers(number) | ({} if number % 3 == 1 else PERSISTENT),
            )
        return queue

    return create_queue


def test_browsers_selectors_and_requeues_keep_the_order(stomp, create_backlog):
    queue = create_backlog()
    browser = stomp.create_consumer(queue, {"browser": "true"})
    assert receive_numbers(browser, MESSAGE_COUNT) == ALL_NUMBERS
    assert browser.receive().headers["browser"] == "end"

    assert receive_numbers(stomp.create_consumer(queue, {"selector": "n = 700 OR n = 1499"}), 2) == [700, 1499]
    unacked_consumer = stomp.create_consumer(queue, {"selector": "n % 100 = 50"}, ack="client")
    requeued = receive_numbers(unacked_consumer, 15)
    unacked_consumer.disconnect()

    messages = stomp.create_consumer(queue).receive_messages(MESSAGE_COUNT - 2)
    assert [get_message_number(message) for message in messages] == requeued + [
        number for number in ALL_NUMBERS[:-1] if number % 100 != 50 and number != 700
    ]
    assert [get_message_number(message) for message in messages if message.is_redelivered] == requeued


def test_browser_lists_unacked_messages_first(stomp, create_backlog):
    queue = create_backlog("ranked")
    for count in (30, 20):
        receive_numbers(stomp.create_consumer(queue, {"activemq.prefetchSize": count}, ack="client"), count)
    browser = stomp.create_consumer(queue, {"browser": "true", "selector": "n <> 7", "activemq.prefetchSize": 8})
    assert receive_numbers(browser, MESSAGE_COUNT - 1) == sort_by_priority(set(ALL_NUMBERS) - {7})
    assert browser.receive().headers["browser"] == "end"


def test_priorities_are_kept(stomp, create_backlog):
    queue = create_backlog("ranked")
    unacked_consumer = stomp.create_consumer(queue, {"activemq.prefetchSize": 400}, ack="client")
    assert receive_numbers(unacked_consumer, 400) == sort_by_priority(ALL_NUMBERS)[:400]
    unacked_consumer.disconnect()
    assert receive_numbers(stomp.create_consumer(queue), MESSAGE_COUNT) == sort_by_priority(ALL_NUMBERS)


def test_backlog_of_one_group_does_not_block_another(stomp, create_backlog):
    queue = create_backlog(headers=build_group_headers)
    slow_consumer = stomp.create_consumer(queue, {"activemq.prefetchSize": 1}, ack="client")
    assert receive_numbers(slow_consumer, 1) == [0]
    other_consumer = stomp.create_consumer(queue)
    assert receive_numbers(other_consumer, 10) == ALL_NUMBERS[-10:]
    slow_consumer.disconnect()
    assert receive_numbers(other_consumer, MESSAGE_COUNT - 10) == ALL_NUMBERS[:-10]


def test_messages_expire_with_no_consumer(stomp, create_backlog):
    queue = create_backlog(headers=create_expiry_header_builder(get_time_ms() + 500))
    dead_letter_consumer = stomp.create_consumer(DEAD_LETTER_QUEUE)
    expected = [number for number in ALL_NUMBERS if number % 3 == 2]
    received = set()
    while not received.issuperset(expected):
        message = dead_letter_consumer.receive()
        if message.headers["original-destination"] == queue:
            assert get_message_number(message) not in received
            received.add(get_message_number(message))
    assert stomp.drain_queue(queue) == [f"{number} ".ljust(BODY_BYTES, "x") for number in ALL_NUMBERS[::3]]


def test_scheduled_message_is_delivered_from_a_paged_out_scheduler_queue(start_broker, name):
    broker = start_broker("[usage]\nmemory_bytes = 1_000_000")

    def build_delay_headers(number):
        return {"AMQ_SCHEDULED_DELAY": 3_600_000 if number % 100 else 1000, **PERSISTENT}

    send_numbered_messages(broker.stomp.connect(), f"/queue/{name}", ALL_NUMBERS, BODY_BYTES, build_delay_headers)
    assert sorted(receive_numbers(broker.stomp.create_consumer(f"/queue/{name}"), 15)) == ALL_NUMBERS[::100]
    send_numbered_messages(broker.stomp.connect(), f"/queue/later.{name}", ALL_NUMBERS, BODY_BYTES, build_delay_headers)
    broker.kill_child("store")
    assert sorted(receive_numbers(broker.stomp.create_consumer(f"/queue/later.{name}"), 15)) == ALL_NUMBERS[::100]
