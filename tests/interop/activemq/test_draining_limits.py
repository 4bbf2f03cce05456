"""The documented limits of draining: logins, rejections, virtual topics, durable subscriptions and schedules."""

from contextlib import ExitStack
from types import SimpleNamespace

import pytest

import zbroker
from tests.support.activemq import build_connector_xml, run_activemq
from tests.support.broker import TIMEOUT_S, RunningBroker, wait_until
from tests.support.discovery import receive_bodies, requires_java
from tests.support.hosts import create_lan_or_skip
from tests.support.stomp_socket_client import PERSISTENT

pytestmark = requires_java

LOGIN = {"login": "shop", "passcode": "sesame"}
ACTIVEMQ_USERS_XML = """
<plugins><simpleAuthenticationPlugin><users>
  <authenticationUser username="shop" password="sesame" groups="users"/>
  <authenticationUser username="old-broker" password="its password" groups="users"/>
</users></simpleAuthenticationPlugin></plugins>
"""
CONFIG_TEMPLATE = """
[security]
users = [
    {{ name = "old-broker", password = "its password", groups = ["brokers"] }},
    {{ name = "unknown", password = "its password", groups = ["brokers"] }},
    {{ name = "ann", password = "hunter2", groups = ["staff"] }},
]
rights = [
    {{ destination = "topic://ActiveMQ.Advisory.>", read = ["brokers"] }},
    {{ destination = "queue://>,topic://>", read = ["staff"], admin = ["staff"] }},
    # Without read or write, ActiveMQ would get no consumer advisory, and would never try to forward this queue.
    {{ destination = "denied", read = ["brokers"] }},
    {{ destination = "{writable}", write = ["brokers"], admin = ["brokers"] }},
]

[limits]
max_message_bytes = 2048
"""
ALL_WRITABLE_CONFIG = CONFIG_TEMPLATE.format(writable="queue://>,topic://>")
EXCLUDED = """<excludedDestinations>
  <topic physicalName="VirtualTopic.queue-only"/><queue physicalName="Consumer.*.VirtualTopic.topic-only"/>
</excludedDestinations>"""


@pytest.fixture(scope="module")
def migration(tmp_path_factory):
    """A rejection closes the whole connector, so the rejection tests use separate zbrokers."""
    directory = tmp_path_factory.mktemp("draining")
    with ExitStack() as stack:
        host = stack.enter_context(stack.enter_context(create_lan_or_skip()).add_host().enter_namespace())
        target = stack.enter_context(RunningBroker(directory / "new", 1, ALL_WRITABLE_CONFIG))
        strict = stack.enter_context(RunningBroker(directory / "strict", 1, CONFIG_TEMPLATE.format(writable="large")))
        unlinked = stack.enter_context(RunningBroker(directory / "unlinked", 1, ALL_WRITABLE_CONFIG))
        connectors = [
            build_connector_xml("new", target, EXCLUDED),
            build_connector_xml("strict", strict),
            build_connector_xml("duplex", unlinked).replace("alwaysSyncSend", "duplex"),
            build_connector_xml("unknown", unlinked).replace("old-broker", "unknown"),
        ]
        elements = f"<networkConnectors>{''.join(connectors)}</networkConnectors>{ACTIVEMQ_USERS_XML}"
        activemq = stack.enter_context(run_activemq(host, directory, elements))
        read_activemq_log = (directory / "activemq.log").read_text
        yield SimpleNamespace(
            activemq=activemq, read_activemq_log=read_activemq_log, target=target, strict=strict, unlinked=unlinked
        )


def connect(broker):
    return zbroker.connect(broker.uri, user="ann", password="hunter2", client_id="new")


@pytest.fixture
def activemq(migration):
    client = migration.activemq.connect(LOGIN | {"client-id": "old"})
    yield client
    client.disconnect()


@pytest.fixture
def target(migration):
    with connect(migration.target) as connection:
        yield connection


