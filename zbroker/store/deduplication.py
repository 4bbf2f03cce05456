"""Tracks the sequence numbers stored for each producer, so that a resent message is detected as a duplicate."""

from bisect import bisect_left, bisect_right
from collections import OrderedDict
from typing import Final, final

from zbroker.store.requests import SequenceRange

MAX_RANGES_PER_PRODUCER: Final = 1024
MAX_PRODUCERS: Final = 16_384
MAX_RANGES: Final = 131_072


@final
class DeduplicationWindows:
    """Stored sequence ranges by producer. At a limit it evicts the lowest range or the least recently used producer."""

    def __init__(self) -> None:
        # By (connection id, producer id): the start and exclusive end of each range, in ascending order.
        self._boundaries: OrderedDict[tuple[str, str], list[int]] = OrderedDict()
        self._producer_ids_by_connection: dict[str, set[str]] = {}
        self._range_count = 0

    def add_range(self, sequence_range: SequenceRange) -> None:
        key = (sequence_range.connection_id, sequence_range.producer_id)
        boundaries = self._boundaries.get(key)
        if boundaries is None:
            boundaries = self._boundaries[key] = []
            self._producer_ids_by_connection.setdefault(sequence_range.connection_id, set()).add(
                sequence_range.producer_id
            )
        else:
            self._boundaries.move_to_end(key)
            if boundaries[-1] == sequence_range.first_sequence:
                boundaries[-1] = sequence_range.last_sequence + 1
                return
        self._range_count -= len(boundaries) // 2
        # An odd index is inside or adjacent to an existing range, whose boundary is then kept.
        low_index = bisect_left(boundaries, sequence_range.first_sequence)
        high_index = bisect_right(boundaries, sequence_range.last_sequence + 1)
        boundaries[low_index:high_index] = ([] if low_index % 2 else [sequence_range.first_sequence]) + (
            [] if high_index % 2 else [sequence_range.last_sequence + 1]
        )
        del boundaries[: -2 * MAX_RANGES_PER_PRODUCER]
        self._range_count += len(boundaries) // 2
        while len(self._boundaries) > MAX_PRODUCERS or self._range_count > MAX_RANGES:
            connection_id, producer_id = next(iter(self._boundaries))
            self._remove_producer(connection_id, producer_id)

    def remove_connection(self, connection_id: str) -> None:
        for producer_id in list(self._producer_ids_by_connection.get(connection_id, ())):
            self._remove_producer(connection_id, producer_id)

    def _remove_producer(self, connection_id: str, producer_id: str) -> None:
        self._range_count -= len(self._boundaries.pop((connection_id, producer_id))) // 2
        self._producer_ids_by_connection[connection_id].remove(producer_id)
        if not self._producer_ids_by_connection[connection_id]:
            del self._producer_ids_by_connection[connection_id]

    def list_ranges(self) -> list[SequenceRange]:
        """Return all ranges, least recently used producer first, so that adding them again restores the same state."""
        return [
            SequenceRange(connection_id, producer_id, boundaries[index], boundaries[index + 1] - 1)
            for (connection_id, producer_id), boundaries in self._boundaries.items()
            for index in range(0, len(boundaries), 2)
        ]
