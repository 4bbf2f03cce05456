"""A graceful close is logged as closed at both ends, and not as a lost link."""

import logging

import pytest

from tests.support.simulated_network import SimulatedNetwork

pytestmark = pytest.mark.parametrize("seed", range(10))


def get_close_events(caplog):
    return {line.rpartition(" ")[2] for line in caplog.messages if "has been" in line} - {"established"}


@pytest.mark.parametrize("link", ["a>b", "a=b"])
@pytest.mark.parametrize("endpoint_index", [0, 1])
def test_either_end_closes_a_link(caplog, seed, link, endpoint_index):
    brokers = SimulatedNetwork(link, seed=seed)
    caplog.set_level(logging.INFO, "zbroker")
    brokers.links[link].endpoints[endpoint_index].handler.close()
    brokers.run_until_idle()
    assert get_close_events(caplog) == {"closed"}


def test_a_link_closes_as_soon_as_one_end_has_established_it(caplog, seed):
    brokers = SimulatedNetwork("a>b", seed=seed)
    link = brokers.links["a>b"]
    link.partition()
    brokers.run_until_idle()
    caplog.set_level(logging.INFO, "zbroker")
    caplog.clear()
    link.restore()
    while "established" not in caplog.text:
        brokers.run_for(0.01)
    link.endpoints["to broker" in caplog.text].handler.close()
    brokers.run_until_idle()
    assert get_close_events(caplog) == {"closed"}
