"""Defines what an OpenWire connection takes to another worker when it migrates."""

import msgspec

from zbroker.session.migration_state import SessionState


class ProducerState(msgspec.Struct, array_like=True):
    """An open producer that has not yet sent a message."""

    raw_id: bytes  # the ProducerId as the client encodes it
    session_id: int
    name: str
    destination: str | None
    has_window: bool


class ConsumerState(msgspec.Struct, array_like=True):
    """The Java client's consumer of temporary-destination advisories."""

    raw_id: bytes  # the ConsumerId as the client encodes it
    connection_id: str
    session_id: int
    number: int
    destination: str
    selector: str
    subscription: str
    prefetch: int
    priority: int
    exclusive: bool
    browse: bool
    retroactive: bool
    no_local: bool


class OpenWireConnectionState(msgspec.Struct, array_like=True):
    """The login, wire format and open resources of an OpenWire connection."""

    session: SessionState
    version: int
    inactivity_timeout_ms: int
    uses_jakarta: bool
    is_reconnect: bool
    producers: list[ProducerState]
    consumers: list[ConsumerState]
