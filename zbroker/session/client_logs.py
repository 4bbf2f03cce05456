"""The rate limits of the warnings that clients can cause repeatedly."""

from collections.abc import Callable
from typing import Final, final

from zbroker.util.rate_limited_log import RateLimitedLog

_DENIAL_INTERVAL_MS: Final = 60_000
_BLOCKED_PRODUCER_INTERVAL_MS: Final = 30_000  # a producer at its limit is blocked many times a second


@final
class ClientLogs:
    """One instance per worker, so reconnecting resets no limit. A flood of one category does not suppress another."""

    def __init__(self, clock_ms: Callable[[], float]) -> None:
        self.connection_failures = RateLimitedLog(clock_ms)
        self.internal_errors = RateLimitedLog(clock_ms)
        self.command_failures = RateLimitedLog(clock_ms)
        self.access_denials = RateLimitedLog(clock_ms, _DENIAL_INTERVAL_MS)
        self.blocked_producers = RateLimitedLog(clock_ms, _BLOCKED_PRODUCER_INTERVAL_MS)
        self.group_timeouts = RateLimitedLog(clock_ms)
