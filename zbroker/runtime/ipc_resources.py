"""The sockets and shared memory that connect the store and the workers."""

import mmap
import secrets
import socket

from zbroker.config.settings import Settings
from zbroker.process.migration import MigrationChannel
from zbroker.transport.bound_listener import BoundListener

_COUNTER_BYTES = 8
_STORE_BUFFER_BYTES = 4 << 20


class IpcResources:
    """Created by the supervisor before each fork of the store and the workers, which inherit it."""

    def __init__(
        self,
        settings: Settings,
        listeners: list[BoundListener],
        run_directory: str,
        store_pairs: list[tuple[socket.socket, socket.socket]] | None = None,
    ) -> None:
        self.settings = settings
        self.listeners = listeners  # the last is the local one, for vm://
        self.run_directory = run_directory
        self.run_id = f"zbroker-{secrets.token_hex(6)}"
        self.migration_channel = MigrationChannel(settings.workers)
        self._connection_counts = mmap.mmap(-1, len(listeners) * settings.workers * _COUNTER_BYTES)
        self._store_pairs = store_pairs or [socket.socketpair() for _ in range(settings.workers)]
        for pair in self._store_pairs:
            for pair_socket in pair:
                pair_socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _STORE_BUFFER_BYTES)

    def get_connection_counts(self, listener_index: int) -> memoryview:
        worker_count = self.settings.workers
        return memoryview(self._connection_counts).cast("q")[
            listener_index * worker_count : (listener_index + 1) * worker_count
        ]

    # Each process closes the other processes' socket ends, so that the store sees EOF when a worker exits.

    def claim_worker_socket(self, worker_index: int) -> socket.socket:
        worker_socket = self._store_pairs[worker_index][0]
        self._close_store_sockets_except([worker_socket])
        return worker_socket

    def claim_store_sockets(self) -> list[socket.socket]:
        store_sockets = [pair[1] for pair in self._store_pairs]
        self._close_store_sockets_except(store_sockets)
        self.migration_channel.close()
        for bound in self.listeners:
            bound.socket.close()
        return store_sockets

    def close(self) -> None:
        self._close_store_sockets_except([])
        self.migration_channel.close()
        self._connection_counts.close()

    def _close_store_sockets_except(self, retained_sockets: list[socket.socket]) -> None:
        for pair in self._store_pairs:
            for pair_socket in pair:
                if pair_socket not in retained_sockets:
                    pair_socket.close()
