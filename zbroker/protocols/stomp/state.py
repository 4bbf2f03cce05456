"""Defines what a STOMP connection takes to another worker when it migrates."""

import msgspec

from zbroker.session.migration_state import SessionState


class StompConnectionState(msgspec.Struct, array_like=True):
    """The login and the negotiated options of a STOMP connection."""

    session: SessionState
    version: str
    heartbeat_interval_ms: int
    idle_timeout_ms: int
    last_subscription_number: int
    # By number: the SUBSCRIBE headers of each subscription to temporary-destination advisories.
    subscriptions: dict[int, dict[str, str]]
