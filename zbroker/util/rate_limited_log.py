"""Rate limiting for warnings that a client or a peer can cause repeatedly."""

import logging
from collections.abc import Callable, Hashable
from typing import Final, final

_log: Final = logging.getLogger("zbroker")


@final
class RateLimitedLog:
    """Logs each key once per `interval_ms`, and at most `max_lines` keys in one interval.

    The next line that is logged reports how many were suppressed before it.
    """

    def __init__(self, clock_ms: Callable[[], float], interval_ms: int = 10_000, max_lines: int = 20) -> None:
        self._clock_ms = clock_ms
        self._interval_ms = interval_ms
        self._max_lines = max_lines
        self._interval_start_ms = 0.0
        self._logged_keys: set[Hashable] = set()
        self._suppressed_count = 0

    def warn(self, template: str, *arguments: object, key: Hashable = None, level: int = logging.WARNING) -> None:
        """Log `template % arguments` at `level`. `key` distinguishes occurrences of one template."""
        now_ms = self._clock_ms()
        if not self._logged_keys or abs(now_ms - self._interval_start_ms) >= self._interval_ms:
            self._interval_start_ms = now_ms
            self._logged_keys.clear()
        if (template, key) in self._logged_keys or len(self._logged_keys) >= self._max_lines:
            self._suppressed_count += 1
            return
        self._logged_keys.add((template, key))
        suffix = f" ({self._suppressed_count:,} earlier warnings suppressed)" if self._suppressed_count else ""
        self._suppressed_count = 0
        _log.log(level, template + suffix, *arguments)
