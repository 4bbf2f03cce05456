"""Two ring buffers in shared memory, one for each direction between a vm:// client and a worker.

The memory is a page of counters and then the two rings. Each side has three counters, which only it writes, each with
one aligned 8-byte store: bytes written, bytes read, and its sleep state. Each side keeps private copies of its own
counters and validates the peer's, so corrupt memory can neither block it nor cause an access outside the rings.

Memory ordering. Arm reorders plain accesses and Python has no fence, so `_fence` posts and waits on a POSIX semaphore.
That is a store-release and then a load-acquire on Arm, which keeps such a pair in order, and two locked instructions
on x86: no access is reordered across it. It makes no system call. The semaphore is not shared with the peer, because
a corrupt semaphore can make the C library block or abort.

    contents   writer: copy in, fence, store `written`     reader: load `written`, fence, copy out
    space      reader: copy out, fence, store `read`       writer: load `read`, fence, copy in

Wakeups. The sleep state is a sequence number and the awaited events. Before blocking on the socket, a side stores a
new sleep state, fences, and loads the peer's counters. After storing a counter, a side fences, loads the peer's sleep
state, and sends a wakeup byte on the socket, once per sleep state. With a fence on both sides, at least one sees the
other's store, so no wakeup is lost. An unread wakeup byte keeps the socket readable; a side that has read the socket
must store a new sleep state before it blocks again.
"""

import errno
from collections.abc import Callable
from typing import Any, Final, final

COUNTERS_BYTES: Final = 4096
READABLE: Final = 1  # the awaited events are the lowest bits of the sleep state
WRITABLE: Final = 2
_SLEEP_SEQUENCE_STEP: Final = 4
_COUNTER_MASK: Final = (1 << 60) - 1  # counters wrap here
# Indexes of 8-byte words. Each counter has its own cache line.
_WRITE_COUNTER_INDEX: Final = 0
_READ_COUNTER_INDEX: Final = 16
_SLEEP_STATE_INDEX: Final = 32
_WORDS_PER_ENDPOINT: Final = 48


