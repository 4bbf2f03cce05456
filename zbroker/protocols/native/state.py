"""Defines what a native connection takes to another worker when it migrates."""

import msgspec

from zbroker.session.migration_state import SessionState


class NativeConnectionState(msgspec.Struct, array_like=True):
    """The login, idle timeout and producers of a native connection. It has no consumers before it migrates."""

    session: SessionState
    idle_timeout_ms: int
    producers: dict[int, str | None]  # by number: the destination that the producer is registered for, if any
