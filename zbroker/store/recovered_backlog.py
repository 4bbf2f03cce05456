"""Serves the messages that were queued at startup, which workers load incrementally."""

from itertools import islice

from pyroaring import BitMap64

from zbroker.model.message import PRIORITY_LEVEL_COUNT
from zbroker.store.payloads import MIN_MESSAGE_BYTES
from zbroker.store.requests import LoadRecoveredRequest, RecoveredQueue, RecoveredState
from zbroker.store.state import JournalState


class RecoveredBacklog:
    """Read cursors by queue and priority over the recovered messages, excluding those of prepared transactions."""

    def __init__(self, state: JournalState) -> None:
        self._state = state
        self._end_id = state.next_store_id
        self._next_ids: dict[tuple[int, int], int] = {}  # by queue id and priority
        self._prepared_ids: dict[int, BitMap64] = {}  # by queue id
        for prepared in state.prepared.values():
            for queue_id, store_ids in prepared.locked_ids.items():
                self._prepared_ids.setdefault(queue_id, BitMap64()).update(store_ids)

    def build_recovered_state(self, epoch: int) -> RecoveredState:
        queues = []
        for queue_id, queue in self._state.queues.items():
            message_counts = [0] * PRIORITY_LEVEL_COUNT
            prepared_ids = self._prepared_ids.get(queue_id)
            for priority, messages in queue.peek_ids().items():
                message_counts[priority] = len(messages - prepared_ids if prepared_ids else messages)
            queues.append(
                RecoveredQueue(queue_id, queue.definition, message_counts, queue.delivery_watermark, queue.has_expiry)
            )
        return RecoveredState(
            epoch, queues, list(self._state.prepared.values()), self._state.deduplication_windows.list_ranges()
        )

    def get_next_ids(self, request: LoadRecoveredRequest) -> list[int]:
        """Return the next unread store ids for `request`, in ascending order."""
        max_count = max(min(request.max_count, request.max_bytes // MIN_MESSAGE_BYTES), 1)
        prepared_ids = self._prepared_ids.get(request.queue_id)
        store_ids = BitMap64()
        for priority, messages in self._select_priorities(request):
            available_ids = messages - prepared_ids if prepared_ids else messages
            first_id = self._next_ids.get((request.queue_id, priority), 0)
            store_ids.update(list(islice(available_ids.iter_equal_or_larger(first_id), max_count)))
        return list(islice(store_ids, min(max_count, store_ids.range_cardinality(0, self._end_id))))

    def mark_read(self, request: LoadRecoveredRequest, last_id: int) -> None:
        for priority, _messages in self._select_priorities(request):
            key = (request.queue_id, priority)
            self._next_ids[key] = max(self._next_ids.get(key, 0), last_id + 1)

    def _select_priorities(self, request: LoadRecoveredRequest) -> list[tuple[int, BitMap64]]:
        queue = self._state.queues.get(request.queue_id)
        return [item for item in queue.ids_by_priority.items() if request.priority in (None, item[0])] if queue else []
