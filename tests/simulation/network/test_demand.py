"""Which messages demand forwards over a link, and when."""

from tests.support.simulated_network import SimulatedNetwork
from zbroker.config.settings import CompositeSettings, ForwardTarget, VirtualTopicSettings
from zbroker.model.destination import parse_destination


def build_bodies(count):
    return [str(number) for number in range(count)]


def create_durable_subscriber(brokers, name, topic, **headers):
    return brokers.create_subscriber(name, topic, client_id="app", **{"activemq.subscriptionName": "s"} | headers)


def test_messages_are_not_forwarded_without_demand():
    brokers = SimulatedNetwork("a>b")
    brokers.send("a", "/queue/q", *build_bodies(3))
    assert brokers.get_queue_depths() == {"a": 3}
    assert "no consumer within 1 hop" in brokers.get_diagnostics("a", parse_destination("q"))

    assert brokers.create_subscriber("b", "/queue/q").pop_bodies() == build_bodies(3)
    assert brokers.get_queue_depths() == {}


def test_only_a_duplex_link_carries_messages_sent_to_the_accepting_broker():
    for link, expected_bodies in (("a>b", []), ("a=b", ["x"])):
        brokers = SimulatedNetwork(link)
        consumer = brokers.create_subscriber("a", "/queue/q")
        brokers.send("b", "/queue/q", "x")
        assert consumer.pop_bodies() == expected_bodies
        assert ("not duplex" in brokers.get_diagnostics("b", parse_destination("q"))) == (not expected_bodies)


def test_a_browser_creates_no_demand():
    brokers = SimulatedNetwork("a>b")
    brokers.send("a", "/queue/q", "x")
    brokers.create_subscriber("b", "/queue/q", browser="true")
    assert brokers.get_queue_depths() == {"a": 1}


def test_selectors_propagate_with_demand():
    brokers = SimulatedNetwork("a>b")
    queue_consumer, topic_subscriber = (
        brokers.create_subscriber("b", destination, selector="color = 'red'")
        for destination in ("/queue/q", "/topic/t")
    )
    for color in ("red", "blue", "green"):
        for destination in ("/queue/q", "/topic/t"):
            brokers.send("a", destination, color, color=color)
    assert (queue_consumer.pop_bodies(), topic_subscriber.pop_bodies(), brokers.count_forwarded_messages()) == (
        ["red"],
        ["red"],
        2,
    )
    assert "color = 'red'" in brokers.get_diagnostics("a", parse_destination("q"))

    assert brokers.create_subscriber("b", "/queue/q", selector="color = 'green'").pop_bodies() == ["green"]
    assert brokers.get_queue_depths() == {"a": 1}


def test_a_wildcard_consumer_receives_from_existing_and_new_queues_except_excluded_ones():
    brokers = SimulatedNetwork("a>b", excluded=("work.secret.>", "topic://news.secret"))
    brokers.send("a", "/queue/work.old", "old")
    consumer, subscriber = brokers.create_subscriber("b", "/queue/>"), brokers.create_subscriber("b", "/topic/>")
    for destination in ("/queue/work.new", "/queue/work.secret.x", "/topic/news.all", "/topic/news.secret"):
        brokers.send("a", destination, destination)
    assert consumer.pop_bodies() == ["old", "/queue/work.new"]
    assert [body for body in subscriber.pop_bodies() if "Info" not in body] == ["/topic/news.all"]
    assert brokers.get_queue_depths() == {"a": 1}
    assert "does not carry it" in brokers.get_diagnostics("a", parse_destination("work.secret.x"))


def test_only_included_destinations_cross_every_link_of_a_chain():
    brokers = SimulatedNetwork(
        ("a>b", {"included": ("x.*", "topic://x.*")}), ("b>c", {"included": ("*.y", "topic://*.y")}),
        message_ttl=2, consumer_ttl=2,
    )  # fmt: skip
    consumers = [brokers.create_subscriber("c", f"/{kind}/*.*") for kind in ("queue", "topic")]
    for name in ("x.y", "x.z", "w.y"):
        brokers.send("a", f"/queue/{name},/topic/{name}", name)
    assert [consumer.pop_bodies() for consumer in consumers] == [["x.y"], ["x.y"]]
    assert brokers.get_queue_depths() == {"a": 2}


def test_static_destinations_cross_without_demand_and_a_static_bridge_carries_nothing_else():
    brokers = SimulatedNetwork("a=b", static=("q", "topic://t"), static_bridge=True)
    other_consumer, subscriber = (
        brokers.create_subscriber("b", "/queue/other"),
        brokers.create_subscriber("b", "/topic/t"),
    )
    for destination in ("/queue/q", "/queue/other", "/topic/t"):
        brokers.send("a", destination, "x")
    assert (brokers.get_queue_depths("q"), other_consumer.pop_bodies(), subscriber.pop_bodies()) == (
        {"b": 1},
        [],
        ["x"],
    )
    assert brokers.count_forwarded_messages() == 2


