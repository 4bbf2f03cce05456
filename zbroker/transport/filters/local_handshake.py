"""The one-byte handshake by which a vm:// client chooses between shared-memory rings and the plain socket."""

from collections.abc import Callable
from typing import final

from zbroker.transport.filters.chain import FilterState, TransportFilter
from zbroker.transport.local_endpoint import HELLO_REJECTED, HELLO_RINGS, HELLO_SOCKET


@final
class LocalHandshakeFilter(TransportFilter):
    """Consumes the hello byte, if there is one. The broker's auxiliary processes send none.

    `switch_to_rings` must reply with the shared memory's descriptor, which no byte stream can carry, or raise OSError.
    """

    def __init__(self, switch_to_rings: Callable[[], None]) -> None:
        super().__init__()
        self._switch_to_rings = switch_to_rings

    def receive(self, data: bytes) -> bytes:
        self.state = FilterState.FINISHED
        if data == HELLO_SOCKET:
            self.output.append(HELLO_SOCKET)
        elif data == HELLO_RINGS:
            try:
                self._switch_to_rings()
            except OSError as error:
                self.fail(f"cannot create shared memory for a vm:// connection: {error}; add marshal=true to the URI")
                self.output.append(HELLO_REJECTED + self.failure_reason.encode())
        else:
            return data
        return b""
