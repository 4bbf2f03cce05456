"""Provisional ids, which identify persistent messages that are dispatched before the journal has synced them.

The store assigns a message's store id when it syncs the record. Until then, `Message.store_id` of each dispatched copy
is negative: a provisional id, allocated by the producer's worker. The store id then follows the copy's own path, from
that worker to the queue (AssignStoreIds) and on to the consumer's worker (ResolveDelivered).
"""

from collections.abc import Callable
from typing import final

from zbroker.eventloop.futures import Future
from zbroker.ipc.commands import AcknowledgeProvisional, DeclineProvisional, ResolveDelivered
from zbroker.ipc.worker_channels import WorkerChannels
from zbroker.model.message import Message


class ProvisionalListener:
    """Receives the events of a provisional id on the worker that allocated it."""

    def on_copy_acknowledged(self) -> None:
        """A consumer has acknowledged one copy of the message."""

    def on_copy_declined(self) -> None:
        """One copy is behind a backlog."""


@final
class _DeliveredCopies:
    """The copies of one provisional message that this worker's consumers have received."""

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self.acknowledged_queue_ids: list[int] = []
        self.resolved: Future = Future()


@final
class ProvisionalIds:
    """Reports acknowledgements to the producer's worker at once, and to the journal once the store id is known.

    An acknowledgement is therefore never on disk before its message and that message's deduplication entry.
    """

    def __init__(self, channels: WorkerChannels, write_ack: Callable[[int, int], None]) -> None:
        self._channels = channels
        self._write_ack = write_ack
        self._listeners: dict[int, ProvisionalListener] = {}
        self._delivered: dict[int, _DeliveredCopies] = {}
        channels.register_handler(AcknowledgeProvisional, self._on_acknowledge)
        channels.register_handler(DeclineProvisional, self._on_decline)
        channels.register_handler(ResolveDelivered, self._on_resolve_delivered)

    # On the producer's worker

    def allocate(self, listener: ProvisionalListener) -> int:
        provisional_id = -self._channels.allocate_id()
        self._listeners[provisional_id] = listener
        return provisional_id

    def release(self, provisional_id: int) -> None:
        del self._listeners[provisional_id]

    def _on_acknowledge(self, command: AcknowledgeProvisional) -> None:
        listener = self._listeners.get(command.provisional_id)
        if listener is not None:
            listener.on_copy_acknowledged()

    def _on_decline(self, command: DeclineProvisional) -> None:
        listener = self._listeners.get(command.provisional_id)
        if listener is not None:
            listener.on_copy_declined()

    # On a consumer's worker

    def track_delivered(self, messages: list[Message]) -> None:
        for message in messages:
            copies = self._delivered.get(message.store_id)
            if copies is None:
                copies = self._delivered[message.store_id] = _DeliveredCopies()
            copies.messages.append(message)

    def acknowledge(self, queue_id: int, provisional_id: int) -> Future:
        """Return a future that completes once the acknowledgement has been passed to the store client."""
        copies = self._delivered[provisional_id]
        copies.acknowledged_queue_ids.append(queue_id)
        self._channels.send(self._channels.get_id_allocator(-provisional_id), AcknowledgeProvisional(provisional_id))
        return copies.resolved

    async def wait_for_store_ids(self, messages: list[Message]) -> None:
        """Await this before delivered `messages` are requeued, dead-lettered or committed, which need store ids."""
        for message in messages:
            if message.store_id < 0:
                await self._delivered[message.store_id].resolved

    def _on_resolve_delivered(self, command: ResolveDelivered) -> None:
        copies = self._delivered.pop(command.provisional_id, None)
        if copies is not None:
            for message in copies.messages:
                message.store_id = command.store_id
            for queue_id in copies.acknowledged_queue_ids:
                self._write_ack(queue_id, command.store_id)
            copies.resolved.set_result()
