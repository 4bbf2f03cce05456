"""Rate-limited logging for the threads of outbound links."""

import logging
import threading
from time import monotonic

from zbroker.util.rate_limited_log import RateLimitedLog

_INTERVAL_MS = 60_000
_MAX_LINES_PER_INTERVAL = 30


class ConnectorLog:
    """A thread-safe `RateLimitedLog`, so that neither endless retries nor forged announcements can flood the log."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._log = RateLimitedLog(lambda: monotonic() * 1000, _INTERVAL_MS, _MAX_LINES_PER_INTERVAL)

    def write(self, text: str, level: int = logging.WARNING, key: str = "") -> None:
        """Log `text` unless a line with the same `key`, by default the text itself, was logged in this interval."""
        with self._lock:
            self._log.warn("%s", text, key=key or text, level=level)
