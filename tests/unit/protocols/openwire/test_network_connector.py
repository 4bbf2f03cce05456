"""The queues that an ActiveMQ network connector forwards, according to the properties in its BrokerInfo."""

import pytest

from zbroker.model.destination import parse_destination
from zbroker.protocols.openwire.network_connector import ConnectorScope


@pytest.mark.parametrize(
    ("network_properties", "expected"),
    [
        ("", True),
        ("#comment\nexcludedDestinations=[]\ndynamicallyIncludedDestinations=[]\n", True),
        ("excludedDestinations=[topic\\://>]", True),
        ("excludedDestinations=[topic\\://a, queue\\://Consumer.*.\\u00E9]\r\n", False),
        ("dynamicallyIncludedDestinations=[topic\\://>]", False),
        ("dynamicallyIncludedDestinations=[queue\\://Consumer.>?forceDurable\\=true]", True),
        ("staticBridge=true", False),
        ("staticBridge=true\nstaticallyIncludedDestinations=[queue\\://Consumer.A.>]", True),
    ],
)
def test_filters_select_the_forwarded_queues(network_properties, expected):
    assert ConnectorScope(network_properties).forwards_queue(parse_destination("Consumer.A.é")) is expected
