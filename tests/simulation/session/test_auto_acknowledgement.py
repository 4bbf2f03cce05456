"""Automatically acknowledged messages that are still in the output buffer when the client's input ends."""

import pytest

from tests.support.session_client import SessionClient, browse_queue
from tests.support.simulator import Simulator
from zbroker.config.settings import Settings, UsageSettings


class BufferingClient(SessionClient):
    """Each delivery is one byte of output, and the test sets how many have been sent."""

    sent_offset = 0

    def get_output_offset(self):
        return len(self.inbox)

    def get_sent_offset(self):
        return self.sent_offset


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("sent_offset", "wait_ms", "expected_queued"),
    [(2, 100, []), (-1, 100, ["a", "b"]), (0, 5000, ["a", "b"])],
    ids=["output is sent", "socket closes", "timeout"],
)
def test_half_close_requeues_only_unsent_messages(seed, sent_offset, wait_ms, expected_queued):
    simulator = Simulator(seed, Settings(usage=UsageSettings(disk_alarm_free_bytes=0)))
    client = BufferingClient(simulator)
    client.send("orders", "a", "b")
    client.subscribe("orders", auto_acknowledge=True).crash()
    client.sent_offset = sent_offset
    simulator.run_for(wait_ms)

    assert client.session.resources_released.is_done()
    assert browse_queue(simulator, "orders") == expected_queued