def wait_for_forwarding(activemq, target, topic):
    """Demand propagates in order, so on return ActiveMQ also has the demand of every earlier consumer."""
    with target.consumer(f"topic://{topic}") as probe:
        wait_until(lambda: activemq.send(f"/topic/{topic}") or probe.receive(timeout=0.05))


def test_the_connectors_user_must_exist_in_activemq_too(migration):
    wait_until(lambda: "User name [unknown] or password is invalid" in migration.read_activemq_log())


def test_a_duplex_connector_is_rejected(migration):
    wait_until(lambda: "a duplex network connector from ActiveMQ is not supported" in migration.unlinked.read_log())


def test_a_user_in_the_group_brokers_keeps_the_senders_name(activemq, target):
    activemq.send("/queue/signed", "hello")
    assert target.consumer("signed").receive(timeout=TIMEOUT_S).user == "shop"


@pytest.mark.parametrize("name", ["both", "queue-only", "topic-only"])
def test_a_virtual_topics_queue_gets_one_copy_whichever_is_forwarded(activemq, target, name):
    queue = target.consumer(f"Consumer.A.VirtualTopic.{name}")
    subscriber = target.consumer(f"topic://VirtualTopic.{name}")
    wait_for_forwarding(activemq, target, f"probe.{name}")
    activemq.send(f"/topic/VirtualTopic.{name}", "copy", PERSISTENT)
    assert receive_bodies(queue, 1) == ["copy"]
    wait_for_forwarding(activemq, target, f"probe.{name}.again")
    activemq.send(f"/topic/VirtualTopic.{name}", "end", PERSISTENT)
    assert receive_bodies(queue, 1) == ["end"]
    if name != "queue-only":
        assert receive_bodies(subscriber, 2) == ["copy", "end"]


def test_a_durable_backlog_stays_and_the_overlap_arrives_in_both(activemq, target):
    durable = {"activemq.subscriptionName": "all"}
    activemq.unsubscribe(activemq.subscribe("/topic/prices", durable))
    activemq.send("/topic/prices", "backlog", PERSISTENT)
    moved = target.consumer("topic://prices", subscription="all")
    wait_for_forwarding(activemq, target, "probe.prices")
    activemq.send("/topic/prices", "overlap", PERSISTENT)
    assert receive_bodies(moved, 1) == ["overlap"]
    activemq.subscribe("/topic/prices", durable)
    assert activemq.receive_texts(2) == ["backlog", "overlap"]


def test_a_scheduled_message_is_forwarded_when_due_and_not_scheduled_again(activemq, target):
    activemq.send("/queue/later", "not yet", PERSISTENT | {"AMQ_SCHEDULED_DELAY": 3_600_000})
    activemq.send("/queue/later", "due", PERSISTENT | {"AMQ_SCHEDULED_DELAY": 1})
    message = target.consumer("later").receive(timeout=TIMEOUT_S)
    assert message.body == "due"
    assert not [name for name in message.properties if name.startswith("AMQ_SCHEDULED")]


@pytest.mark.parametrize("persistence_headers", [PERSISTENT, {}], ids=["persistent", "transient"])
@pytest.mark.parametrize(
    ("queue", "body", "reason"),
    [("large", "x" * 4096, "max_message_bytes"), ("denied", "x", "has no write right")],
    ids=["size", "right"],
)
def test_a_rejected_message_stays_in_activemq_which_logs_the_reason(
    migration, activemq, queue, body, reason, persistence_headers
):
    log_offset = len(migration.read_activemq_log())
    activemq.send(f"/queue/{queue}", body, persistence_headers)
    with connect(migration.strict) as connection, connection.consumer(queue):
        wait_until(lambda: reason in migration.read_activemq_log()[log_offset:])
        wait_until(lambda: "has been established" in migration.read_activemq_log()[log_offset:].partition(reason)[2])
    activemq.subscribe(f"/queue/{queue}")
    assert activemq.receive_texts(1) == [body]