def test_demand_is_limited_by_the_lower_ttl():
    for message_ttl, consumer_ttl, expected_bodies in (
        (1, 1, []),
        (2, 1, []),
        (1, 2, []),
        (2, 2, ["x"] * 2),
        (-1, -1, ["x"] * 2),
    ):
        brokers = SimulatedNetwork("a>b", "b>c", message_ttl=message_ttl, consumer_ttl=consumer_ttl)
        consumer = brokers.create_subscriber("c", "/queue/q,/topic/t")
        brokers.send("a", "/queue/q,/topic/t", "x")
        assert consumer.pop_bodies() == expected_bodies
        assert brokers.get_queue_depths() == ({} if expected_bodies else {"a": 1})


def test_each_subscriber_of_a_mesh_gets_one_copy_in_order():
    brokers = SimulatedNetwork("a=b", "a=c", "a=d", "b=c", "b=d", "c=d", message_ttl=-1, consumer_ttl=-1)
    subscribers = [brokers.create_subscriber(name, topic) for name in "abcd" for topic in ("/topic/t.x", "/topic/t.>")]
    brokers.send("a", "/topic/t.x", *build_bodies(5))
    assert [consumer.pop_bodies() for consumer in subscribers] == [build_bodies(5)] * 8
    assert brokers.count_forwarded_messages() == 15


def test_closer_consumers_have_priority_unless_decrease_consumer_priority_is_off():
    for should_decrease, expected_counts in ((True, [12, 0]), (False, [6, 6])):
        brokers = SimulatedNetwork("a>b", decrease_consumer_priority=should_decrease)
        consumers = [brokers.create_subscriber(name, "/queue/q") for name in "ab"]
        brokers.send("a", "/queue/q", *build_bodies(12))
        assert [len(consumer.pop_bodies()) for consumer in consumers] == expected_counts


def test_without_conduits_each_remote_consumer_gets_a_full_share():
    for conduit, expected_counts in ((True, [6, 3, 3]), (False, [4, 4, 4])):
        brokers = SimulatedNetwork("a>b", decrease_consumer_priority=False, conduit_subscriptions=conduit)
        consumers = [brokers.create_subscriber(name, "/queue/q") for name in "abb"]
        brokers.send("a", "/queue/q", *build_bodies(12))
        assert [len(consumer.pop_bodies()) for consumer in consumers] == expected_counts


def test_a_durable_subscription_loses_no_message_while_its_broker_is_unreachable():
    brokers = SimulatedNetwork("a>b", "b>c", message_ttl=2, consumer_ttl=2)
    create_durable_subscriber(brokers, "c", "/topic/t").disconnect()
    brokers.links["b>c"].partition()
    brokers.send("a", "/topic/t", "before the restart")
    brokers.run_for(60_000)
    brokers.simulators["a"].crash()
    brokers.send("a", "/topic/t", "after it")
    assert '"c" is unreachable' in brokers.get_diagnostics("a", parse_destination("topic://t"))

    brokers.links["b>c"].restore()
    assert create_durable_subscriber(brokers, "c", "/topic/t").pop_bodies() == ["before the restart", "after it"]


def test_a_subscription_deleted_during_a_partition_is_removed_after_reconnection():
    brokers = SimulatedNetwork("a>b")
    subscriber = create_durable_subscriber(brokers, "b", "/topic/t")
    brokers.links["a>b"].partition()
    brokers.send("a", "/topic/t", "x")
    subscriber.send_command("UNSUBSCRIBE", id="1", **{"activemq.subscriptionName": "s"})
    brokers.links["a>b"].restore()
    brokers.run_for(10_000)
    assert brokers.get_queue_depths() == {}

    brokers.links["a>b"].partition()
    brokers.simulators["a"].crash()
    brokers.send("a", "/topic/t", "y")
    assert brokers.get_queue_depths() == {}


def test_dynamic_only_forwards_to_a_durable_subscription_only_while_it_has_a_consumer():
    brokers = SimulatedNetwork("a>b", dynamic_only=True)
    subscriber = create_durable_subscriber(brokers, "b", "/topic/t")
    brokers.send("a", "/topic/t", "received")
    assert subscriber.pop_bodies() == ["received"]
    subscriber.disconnect()
    brokers.send("a", "/topic/t", "missed")
    assert create_durable_subscriber(brokers, "b", "/topic/t").pop_bodies() == []


