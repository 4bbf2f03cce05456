"""Charges the input that connections buffer, and makes large frames wait for memory before they are read."""

from collections.abc import Callable
from typing import Final, final

from zbroker.eventloop.futures import Future
from zbroker.eventloop.run_queue import Runtime
from zbroker.queue.memory_account import MemoryAccount, Reservation

MAX_UNRESERVED_BYTES: Final = 256 << 10
MAX_UNRESERVED_UNSIZED_BYTES: Final = 1 << 20  # for a frame without a length, whose reservation is an overestimate
PROGRESS_INTERVAL_MS: Final = 500
_MAX_INTERVALS_PER_FRAME: Final = 20  # a frame that would need more at its current rate is preempted


@final
class PreemptedFrames:
    """The frames of one worker that are being read without a reservation, because they arrive slowly."""

    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes = limit_bytes
        self._total_bytes = 0
        self._sizes_bytes: dict[FrameAdmission, int] = {}  # the least recently active first

    def record_progress(self, admission: FrameAdmission, received_bytes: int) -> None:
        """Above the limit, evict the least recently active frames. `admission` itself is never evicted."""
        self.remove(admission)
        self._sizes_bytes[admission] = received_bytes
        self._total_bytes += received_bytes
        while self._total_bytes > self._limit_bytes and len(self._sizes_bytes) > 1:
            evicted = next(iter(self._sizes_bytes))
            self.remove(evicted)
            evicted.on_evicted()

    def remove(self, admission: FrameAdmission) -> None:
        self._total_bytes -= self._sizes_bytes.pop(admission, 0)


@final
class FrameAdmission:
    """The memory charge of one connection's unparsed input.

    A large frame reserves its whole size, so every admitted frame can complete. If it arrives slowly while others wait,
    it is preempted: it loses the reservation and continues in `PreemptedFrames`, charged for the bytes received.
    """

    def __init__(
        self,
        account: MemoryAccount,
        preempted_frames: PreemptedFrames,
        runtime: Runtime,
        on_granted: Callable[[], None],
        on_evicted: Callable[[], None],
    ) -> None:
        self._account = account
        self._preempted_frames = preempted_frames
        self._runtime = runtime
        self._on_granted = on_granted
        self.on_evicted = on_evicted
        self._reservation: Reservation | None = None
        self._is_preempted = False
        self._is_timer_set = False
        self._received_bytes = 0
        self._charged_bytes = 0  # the part of `_received_bytes` that the reservation does not cover
        self._checked_bytes = -1  # `_received_bytes` at the last progress check; -1 before a frame's first

    def has_large_frame(self) -> bool:
        return self._reservation is not None or self._is_preempted

    def is_waiting(self) -> bool:
        """Whether the connection must stop reading until `on_granted` is called."""
        return self._reservation is not None and not self._reservation.is_granted

    def get_reserved_bytes(self) -> int:
        reservation = self._reservation
        return reservation.size_bytes if reservation is not None and reservation.is_granted else 0

    def record_input(self, received_bytes: int, required_bytes: int) -> None:
        """`received_bytes` are buffered, and the incomplete frame, if any, has at least `required_bytes`."""
        has_progress = received_bytes > self._received_bytes
        self._received_bytes = received_bytes
        if self._is_preempted:
            if has_progress:
                self._preempted_frames.record_progress(self, received_bytes)
        elif self._reservation is None and required_bytes:
            if required_bytes > max(received_bytes + 1, MAX_UNRESERVED_BYTES):
                self._reserve(required_bytes)
            elif received_bytes > MAX_UNRESERVED_UNSIZED_BYTES:
                self._reserve(self._account.capacity_bytes // 2)  # at most two such frames grow concurrently
        self._update_charge()

    def finish_frame(self, stored: Future) -> None:
        """The large frame has been handled. Its reservation is held until `stored` completes."""
        reservation, self._reservation = self._reservation, None
        self._is_preempted = False
        self._preempted_frames.remove(self)
        if reservation is not None:
            reservation.on_granted = _ignore_grant
            self._release_when_done(reservation, stored)

    def _release_when_done(self, reservation: Reservation, future: Future) -> None:
        future.add_done_callback(lambda: self._account.release_reservation(reservation))

    def _reserve(self, size_bytes: int) -> None:
        self._checked_bytes = -1
        self._reservation = self._account.reserve(size_bytes, self._resume_reading)
        if not self.is_waiting():
            self._start_timer()

    def _resume_reading(self) -> None:
        self._start_timer()
        self._on_granted()

    def _update_charge(self) -> None:
        delta_bytes = max(self._received_bytes - self.get_reserved_bytes(), 0) - self._charged_bytes
        self._charged_bytes += delta_bytes
        if delta_bytes > 0:
            self._account.charge(delta_bytes)
        elif delta_bytes < 0:
            self._account.release(-delta_bytes)

    def _start_timer(self) -> None:
        """A timer that was set for an earlier frame is reused, so a stream of large frames sets few timers."""
        if not self._is_timer_set:
            self._is_timer_set = True
            self._checked_bytes = self._received_bytes
            self._runtime.call_later(PROGRESS_INTERVAL_MS, self._check_progress)

    def _check_progress(self) -> None:
        self._is_timer_set = False
        reservation = self._reservation
        if reservation is None or not reservation.is_granted:
            return
        min_progress_bytes = reservation.size_bytes // _MAX_INTERVALS_PER_FRAME
        is_slow = self._checked_bytes >= 0 and self._received_bytes - self._checked_bytes < min_progress_bytes
        if is_slow and self._account.get_waiting_count():
            self._reservation = None
            self._is_preempted = True
            self._update_charge()
            self._account.release_reservation(reservation)
            self._preempted_frames.record_progress(self, self._received_bytes)
        else:
            self._start_timer()


def _ignore_grant() -> None:
    """For a frame that was complete in the input before its reservation was granted."""
