"""Handles TransactionInfo commands, and resolves the transaction id in a message or an acknowledgement."""

from typing import Any, Final, final

from mypy_extensions import i64

from zbroker.eventloop.futures import CompletionCallback
from zbroker.model.errors import BrokerError, InvalidRequestError, ProtocolError, UnknownTransactionError
from zbroker.protocols.migration import MigrationController
from zbroker.protocols.openwire.command_writer import CommandWriter
from zbroker.protocols.openwire.commands import (
    DATA_ARRAY_RESPONSE,
    INTEGER_RESPONSE,
    LOCAL_TRANSACTION_ID,
    XA_TRANSACTION_ID,
)
from zbroker.protocols.openwire.decoder import StructView
from zbroker.protocols.openwire.identifiers import build_xid_struct, format_xid
from zbroker.protocols.openwire.layout import OpenWireStruct
from zbroker.protocols.openwire.transaction_credit import TransactionCredit
from zbroker.session.session import Session
from zbroker.session.transaction import Transaction

BEGIN: Final = 0
PREPARE: Final = 1
COMMIT_ONE_PHASE: Final = 2
COMMIT_TWO_PHASE: Final = 3
ROLLBACK: Final = 4
RECOVER: Final = 5
FORGET: Final = 6
END: Final = 7

_XA_OK: Final = 0
_XA_RDONLY: Final = 3
_LOCAL_ID_VALUE_INDEX: Final[i64] = LOCAL_TRANSACTION_ID.get_field_index("value")


@final
class _XaResponseCallback:
    """Writes the response to an XA operation: a vote for PREPARE, xids for RECOVER, or an XAException."""

    def __init__(self, command_writer: CommandWriter, operation: int, command_id: int | None) -> None:
        self._command_writer = command_writer
        self._operation = operation
        self._command_id = command_id

    def complete(self, value: Any, error: BrokerError | None) -> None:
        command_writer, command_id = self._command_writer, self._command_id
        if error is not None:
            command_writer.write_exception_response(command_id, error, True)
        elif command_id is None or self._operation not in (PREPARE, RECOVER):
            command_writer.write_response(command_id, None)
        elif self._operation == PREPARE:
            command_writer.write_command(
                INTEGER_RESPONSE.build_struct(correlation_id=command_id, result=_XA_OK if value else _XA_RDONLY)
            )
        else:
            # An array's length is a short. The transaction manager finds any others on its next scan.
            xids = [build_xid_struct(xid) for xid in value[:0x7FFF]]
            command_writer.write_command(DATA_ARRAY_RESPONSE.build_struct(correlation_id=command_id, data=xids))


@final
class TransactionCommands:
    """Applies the local and XA transaction commands of one logical connection."""

    def __init__(self, session: Session, command_writer: CommandWriter, migration: MigrationController) -> None:
        self._migration = migration
        self._command_writer = command_writer
        self._session = session
        self._transactions = self._session.transactions
        self.credit = TransactionCredit(self._session.publish_controller.pipeline)
        self._transaction_id_view = StructView(command_writer.version)
        self._cached_transaction: Transaction | None = None
        self._cached_raw_id = b""

    def find_transaction(self, view: StructView, field_index: i64) -> Transaction | None:
        if view.is_null(field_index):
            return None
        if (
            self._cached_transaction is None
            or self._cached_transaction.is_finished
            or not view.matches_raw(field_index, field_index, self._cached_raw_id)
        ):
            self._cached_transaction = self._resolve_transaction(view, field_index)
            self._cached_raw_id = view.read_raw(field_index, field_index)
        return self._cached_transaction

    def _resolve_transaction(self, view: StructView, field_index: i64) -> Transaction:
        id_view = self._transaction_id_view
        try:
            id_view.scan_field(view, field_index, None)
            if id_view.layout is LOCAL_TRANSACTION_ID:
                return self._transactions.get_transaction(str(id_view.read_int(_LOCAL_ID_VALUE_INDEX)))
            if id_view.layout is XA_TRANSACTION_ID:
                return self._transactions.join_branch(format_xid(id_view.decode_struct()))
            raise ProtocolError(f"an OpenWire {id_view.layout.name} was sent in place of a transaction id")
        finally:
            id_view.release()

    def handle_transaction_info(self, info: OpenWireStruct, command_id: int | None) -> None:
        self._cached_transaction = None
        operation = info.get_int("type")
        if operation == RECOVER:
            self._migration.disable()  # XA operations in progress are not exported
            self._transactions.list_in_doubt(_XaResponseCallback(self._command_writer, operation, command_id).complete)
        elif info.get_struct("transaction_id").layout is XA_TRANSACTION_ID:
            self._migration.disable()  # XA operations in progress are not exported
            self._handle_xa_operation(format_xid(info.get_struct("transaction_id")), operation, command_id)
        else:
            self._handle_local_operation(
                str(info.get_struct("transaction_id", LOCAL_TRANSACTION_ID).get_int("value")), operation, command_id
            )

    def _handle_local_operation(self, transaction_id: str, operation: int, command_id: int | None) -> None:
        if operation == BEGIN:
            try:
                self._transactions.get_transaction(transaction_id)  # a failover client may repeat BEGIN
            except UnknownTransactionError:
                self._transactions.begin(transaction_id)
            self._session.enqueue_result(command_id)
        elif operation == COMMIT_ONE_PHASE:
            self._transactions.commit(transaction_id, command_id)
        elif operation == ROLLBACK:
            self._transactions.roll_back(transaction_id, command_id)
        else:
            raise InvalidRequestError(f"a local transaction has no operation {operation}; use an XA transaction")

    def _handle_xa_operation(self, xid: str, operation: int, command_id: int | None) -> None:
        on_complete = _XaResponseCallback(self._command_writer, operation, command_id).complete
        if operation == BEGIN:
            self._transactions.join_branch(xid)
            self._session.enqueue_result(command_id)
        elif operation == END:
            self._session.enqueue_result(command_id)
        elif operation == PREPARE:
            self._transactions.prepare_branch(xid, on_complete)
        elif operation in (COMMIT_ONE_PHASE, COMMIT_TWO_PHASE):
            self._commit_branch(xid, operation == COMMIT_ONE_PHASE, on_complete)
        elif operation in (ROLLBACK, FORGET):  # no branch ends heuristically, and ActiveMQ treats FORGET as ROLLBACK
            self._transactions.roll_back_branch(xid, on_complete)
        else:
            raise InvalidRequestError(f"an XA transaction has no operation {operation}")

    def _commit_branch(self, xid: str, is_one_phase: bool, on_complete: CompletionCallback) -> None:
        def on_committed(value: Any, error: BrokerError | None) -> None:
            on_complete(value, error)
            self.credit.end_branch_commit(xid)

        self.credit.begin_branch_commit(xid)
        self._transactions.commit_branch(xid, is_one_phase, on_committed)
