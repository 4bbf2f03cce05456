"""A real ActiveMQ forwards messages to zbroker over the connector from the manual."""

from contextlib import ExitStack, suppress
from types import SimpleNamespace

import pytest

import zbroker
from tests.support.activemq import build_connector_xml, run_activemq
from tests.support.admin import AdminBroker
from tests.support.broker import TIMEOUT_S, RunningBroker, wait_until
from tests.support.discovery import (
    SECRET,
    build_network_config,
    read_code_blocks,
    read_peer_states,
    receive_bodies,
    requires_java,
)
from tests.support.hosts import create_lan_or_skip

pytestmark = requires_java

DEAD_LETTER_POLICY_XML = """
<destinationPolicy><policyMap><policyEntries><policyEntry queue="failed">
  <deadLetterStrategy><individualDeadLetterStrategy queuePrefix="DLQ."/></deadLetterStrategy>
</policyEntry></policyEntries></policyMap></destinationPolicy>
"""
USERS = """
[[security.users]]
name = "old-broker"
password = "its password"
groups = ["brokers"]

[[security.users]]
name = "ann"
password = "hunter2"
groups = ["staff"]

[[security.rights]]
destination = "topic://ActiveMQ.Advisory.>"
read = ["brokers"]

[[security.rights]]
destination = "queue://>,topic://news.>,topic://VirtualTopic.>"
read = ["staff"]
write = ["brokers"]
admin = ["brokers", "staff"]
"""


@pytest.fixture(scope="module")
def migration(tmp_path_factory):
    """One ActiveMQ that forwards to an anonymous zbroker on its host and to a secured one on another host."""
    directory = tmp_path_factory.mktemp("draining")
    with ExitStack() as stack:
        lan = stack.enter_context(create_lan_or_skip())
        local_host, remote_host = stack.enter_context(lan.add_host().enter_namespace()), lan.add_host()
        plain = stack.enter_context(AdminBroker(directory / "plain", 2))
        secured = stack.enter_context(
            RunningBroker(directory / "far", 2, USERS, host=remote_host.address, prefix=remote_host.prefix)
        )
        uris = {"plain": plain.uri, "secured": secured.uri.replace("//", "//ann:hunter2@")}
        early_consumers = {
            kind: stack.enter_context(zbroker.connect(f"failover:({uri})")).consumer(f"early.{kind}")
            for kind, uri in uris.items()
        }
        static_destinations_xml = read_code_blocks("draining.md", "xml")[1]
        connectors = build_connector_xml("one", plain, with_credentials=False) + build_connector_xml(
            "two", secured, static_destinations_xml
        )
        activemq = stack.enter_context(
            run_activemq(
                local_host, directory, f"{DEAD_LETTER_POLICY_XML}<networkConnectors>{connectors}</networkConnectors>"
            )
        )
        yield SimpleNamespace(
            activemq=activemq.connect(),
            uris=uris,
            early_consumers=early_consumers,
            plain=plain,
            directory=directory,
            remote_host=remote_host,
        )


@pytest.fixture(params=["plain", "secured"])
def kind(request):
    return request.param


@pytest.fixture
def target(migration, kind):
    with zbroker.connect(migration.uris[kind], client_id="new") as connection:
        yield connection


def test_a_consumer_opened_before_the_bridge_receives_complete_messages(migration, kind):
    headers = {"persistent": "true", "region": "eu", "correlation-id": "7", "priority": "9", "reply-to": "/queue/back"}
    migration.activemq.send(f"/queue/early.{kind}", "héllo", headers)
    message = migration.early_consumers[kind].receive(timeout=TIMEOUT_S)
    assert (message.body, message.properties["region"], message.correlation_id) == ("héllo", "eu", "7")
    assert (message.persistent, message.priority, message.reply_to) == (True, 9, "queue://back")


def test_a_backlog_drains_in_order_and_forwarding_ends_with_the_consumer(migration, kind, target):
    activemq, bodies = migration.activemq, [str(index) for index in range(50)]
    activemq.send_all(f"/queue/backlog.{kind}", bodies, {"persistent": "true"})
    browser = activemq.subscribe(f"/queue/backlog.{kind}", {"browser": "true"})
    *waiting, _ = activemq.receive_messages(51)
    activemq.unsubscribe(browser)
    advisory_subscription = activemq.subscribe(f"/topic/ActiveMQ.Advisory.Consumer.Queue.backlog.{kind}")
    with target.consumer(f"backlog.{kind}", ack="auto") as consumer:
        moved = [consumer.receive(timeout=TIMEOUT_S) for _ in bodies]
    assert [message.body for message in moved] == bodies
    assert [message.id for message in moved] == [frame.headers["message-id"] for frame in waiting]
    assert [frame.headers["consumerCount"] for frame in activemq.receive_messages(2)] == ["1", "0"]
    activemq.unsubscribe(advisory_subscription)
    activemq.send(f"/queue/backlog.{kind}", "stays")
    subscription = activemq.subscribe(f"/queue/backlog.{kind}")
    assert activemq.receive_texts(1) == ["stays"]
    activemq.unsubscribe(subscription)


