"""After its consumer closes, a message can return over the link that it arrived on."""

import pytest

from tests.support.network_helpers import (
    APP_LOGIN,
    BODIES,
    LINK_CREDENTIALS,
    build_batch,
    build_demand_update,
    build_security_settings,
    move_backlog,
    open_stalled_consumer,
    reload_settings,
)
from tests.support.simulated_network import SimulatedNetwork
from zbroker.config.security import Grant
from zbroker.config.settings import DestinationPolicy, VirtualTopicSettings
from zbroker.model.destination import parse_destination
from zbroker.network import frames


def assert_no_traffic(brokers):
    forwarded_count = brokers.count_forwarded_messages()
    brokers.run_for(2000)
    assert brokers.count_forwarded_messages() == forwarded_count


@pytest.mark.parametrize("persistent", ["true", "false"])
@pytest.mark.parametrize("destination", ["/queue/q", "/queue/>"])
def test_only_messages_that_arrived_by_the_link_return(persistent, destination):
    brokers = SimulatedNetwork("a>b", "c>b")
    brokers.send("a", "/queue/q", *BODIES, persistent=persistent)
    for name in "bc":
        brokers.send(name, "/queue/q", f"from {name}")
    move_backlog(brokers, "b")
    assert brokers.get_queue_depths() == {"b": 12}
    assert brokers.create_subscriber("a", destination).pop_bodies() == BODIES
    assert brokers.get_queue_depths() == {"b": 2}
    assert [(link["sends"], link["receives"]) for link in brokers.get_network_status("a", "links")] == [(True, False)]


@pytest.mark.parametrize(
    ("links", "ttl", "visited_brokers", "consumer_broker"),
    [
        (["a>b", "b>c", "c>d"], 3, "d", "a"),
        (["a>b", "b>c", "c>d"], 3, "d", "b"),
        (["a>b", "b>c", "c>d"], 1, "bcd", "a"),
        (["a>b", "b=c"], 2, "c", "a"),
        (["a=b", "b>c"], 2, "c", "a"),
        (["a>b", "a>c"], 1, "b", "c"),
        (["b=a", "c=a"], 1, "b", "c"),
        (["a=b", "b=c"], 1, "bc", "a"),
        (["a>b", "a>c", "b>d", "c>d", "d>e"], 1, "bde", "a"),
        (["a>b", "a>c", "b>d", "c>d", "d>e"], 1, "cde", "a"),
    ],
)
def test_messages_return_over_several_hops_after_restarts(links, ttl, visited_brokers, consumer_broker):
    brokers = SimulatedNetwork(*links, message_ttl=ttl, consumer_ttl=ttl)
    brokers.send("a", "/queue/q", *BODIES)
    for name in visited_brokers:
        move_backlog(brokers, name)
    assert brokers.get_queue_depths() == {visited_brokers[-1]: 10}
    for simulator in brokers.simulators.values():
        simulator.crash()
    assert brokers.create_subscriber(consumer_broker, "/queue/q").pop_bodies() == BODIES
    assert brokers.get_queue_depths() == {}


def test_a_message_stays_if_its_path_does_not_lead_to_the_consumer():
    brokers = SimulatedNetwork("a>b", "b>c")
    brokers.send("b", "/queue/q", "x")
    move_backlog(brokers, "c")
    assert brokers.create_subscriber("a", "/queue/q").pop_bodies() == []
    assert brokers.get_queue_depths() == {"c": 1}


def test_messages_retrace_their_path_when_the_direct_link_is_lost():
    brokers = SimulatedNetwork("a>b", "b>c", "b>a")
    brokers.send("a", "/queue/q", *BODIES)
    for name in "bc":
        move_backlog(brokers, name)
    brokers.links["b>a"].endpoints[0].drops_input = True
    consumer = brokers.create_subscriber("a", "/queue/q")
    brokers.links["b>a"].partition()
    brokers.run_until_idle()
    assert consumer.pop_bodies() == BODIES


@pytest.mark.parametrize("options", [{}, {"decrease_consumer_priority": False}, {"conduit_subscriptions": False}])
def test_messages_do_not_bounce_between_stalled_consumers(options):
    brokers = SimulatedNetwork("a>b", **options)
    consumers = [open_stalled_consumer(brokers, name) for name in "ab"]
    brokers.send("a", "/queue/q", *BODIES)
    assert (brokers.get_queue_depths(), brokers.count_forwarded_messages()) == ({"b": 8}, 9)
    consumers[1].disconnect()
    brokers.run_until_idle()
    assert (brokers.get_queue_depths(), brokers.count_forwarded_messages()) == ({"a": 9}, 18)
    assert_no_traffic(brokers)


def test_selectors_on_both_brokers_decide_what_returns():
    brokers = SimulatedNetwork("a>b")
    for color in ("red", "green", "blue"):
        brokers.send("a", "/queue/q", color, color, color=color)
    move_backlog(brokers, "b")
    open_stalled_consumer(brokers, "b", selector="color = 'red'")
    assert brokers.create_subscriber("a", "/queue/q", selector="color <> 'green'").pop_bodies() == ["blue", "blue"]
    assert brokers.get_queue_depths() == {"b": 3}


def test_a_returned_group_keeps_its_order_and_does_not_block_local_messages():
    brokers = SimulatedNetwork("a>b")
    brokers.send("a", "/queue/q", *BODIES, JMSXGroupID="g")
    move_backlog(brokers, "b")
    consumers = [brokers.create_subscriber("a", "/queue/q") for _ in range(2)]
    brokers.send("b", "/queue/q", "local", JMSXGroupID="g")
    assert [consumer.pop_bodies() for consumer in consumers] == [BODIES, []]
    assert brokers.create_subscriber("b", "/queue/q").pop_bodies() == ["local"]


