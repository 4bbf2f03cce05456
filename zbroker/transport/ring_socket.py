"""The worker's side of a vm:// connection: an asyncio-style transport over ring buffers, and the loop that polls it."""

import logging
import os
from collections import deque
from collections.abc import Callable
from itertools import islice
from os import sched_yield
from time import monotonic
from typing import Any, Final, final

from mypy_extensions import trait

from zbroker.transport.local_endpoint import WAKEUP_BYTE
from zbroker.transport.ring import READABLE, WRITABLE, RingBufferPair
from zbroker.transport.shared_memory import get_fence_semaphore, map_shared_memory
from zbroker.transport.spin_budget import MAX_SPIN_S, SpinBudget

_log: Final = logging.getLogger("zbroker")
_CHUNKS_PER_WRITE: Final = 256


@trait
class RingProtocol:
    """The callbacks of a RingSocket, which correspond to those of `asyncio.Protocol`."""

    def on_data_received(self, data: bytes) -> None:
        raise NotImplementedError

    def pause_writing(self) -> None:
        raise NotImplementedError

    def resume_writing(self) -> None:
        raise NotImplementedError

    def connection_lost(self, error: object) -> None:
        raise NotImplementedError


@final
class RingPoller:
    """Polls a worker's active rings in every loop iteration. An idle ring waits for a wakeup byte and costs nothing."""

    def __init__(self, call_soon: Callable[[Callable[[], None]], object], run_iteration: Callable[[], None]) -> None:
        self._call_soon = call_soon
        self._run_iteration = run_iteration
        self._poll_callback: Callable[[], None] = self._poll_rings
        self._active_rings: list[RingSocket] = []
        self._is_scheduled = False
        self._spin_budget = SpinBudget()
        self._idle_since_s = 0.0  # 0 unless it is spinning

    def activate_ring(self, ring: RingSocket) -> None:
        if not ring.is_active:
            ring.is_active = True
            self._active_rings.append(ring)
            if not self._is_scheduled:
                self._is_scheduled = True
                self._call_soon(self._poll_callback)

    def _poll_rings(self) -> None:
        now_s = monotonic()
        rings, self._active_rings = self._active_rings, []
        may_spin = self._spin_budget.can_spin(now_s)
        has_progress = False
        for ring in rings:
            if ring.poll_io():
                ring.last_activity_s = now_s
                has_progress = True
            elif (not may_spin or now_s - ring.last_activity_s >= MAX_SPIN_S) and ring.prepare_sleep():
                ring.is_active = False
                continue
            self._active_rings.append(ring)
        if self._idle_since_s and (has_progress or not self._active_rings):
            self._spin_budget.record_spin(
                self._idle_since_s if has_progress else min(self._idle_since_s, now_s - 2 * MAX_SPIN_S), now_s
            )
            self._idle_since_s = 0.0
        if has_progress:
            self._run_iteration()
        elif self._active_rings and may_spin:
            self._idle_since_s = self._idle_since_s or now_s
            sched_yield()  # the client may be waiting for this core
        self._is_scheduled = bool(self._active_rings)
        if self._is_scheduled:
            self._call_soon(self._poll_callback)


