"""Computes the delay between a connector's connection attempts."""

from zbroker.config.connector_uris import ReconnectPolicy

# An unreachable broker should be found soon after it restarts. One that rejects the link will probably do so again.
_MAX_DELAY_UNREACHABLE_MS = 1000
_MAX_DELAY_REJECTED_MS = 5000


class ReconnectBackoff:
    """Applies a `ReconnectPolicy` to the attempts of one outbound link."""

    def __init__(self, policy: ReconnectPolicy) -> None:
        self.failure_count = 0  # consecutive
        self._policy = policy
        self._delay_ms = float(policy.initial_delay_ms)

    def get_next_delay_s(self, uptime_s: float | None) -> float | None:
        """Return the next delay, or None once `max_attempts` is reached. `uptime_s` is None if no peer responded."""
        policy = self._policy
        if uptime_s is not None and uptime_s * 1000 >= policy.min_connected_ms:
            self.failure_count = 0
            self._delay_ms = policy.initial_delay_ms
        else:
            self.failure_count += 1
        if 0 < policy.max_attempts <= self.failure_count:
            return None
        max_delay_ms = policy.max_delay_ms
        if max_delay_ms < 0:
            max_delay_ms = _MAX_DELAY_UNREACHABLE_MS if uptime_s is None else _MAX_DELAY_REJECTED_MS
            max_delay_ms = max(max_delay_ms, policy.initial_delay_ms)
        delay_ms = min(self._delay_ms, max_delay_ms)
        if policy.use_exponential_backoff:
            self._delay_ms = max(delay_ms, 1) * policy.backoff_multiplier
        return delay_ms / 1000
