"""Tracks which stored messages may have been delivered, so that they are marked redelivered after a crash."""

from collections.abc import Callable
from typing import Final, final

from zbroker.eventloop.futures import spawn
from zbroker.ipc.store_client import StoreClient

_MAX_LOOKAHEAD_IDS: Final = 8192
_UNBOUNDED_ID: Final = (1 << 62) - 1 - _MAX_LOOKAHEAD_IDS  # recovery lowers it to the last store id
_UNBOUNDED_IDLE_MS: Final = 100
_REATTACH_INTERVAL_MS: Final = 50


@final
class DeliveryWatermark:
    """A store id that is synced to the journal before any message up to that id is delivered.

    The lookahead grows with the range of ids delivered so far, so steady delivery never waits for a sync and a crash
    marks few messages unnecessarily. The watermark is unbounded while messages are delivered before they have a store
    id. The exact value is written when the last consumer has detached, or shortly afterwards if consumers of this queue
    are short-lived, since each would otherwise wait for a sync.
    """

    def __init__(self, queue_id: int, recovered_id: int, store: StoreClient, on_advanced: Callable[[], None]) -> None:
        self._queue_id = queue_id
        self._store = store
        self._on_advanced = on_advanced
        self.recovered_id = recovered_id
        self._max_delivered_id = recovered_id  # the highest id that a detached consumer left unacknowledged
        self._max_covered_id = recovered_id  # the highest id that may have been delivered
        self._synced_id = recovered_id
        self._requested_id = recovered_id
        self._first_id = 0  # the first id requested since the exact value was last written
        self._lowering_count = 0
        self._reference_count = 0  # attached consumers, and detached ones whose acks are not yet synced
        self.provisional_count = 0  # delivered messages whose store ids are still unknown
        self._was_unbounded_used = False
        self._is_idle_timer_set = False
        self._released_ms = 0
        self._has_short_lived_consumers = False
        self._is_reset_timer_set = False

    def ensure_covered(self, store_id: int, credit: int) -> bool:
        """Return whether the synced watermark covers `store_id`, and start to advance it if necessary."""
        if store_id > self._max_covered_id:
            self._max_covered_id = store_id
        if store_id + _MAX_LOOKAHEAD_IDS // 2 > self._requested_id:
            self._first_id = self._first_id or store_id
            lookahead_ids = min(max(store_id - self._first_id, credit - 1), _MAX_LOOKAHEAD_IDS)
            if store_id + lookahead_ids // 2 > self._requested_id:
                spawn(self._advance_watermark(store_id + lookahead_ids))
        return store_id <= self._synced_id

    def ensure_unbounded(self) -> bool:
        """Like `ensure_covered`, for a message whose store id is not yet known."""
        self._was_unbounded_used = True
        if self._requested_id != _UNBOUNDED_ID:
            spawn(self._advance_watermark(_UNBOUNDED_ID))
            self._start_idle_timer()
        return self._synced_id == _UNBOUNDED_ID

    def record_provisional_resolved(self, store_id: int) -> None:
        self.provisional_count -= 1
        self._max_covered_id = max(self._max_covered_id, store_id)

    def record_depth(self, depth: int) -> None:
        """End an unbounded watermark once a backlog forms, all of which a crash would mark."""
        if depth > _MAX_LOOKAHEAD_IDS // 8 and self._requested_id == _UNBOUNDED_ID and not self.provisional_count:
            self._lower_watermark(self._max_covered_id)

    def _start_idle_timer(self) -> None:
        if not self._is_idle_timer_set:
            self._is_idle_timer_set = True
            self._store.runtime.call_later(_UNBOUNDED_IDLE_MS, self._on_idle_timer)

    def _on_idle_timer(self) -> None:
        self._is_idle_timer_set = False
        if self._requested_id != _UNBOUNDED_ID:
            return
        if self._was_unbounded_used or self.provisional_count:
            self._was_unbounded_used = False
            self._start_idle_timer()
        else:
            self._lower_watermark(self._max_covered_id)

    async def _advance_watermark(self, store_id: int) -> None:
        lowering_count = self._lowering_count
        self._requested_id = self._store.get_open_record().delivery_watermarks[self._queue_id] = store_id
        await self._store.wait_for_sync()
        if lowering_count == self._lowering_count:
            self._synced_id = store_id
        self._on_advanced()

    def _lower_watermark(self, store_id: int) -> None:
        self._lowering_count += 1
        self._synced_id = min(self._synced_id, store_id)
        if self._synced_id < store_id:  # an earlier advance is still being synced
            spawn(self._advance_watermark(store_id))
        else:
            self._requested_id = self._store.get_open_record().delivery_watermarks[self._queue_id] = store_id

    def record_delivered(self, store_id: int) -> None:
        self._max_delivered_id = max(self._max_delivered_id, store_id)

    def acquire(self) -> None:
        if not self._reference_count:
            self._has_short_lived_consumers = self._store.runtime.now_ms() - self._released_ms < _REATTACH_INTERVAL_MS
        self._reference_count += 1

    def release(self) -> None:
        self._reference_count -= 1
        if self._reference_count:
            return
        self._released_ms = self._store.runtime.now_ms()
        if not self._has_short_lived_consumers:
            self.write_exact_value()
        elif not self._is_reset_timer_set:
            self._is_reset_timer_set = True
            self._store.runtime.call_later(_REATTACH_INTERVAL_MS, self._on_reset_timer)

    def _on_reset_timer(self) -> None:
        self._is_reset_timer_set = False
        self.write_exact_value()

    def write_exact_value(self) -> None:
        """Has no effect while the queue has a consumer."""
        if not self._reference_count:
            self._first_id = 0
            self._max_covered_id = self._max_delivered_id
            if self._requested_id > self._max_delivered_id:
                self._lower_watermark(self._max_delivered_id)
