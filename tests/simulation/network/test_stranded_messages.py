"""Messages follow their consumers, and a message that cannot be forwarded blocks no others."""

from tests.support.network_helpers import BODIES, open_stalled_consumer
from tests.support.simulated_network import SimulatedNetwork
from zbroker.config.settings import DestinationPolicy, LimitSettings
from zbroker.eventloop.futures import spawn
from zbroker.model.destination import parse_destination


def test_messages_follow_their_consumer_through_a_mesh_with_a_ttl_of_one():
    brokers = SimulatedNetwork("a=b", "a=c", "b=c")
    brokers.send("a", "/queue/q", *BODIES)
    for name in "bcabac":
        consumer = open_stalled_consumer(brokers, name)
        assert brokers.get_queue_depths() == {name: 9}
        consumer.disconnect()
    # The move from b to c goes through a if return demand reaches b before the direct advertisement does.
    assert 60 <= brokers.count_forwarded_messages() <= 70
    assert brokers.create_subscriber("b", "/queue/q").pop_bodies() == BODIES


def test_messages_do_not_bounce_between_two_slow_consumers():
    for link_options in ({}, {"message_ttl": -1, "consumer_ttl": -1}, {"static": ("q",)}):
        brokers = SimulatedNetwork("a=b", "b=c", **link_options)
        consumers = [open_stalled_consumer(brokers, name) for name in "ab"]
        brokers.send("a", "/queue/q", *BODIES)
        assert (brokers.get_queue_depths(), brokers.count_forwarded_messages()) == ({"b": 8}, 9) or link_options.get(
            "static"
        )
        consumers[1].disconnect()
        brokers.run_until_idle()
        forwarded_count = brokers.count_forwarded_messages()
        brokers.run_for(2000)
        assert (brokers.get_queue_depths(), brokers.count_forwarded_messages()) == ({"a": 9}, forwarded_count)


def test_only_messages_that_no_local_consumer_selects_are_returned():
    brokers = SimulatedNetwork("a=b")
    unfiltered_consumer = open_stalled_consumer(brokers, "b")
    for color in ("red", "blue", "red", "blue"):
        brokers.send("a", "/queue/q", color, color=color)
    open_stalled_consumer(brokers, "b", selector="color = 'red'")
    unfiltered_consumer.disconnect()
    assert brokers.create_subscriber("a", "/queue/q").pop_bodies() == ["blue", "blue"]
    assert brokers.get_queue_depths() == {"b": 1}


def test_a_group_owned_by_a_link_does_not_strand_its_inbound_messages():
    brokers = SimulatedNetwork("a=b", "c>b")
    first = brokers.create_subscriber("a", "/queue/q", selector="n = 1")
    brokers.send("b", "/queue/q", "out", JMSXGroupID="g", n="1")
    second = brokers.create_subscriber("b", "/queue/q")
    brokers.send("c", "/queue/q", "in", JMSXGroupID="g", n="2")
    assert (first.pop_bodies(), second.pop_bodies()) == (["out"], ["in"])


def test_exclusive_consumers_on_both_sides_strand_nothing():
    exclusive = {"policies": (DestinationPolicy(all_consumers_exclusive=True),)}
    brokers = SimulatedNetwork("a=b", settings={"a": exclusive, "b": exclusive})
    consumers = [brokers.create_subscriber(name, "/queue/q") for name in "ab"]
    for name in "ab":
        brokers.send(name, "/queue/q", name)
    assert [consumer.pop_bodies() for consumer in consumers] == [["a"], ["b"]]