@pytest.mark.parametrize("selector_aware", [False, True])
def test_a_virtual_topic_queue_returns_only_copies_that_arrived_by_the_link(selector_aware):
    settings = {"virtual_topics": (VirtualTopicSettings(selector_aware=selector_aware),)}
    brokers = SimulatedNetwork("a>b", settings={"a": settings, "b": settings})
    queue = "/queue/Consumer.x.VirtualTopic.t"
    remote_consumer = open_stalled_consumer(brokers, "b", queue)
    brokers.send("a", "/topic/VirtualTopic.t", *BODIES)
    remote_consumer.disconnect()
    consumer = brokers.create_subscriber("a", queue)
    brokers.send("b", "/topic/VirtualTopic.t", "local")
    assert consumer.pop_bodies() == BODIES
    assert brokers.get_queue_depths() == ({} if selector_aware else {"b": 1})


def test_return_demand_creates_no_queue_and_forwards_no_topic():
    brokers = SimulatedNetwork("a>b")
    consumers = [
        brokers.create_subscriber("a", destination) for destination in ("/queue/Consumer.x.VirtualTopic.t", "/topic/>")
    ]
    brokers.send("b", "/topic/VirtualTopic.t", "x")
    assert not any("x" in consumer.pop_bodies() for consumer in consumers)
    assert brokers.get_queue_depths() == {}


def test_static_queues_do_not_return():
    brokers = SimulatedNetwork("a>b", static=("q",))
    brokers.send("a", "/queue/q", "x")
    assert brokers.create_subscriber("a", "/queue/>").pop_bodies() == []
    assert "forwards this queue statically" in brokers.get_diagnostics("b", parse_destination("q"))


def test_returns_require_read_permission():
    write_only = {"destination": "q", "write": ("link",), "admin": ("link",)}
    brokers = SimulatedNetwork("a>b", settings={"b": build_security_settings(Grant(**write_only))}, **LINK_CREDENTIALS)
    brokers.send("a", "/queue/q", *BODIES)
    move_backlog(brokers, "b", login=APP_LOGIN)
    consumer = brokers.create_subscriber("a", "/queue/q")
    assert consumer.pop_bodies() == []
    assert "no read right on queue://q" in brokers.get_diagnostics("b", parse_destination("q"))

    reload_settings(brokers.simulators["b"], **build_security_settings(Grant(**write_only, read=("link",))))
    brokers.run_until_idle()
    assert consumer.pop_bodies() == BODIES


def test_returns_wait_for_capacity_in_order():
    bodies = [f"{index} {'x' * 1000}" for index in range(20)]
    brokers = SimulatedNetwork("a>b", prefetch=2)
    brokers.send("a", "/queue/q", *bodies)
    move_backlog(brokers, "b")
    reload_settings(
        brokers.simulators["a"], policies=(DestinationPolicy(memory_limit_bytes=4000, keep_in_memory=True),)
    )
    consumer = open_stalled_consumer(brokers, "a")
    assert "memory limit" in brokers.get_diagnostics("b", parse_destination("q"))
    for expected_body in bodies:
        [(headers, body)] = consumer.pop_frames("MESSAGE")
        assert body == expected_body
        consumer.send_command("ACK", id=headers["ack"])
        brokers.run_for(150)


@pytest.mark.parametrize("seed", range(10))
def test_returns_are_exactly_once_and_in_order_through_faults(seed):
    bodies = [str(index) for index in range(60)]
    brokers = SimulatedNetwork("a>b", "b>c", seed=seed, message_ttl=2, consumer_ttl=2, prefetch=2)
    brokers.send("a", "/queue/q", *bodies)
    remote_consumer = open_stalled_consumer(brokers, "c")
    brokers.run_for(3000)
    assert brokers.get_queue_depths() == {"c": 59}
    remote_consumer.disconnect()
    brokers.run_until_idle()  # a return that overtook the withdrawal of this demand would be forwarded to c again
    consumer = brokers.connect_client("a")
    consumer.send_command("SUBSCRIBE", id="1", destination="/queue/q")
    assert brokers.get_queue_depths()["c"] > 30  # the faults must interrupt the return
    for _ in range(8):
        if brokers.random.random() < 0.5:
            brokers.simulators[brokers.random.choice("bc")].crash()
        else:
            link = brokers.random.choice(list(brokers.links.values()))
            link.partition()
            link.restore()
        brokers.run_for(brokers.random.choice([20, 60, 120]))
    brokers.run_for(5000)
    assert consumer.pop_bodies() == bodies
    assert brokers.get_queue_depths() == {}


@pytest.mark.parametrize(
    ("end_index", "frame"),
    [
        (0, build_batch()),
        (0, build_batch(broker_path=["a", "c"])),
        (0, build_batch("topic://t", "a", broker_path=["a"])),
        (1, build_demand_update()),
    ],
)
def test_a_one_way_link_rejects_other_reverse_traffic(end_index, frame, caplog):
    brokers = SimulatedNetwork("a>b")
    data = frames.encode(frame)
    brokers.links["a>b"].endpoints[end_index].handler.on_data_received(len(data).to_bytes(4, "little") + data)
    brokers.run_until_idle()
    assert "the link is one-way" in caplog.text
    assert brokers.get_queue_depths() == {}
