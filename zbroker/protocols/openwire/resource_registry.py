"""Indexes a connection's open producers or consumers."""

from collections.abc import Callable
from typing import Final, final

from zbroker.model.errors import BrokerError, InvalidRequestError
from zbroker.protocols.openwire.command_writer import CommandWriter, ResponseCallback

MAX_RESOURCES: Final = 100_000


@final
class OpenCallback(ResponseCallback):
    """Responds to a ProducerInfo or ConsumerInfo, and unregisters the resource if opening it failed."""

    def __init__(self, command_writer: CommandWriter, command_id: int | None, unregister: Callable[[], object]) -> None:
        self._command_writer = command_writer
        self._command_id = command_id
        self._unregister = unregister

    def complete(self, error: BrokerError | None) -> None:
        if error is not None:
            self._unregister()
        self._command_writer.write_response(self._command_id, error)


@final
class ResourceRegistry[T]:
    """At most MAX_RESOURCES producers or consumers, indexed by encoded id and by JMS session."""

    def __init__(self, plural_name: str) -> None:
        self._plural_name = plural_name
        self.by_raw_id: dict[bytes, T] = {}
        self._by_session: dict[int, dict[bytes, None]] = {}

    def check_capacity(self) -> None:
        if len(self.by_raw_id) >= MAX_RESOURCES:
            raise InvalidRequestError(f"a connection may have {MAX_RESOURCES:,} {self._plural_name}; close unused ones")

    def add(self, raw_id: bytes, session_id: int, resource: T) -> None:
        self.by_raw_id[raw_id] = resource
        self._by_session.setdefault(session_id, {})[raw_id] = None

    def pop(self, raw_id: bytes, session_id: int) -> T | None:
        if raw_id not in self.by_raw_id:
            return None
        del self._by_session[session_id][raw_id]
        if not self._by_session[session_id]:
            del self._by_session[session_id]
        return self.by_raw_id.pop(raw_id)

    def list_session_resource_ids(self, session_id: int) -> list[bytes]:
        return list(self._by_session.get(session_id, {}))
