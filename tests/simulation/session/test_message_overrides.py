"""The `timestamps` and `force_persistent` settings, on a seeded broker."""

import pytest

from tests.support.simulated_network import SimulatedNetwork
from zbroker.config.settings import TimestampSettings

HOUR_MS = 3_600_000


@pytest.mark.parametrize(
    ("settings", "skew_ms", "ttl_ms", "expected_ttl_ms", "is_restamped"),
    [
        (TimestampSettings(), -HOUR_MS, 60_000, 60_000, True),
        (TimestampSettings(), HOUR_MS, 0, 0, True),
        (TimestampSettings(default_ttl_ms=9000), 0, 0, 9000, True),
        (TimestampSettings(default_ttl_ms=9000), 0, 60_000, 60_000, True),
        (TimestampSettings(max_ttl_ms=9000), 0, 60_000, 9000, True),
        (TimestampSettings(max_ttl_ms=9000), 0, 0, 0, True),
        (TimestampSettings(future_only=True), HOUR_MS, 60_000, 60_000, False),
        (TimestampSettings(future_only=True), -HOUR_MS, 60_000, 60_000, True),
    ],
)
def test_the_broker_clock_replaces_the_producer_clock(settings, skew_ms, ttl_ms, expected_ttl_ms, is_restamped):
    brokers = SimulatedNetwork("a>b", settings={"a": {"timestamps": settings}})
    consumer = brokers.create_subscriber("a", "/queue/q")
    now_ms = brokers.simulators["a"].workers[0].channels.run_queue.runtime.now_ms()
    producer_ms = now_ms + skew_ms
    brokers.send("a", "/queue/q", "x", timestamp=producer_ms, expires=producer_ms + ttl_ms if ttl_ms else 0)
    [(headers, _)] = consumer.pop_frames("MESSAGE")
    timestamp_ms, expires_ms = int(headers["timestamp"]), int(headers["expires"])
    assert now_ms <= timestamp_ms < now_ms + 1000 if is_restamped else timestamp_ms == producer_ms
    assert expires_ms == (timestamp_ms + expected_ttl_ms if expected_ttl_ms else 0)


@pytest.mark.parametrize(
    ("force_persistent", "expected_bodies"), [(None, ["true"]), (True, ["true", "false"]), (False, [])]
)
def test_the_forced_delivery_mode_decides_what_survives_a_crash(force_persistent, expected_bodies):
    brokers = SimulatedNetwork("a>b", settings={"a": {"force_persistent": force_persistent}})
    for mode in ("true", "false"):
        brokers.send("a", "/queue/q", mode, persistent=mode)
    brokers.simulators["a"].crash()
    brokers.run_until_idle()
    assert brokers.create_subscriber("a", "/queue/q").pop_bodies() == expected_bodies
