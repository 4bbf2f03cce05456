"""Recovers one KahaDB message store: loads its index, then replays the journal from the last checkpoint."""

from typing import Final, final

from zbroker.activemq_import import commands
from zbroker.activemq_import.destinations import MessageIdTable, StoredDestination
from zbroker.activemq_import.errors import DECODING_ERRORS
from zbroker.activemq_import.journal import Journal
from zbroker.activemq_import.message_index import IndexMetadata, load_destinations
from zbroker.activemq_import.page_file import open_page_file
from zbroker.activemq_import.protobuf import ProtobufMessage, decode_message

MESSAGE_INDEX_NAME: Final = "db.data"
# mKahaDB runs a local transaction that spans stores as an XA transaction with this format id.
_LOCAL_XID_FORMAT: Final = 61616
_IGNORED_COMMANDS: Final = (commands.PRODUCER_AUDIT, commands.ACK_FILE_MAP, commands.REWRITTEN_FILE)


@final
class Operation:
    """The addition or acknowledgement of one message."""

    def __init__(self, is_addition: bool, location: int, command: ProtobufMessage) -> None:
        self.is_addition = is_addition
        self.location = location
        self.raw_destination = command.get_bytes(commands.MESSAGE_DESTINATION)
        self.message_id = command.get_bytes(commands.MESSAGE_ID)
        self.subscription_key = "" if is_addition else command.get_string(commands.ACK_SUBSCRIPTION_KEY)


