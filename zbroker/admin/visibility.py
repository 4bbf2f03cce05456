"""Limits an API response to the destinations that its caller may read."""

from collections.abc import Callable

from zbroker.model.destination import Destination, parse_destination
from zbroker.model.errors import AccessDeniedError

_REDACTED_REASON = "a destination has reached a limit, and an operator can see which"


class VisibilityFilter:
    """Tests destinations against one caller's read permission, and redacts text that could name others."""

    def __init__(self, is_readable: Callable[[Destination], bool] | None = None) -> None:
        """Without is_readable, the caller may read every destination."""
        self._is_readable = is_readable
        self.is_restricted = is_readable is not None

    def can_read(self, destination: Destination | str) -> bool:
        if self._is_readable is None:
            return True
        return self._is_readable(parse_destination(destination) if isinstance(destination, str) else destination)

    def check_readable(self, destination: Destination) -> None:
        """Raise AccessDeniedError if unreadable. Call it before any lookup, so the error does not reveal existence."""
        if not self.can_read(destination):
            raise AccessDeniedError(
                f"this user may not read {destination}; that requires the read right (security.rights) on it and on "
                "the destinations whose messages it stores, or a group of security.operators"
            )

    def redact_text(self, text: str, replacement: str = _REDACTED_REASON) -> str:
        """Replace free text that names any destination. Names may contain spaces, so none can be parsed out of it."""
        return replacement if self.is_restricted and "://" in text else text


UNRESTRICTED = VisibilityFilter()