def test_a_full_remote_destination_blocks_only_itself_and_loses_no_message():
    bodies = [f"{index} {'x' * 1000}" for index in range(30)]
    for kind in ("queue", "topic"):
        low_memory_policy = DestinationPolicy(
            destination=f"{kind}://full", memory_limit_bytes=4000, keep_in_memory=True
        )
        brokers = SimulatedNetwork("a>b", settings={"b": {"policies": (low_memory_policy,)}})
        slow_consumer, other_consumer = (
            open_stalled_consumer(brokers, "b", f"/{kind}/full"),
            brokers.create_subscriber("b", f"/{kind}/other"),
        )
        brokers.send("a", f"/{kind}/full", *bodies)
        brokers.send("a", f"/{kind}/other", "through")
        assert other_consumer.pop_bodies() == ["through"]
        assert brokers.get_queue_depths()["a"] > 20
        assert "memory limit" in brokers.get_diagnostics("a", parse_destination(f"{kind}://full"))

        received = []
        for _ in bodies:
            [(headers, body)] = slow_consumer.pop_frames("MESSAGE")
            received.append(body)
            slow_consumer.send_command("ACK", id=headers["ack"])
            brokers.run_for(150)
        assert received == bodies


def test_a_message_too_large_for_the_remote_broker_is_dead_lettered_and_others_are_forwarded():
    brokers = SimulatedNetwork("a>b", settings={"b": {"limits": LimitSettings(max_message_bytes=1024)}})
    consumer = brokers.create_subscriber("b", "/queue/q")
    brokers.send("a", "/queue/q", "before", "x" * 2000, "after")
    assert consumer.pop_bodies() == ["before", "after"]
    [(headers, _)] = brokers.create_subscriber("a", "/queue/ActiveMQ.DLQ").pop_frames("MESSAGE")
    assert "too large for broker 'b'" in headers["dlqDeliveryFailureCause"]


def partition_with_message_in_flight(persistent):
    brokers = SimulatedNetwork("a>b")
    brokers.create_subscriber("b", "/queue/q")
    brokers.links["a>b"].endpoints[1].drops_input = True
    brokers.send("a", "/queue/q", "x", persistent=persistent)
    brokers.links["a>b"].partition()
    brokers.run_until_idle()
    return brokers, brokers.create_subscriber("a", "/queue/q")


def test_a_persistent_in_doubt_message_waits_for_the_link_until_its_broker_is_removed():
    brokers, _ = partition_with_message_in_flight("true")
    brokers.simulators["a"].crash()
    consumer = brokers.create_subscriber("a", "/queue/q")
    brokers.run_for(60_000)
    assert consumer.pop_bodies() == []
    assert '1 message(s) in flight to broker "b"' in brokers.get_diagnostics("a", parse_destination("q"))

    for worker in brokers.simulators["a"].workers:
        spawn(worker.network.remove_broker("b"))
    brokers.run_until_idle()
    [(headers, body)] = consumer.pop_frames("MESSAGE")
    assert (body, headers["redelivered"]) == ("x", "true")


def test_a_non_persistent_in_doubt_message_is_requeued_after_30_seconds():
    brokers, consumer = partition_with_message_in_flight("false")
    brokers.run_for(25_000)
    assert consumer.pop_bodies() == []
    brokers.run_for(10_000)
    [(headers, _)] = consumer.pop_frames("MESSAGE")
    assert headers["redelivered"] == "true"


def test_a_graceful_close_leaves_no_message_in_doubt():
    brokers = SimulatedNetwork("a>b")
    brokers.create_subscriber("b", "/queue/q")
    link = brokers.links["a>b"]
    link.endpoints[1].drops_input = link.is_partitioned = True
    brokers.send("a", "/queue/q", "x")
    link.endpoints[1].handler.close()
    assert brokers.create_subscriber("a", "/queue/q").pop_bodies() == ["x"]


def test_duplicate_broker_names_are_rejected(caplog):
    for links, duplicate_name in ((["a>b"], "a"), (["a>c", ("b>c", {"name": "other"})], "a")):
        caplog.clear()
        brokers = SimulatedNetwork(*links, settings={"b": {"name": duplicate_name}})
        assert "two brokers are named 'a'; give each its own name" in caplog.text
        assert len(brokers.get_network_status("c" if len(links) > 1 else "b", "links")) == len(links) - 1


def test_a_duplicate_connector_name_does_not_evict_the_first_link(caplog):
    brokers = SimulatedNetwork("a>b", ("a>b", {"name": "NC"}))
    [initial_status] = brokers.get_network_status("a", "links")
    brokers.run_until_idle()
    assert brokers.get_network_status("a", "links") == [initial_status]
    assert "already has a link with a broker named 'b'" in caplog.text
