"""SIGHUP applies new policies to existing destinations and open connections."""

import os
import signal

import pytest

from tests.support.broker import RunningBroker, wait_until
from tests.support.flow_control import (
    KIB,
    FlowControlBroker,
    receive_numbers,
    send_numbered_messages,
    send_until_blocked,
)
from tests.support.stomp_socket_client import PERSISTENT


@pytest.fixture(scope="module")
def running_broker(tmp_path_factory):
    with FlowControlBroker(tmp_path_factory.mktemp("reload"), "w3-unmoved", "") as running_broker:
        yield running_broker


@pytest.fixture
def broker(running_broker):
    yield running_broker.stomp
    running_broker.stomp.close()


@pytest.fixture
def set_policy(running_broker, name):
    def set_policy(kind, **values):
        lines = "".join(f"{key} = {value}\n" for key, value in values.items())
        assert running_broker.reload(
            f'move_connections = false\n[[policies]]\ndestination = "{kind}://{name}"\n{lines}'
        )

    return set_policy


def test_new_limit_blocks_a_producer_and_its_removal_unblocks_it(running_broker, broker, set_policy, queue):
    producer = broker.connect()
    producer.send(queue, "-1")
    set_policy("queue", memory_limit_bytes=100 * KIB, keep_in_memory="true")
    sent_count = send_until_blocked(running_broker, producer, queue, 10 * KIB)
    assert 5 < sent_count < 15
    set_policy("queue")
    producer.expect_frame("RECEIPT")
    assert receive_numbers(broker.create_consumer(queue), sent_count + 2) == list(range(-1, sent_count + 1))


def test_priority_order_applies_once_the_backlog_is_empty(broker, set_policy, queue):
    def send_low_and_high_priority():
        for priority in (1, 9):
            producer.send(queue, str(priority), {"priority": priority, **PERSISTENT})

    def receive_and_ack(count):
        texts = []
        for _ in range(count):
            texts.append((message := consumer.receive()).text)
            consumer.ack(message)
        return texts

    producer = broker.connect()
    consumer = broker.create_consumer(queue, {"activemq.prefetchSize": 1}, ack="client")
    producer.send(queue, "unacked", PERSISTENT)
    send_low_and_high_priority()
    set_policy("queue", prioritized_messages="true")
    assert receive_and_ack(3) == ["unacked", "1", "9"]
    producer.send(queue, "unacked", {"priority": 9, **PERSISTENT})
    send_low_and_high_priority()
    assert receive_and_ack(3) == ["unacked", "9", "1"]


def test_consumers_that_are_attached_become_exclusive(broker, set_policy, queue):
    first, second = broker.create_consumer(queue), broker.create_consumer(queue)
    set_policy("queue", all_consumers_exclusive="true")
    broker.connect().send_all(queue, list("abcd"))
    assert first.receive_texts(4) == list("abcd")
    set_policy("queue")
    broker.connect().send_all(queue, list("ef"))
    assert sorted(first.receive_texts(1) + second.receive_texts(1)) == list("ef")


def test_retention_change_applies_to_a_producer_with_a_cached_route(broker, set_policy, topic):
    def read_retained():
        subscriber = broker.create_consumer(topic, {"activemq.retroactive": "true"})
        producer.send(topic, "end")
        texts = list(iter(lambda: subscriber.receive().text, "end"))
        subscriber.disconnect()
        return texts

    producer = broker.connect()
    producer.send(topic, "before")
    set_policy("topic", retention="{ messages = 5 }")
    producer.send(topic, "after")
    assert read_retained() == ["after"]
    set_policy("topic")
    assert read_retained() == []


def test_pending_limit_applies_to_a_spooled_backlog(running_broker, broker, set_policy, topic, name):
    set_policy("topic", producer_flow_control="false", memory_limit_bytes=256 * KIB)
    subscriber = broker.create_consumer(topic, {"activemq.prefetchSize": 1}, ack="client")
    send_numbered_messages(broker.connect(), topic, range(300), 10 * KIB)
    wait_until(lambda: running_broker.get_directory_bytes("spool"))
    set_policy("topic", pending_message_limit=3)
    running_broker.wait_for_log(f"{name}.*pending_message_limit")
    received = []
    while 299 not in received:
        message = subscriber.receive()
        received.append(int(message.text.split()[0]))
        subscriber.ack(message)
    assert received == sorted(received)
    assert len(received) < 100


@pytest.mark.parametrize("kind", ["queue", "topic"])
def test_an_idle_destination_is_removed_by_a_new_policy(broker, set_policy, name, kind):
    advisory_consumer = broker.create_consumer(f"/topic/ActiveMQ.Advisory.{kind.title()}")
    consumer = broker.create_consumer(f"/{kind}/{name}")
    consumer.send(f"/{kind}/{name}", "x")
    consumer.receive()
    consumer.disconnect()
    set_policy(kind, remove_when_idle_ms=1)
    advisory_count = 0
    while advisory_count < 2:  # its creation, and its removal
        advisory_count += name in advisory_consumer.receive().text


def test_invalid_file_keeps_the_previous_policies_also_for_restarted_workers(
    running_broker, broker, set_policy, queue, name
):
    set_policy("queue", dead_letters=f'{{ queue = "dead.{name}" }}')
    assert not running_broker.reload("[[policies]]\nprefetch = 'many'")
    assert "zbroker.toml:2: policies[0].prefetch: must be a whole number" in running_broker.read_log()
    running_broker.kill_child("worker 1")
    consumer = broker.create_consumer(queue, ack="client")
    consumer.send(queue, "bad", PERSISTENT)
    consumer.nack(consumer.receive())
    assert broker.create_consumer(f"/queue/dead.{name}").receive_texts(1) == ["bad"]


def test_changes_that_need_a_restart_are_logged_without_their_values(running_broker):
    secret = "0123456789abcdef" * 2
    assert running_broker.reload(f'move_connections = false\nusage.memory_bytes = "1 gb"\nnetwork.secret = "{secret}"')
    assert running_broker.find_in_log("only at a restart: (.*)")[-1] == "usage.memory_bytes, network.secret"
    assert secret not in running_broker.read_log()


def test_a_reload_is_reported_only_after_every_worker_has_applied_it(tmp_path):
    with RunningBroker(tmp_path, config="move_connections = true") as running_broker:
        worker_pid = running_broker.get_pids_by_role()["worker 1"]
        os.kill(worker_pid, signal.SIGSTOP)
        running_broker.config_path.write_text("move_connections = true\nhang_timeout_ms = 50000")
        running_broker.process.send_signal(signal.SIGHUP)
        wait_until(
            lambda: "take effect only at a restart" in running_broker.read_log(), "the distribution of the settings"
        )
        assert "reloaded the settings" not in running_broker.read_log()
        os.kill(worker_pid, signal.SIGCONT)
        wait_until(lambda: "reloaded the settings" in running_broker.read_log(), "the reload")
