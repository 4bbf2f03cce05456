"""Finds the message that crashes a client, without attributing the crash to the messages delivered with it.

A suspect is a message that has been unsettled in two connection losses. A connection receives one suspect at a time,
so that the next loss identifies the cause.

A client that acknowledges in batches would deadlock. So if it settles nothing within the isolation timeout, it receives
one more suspect per step, and a loss within a step is attributed to the suspect written in that step. The timeout
changes from one loss to the next, so an earlier message that crashes slowly does not implicate the same suspect twice.
"""

from typing import Final, final

from zbroker.eventloop.run_queue import CancelTimer, RunQueue
from zbroker.session.deliveries import Delivery, DeliveryOwner

LOSSES_BEFORE_ISOLATION: Final = 2
_MIN_TIMEOUT_MS: Final = 1000
_TIMEOUT_LEVELS: Final = 5  # each unexplained loss quadruples the timeout, up to 256 s; then it starts again
_STEPS_PER_TIMEOUT: Final = 20
_MAX_STEP_MS: Final = 1000
_MAX_STEPS: Final = 100  # then isolation ends, which bounds the delay for a client that acknowledges in batches
_MIN_FAILURES_BY_TIMING: Final = 2


def is_suspect(delivery: Delivery) -> bool:
    return delivery.message.connection_loss_count >= LOSSES_BEFORE_ISOLATION


def _get_timeout_ms(delivery: Delivery) -> int:
    level = max(delivery.message.connection_loss_count - LOSSES_BEFORE_ISOLATION, 0) % _TIMEOUT_LEVELS
    return _MIN_TIMEOUT_MS << 2 * level


@final
class SuspectIsolator:
    """Limits the suspects that all consumers of one connection have outstanding, and attributes losses to them."""

    def __init__(self, run_queue: RunQueue) -> None:
        self._run_queue = run_queue
        self._suspects: dict[Delivery, None] = {}  # written and unsettled, the oldest first
        self._blocked_consumers: dict[DeliveryOwner, int] = {}  # with their `settled_count` when they were blocked
        self._cancel_timer: CancelTimer | None = None
        self._step_count = 0
        self._step_ms = 0
        self._is_step_due = False
        self._stepped_delivery: Delivery | None = None  # the delivery written in the latest step
        self._step_end_ms = 0

    def try_admit(self, consumer: DeliveryOwner, delivery: Delivery) -> bool:
        """Return whether `delivery`, which is a suspect or follows one, may be written now. If so, it must be."""
        has_conflict = consumer.deliveries.has_unsettled_before(delivery) or (
            is_suspect(delivery) and bool(self._suspects)
        )
        if has_conflict and self._step_count <= _MAX_STEPS:
            if not self._is_step_due:
                self._block_consumer(consumer, delivery)
                return False
            self._is_step_due = False
            self._stepped_delivery = delivery
            self._step_end_ms = self._run_queue.runtime.now_ms() + self._step_ms
        else:
            self._stepped_delivery = None
        self.remove_blocked_consumer(consumer)
        if is_suspect(delivery):
            self._suspects[delivery] = None
        return True

    def _block_consumer(self, consumer: DeliveryOwner, delivery: Delivery) -> None:
        settled_count = consumer.deliveries.settled_count
        if self._blocked_consumers.get(consumer, settled_count) != settled_count:
            self._stop_timer()  # the client is making progress
        self._blocked_consumers[consumer] = settled_count
        if self._cancel_timer is None:
            delay_ms = self._step_ms
            if not self._step_count:
                delay_ms = _get_timeout_ms(next(iter(self._suspects)) if self._suspects else delivery)
                self._step_ms = min(delay_ms // _STEPS_PER_TIMEOUT, _MAX_STEP_MS)
            self._cancel_timer = self._run_queue.runtime.call_later(delay_ms, self._on_timer)

    def _on_timer(self) -> None:
        self._cancel_timer = None
        self._step_count += 1
        self._is_step_due = True
        self._wake_consumers()

    def _stop_timer(self) -> None:
        if self._cancel_timer is not None:
            self._cancel_timer()
            self._cancel_timer = None

    def _wake_consumers(self) -> None:
        for consumer in self._blocked_consumers:
            self._run_queue.schedule(consumer)

    def remove_blocked_consumer(self, consumer: DeliveryOwner) -> None:
        self._blocked_consumers.pop(consumer, None)
        if not self._blocked_consumers:
            self._stop_timer()
            self._is_step_due = False

    def remove_suspect(self, delivery: Delivery) -> None:
        """`delivery` has been settled, or its consumer has closed."""
        if delivery is self._stepped_delivery:
            self._stepped_delivery = None
        if delivery in self._suspects:
            del self._suspects[delivery]
            self._stop_timer()
            self._wake_consumers()
            if not self._suspects and not self._blocked_consumers:
                self._step_count = 0  # later suspects get the full timeout

    def record_loss(self, unsettled: list[Delivery], loss_time_ms: int) -> Delivery | None:
        """Update the counters of the deliveries that the client had received and not settled when it failed.

        Return the cause if the evidence is sufficient to dead-letter it at its delivery limit.
        """
        suspects = [delivery for delivery in unsettled if delivery in self._suspects]
        cause, min_failure_count = self._find_cause(unsettled, suspects, loss_time_ms)
        if cause is not None:
            cause.message.failure_count += 1
        is_confirmed = cause is not None and cause.message.failure_count >= min_failure_count
        for delivery in unsettled:
            if not (is_confirmed and is_suspect(delivery)):  # keep the timeout that has identified the cause
                delivery.message.connection_loss_count += 1
        for suspect in suspects:
            if suspect is not cause:
                suspect.message.failure_count = 0  # only consecutive attributions count
        self._step_count = 0
        return cause if is_confirmed else None

    def _find_cause(
        self, unsettled: list[Delivery], suspects: list[Delivery], loss_time_ms: int
    ) -> tuple[Delivery | None, int]:
        """Return the probable cause, and how many consecutive attributions it takes to rule out the others."""
        if not suspects:
            return None, 0
        if len(unsettled) == 1:
            return suspects[0], 1
        consumer = suspects[0].source.consumer
        if len(suspects) == 1 and sum([delivery.source.consumer is consumer for delivery in unsettled]) == 1:
            # If another consumer's message is the cause, it becomes a suspect before this count is reached.
            return suspects[0], LOSSES_BEFORE_ISOLATION + 1
        if self._stepped_delivery in suspects and loss_time_ms <= self._step_end_ms:
            return self._stepped_delivery, _MIN_FAILURES_BY_TIMING
        return None, 0