def test_a_virtual_topics_queue_gets_one_copy_however_the_topic_crosses():
    topics_only, queues_only = {"name": "t", "excluded": ("queue://>",)}, {"name": "q", "excluded": ("topic://>",)}
    for links in (["a=b"], [("a>b", topics_only), ("a>b", queues_only)], [("a>b", topics_only)]):
        brokers = SimulatedNetwork(*links)
        consumer = brokers.create_subscriber("b", "/queue/Consumer.x.VirtualTopic.t")
        subscriber = brokers.create_subscriber("b", "/topic/VirtualTopic.t")
        brokers.send("a", "/topic/VirtualTopic.t", "x")
        assert (consumer.pop_bodies(), subscriber.pop_bodies()) == (["x"], ["x"])


def test_virtual_subscriptions_forward_the_topic_when_its_queues_are_excluded():
    for is_enabled, expected_bodies in ((False, []), (True, ["x"])):
        brokers = SimulatedNetwork("a>b", included=("topic://VirtualTopic.>",), virtual_subscriptions=is_enabled)
        consumer = brokers.create_subscriber("b", "/queue/Consumer.x.VirtualTopic.t")
        brokers.send("a", "/topic/VirtualTopic.t", "x")
        assert consumer.pop_bodies() == expected_bodies


def test_a_selector_aware_virtual_topic_copies_what_remote_consumers_select():
    selector_aware_settings = {"virtual_topics": (VirtualTopicSettings(selector_aware=True),)}
    brokers = SimulatedNetwork("a>b", settings={"a": selector_aware_settings, "b": selector_aware_settings})
    consumer = brokers.create_subscriber("b", "/queue/Consumer.x.VirtualTopic.>", selector="n = 1")
    for number in "12":
        brokers.send("a", "/topic/VirtualTopic.t", number, n=number)
    assert (consumer.pop_bodies(), brokers.get_queue_depths()) == (["1"], {})


def test_a_composite_is_applied_once_and_its_topics_cross_under_their_own_names():
    rule = CompositeSettings(
        destination="in", forward_to=(ForwardTarget("topic://one"), ForwardTarget("topic://two")), forward_only=False
    )
    brokers = SimulatedNetwork("a>b", settings={name: {"composites": (rule,)} for name in "ab"})
    consumer = brokers.create_subscriber("b", "/queue/in,/topic/one,/topic/two")
    brokers.send("a", "/queue/in", "x")
    assert sorted(headers["destination"] for headers, _ in consumer.pop_frames("MESSAGE")) == [
        "/queue/in",
        "/topic/one",
        "/topic/two",
    ]


def test_a_reply_reaches_its_temporary_destination_across_two_links():
    for kind in ("temp-queue", "temp-topic"):
        brokers = SimulatedNetwork("a=b", "b=c", message_ttl=2, consumer_ttl=2)
        server = brokers.create_subscriber("c", "/queue/requests")
        client = brokers.create_subscriber("a", f"/{kind}/replies")
        client.send_command("SEND", "ping", destination="/queue/requests", reply_to=f"/{kind}/replies")
        brokers.run_until_idle()
        [(headers, _)] = server.pop_frames("MESSAGE")
        server.send_command("SEND", "pong", destination=headers["reply-to"])
        brokers.run_until_idle()
        assert client.pop_bodies() == ["pong"]

        client.disconnect()
        brokers.run_for(35_000)
        server.send_command("SEND", "late", destination=headers["reply-to"])
        assert "does not exist" in str(server.pop_frames("ERROR"))


def test_temporary_destinations_stay_local_without_bridge_temporary():
    brokers = SimulatedNetwork("a=b", bridge_temporary=False)
    server, client = (
        brokers.create_subscriber("b", "/queue/requests"),
        brokers.create_subscriber("a", "/temp-queue/replies"),
    )
    client.send_command("SEND", "ping", destination="/queue/requests", reply_to="/temp-queue/replies")
    brokers.run_until_idle()
    server.send_command("SEND", "pong", destination=server.pop_frames("MESSAGE")[0][0]["reply-to"])
    assert "does not exist" in str(server.pop_frames("ERROR"))


def test_clients_cannot_consume_from_a_forwarding_queue():
    brokers = SimulatedNetwork("a>b")
    create_durable_subscriber(brokers, "b", "/topic/t")
    brokers.links["a>b"].partition()
    brokers.send("a", "/topic/t", "x")
    assert brokers.create_subscriber("a", "/queue/>").pop_bodies() == []
    assert "another broker" in str(brokers.create_subscriber("a", "/queue/zbroker.network.b").pop_frames("ERROR"))
    assert brokers.get_queue_depths() == {"a": 1}