@final
class RingBufferPair:
    """One side's view of the two rings. `read` and `write` raise OSError if the peer's counters are invalid."""

    def __init__(self, memory: memoryview, is_broker: bool, semaphore: Any, wake_peer: Callable[[], object]) -> None:
        """Starts from the counters in `memory`, so that another worker can continue a migrated connection."""
        self._size_bytes = (len(memory) - COUNTERS_BYTES) // 2
        assert not self._size_bytes & (self._size_bytes - 1)
        client_to_broker = memory[COUNTERS_BYTES : COUNTERS_BYTES + self._size_bytes]
        broker_to_client = memory[COUNTERS_BYTES + self._size_bytes :]
        self._incoming: Any = client_to_broker if is_broker else broker_to_client
        self._outgoing: Any = broker_to_client if is_broker else client_to_broker
        words = memory[:COUNTERS_BYTES].cast("Q")
        self._local_counters: Any = words[_WORDS_PER_ENDPOINT:] if is_broker else words
        self._peer_counters: Any = words if is_broker else words[_WORDS_PER_ENDPOINT:]
        self._release_semaphore = semaphore.release
        self._acquire_semaphore = semaphore.acquire
        self._wake_peer = wake_peer
        self._write_counter: int = self._local_counters[_WRITE_COUNTER_INDEX] & _COUNTER_MASK
        self._read_counter: int = self._local_counters[_READ_COUNTER_INDEX] & _COUNTER_MASK
        self._sleep_state: int = self._local_counters[_SLEEP_STATE_INDEX] & _COUNTER_MASK
        self._last_woken_sleep_state = 0

    def _fence(self) -> None:
        self._release_semaphore()
        self._acquire_semaphore()

    def has_data(self) -> bool:
        """Also returns True for a corrupt counter, which `read` then rejects."""
        peer_write_counter: int = self._peer_counters[_WRITE_COUNTER_INDEX]
        return peer_write_counter != self._read_counter

    def has_capacity(self) -> bool:
        peer_read_counter: int = self._peer_counters[_READ_COUNTER_INDEX]
        return (self._write_counter - peer_read_counter) & _COUNTER_MASK != self._size_bytes

    def read(self) -> bytes:
        """Return a copy of all unread bytes, which may be empty."""
        size_bytes = self._get_counter_distance(self._read_counter, self._peer_counters[_WRITE_COUNTER_INDEX])
        if not size_bytes:
            return b""
        self._fence()
        start = self._read_counter & (self._size_bytes - 1)
        wrapped_bytes = start + size_bytes - self._size_bytes
        data: bytes
        if wrapped_bytes <= 0:
            data = self._incoming[start : start + size_bytes].tobytes()
        else:
            data = b"".join((self._incoming[start:], self._incoming[:wrapped_bytes]))
        self._read_counter = (self._read_counter + size_bytes) & _COUNTER_MASK
        self._publish_counter(_READ_COUNTER_INDEX, self._read_counter, WRITABLE)
        return data

    def write(self, chunks: list[Any]) -> int:
        """Copy as much of `chunks` (bytes or memoryviews) as fits, and return the number of bytes copied."""
        free_bytes = self._size_bytes - self._get_counter_distance(
            self._peer_counters[_READ_COUNTER_INDEX], self._write_counter
        )
        if not free_bytes:
            return 0
        self._fence()
        total_bytes = 0
        for chunk in chunks:
            size_bytes = len(chunk)
            if size_bytes > free_bytes - total_bytes:
                size_bytes = free_bytes - total_bytes
                chunk = memoryview(chunk)[:size_bytes]
            start = (self._write_counter + total_bytes) & (self._size_bytes - 1)
            wrapped_bytes = start + size_bytes - self._size_bytes
            if wrapped_bytes <= 0:
                self._outgoing[start : start + size_bytes] = chunk
            else:
                view = memoryview(chunk)
                self._outgoing[start:] = view[: size_bytes - wrapped_bytes]
                self._outgoing[:wrapped_bytes] = view[size_bytes - wrapped_bytes :]
            total_bytes += size_bytes
            if total_bytes == free_bytes:
                break
        self._write_counter = (self._write_counter + total_bytes) & _COUNTER_MASK
        self._publish_counter(_WRITE_COUNTER_INDEX, self._write_counter, READABLE)
        return total_bytes

    def prepare_sleep(self, events: int) -> bool:
        """Request a wakeup for `events`: READABLE, WRITABLE or both. Return False if one is already ready."""
        self._sleep_state = (
            (self._sleep_state & -_SLEEP_SEQUENCE_STEP) + _SLEEP_SEQUENCE_STEP + events
        ) & _COUNTER_MASK
        self._local_counters[_SLEEP_STATE_INDEX] = self._sleep_state
        self._fence()
        return not self.is_ready(events)

    def is_ready(self, events: int) -> bool:
        return (events & READABLE != 0 and self.has_data()) or (events & WRITABLE != 0 and self.has_capacity())

    def _publish_counter(self, counter_index: int, value: int, event: int) -> None:
        self._fence()
        self._local_counters[counter_index] = value
        self._fence()
        peer_sleep_state: int = self._peer_counters[_SLEEP_STATE_INDEX]
        if peer_sleep_state & event and peer_sleep_state != self._last_woken_sleep_state:
            self._last_woken_sleep_state = peer_sleep_state
            self._wake_peer()

    def _get_counter_distance(self, start_counter: int, end_counter: int) -> int:
        distance = (end_counter - start_counter) & _COUNTER_MASK
        if distance > self._size_bytes or start_counter > _COUNTER_MASK or end_counter > _COUNTER_MASK:
            raise OSError(errno.EPROTO, "the shared memory has been overwritten: a ring counter is out of range")
        return distance
