"""Control requests from the Python client to a running broker."""

import zbroker
from tests.support.broker import RunningBroker


def test_statistics_request_selects_queues_by_wildcard(tmp_path):
    with (
        RunningBroker(tmp_path, 2, "statistics_destinations = true") as broker,
        zbroker.connect(broker.uri) as connection,
    ):
        connection.producer("orders.eu").send("order")
        replies = connection.consumer("replies")
        connection.producer("ActiveMQ.Statistics.Destination.orders.>").send("", reply_to="replies")
        statistics = replies.receive(timeout=10).body
        assert (statistics["destinationName"], statistics["size"]) == ("queue://orders.eu", 1)
