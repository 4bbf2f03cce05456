"""Authorization on a real broker that is configured by an activemq.xml."""

from contextlib import closing

import pytest

import zbroker
from tests.support.broker import RunningBroker
from tests.support.stomp_socket_client import StompConnectionFactory, generate_unique_name

XML = """
<broker xmlns="http://activemq.apache.org/schema/core">
  <plugins>
    <simpleAuthenticationPlugin anonymousAccessAllowed="true">
      <users>
        <authenticationUser username="root" password="root-secret" groups="admins, users"/>
        <authenticationUser username="ann" password="ann-secret" groups="users"/>
        <authenticationUser username="quinn" password="quinn-secret" groups="queues"/>
      </users>
    </simpleAuthenticationPlugin>
    <authorizationPlugin><map><authorizationMap>
      <authorizationEntries>
        <authorizationEntry queue=">" read="admins,queues" write="admins" admin="admins,queues"/>
        <authorizationEntry topic=">" read="admins" write="admins" admin="admins"/>
        <authorizationEntry queue="USERS.>" read="users" write="users" admin="users"/>
        <authorizationEntry topic="USERS.>" read="users" write="users" admin="users"/>
        <authorizationEntry queue="FIXED.>" read="users" write="*"/>
        <authorizationEntry queue="Consumer.fixed.VirtualTopic.>" read="users"/>
        <authorizationEntry topic="FIXED.>" read="users" write="*"/>
      </authorizationEntries>
      <tempDestinationAuthorizationEntry>
        <tempDestinationAuthorizationEntry read="users" write="users" admin="users"/>
      </tempDestinationAuthorizationEntry>
    </authorizationMap></map></authorizationPlugin>
  </plugins>
</broker>
"""


@pytest.fixture(scope="module")
def running_broker(tmp_path_factory):
    with RunningBroker(tmp_path_factory.mktemp("access"), config=XML) as broker:
        yield broker
    assert "-secret" not in broker.read_log()


@pytest.fixture
def log_in(running_broker):
    with closing(StompConnectionFactory(running_broker.stomp_port)) as clients:
        yield lambda user, **headers: clients.connect({"login": user, "passcode": user and f"{user}-secret", **headers})


def is_denied(client, command, destination, **headers):
    return client.expect_error(command, {"destination": destination, "id": "1", **headers}).headers["code"] == (
        "access-denied"
    )


@pytest.mark.parametrize(
    ("command", "destination", "headers"),
    [
        ("SEND", "/queue/pay", {}),
        ("SEND", "/topic/pay", {}),
        ("SEND", "/queue/USERS.a,pay", {}),
        ("SEND", "/queue/pay", {"AMQ_SCHEDULED_DELAY": "1"}),
        ("SEND", "/topic/VirtualTopic.pay", {}),
        ("SEND", "/topic/ActiveMQ.Advisory.Queue", {}),
        ("SEND", "/queue/FIXED.missing", {}),
        ("SEND", "/topic/FIXED.missing", {}),
        ("SEND", "/queue/FIXED.missing", {"AMQ_SCHEDULED_DELAY": "1"}),
        ("SUBSCRIBE", "/queue/pay", {}),
        ("SUBSCRIBE", "/queue/pay", {"browser": "true"}),
        ("SUBSCRIBE", "/queue/>", {}),
        ("SUBSCRIBE", "/topic/*.a", {}),
        ("SUBSCRIBE", "/queue/USERS.a,pay", {}),
        ("SUBSCRIBE", "/queue/FIXED.missing", {}),
        ("SUBSCRIBE", "/queue/Consumer.fixed.VirtualTopic.>", {}),
        ("SUBSCRIBE", "/queue/ActiveMQ.DLQ", {}),
        ("SUBSCRIBE", "/topic/ActiveMQ.Advisory.>", {}),
    ],
)
def test_operation_without_a_grant_is_denied(log_in, command, destination, headers):
    assert is_denied(log_in("ann"), command, destination, **headers)


