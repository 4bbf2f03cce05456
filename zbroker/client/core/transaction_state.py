"""Local transactions: their state, and the `with` block that encloses the current context."""

from contextvars import ContextVar
from typing import Final, final

from mypy_extensions import mypyc_attr

from zbroker.client.core.channel import TRANSACTION_LOST_REASON, BrokerChannel, ChannelMember, DisconnectPolicy
from zbroker.client.core.driver_interface import Operation
from zbroker.client.errors import CommitUnknownError
from zbroker.model.errors import BrokerError, TransactionError, TransactionRolledBackError
from zbroker.protocols.native import frames


@mypyc_attr(acyclic=True)
class TransactedMessage:
    """The part of a received message that a transaction uses."""

    def __init__(self) -> None:
        self._is_settled = False
        self._transaction: TransactionState | None = None  # the open transaction in whose `with` block it was received

    def _roll_back(self) -> None:
        """Schedule the message for redelivery, and ignore later `ack()` and `nack()` calls on this object."""
        raise NotImplementedError


@final
class TransactionState:
    """The sans-I/O state of one local transaction. BEGIN is sent on first use."""

    def __init__(self, channel: BrokerChannel) -> None:
        self.transaction_id = channel.allocate_id()
        self.acknowledged_messages: list[TransactedMessage] = []
        self.received_messages: list[TransactedMessage] = []  # received inside its `with` block
        self.consumers: set[ChannelMember] = set()  # the sources of `received_messages`
        self.has_ended = False
        self._block_owner: object = None  # the thread or task that runs its `with` block
        self._channel = channel
        self._epoch = -1  # the epoch in which BEGIN was sent, or -1
        self._rollback_reason = ""

    def enter_block(self, owner: object) -> None:
        """Takes the lock. Messages that the current context receives belong to this transaction until it ends."""
        with self._channel.driver.lock:
            if self._block_owner is None and not self.has_ended:
                self._block_owner = owner
                self._channel.transaction_block_count += 1
                _entered_transactions.set(
                    [*[transaction for transaction in _entered_transactions.get([]) if not transaction.has_ended], self]
                )

    def _mark_ended(self) -> None:
        self.has_ended = True
        if self._block_owner is not None:
            self._channel.transaction_block_count -= 1
        for message in self.received_messages:
            message._transaction = None

    def is_ready(self) -> bool:
        """Return False if BEGIN has not been sent and must wait for a reconnect."""
        return self._epoch >= 0 or self.has_ended or self._channel.is_online or self._channel.fatal_error is not None

    def check_open(self, channel: BrokerChannel) -> None:
        """Send BEGIN if needed. Raises TransactionError unless the transaction accepts work on `channel`."""
        if channel is not self._channel:
            raise TransactionError("the transaction belongs to another connection")
        if self.has_ended:
            raise TransactionError("the transaction has been committed or rolled back; begin another")
        if self._epoch < 0 and channel.is_online:
            self._epoch = channel.epoch
            channel.send_command([frames.BEGIN, 0, self.transaction_id])
        if self._epoch != channel.epoch:
            self.mark_rollback_only(TRANSACTION_LOST_REASON)
        if self._rollback_reason:
            raise TransactionRolledBackError(self._rollback_reason)

    def mark_rollback_only(self, reason: str) -> None:
        self._rollback_reason = self._rollback_reason or reason

    def on_send_complete(self, error: BrokerError | None) -> None:
        if isinstance(error, TransactionRolledBackError):
            self.mark_rollback_only(str(error))
        elif error is not None:
            self.mark_rollback_only(f"the transaction was rolled back, because one of its sends failed: {error}")

    def _is_active_on_broker(self) -> bool:
        """Return whether BEGIN was sent on the current connection."""
        return self._epoch == self._channel.epoch

    def commit(self) -> Operation[None]:
        if self.has_ended:
            self.check_open(self._channel)
        if self._block_owner is not None:
            for consumer in self.consumers:
                consumer.handle_commit(self._block_owner, self.transaction_id)
        self._mark_ended()
        if self._epoch >= 0 and not self._is_active_on_broker():
            self.mark_rollback_only(TRANSACTION_LOST_REASON)
        if self._rollback_reason:
            self._send_rollback()
            raise TransactionRolledBackError(self._rollback_reason)
        if self._is_active_on_broker():
            try:
                yield from self._channel.send_and_wait(DisconnectPolicy.UNKNOWN, frames.COMMIT, [self.transaction_id])
            except BrokerError as error:
                if not isinstance(error, CommitUnknownError):
                    self._redeliver_messages()
                raise
        self.acknowledged_messages = []
        self.received_messages = []

    def rollback(self) -> Operation[None]:
        if not self.has_ended:
            self._mark_ended()
            self._send_rollback()
            yield from self._channel.send_and_wait(DisconnectPolicy.SUCCEED, frames.FLUSH, [])

    def commit_or_rollback(self, should_commit: bool) -> Operation[None]:
        if not self.has_ended:
            yield from self.commit() if should_commit else self.rollback()

    def _send_rollback(self) -> None:
        self._channel.flush_members()
        if self._is_active_on_broker():
            self._channel.send_command([frames.ROLL_BACK, 0, self.transaction_id])
        self._redeliver_messages()

    def _redeliver_messages(self) -> None:
        for message in self.acknowledged_messages:
            message._roll_back()
        for message in self.received_messages:
            if not message._is_settled:
                message._roll_back()
        self.acknowledged_messages = []
        self.received_messages = []
        if self._block_owner is not None:
            for member in list(self._channel.members.values()):
                member.handle_rollback(self._block_owner)


_entered_transactions: Final[ContextVar[list[TransactionState]]] = ContextVar("zbroker_entered_transactions")


def find_enclosing_transaction(channel: BrokerChannel) -> TransactionState | None:
    """Return the innermost open transaction on `channel` whose `with` block the current context is in."""
    for transaction in reversed(_entered_transactions.get([])):
        if transaction._channel is channel and not transaction.has_ended:
            return transaction
    return None


def get_transaction_state(transaction: object) -> TransactionState | None:
    """Return the state of a public Transaction object. Raises TypeError for any other value except None."""
    if transaction is None:
        return None
    state = getattr(transaction, "_transaction_state", None)
    if not isinstance(state, TransactionState):
        raise TypeError(f"transaction must come from connection.transaction(), not be a {type(transaction).__name__}")
    return state
