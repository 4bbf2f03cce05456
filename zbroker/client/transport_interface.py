"""The byte stream interface that the drivers use and that each client transport implements."""

from collections.abc import Callable
from typing import Protocol


class ClientTransport(Protocol):
    """An open, non-blocking byte stream. Methods are never called concurrently, and raise OSError on failure.

    While one thread polls the descriptor, other threads may write or close, but not read.
    """

    def read(self) -> bytes | None:
        """Return the received bytes, None if none are available, or b"" at the end of the stream."""

    def write(self, chunks: list[bytes | memoryview]) -> int:
        """Return the number of bytes accepted, which may be 0."""

    def prepare_wait(self, for_read: bool, for_write: bool) -> int | None:
        """Return the poll events to wait for on `fileno()`, or None if the transport is already ready."""

    def busy_poll(self) -> bool:
        """Spin briefly for input, if recent spins have succeeded. Return whether input is available."""

    def fileno(self) -> int: ...

    def close(self) -> None: ...

    def close_after_fork(self) -> None:
        """Release resources in a forked child, without affecting the parent's use of the stream."""


type TransportFactory = Callable[[], ClientTransport]
"""Opens a transport, or raises OSError. It runs in its own thread, so it may block."""
