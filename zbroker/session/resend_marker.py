"""Marks a resent message as redelivered if a consumer may have received it before a crash lost its journal record."""

from typing import Final, final

from zbroker.ipc.store_client import StoreClient
from zbroker.model.message import Message
from zbroker.services.client_ids import DeduplicationWindow
from zbroker.services.early_send import MAX_UNSYNCED_MESSAGES

# A pseudo-producer in the connection's deduplication state. Its highest sequence is odd while early dispatch is on.
_STATE_PRODUCER_ID: Final = "\0early-dispatch"
_REFRESH_INTERVAL_SENDS: Final = 256  # deduplication state evicts the least recently used producer
_RESEND_PERIOD_MS: Final = 30_000


@final
class ResendMarker:
    """For one resumable connection. The journal records that it may dispatch early before it first does.

    If it resumes with that state still set, the broker has crashed. The lost messages are then among the first
    MAX_UNSYNCED_MESSAGES that it sends, since a client resends in order before it sends anything new.
    """

    def __init__(self, store: StoreClient, connection_id: str, window: DeduplicationWindow) -> None:
        self._store = store
        self._connection_id = connection_id
        self._window = window
        self._state = window.get_max_sequence(_STATE_PRODUCER_ID)
        self.is_state_synced = False
        self._sends_until_refresh = 0
        self._possible_resend_count = MAX_UNSYNCED_MESSAGES if self._state % 2 else 0
        self._resend_deadline_ms = store.runtime.now_ms() + _RESEND_PERIOD_MS

    def record_sends(self, messages: list[Message], has_blocked_sends: bool) -> None:
        """`messages` are persistent, not duplicates, and in no transaction."""
        if self._possible_resend_count and (has_blocked_sends or self._expects_resends()):
            for message in messages[: self._possible_resend_count]:
                message.redelivery_count = max(message.redelivery_count, 1)
                self._possible_resend_count -= 1
        self._sends_until_refresh -= 1
        if self._sends_until_refresh < 0:
            self._sends_until_refresh = _REFRESH_INTERVAL_SENDS
            self._write_state(self._state | 1)
            if not self.is_state_synced:
                self._store.wait_for_sync().add_done_callback(self._on_state_synced)

    def close(self) -> bool:
        """Call once the connection sends no more. Return whether the open journal record was changed."""
        if self._state % 2 == 0 or self._expects_resends():
            return False
        self._write_state(self._state + 1)
        return True

    def _expects_resends(self) -> bool:
        return self._possible_resend_count > 0 and self._store.runtime.now_ms() < self._resend_deadline_ms

    def _write_state(self, state: int) -> None:
        self._state = state
        self._window.record_sequence(_STATE_PRODUCER_ID, state)
        self._store.record_sequence_range(self._connection_id, _STATE_PRODUCER_ID, state, state)

    def _on_state_synced(self) -> None:
        self.is_state_synced = True
