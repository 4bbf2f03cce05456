"""Links combined with permissions, limits, reloads and deletions."""

import msgspec
import pytest

from tests.support.network_helpers import (
    APP_LOGIN,
    LINK_CREDENTIALS,
    build_security_settings,
    open_stalled_consumer,
    reload_settings,
)
from tests.support.simulated_network import SimulatedNetwork
from zbroker.config.network import NetworkSettings
from zbroker.config.security import Grant
from zbroker.config.settings import DestinationPolicy, LimitSettings
from zbroker.eventloop.futures import spawn
from zbroker.ipc.commands import EnqueueUnsynced
from zbroker.model.destination import parse_destination
from zbroker.model.message import BodyKind, Envelope, MessageFormat
from zbroker.network.envelope_validation import decode_remote_envelope


def delete_destination(brokers, name, key):
    spawn(brokers.simulators[name].workers[0].destinations.delete(key))
    brokers.run_until_idle()


def test_a_dead_letter_too_large_for_the_link_is_not_dead_lettered_again():
    brokers = SimulatedNetwork("a>b", settings={"b": {"limits": LimitSettings(max_message_bytes=1024)}})
    brokers.create_subscriber("b", "/queue/>")
    brokers.send("a", "/queue/q", "x" * 2000)
    assert (
        sum(
            queue.enqueued_count for worker in brokers.simulators["a"].workers for queue in worker.shard.queues.values()
        )
        == 2
    )
    assert brokers.get_queue_depths("ActiveMQ.DLQ") == {"a": 1}


def test_a_message_from_a_link_is_dispatched_only_after_its_sync():
    brokers = SimulatedNetwork("a>b")
    consumer, unsynced_commands = brokers.create_subscriber("b", "/queue/q"), []
    for worker in brokers.simulators["b"].workers:
        worker.channels.register_handler(EnqueueUnsynced, unsynced_commands.append)
    brokers.send("a", "/queue/q", "x", persistent="true")
    assert (consumer.pop_bodies(), unsynced_commands) == (["x"], [])


def test_a_reload_does_not_make_a_link_the_exclusive_consumer():
    brokers = SimulatedNetwork("a>b")
    brokers.create_subscriber("b", "/queue/q", selector="far = 1")
    local_consumer = brokers.create_subscriber("a", "/queue/q")
    reload_settings(brokers.simulators["a"], policies=(DestinationPolicy(all_consumers_exclusive=True, prefetch=7),))
    local_consumer.disconnect()
    local_consumer = brokers.create_subscriber("a", "/queue/q", **{"activemq.priority": "0"})
    assert not any(
        queue_consumer.is_exclusive and queue_consumer.forwarding_filter
        for worker in brokers.simulators["a"].workers
        for queue in worker.shard.queues.values()
        for queue_consumer in queue.dispatcher.consumers
    )
    brokers.send("a", "/queue/q", "x")
    assert local_consumer.pop_bodies() == ["x"]


def test_messages_that_were_in_doubt_over_a_restart_keep_their_order():
    bodies = [str(number) for number in range(6)]
    brokers = SimulatedNetwork("a>b")
    brokers.create_subscriber("b", "/queue/q")
    brokers.links["a>b"].endpoints[1].drops_input = True
    brokers.send("a", "/queue/q", *bodies)
    brokers.links["a>b"].partition()
    for simulator in brokers.simulators.values():
        simulator.crash()
    brokers.links["a>b"].restore()
    brokers.run_until_idle()
    open_stalled_consumer(brokers, "a").disconnect()
    assert brokers.create_subscriber("a", "/queue/q").pop_bodies() == bodies


@pytest.mark.parametrize("should_restart", [False, True])
def test_a_queue_can_be_deleted_while_its_messages_are_in_doubt(should_restart):
    brokers = SimulatedNetwork("a>b")
    consumer = brokers.create_subscriber("b", "/queue/q")
    brokers.links["a>b"].endpoints[1].drops_input = True
    brokers.send("a", "/queue/q", "deleted")
    brokers.links["a>b"].partition()
    delete_destination(brokers, "a", "queue://q")
    if should_restart:
        brokers.simulators["a"].crash()
    brokers.links["a>b"].restore()
    brokers.send("a", "/queue/q", "new")
    assert (consumer.pop_bodies(), brokers.get_network_status("a", "in_doubt")) == (["new"], [])