@final
class MessageStore:
    """The destinations and prepared transactions that ActiveMQ would have after a restart."""

    def __init__(self, journal: Journal, id_table: MessageIdTable) -> None:
        self.journal = journal
        self.destinations: dict[tuple[int, str], StoredDestination] = {}  # by type and name
        self.prepared: dict[bytes, list[Operation]] = {}  # by encoded transaction id
        self.indexed_location = 0
        self.has_index = False
        self._id_table = id_table
        self._open_transactions: dict[bytes, list[Operation]] = {}
        self._keys_by_raw_destination: dict[bytes, tuple[int, str]] = {}

    def recover(self) -> None:
        start_location = 0
        if page_file := open_page_file(self.journal.directory / MESSAGE_INDEX_NAME):
            try:
                metadata = page_file.read_node(0, IndexMetadata)
                self.destinations = load_destinations(page_file, metadata, self._id_table)
            finally:
                page_file.close()
            self.has_index = True
            start_location = self.indexed_location = metadata.indexed_location
            if metadata.first_transaction_location:
                start_location = min(start_location, metadata.first_transaction_location)
                self.journal.read_record(metadata.first_transaction_location)
        for position, location, record in self.journal.iterate_records(start_location, self.indexed_location):
            try:
                self._replay_record(position, location, record)
            except DECODING_ERRORS as error:
                raise self.journal.build_error(location, f"invalid command: {error}") from error
        self._open_transactions.clear()

    def resolve_local_transactions(self, committed_ids: set[bytes]) -> None:
        """Commit mKahaDB's prepared local transactions that are in `committed_ids`, and roll back the others."""
        for transaction_id in [key for key in self.prepared if is_local_transaction(key)]:
            operations = self.prepared.pop(transaction_id)
            if transaction_id in committed_ids:
                for operation in operations:
                    self._apply_operation(operation, operation.location)

    def get_destination(self, raw_destination: bytes) -> StoredDestination:
        """Return the destination for an encoded KahaDestination, creating it if necessary."""
        key = self._keys_by_raw_destination.get(raw_destination)
        if key is None:
            fields = decode_message(raw_destination)
            key = fields.get_int(commands.DESTINATION_TYPE), fields.get_string(commands.DESTINATION_NAME)
            self._keys_by_raw_destination[raw_destination] = key
        destination = self.destinations.get(key)
        if destination is None:
            destination = self.destinations[key] = StoredDestination(key[0], key[1], self._id_table)
        return destination

    def _replay_record(self, position: int, location: int, record: bytes) -> None:
        """Replay one record. Up to `indexed_location` it only affects transactions, which the index does not hold."""
        command_type = record[0]
        if command_type in _IGNORED_COMMANDS:
            return
        command = commands.decode_command(record)
        is_indexed = position <= self.indexed_location
        if command_type in (commands.ADD_MESSAGE, commands.REMOVE_MESSAGE):
            operation = Operation(command_type == commands.ADD_MESSAGE, location, command)
            if transaction_id := command.get_bytes(commands.TRANSACTION):
                self._open_transactions.setdefault(transaction_id, []).append(operation)
            elif not is_indexed:
                self._apply_operation(operation, position)
        elif command_type in (commands.PREPARE, commands.COMMIT, commands.ROLLBACK):
            transaction_id = command.get_bytes(commands.TRANSACTION)
            operations = self._open_transactions.pop(transaction_id, None) or self.prepared.pop(transaction_id, [])
            if command_type == commands.PREPARE and operations:
                self.prepared[transaction_id] = operations
            elif command_type == commands.COMMIT and not is_indexed:
                for operation in operations:
                    self._apply_operation(operation, position)
        elif command_type == commands.TRACE:
            if command.get_bytes(commands.TRACE_TEXT).startswith(b"LOADED"):  # a restart rolls them back
                self._open_transactions.clear()
        elif command_type not in (commands.UPDATE_MESSAGE, commands.SUBSCRIPTION, commands.REMOVE_DESTINATION):
            raise ValueError(f"unknown command type {command_type}")
        elif not is_indexed:
            self._apply_destination_command(command_type, command, location)

    def _apply_operation(self, operation: Operation, position: int) -> None:
        destination = self.get_destination(operation.raw_destination)
        if operation.is_addition:
            destination.add_message(operation.message_id, operation.location, position)
        else:
            destination.remove_message(operation.message_id, operation.subscription_key)

    def _apply_destination_command(self, command_type: int, command: ProtobufMessage, location: int) -> None:
        if command_type == commands.UPDATE_MESSAGE:
            update = Operation(True, location, command.get_message(commands.UPDATED_MESSAGE))
            self.get_destination(update.raw_destination).update_message(update.message_id, location)
            return
        destination = self.get_destination(command.get_bytes(commands.DESTINATION))
        key, frame = command.get_string(commands.SUBSCRIPTION_KEY), command.get_bytes(commands.SUBSCRIPTION_FRAME)
        if command_type == commands.REMOVE_DESTINATION:
            del self.destinations[destination.destination_type, destination.name]
        elif frame:
            is_retroactive = bool(command.get_int(commands.SUBSCRIPTION_IS_RETROACTIVE))
            destination.add_subscription(key, frame, location, is_retroactive)
        else:
            destination.backlogs.pop(key, None)


def decode_xid(transaction_id: bytes) -> tuple[int, bytes, bytes]:
    """Return the format id, global id and branch qualifier of an encoded XA transaction id."""
    xid = decode_message(transaction_id).get_message(commands.TRANSACTION_XID)
    return xid.get_int(commands.XID_FORMAT), xid.get_bytes(commands.XID_GLOBAL_ID), xid.get_bytes(commands.XID_BRANCH)


def is_local_transaction(transaction_id: bytes) -> bool:
    return decode_xid(transaction_id)[0] == _LOCAL_XID_FORMAT


def read_commit_decisions(journal: Journal) -> set[bytes]:
    """Return the transactions that mKahaDB's `txStore` journal decided to commit, but did not complete."""
    transaction_ids: set[bytes] = set()
    for _, location, record in journal.iterate_records(0, 0):
        try:
            if record[0] == commands.PREPARE:
                transaction_ids.add(commands.decode_command(record).get_bytes(commands.TRANSACTION))
            elif record[0] == commands.COMMIT:
                transaction_ids.discard(commands.decode_command(record).get_bytes(commands.TRANSACTION))
            elif record[0] != commands.TRACE:
                raise ValueError(f"unknown command type {record[0]}")
        except DECODING_ERRORS as error:
            raise journal.build_error(location, f"invalid command: {error}") from error
    return transaction_ids
