"""The names of individual dead-letter queues, on a seeded broker."""

import pytest

from tests.support.simulated_network import SimulatedNetwork
from zbroker.config.settings import DeadLetterSettings, DestinationPolicy


def create_brokers(**settings):
    policy = DestinationPolicy("queue://>,topic://>", dead_letters=DeadLetterSettings("individual", **settings))
    return SimulatedNetwork("a>b", settings={"a": {"policies": (policy,)}})


def send_expiring_message(brokers, destination):
    brokers.send(
        "a", destination, "x", expires=brokers.simulators["a"].workers[0].channels.run_queue.runtime.now_ms() + 500
    )
    brokers.run_for(3000)


@pytest.mark.parametrize(("client_id", "expected_part"), [("app", "app"), ("a,b.>", "a_b._")])
def test_each_durable_subscription_has_its_own_dead_letter_queue(client_id, expected_part):
    brokers = create_brokers(per_durable_subscriber=True, topic_suffix=".dead")
    for name in "12":
        brokers.create_subscriber("a", "/topic/t", client_id, **{"activemq.subscriptionName": name}).disconnect()
    send_expiring_message(brokers, "/topic/t")
    for name in "12":
        queue = f"/queue/ActiveMQ.DLQ.Topic.t.{expected_part}:{name}.dead"
        assert brokers.create_subscriber("a", queue).pop_bodies() == ["x"]


def test_a_suffix_alone_names_a_dead_letter_queue():
    brokers = create_brokers(queue_prefix="", queue_suffix=".DLQ")
    send_expiring_message(brokers, "/queue/q")
    assert brokers.create_subscriber("a", "/queue/q.DLQ").pop_bodies() == ["x"]