def test_selectors_are_applied_in_zbroker_and_unmatched_messages_stay_there(migration, kind, target):
    for region in ("us", "eu"):
        migration.activemq.send(f"/queue/selected.{kind}", region, {"region": region})
    assert receive_bodies(target.consumer(f"selected.{kind}", selector="region = 'eu'"), 1) == ["eu"]
    assert [message.body for message in target.browse(f"selected.{kind}", selector="region = 'us'")] == ["us"]


@pytest.mark.parametrize("subscription", [None, "durable"])
def test_a_topic_is_forwarded_to_its_subscribers(migration, kind, target, subscription):
    topic = f"news.{kind}.{subscription}"
    consumer = target.consumer(f"topic://{topic}.{'sport' if subscription else '*'}", subscription=subscription)
    wait_until(lambda: migration.activemq.send(f"/topic/{topic}.sport", "goal") or consumer.receive(timeout=0.05))
    migration.activemq.send(f"/topic/{topic}.sport", "end", {"persistent": "true"})
    assert "end" in iter(lambda: consumer.receive(timeout=TIMEOUT_S).body, None)


def test_both_copies_from_a_virtual_topic_arrive_though_they_share_an_id(migration, kind, target):
    queues = [f"Consumer.{name}.VirtualTopic.{kind}" for name in "AB"]
    for queue in queues:
        migration.activemq.unsubscribe(migration.activemq.subscribe(f"/queue/{queue}"))
    migration.activemq.send(f"/topic/VirtualTopic.{kind}", "copy", {"persistent": "true"})
    assert [receive_bodies(target.consumer(queue), 1) for queue in queues] == [["copy"], ["copy"]]


def test_a_static_queue_is_forwarded_without_a_consumer(migration):
    migration.activemq.send("/queue/ActiveMQ.DLQ", "dead", {"persistent": "true"})
    with zbroker.connect(migration.uris["secured"]) as connection:
        assert wait_until(lambda: [message.body for message in connection.browse("ActiveMQ.DLQ")]) == ["dead"]


def test_a_drained_dead_letter_can_be_replayed(migration):
    migration.activemq.send("/queue/failed", "poison", {"persistent": "true"})
    subscription = migration.activemq.subscribe("/queue/failed", ack="client-individual")
    migration.activemq.nack(migration.activemq.receive())
    migration.activemq.unsubscribe(subscription)
    with zbroker.connect(migration.uris["plain"]) as connection:
        with connection.consumer("DLQ.failed", selector="FALSE"):
            wait_until(lambda: list(connection.browse("DLQ.failed")))
        assert migration.plain.post_json("replay", destination="DLQ.failed")["count"] == 1
        message = connection.consumer("failed").receive(timeout=TIMEOUT_S)
    assert (message.body, "dlqDeliveryFailureCause" in message.properties) == ("poison", False)


def test_no_message_is_lost_when_zbroker_is_killed_during_draining(migration):
    missing = {str(index) for index in range(600)}
    transaction = migration.activemq.begin()
    migration.activemq.send_all("/queue/interrupted", sorted(missing), {"persistent": "true", **transaction})
    migration.activemq.commit(transaction)
    with (
        suppress(zbroker.AcknowledgementLostError),
        zbroker.connect(f"failover:({migration.plain.uri})?maxReconnectDelay=50") as connection,
    ):
        consumer = connection.consumer("interrupted", prefetch=1)
        missing -= set(receive_bodies(consumer, 1))
        migration.plain.restart()
        while missing:
            missing -= set(receive_bodies(consumer, 1))


def test_activemq_is_discovered_but_not_linked(migration):
    config, remote_host = build_network_config("multicast://default", secret=SECRET), migration.remote_host
    with RunningBroker(migration.directory / "finder", 1, config, prefix=remote_host.prefix) as discovering_broker:
        wait_until(
            lambda: "cannot link to tcp://192.0.2.1:61616: invalid discovery handshake" in discovering_broker.read_log()
        )
        wait_until(lambda: read_peer_states(discovering_broker) == {"tcp://192.0.2.1:61616": "connecting"})
