"""Keeps a message that a transaction has acknowledged in its consumer's prefetch window until the transaction ends.

A ConnectionConsumer blocks the client's transport thread when it gets a message while all its ServerSessions are busy.
That thread also reads the response that a committing session waits for, so the response must precede the next message.
"""

from typing import final

from zbroker.services.pipeline import CommitPipeline
from zbroker.session.deliveries import Delivery
from zbroker.session.transaction import Transaction


@final
class TransactionCredit:
    """Defers the prefetch credit of transactionally acknowledged deliveries until after the commit response."""

    def __init__(self, pipeline: CommitPipeline) -> None:
        self._pipeline = pipeline
        self._reserved: dict[Transaction, list[Delivery]] = {}
        # By xid, for each branch whose commit this connection has requested: deliveries to release after the response.
        self._awaiting_response: dict[str, list[Delivery]] = {}

    def reserve_credit(self, deliveries: list[Delivery], transaction: Transaction) -> None:
        """Call before acknowledging them. With `uses_credit` cleared, neither that nor the commit releases credit."""
        if transaction.is_sealed or transaction.is_finished:
            return
        for delivery in deliveries:
            if delivery.uses_credit:
                delivery.uses_credit = False
                self._get_reserved(transaction).append(delivery)

    def begin_branch_commit(self, xid: str) -> None:
        self._awaiting_response.setdefault(xid, [])

    def end_branch_commit(self, xid: str) -> None:
        _release_credit(self._awaiting_response.pop(xid, []))

    def _get_reserved(self, transaction: Transaction) -> list[Delivery]:
        reserved = self._reserved.get(transaction)
        if reserved is None:
            reserved = self._reserved[transaction] = []
            transaction.on_finished = lambda: self._on_finished(transaction)
        return reserved

    def _on_finished(self, transaction: Transaction) -> None:
        reserved = self._reserved.pop(transaction)
        for delivery in reserved:
            delivery.uses_credit = True  # after a rollback, it stays in the window
        committed = [delivery for delivery in reserved if delivery.is_settled]
        if transaction.name in self._awaiting_response:
            self._awaiting_response[transaction.name].extend(committed)
        elif committed:
            # A local commit's response is in the same pipeline step as this barrier.
            self._pipeline.barrier().add_done_callback(lambda: _release_credit(committed))


def _release_credit(deliveries: list[Delivery]) -> None:
    for delivery in deliveries:
        consumer = delivery.source.consumer
        if consumer is not None:
            consumer.release_credit(delivery)