@final
class RingSocket:
    """Implements the asyncio transport methods over a pair of ring buffers.

    It is also the asyncio protocol of the Unix socket, which then carries only wakeup bytes and signals disconnection.
    """

    def __init__(
        self, protocol: RingProtocol, socket: Any, descriptor: int, poller: RingPoller, high_water_bytes: int
    ) -> None:
        """Takes ownership of the shared memory's `descriptor`, unless it raises OSError."""
        memory = map_shared_memory(descriptor)
        self._rings: RingBufferPair | None = RingBufferPair(
            memoryview(memory), True, get_fence_semaphore(), self._wake_client
        )
        self.descriptor = descriptor
        self.is_active = False
        self.last_activity_s = 0.0
        self._protocol = protocol
        self._socket = socket
        self._socket_descriptor: int = socket.get_extra_info("socket").fileno()
        self._poller = poller
        self._high_water_bytes = high_water_bytes
        self._unsent_chunks: deque[Any] = deque()
        self._unsent_bytes = 0
        self._is_reading = True
        self._is_write_paused = False
        self._should_close_after_flush = False
        socket.set_protocol(self)
        poller.activate_ring(self)

    def _wake_client(self) -> None:
        try:
            if not self._socket.is_closing():  # otherwise the descriptor number may have been reused
                os.write(self._socket_descriptor, WAKEUP_BYTE)
        except OSError:
            pass  # the socket is full of unread wakeups, or connection_lost is about to be called

    # Called by RingPoller

    def poll_io(self) -> bool:
        """Flush unsent bytes and read input. Return whether any bytes were transferred."""
        rings = self._rings
        if rings is None:
            return False
        has_progress = bool(self._unsent_chunks) and self._flush_unsent(rings)
        if self._is_reading and self._rings is not None:
            try:
                data = rings.read()
            except OSError as error:
                self._abort_with_error(error)
                return False
            if data:
                self._protocol.on_data_received(data)
                return True
        return has_progress

    def prepare_sleep(self) -> bool:
        """Return whether polling can stop until the next wakeup byte."""
        rings = self._rings
        return rings is None or rings.prepare_sleep(
            (READABLE if self._is_reading else 0) | (WRITABLE if self._unsent_chunks else 0)
        )

    def _flush_unsent(self, rings: RingBufferPair) -> bool:
        if not rings.has_capacity():
            return False
        sent_bytes = self._write_to_ring(rings, list(islice(self._unsent_chunks, _CHUNKS_PER_WRITE)))
        self._discard_sent_bytes(sent_bytes)
        if self._should_close_after_flush and not self._unsent_chunks:
            self.abort()
        elif self._is_write_paused and self._unsent_bytes <= self._high_water_bytes // 4:
            self._is_write_paused = False
            self._protocol.resume_writing()
        return sent_bytes > 0

    def _write_to_ring(self, rings: RingBufferPair, chunks: list[Any]) -> int:
        try:
            return rings.write(chunks)
        except OSError as error:
            self._abort_with_error(error)
            return 0

    def _discard_sent_bytes(self, sent_bytes: int) -> None:
        unsent = self._unsent_chunks
        self._unsent_bytes -= sent_bytes
        while unsent and sent_bytes >= len(unsent[0]):
            sent_bytes -= len(unsent.popleft())
        if sent_bytes:
            unsent[0] = memoryview(unsent[0])[sent_bytes:]

    def _abort_with_error(self, error: OSError) -> None:
        _log.warning("closing a vm:// connection: %s", error.strerror)
        self.abort()

    # asyncio.Protocol, for the Unix socket

    def data_received(self, wakeup_bytes: bytes) -> None:
        self._poller.activate_ring(self)

    def eof_received(self) -> None:
        """Let the socket close: vm:// clients never half-close."""

    def connection_lost(self, error: object) -> None:
        rings, self._rings = self._rings, None
        os.close(self.descriptor)
        self._unsent_chunks.clear()
        remaining_data = b""
        if rings is not None:  # closed by the client, whose last bytes must still be processed
            try:
                remaining_data = rings.read()
            except OSError:
                pass
        if remaining_data:
            self._protocol.on_data_received(remaining_data)
        self._protocol.connection_lost(error)

    # asyncio.Transport, for the RingProtocol

    def write(self, chunk: bytes) -> None:
        self.writelines([chunk])

    def writelines(self, chunks: list[bytes]) -> None:
        rings = self._rings
        if rings is None:
            return
        sent_bytes = 0 if self._unsent_chunks else self._write_to_ring(rings, chunks)
        total_bytes = 0
        for chunk in chunks:
            total_bytes += len(chunk)
        if sent_bytes < total_bytes:
            self._unsent_chunks.extend(chunks)
            self._unsent_bytes += total_bytes
            self._discard_sent_bytes(sent_bytes)
            self._poller.activate_ring(self)
            if self._unsent_bytes > self._high_water_bytes and not self._is_write_paused:
                self._is_write_paused = True
                self._protocol.pause_writing()

    def get_write_buffer_size(self) -> int:
        return self._unsent_bytes

    def pause_reading(self) -> None:
        self._is_reading = False

    def resume_reading(self) -> None:
        self._is_reading = True
        self._poller.activate_ring(self)

    def get_extra_info(self, name: str) -> Any:
        return self._socket.get_extra_info(name)

    def is_closing(self) -> bool:
        return self._rings is None or bool(self._socket.is_closing())

    def write_eof(self) -> None:
        """Close after flushing. Ring contents stay readable after the socket closes, so no linger is needed."""
        self._should_close_after_flush = True
        if not self._unsent_chunks:
            self.abort()

    def abort(self) -> None:
        self._rings = None
        self._socket.abort()
