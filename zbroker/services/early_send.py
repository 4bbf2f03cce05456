"""The producer's side of early dispatch: persistent sends that go to their queues while the journal syncs them."""

from typing import Final, final

from zbroker.eventloop.futures import Future
from zbroker.ipc.commands import AssignStoreIds, EnqueueUnsynced
from zbroker.ipc.provisional_ids import ProvisionalListener
from zbroker.ipc.store_client import StoreClient
from zbroker.ipc.worker_channels import WorkerChannels
from zbroker.model.batch import MessageBatch
from zbroker.model.message import Message
from zbroker.routing.router import Route
from zbroker.store.group_commit import SenderBackoff

MAX_UNSYNCED_MESSAGES: Final = 64  # per connection
_MAX_BATCH_MESSAGES: Final = 8  # a larger batch amortizes its sync, and would only pay for the provisional ids
_MAX_PENALTY_SENDS: Final = 4096
_SENDS_PER_PROBE: Final = 64  # while a queue has a backlog


@final
class EarlyDispatchState:
    """One connection's unsynced sends, and whether its consumers acknowledge faster than the journal syncs.

    While they do, the journal write is deferred by up to 1 ms, so that several sends share one record. Each miss
    suspends that for exponentially more sends. While a queue declines them, few sends are dispatched early.
    """

    def __init__(self) -> None:
        self.is_enabled = False
        self.unsynced_count = 0
        self._sends_to_skip = 2  # many connections send only once
        self._penalty_sends = 0
        self._sends_until_probe = 0

    def should_dispatch(self) -> bool:
        if self._sends_until_probe:
            self._sends_until_probe -= 1
            return False
        return self.is_enabled

    def record_decline(self) -> None:
        self._sends_until_probe = _SENDS_PER_PROBE
        self._sends_to_skip = max(self._sends_to_skip, 1)

    def has_capacity(self, message_count: int) -> bool:
        return message_count <= _MAX_BATCH_MESSAGES and self.unsynced_count + message_count <= MAX_UNSYNCED_MESSAGES

    def should_defer_write(self) -> bool:
        if self._sends_to_skip:
            self._sends_to_skip -= 1
            return False
        return True

    def record_deferral(self, was_acknowledged_in_time: bool) -> None:
        if was_acknowledged_in_time:
            self._penalty_sends //= 2
        else:
            self._sends_to_skip = self._penalty_sends
            self._penalty_sends = min(self._penalty_sends * 4 or 1, _MAX_PENALTY_SENDS)


@final
class EarlySend(ProvisionalListener):
    """Messages that are being synced and dispatched concurrently.

    `confirmable` completes at the earlier of the sync and the acknowledgement of every copy.
    """

    def __init__(self, channels: WorkerChannels, store: StoreClient, state: EarlyDispatchState) -> None:
        self._channels = channels
        self._store = store
        self._state = state
        self.confirmable: Future = Future()
        self.worker_mask = 0  # the workers that must enqueue the messages before they are confirmed
        self._sends: list[tuple[Route, list[Message], list[int]]] = []
        self._unacknowledged_count = 0
        self._deferred_at_s = -1.0

    def dispatch(self, route: Route, messages: list[Message]) -> None:
        """`messages` must already be in the open journal record."""
        provisional_ids = [self._store.provisional_ids.allocate(self) for _ in messages]
        self._sends.append((route, messages, provisional_ids))
        self._state.unsynced_count += len(messages)
        self._unacknowledged_count += len(messages) * len(route.persistent_queue_ids)
        self.worker_mask |= route.worker_mask
        for worker_index, queue_ids in route.queue_ids_by_worker.items():
            copies = [message.copy() for message in messages]
            for index in range(len(copies)):
                copies[index].store_id = provisional_ids[index]
            self._channels.send(worker_index, EnqueueUnsynced(queue_ids, MessageBatch(copies)))

    def defer_write(self, backoff: SenderBackoff) -> None:
        self._deferred_at_s = self._channels.run_queue.runtime.monotonic_s()
        self._store.group_commit.record_arrival(backoff, self._deferred_at_s)
        self._store.wait_for_deferred_sync().add_done_callback(self.on_synced)

    def on_synced(self) -> None:
        for route, messages, provisional_ids in self._sends:
            self._state.unsynced_count -= len(messages)
            for provisional_id in provisional_ids:
                self._store.provisional_ids.release(provisional_id)
            store_ids = [message.store_id for message in messages]
            for worker_index, queue_ids in route.queue_ids_by_worker.items():
                self._channels.send(worker_index, AssignStoreIds(queue_ids, provisional_ids, store_ids))
        if not self.confirmable.is_done():
            self._complete()

    def on_copy_declined(self) -> None:
        self._state.record_decline()

    def on_copy_acknowledged(self) -> None:
        self._unacknowledged_count -= 1
        if not self._unacknowledged_count:
            self.worker_mask = 0
            self._complete()

    def _complete(self) -> None:
        if self._deferred_at_s >= 0:
            elapsed_s = self._channels.run_queue.runtime.monotonic_s() - self._deferred_at_s
            self._state.record_deferral(not self._unacknowledged_count and elapsed_s < self._store.sync_duration_s * 2)
        self.confirmable.set_result()