def test_denied_composite_send_reaches_none_of_its_parts(log_in):
    ann, queue = log_in("ann"), f"/queue/USERS.{generate_unique_name()}"
    assert is_denied(ann, "SEND", f"{queue},pay")
    ann.send(queue, "allowed", {"AMQ_SCHEDULED_DELAY": "1"})
    ann.request("SUBSCRIBE", {"id": "s", "destination": queue})
    assert ann.receive().text == "allowed"


def test_an_existing_destination_is_used_without_the_admin_right_but_not_deleted(running_broker, log_in):
    queue = f"FIXED.{generate_unique_name()}"
    log_in("root").send(f"/queue/{queue}", "first")
    log_in("").send(f"/queue/{queue}", "second")
    with zbroker.connect(f"{running_broker.uri}?jms.userName=ann&jms.password=ann-secret") as ann:
        with pytest.raises(zbroker.AccessDeniedError, match="no admin right"):
            ann.delete_destination(queue)
        consumer = ann.consumer(queue)
        assert [consumer.receive(10).body for _ in range(2)] == ["first", "second"]


def test_wildcard_consumer_skips_queues_of_an_unreadable_virtual_topic(log_in):
    root, quinn, name = log_in("root"), log_in("quinn"), generate_unique_name()
    hidden = f"/queue/Consumer.{name}.VirtualTopic.pay"
    root.send(hidden, "hidden")
    assert is_denied(quinn, "SUBSCRIBE", hidden)
    quinn.request("SUBSCRIBE", {"id": "s", "destination": f"/queue/Consumer.{name}.>"})
    root.send(f"/queue/Consumer.{name}.VirtualTopic.later", "hidden")
    root.send(f"/queue/Consumer.{name}.plain", "plain")
    assert quinn.receive().text == "plain"
    root.request("SUBSCRIBE", {"id": "s", "destination": hidden})
    assert "redelivered" not in root.receive().headers


def test_another_users_durable_subscription_is_neither_replaced_nor_deleted(log_in):
    client_id, durable = {"client-id": generate_unique_name()}, {"activemq.subscriptionName": "audit"}
    root = log_in("root", **client_id)
    root.request("SUBSCRIBE", {"id": "s", "destination": "/topic/pay", **durable})
    root.disconnect()
    ann = log_in("ann", **client_id)
    assert is_denied(ann, "SUBSCRIBE", "/topic/USERS.a", **durable)
    assert is_denied(ann, "UNSUBSCRIBE", "/topic/USERS.a", **durable)


def test_temporary_destinations_follow_their_own_entry(log_in):
    assert is_denied(log_in(""), "SUBSCRIBE", "/temp-queue/replies")
    ann = log_in("ann")
    ann.request("SUBSCRIBE", {"id": "s", "destination": "/temp-queue/replies"})
    ann.send("/temp-queue/replies", "reply")
    assert ann.receive().text == "reply"


def test_property_cannot_spoof_the_user_id(running_broker, log_in):
    queue = f"USERS.{generate_unique_name()}"
    with zbroker.connect(f"{running_broker.uri}?jms.userName=ann&jms.password=ann-secret") as ann:
        ann.producer(queue).send("hello", properties={"JMSXUserID": "root"})
    root = log_in("root")
    root.request("SUBSCRIBE", {"id": "s", "destination": f"/queue/{queue}"})
    assert [line for line in root.receive().header_lines if line.startswith("JMSXUserID")] == ["JMSXUserID:ann"]


@pytest.mark.parametrize("scheme", ["tcp", "vm"])
def test_python_client_reports_a_wrong_password(running_broker, scheme):
    address = running_broker.uri if scheme == "tcp" else f"vm://{running_broker.name}"
    with pytest.raises(zbroker.AccessDeniedError, match="password is wrong"):
        zbroker.connect(f"{address}?jms.userName=ann&jms.password=wrong-secret")
