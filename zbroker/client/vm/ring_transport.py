"""The client transport over shared-memory ring buffers."""

import errno
import select
import socket
from os import sched_yield
from time import monotonic
from typing import Final, final

from zbroker.transport.local_endpoint import WAKEUP_BYTE
from zbroker.transport.ring import READABLE, WRITABLE, RingBufferPair
from zbroker.transport.shared_memory import get_fence_semaphore, map_shared_memory
from zbroker.transport.spin_budget import MAX_SPIN_S, SpinBudget

_MAX_WAKEUPS_PER_READ: Final = 256
_EMPTY_READS_PER_CHECK: Final = 64


@final
class RingTransport:
    """A ClientTransport over a ring buffer pair. The control socket only carries wakeups and signals a disconnect."""

    def __init__(self, control_socket: socket.socket, memory_fd: int) -> None:
        control_socket.setblocking(False)
        self._socket = control_socket
        self._rings: RingBufferPair | None = RingBufferPair(
            memoryview(map_shared_memory(memory_fd)), False, get_fence_semaphore(), self._wake_broker
        )
        self._spin_budget = SpinBudget()
        self._armed_events = 0  # the events of the last `prepare_sleep`, while that remains valid
        self._empty_read_count = 0
        self._is_peer_closed = False

    def _require_rings(self) -> RingBufferPair:
        if self._rings is None:
            raise OSError(errno.EBADF, "the connection is closed")
        return self._rings

    def read(self) -> bytes | None:
        self._armed_events = 0
        data = self._require_rings().read()
        if data:
            return data
        if self._is_peer_closed:
            return b""
        self._empty_read_count += 1
        if self._empty_read_count >= _EMPTY_READS_PER_CHECK:  # a send-only application may never poll the socket
            self._drain_socket()
        return None

    def write(self, chunks: list[bytes | memoryview]) -> int:
        if self._armed_events & WRITABLE:
            self._armed_events = 0
        if self._is_peer_closed:
            raise BrokenPipeError
        return self._require_rings().write(chunks)

    def busy_poll(self) -> bool:
        rings = self._require_rings()
        if rings.has_data():
            return True
        start_s = now_s = monotonic()
        if not self._spin_budget.can_spin(now_s):
            return False
        has_data = False
        while not has_data and now_s - start_s < MAX_SPIN_S:
            sched_yield()  # the peer process may need this core
            has_data = rings.has_data()
            now_s = monotonic()
        self._spin_budget.record_spin(start_s, now_s)
        return has_data

    def prepare_wait(self, for_read: bool, for_write: bool) -> int | None:
        events = (READABLE if for_read else 0) | (WRITABLE if for_write else 0)
        if not events:
            return 0
        if events != self._armed_events:
            self._armed_events = 0
            rings = self._require_rings()
            if rings.is_ready(events):
                return None
            self._drain_socket()
            if self._is_peer_closed or not rings.prepare_sleep(events):
                return None
            self._armed_events = events
        return select.POLLIN

    def _drain_socket(self) -> None:
        self._empty_read_count = 0
        try:
            self._is_peer_closed = not self._socket.recv(_MAX_WAKEUPS_PER_READ)
        except BlockingIOError:
            pass
        except OSError:
            self._is_peer_closed = True

    def _wake_broker(self) -> None:
        try:
            self._socket.send(WAKEUP_BYTE, socket.MSG_NOSIGNAL)
        except OSError:
            pass  # the socket is full of unread wakeups, or the next read detects the disconnect

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._rings = None
        self._socket.close()

    def close_after_fork(self) -> None:
        self.close()
