"""Counts the unsettled messages that no consumer is responsible for."""

from typing import final


@final
class DetachedDeliveries:
    """Per-queue counts of the messages that transactions and links retain after their consumers close.

    A queue with a nonzero count is not removed as idle.
    """

    def __init__(self) -> None:
        self._counts: dict[int, int] = {}

    def acquire(self, queue_id: int) -> None:
        self._counts[queue_id] = self._counts.get(queue_id, 0) + 1

    def release(self, queue_id: int) -> None:
        self._counts[queue_id] -= 1
        if not self._counts[queue_id]:
            del self._counts[queue_id]

    def get_counts(self) -> dict[int, int]:
        return dict(self._counts)

    def has_deliveries(self, queue_id: int) -> bool:
        return queue_id in self._counts