def test_a_queue_that_the_link_may_not_create_is_forwarded_once_it_exists():
    rights = build_security_settings(Grant(destination="q", write=("link",)))
    brokers = SimulatedNetwork("a>b", settings={"b": rights}, static=("q",), **LINK_CREDENTIALS)
    brokers.send("a", "/queue/q", "x")
    assert "to create it" in brokers.get_diagnostics("a", parse_destination("q"))
    assert brokers.create_subscriber("b", "/queue/q", login=APP_LOGIN).pop_bodies() == ["x"]


@pytest.mark.parametrize("subscriber_broker", ["b", "c"])
def test_a_topic_that_the_link_may_not_write_waits_only_for_durable_subscriptions(subscriber_broker):
    link_options = {"message_ttl": 2, "consumer_ttl": 2}
    brokers = SimulatedNetwork(
        ("a>b", LINK_CREDENTIALS), "b>c", settings={"b": build_security_settings()}, **link_options
    )
    non_durable_subscriber = brokers.create_subscriber(subscriber_broker, "/topic/t.>", login=APP_LOGIN)
    durable_headers = {"activemq.subscriptionName": "s"}
    durable_subscriber = brokers.create_subscriber(
        subscriber_broker, "/topic/t.kept", client_id="app", login=APP_LOGIN, **durable_headers
    )
    for topic in ("t.plain", "t.kept"):
        brokers.send("a", f"/topic/{topic}", topic)
    assert (brokers.get_queue_depths(), non_durable_subscriber.pop_bodies(), durable_subscriber.pop_bodies()) == (
        {"a": 1},
        [],
        [],
    )

    durable_subscriber.send_command("UNSUBSCRIBE", id="1", **durable_headers)
    brokers.run_for(10_000)
    assert (brokers.get_queue_depths(), non_durable_subscriber.pop_bodies()) == ({}, [])


def test_a_wildcard_consumer_creates_no_demand_for_a_queue_that_it_may_not_read():
    link_grant = Grant(destination="queue://>,topic://>", read=("link",), write=("link",), admin=("link",))
    rights = build_security_settings(link_grant, Grant(destination="queue://>", read=("reader",), admin=("reader",)))
    brokers = SimulatedNetwork("a=b", settings={"a": rights, "b": rights}, **LINK_CREDENTIALS)
    readers = [
        brokers.create_subscriber(name, "/queue/>", login={"login": "reader", "passcode": "reader"}) for name in "ab"
    ]
    brokers.connect_client("a", **APP_LOGIN).send_command("SEND", "x", destination="/queue/ActiveMQ.DLQ")
    brokers.run_for(2000)
    forwarded_count = brokers.count_forwarded_messages()
    brokers.run_until_idle()
    assert brokers.count_forwarded_messages() == forwarded_count

    extended_settings = build_security_settings(
        link_grant, Grant(destination="queue://>,topic://>", read=("reader",), admin=("reader",))
    )
    other_index = 1 - "ab".index(*brokers.get_queue_depths())
    reload_settings(brokers.simulators["ab"[other_index]], **extended_settings)
    brokers.run_for(3000)
    assert readers[other_index].pop_bodies() == ["x"]


def test_only_a_trusted_link_can_set_the_user_id_or_subscription():
    envelope = Envelope(parse_destination("q"), "p:1:1", MessageFormat.STOMP, BodyKind.TEXT, True)
    claims = {"JMSXUserID": "admin", "originalSubscription": "3:app:s"}
    encoded = envelope.with_annotations(claims).encode()
    assert decode_remote_envelope(encoded, "a", "b", True).get_properties() == claims
    assert decode_remote_envelope(encoded, "a", "b", False).get_properties() == {}


def test_a_virtual_topics_queue_gets_one_copy_while_only_the_link_for_queues_is_down():
    topics_only, queues_only = {"name": "t", "excluded": ("queue://>",)}, {"name": "q", "excluded": ("topic://>",)}
    for link in ("a>b", "b=a"):
        brokers = SimulatedNetwork((link, topics_only), (link, queues_only))
        consumer = brokers.create_subscriber("b", "/queue/Consumer.x.VirtualTopic.t")
        subscriber = brokers.create_subscriber("b", "/topic/VirtualTopic.t")
        brokers.links[link + "q"].partition()
        brokers.send("a", "/topic/VirtualTopic.t", "x")
        brokers.links[link + "q"].restore()
        brokers.run_until_idle()
        assert (consumer.pop_bodies(), subscriber.pop_bodies()) == (["x"], ["x"])


