import pytest

import zbroker


def test_changed_selector_is_an_error_until_the_client_unsubscribes(server):
    topic = "topic://subscription.changes"
    with zbroker.connect(server.uri, client_id="subscription-changes") as connection:
        connection.consumer(topic, subscription="all", selector="region = 'eu'").close()
        connection.producer(topic).send("kept", {"region": "eu"})
        with pytest.raises(zbroker.BrokerError, match=r"unsubscribe\('all'\)"):
            connection.consumer(topic, subscription="all", selector="region = 'uk'")

        consumer = connection.consumer(topic, subscription="all", selector="region='eu'")
        with consumer, consumer.receive(timeout=10) as message:
            assert message.body == "kept"

        connection.unsubscribe("all")
        connection.consumer(topic, subscription="all", selector="region = 'uk'").close()
        connection.unsubscribe("all")
