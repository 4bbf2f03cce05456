"""Limits failed password logins per host and per user, against brute-force attacks."""

from zbroker.config.security import SecuritySettings
from zbroker.model.errors import AccessDeniedError

_HOST_LIMIT_MULTIPLIER = 10  # a host's limit over all users, as a multiple of its limit for one user
_MAX_TRACKED_HOSTS = 10_000


class _HostLoginHistory:
    """One host's failed or pending attempts, and the users that have logged in from it."""

    def __init__(self) -> None:
        self.attempts: dict[bytes, tuple[str, int]] = {}  # by fingerprint: the user and the time, oldest first
        self.authenticated_users: set[str] = set()


class LoginRateLimiter:
    """Counts distinct passwords, so a client that retries an outdated one does not lock out others on its host.

    An attempt counts as failed until `record_success`; otherwise concurrent attempts would all pass the limit.
    """

    def __init__(self, security: SecuritySettings) -> None:
        self._max_failures = security.max_failed_logins
        self._window_ms = security.failed_login_window_ms
        self._hosts: dict[str, _HostLoginHistory] = {}

    def record_attempt(self, host: str, user: str, fingerprint: bytes, now_ms: int) -> None:
        """Call before verifying the password. Raises AccessDeniedError if `host` is over the limit."""
        if not self._max_failures:
            return
        history = self._hosts[host] = self._hosts.pop(host, _HostLoginHistory())
        if len(self._hosts) > _MAX_TRACKED_HOSTS:
            del self._hosts[next(iter(self._hosts))]
        history.attempts = {
            key: attempt for key, attempt in history.attempts.items() if now_ms - attempt[1] < self._window_ms
        }
        if fingerprint in history.attempts:
            return
        user = user[:256]
        attempt_times_ms = [attempt_ms for name, attempt_ms in history.attempts.values() if name == user]
        if len(attempt_times_ms) < self._max_failures:
            if (
                user in history.authenticated_users
                or len(history.attempts) < self._max_failures * _HOST_LIMIT_MULTIPLIER
            ):
                history.attempts[fingerprint] = (user, now_ms)
                return
            attempt_times_ms = [attempt_ms for _, attempt_ms in history.attempts.values()]
        retry_after_s = (attempt_times_ms[0] + self._window_ms - now_ms) // 1000 + 1
        raise AccessDeniedError(
            f"too many failed logins from {host} (security.max_failed_logins); try again in {retry_after_s} s"
        )

    def record_success(self, host: str, user: str, fingerprint: bytes) -> None:
        history = self._hosts.get(host)
        if history is not None:
            history.attempts.pop(fingerprint, None)
            history.authenticated_users.add(user)