def test_a_deleted_virtual_topic_queue_is_recreated_for_a_remote_consumer():
    brokers = SimulatedNetwork("a>b")
    consumer = brokers.create_subscriber("b", "/queue/Consumer.x.VirtualTopic.t")
    delete_destination(brokers, "a", "queue://Consumer.x.VirtualTopic.t")
    brokers.send("a", "/topic/VirtualTopic.t", "x")
    assert consumer.pop_bodies() == ["x"]

    consumer.disconnect()
    brokers.run_until_idle()
    delete_destination(brokers, "a", "queue://Consumer.x.VirtualTopic.t")
    brokers.send("a", "/topic/VirtualTopic.t", "y")
    assert brokers.get_queue_depths() == {}


def test_a_broker_name_too_long_for_a_forwarding_queue_is_rejected(caplog):
    brokers = SimulatedNetwork("a>b", settings={"b": {"name": "😀" * 90}})
    assert brokers.get_network_status("a", "links") == []
    assert "is too long; choose a shorter one" in caplog.text


def test_a_rejected_link_is_logged_as_an_error_once_per_minute(caplog):
    brokers = SimulatedNetwork("a>b", settings={"b": {"name": "a"}})
    brokers.run_for(3000)
    workers = sum(len(simulator.workers) for simulator in brokers.simulators.values())
    rejections = [record for record in caplog.records if "two brokers are named" in record.getMessage()]
    assert 2 <= len(rejections) <= workers
    assert {record.levelname for record in rejections} == {"ERROR"}


@pytest.mark.parametrize("change", [{"excluded": ("topic://t.excluded",)}, {"dynamic_only": True}])
def test_nothing_is_stored_for_a_durable_subscription_that_a_changed_connector_excludes(change):
    brokers = SimulatedNetwork("a>b")
    durable_headers = {"client_id": "app", "activemq.subscriptionName": "s"}
    brokers.create_subscriber("b", "/topic/t.>", **durable_headers).disconnect()
    simulator = brokers.simulators["a"]
    connector = msgspec.structs.replace(simulator.settings.network.connectors[0], **change)
    simulator.settings = msgspec.structs.replace(simulator.settings, network=NetworkSettings(connectors=(connector,)))
    simulator.crash()
    brokers.run_for(31_000)

    brokers.links["a>b"].partition()
    simulator.crash()
    for topic in ("t.excluded", "t.included"):
        brokers.send("a", f"/topic/{topic}", topic)
    brokers.links["a>b"].restore()
    assert brokers.create_subscriber("b", "/topic/t.>", **durable_headers).pop_bodies() == ["t.included"] * (
        "excluded" in change
    )
    assert brokers.get_queue_depths() == {}


def test_a_broker_with_users_does_not_link_to_an_unauthenticated_discovered_broker(caplog):
    brokers = SimulatedNetwork("a>b", settings={"a": build_security_settings()}, uri="multicast://default")
    unauthenticated_consumer = brokers.create_subscriber("b", "/queue/>")
    brokers.connect_client("a", **APP_LOGIN).send_command("SEND", "x", destination="/queue/q")
    brokers.run_until_idle()
    assert (unauthenticated_consumer.pop_bodies(), brokers.get_queue_depths()) == ([], {"a": 1})
    assert "set network.secret on both" in caplog.text


def test_a_virtual_topic_queue_is_not_created_beyond_the_consumer_ttl():
    brokers = SimulatedNetwork("a=b", "b=c")
    brokers.create_subscriber("c", "/queue/Consumer.x.VirtualTopic.t").disconnect()
    brokers.simulators["b"].crash()
    brokers.run_until_idle()
    for name in "ab":
        brokers.send(name, "/topic/VirtualTopic.t", name)
    assert brokers.get_queue_depths() == {"b": 1}
    assert brokers.create_subscriber("b", "/queue/Consumer.x.VirtualTopic.t").pop_bodies() == ["b"]


def test_a_static_queue_does_not_loop_in_a_ring_past_a_slow_consumer():
    brokers = SimulatedNetwork("a>b", "b>c", "c>a", static=("q",), message_ttl=2, consumer_ttl=2)
    brokers.send("a", "/queue/q", "x", "y", "z")
    assert brokers.get_queue_depths() == {"c": 3}
    open_stalled_consumer(brokers, "b")
    assert (brokers.get_queue_depths(), brokers.count_forwarded_messages()) == ({"b": 2}, 12)
