"""The lease with which a connection keeps an embedded broker running."""

import fcntl
import os
from contextlib import suppress
from pathlib import Path


class BrokerLease:
    """A shared flock on the lease file. The broker stops when it acquires the exclusive lock."""

    def __init__(self, path: Path, create: bool = False) -> None:
        """Raises FileNotFoundError if the broker is not embedded, and ConnectionResetError if it is stopping."""
        self._descriptor = os.open(path, os.O_RDWR | (os.O_CREAT | os.O_EXCL if create else 0), 0o600)
        with suppress(BlockingIOError):
            fcntl.flock(self._descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            if not os.fstat(self._descriptor).st_size:
                return
        os.close(self._descriptor)
        raise ConnectionResetError("the embedded broker is stopping")

    def release(self) -> None:
        # The last holder marks the file as non-empty, so that an immediate reconnect never reaches the stopping broker.
        with suppress(BlockingIOError):
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.ftruncate(self._descriptor, 1)
        fcntl.flock(self._descriptor, fcntl.LOCK_UN)  # a forked child may have a copy of the descriptor
        self.close_descriptor()

    def close_descriptor(self) -> None:
        os.close(self._descriptor)
