"""`RateLimitedLog`."""

import logging

from zbroker.util.rate_limited_log import RateLimitedLog


def test_repeat_is_suppressed_until_the_interval_ends_and_then_counted(caplog):
    times_ms = iter([0, 999, 1000])
    log = RateLimitedLog(lambda: next(times_ms), interval_ms=1000)
    for index in range(3):
        log.warn("event %d", index)
    assert caplog.messages == ["event 0", "event 2 (1 earlier warnings suppressed)"]


def test_distinct_keys_are_logged_up_to_max_lines(caplog):
    log = RateLimitedLog(lambda: 0, max_lines=2)
    for key in "abc":
        log.warn("event %s", key, key=key)
    assert caplog.messages == ["event a", "event b"]


def test_clock_set_backwards_starts_a_new_interval(caplog):
    times_ms = iter([50_000, 0])
    log = RateLimitedLog(lambda: next(times_ms))
    log.warn("event")
    log.warn("event")
    assert caplog.messages == ["event", "event"]


def test_level_overrides_warning(caplog):
    log = RateLimitedLog(lambda: 0)
    log.warn("default")
    log.warn("error", level=logging.ERROR)
    assert [record.levelno for record in caplog.records] == [logging.WARNING, logging.ERROR]
