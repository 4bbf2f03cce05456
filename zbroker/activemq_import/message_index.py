"""Loads the destinations, subscriptions and pending messages from a message store's index, `db.data`."""

from heapq import merge
from typing import Final, final

from pyroaring import BitMap64

from zbroker.activemq_import import commands
from zbroker.activemq_import.destinations import QUEUE_KEY, Backlog, MessageIdTable, StoredDestination
from zbroker.activemq_import.page_file import NodeReader, PageFile

_MIN_VERSION: Final = 5
_MAX_VERSION: Final = 7


@final
class IndexMetadata:
    """Page 0 of the index, as of the last checkpoint. Other pages may be more recent."""

    def __init__(self, reader: NodeReader) -> None:
        reader.read_int()  # open or closed
        self.destinations_page_id = reader.read_long()
        self.indexed_location = reader.read_optional_location()
        self.first_transaction_location = reader.read_optional_location()  # of the unresolved transactions
        reader.read_optional_location()  # the producer audit
        self.version = reader.read_int()
        if not _MIN_VERSION <= self.version <= _MAX_VERSION:
            raise ValueError(f"unknown index version {self.version}, expected {_MIN_VERSION} to {_MAX_VERSION}")
        reader.read_optional_location()  # the acknowledgement file map


@final
class _DestinationPages:
    """The ids of the root pages of one destination."""

    def __init__(self, reader: NodeReader, version: int) -> None:
        self.order_ids = [reader.read_long()]  # one tree each for the default, low and high priorities
        reader.skip_bytes(16)  # the trees by location and by message id
        self.is_topic = reader.read_bool()
        if self.is_topic:
            self.subscriptions_id = reader.read_long()
            reader.skip_bytes(8)  # the last acknowledgements
            self.pending_sequences_id = reader.read_long()
            self.subscription_locations_id = reader.read_long()
        self.order_ids += [reader.read_long(), reader.read_long()]
        reader.skip_bytes(8 if version >= 7 else 0)  # the statistics


def _read_destination_key(reader: NodeReader) -> tuple[int, str]:
    destination_type, name = reader.read_string().split(":", 1)
    return int(destination_type), name


def _read_sequence(reader: NodeReader) -> int:
    sequence = reader.read_long()
    if sequence < 0:
        raise ValueError(f"negative message sequence {sequence}")
    return sequence


def _read_sequence_ranges(reader: NodeReader) -> list[tuple[int, int]]:
    ranges = []
    for _ in range(reader.read_int()):
        is_range, first_sequence = reader.read_bool(), _read_sequence(reader)
        ranges.append((first_sequence, _read_sequence(reader) if is_range else first_sequence))
    return ranges


def load_destinations(
    page_file: PageFile, metadata: IndexMetadata, id_table: MessageIdTable
) -> dict[tuple[int, str], StoredDestination]:
    destinations = {}
    for key, pages in page_file.iterate_tree(
        metadata.destinations_page_id, _read_destination_key, lambda reader: _DestinationPages(reader, metadata.version)
    ):
        destination = destinations[key] = StoredDestination(key[0], key[1], id_table)
        if pages.is_topic == destination.is_queue:
            raise page_file.build_error(metadata.destinations_page_id, f"{key[1]!r} has the wrong destination type")
        sequences = _load_messages(page_file, pages, metadata.version, destination)
        if pages.is_topic:
            _load_subscriptions(page_file, pages, sequences, destination)
        else:
            destination.backlogs[QUEUE_KEY].indexes.add_range(0, len(sequences))
    return destinations


def _load_messages(
    page_file: PageFile, pages: _DestinationPages, version: int, destination: StoredDestination
) -> BitMap64:
    """Append the messages to `destination`. Return their sequences: a message's index is its sequence's rank."""

    def read_entry(reader: NodeReader) -> tuple[bytes, int]:
        entry = reader.read_raw_string(), reader.read_location()
        reader.skip_bytes(4 if version >= 6 else 0)  # the record's size
        return entry

    sequences = BitMap64()
    previous_sequence = -1
    trees = [page_file.iterate_tree(page_id, _read_sequence, read_entry) for page_id in pages.order_ids]
    for sequence, (message_id, location) in merge(*trees):
        if sequence <= previous_sequence:
            raise page_file.build_error(pages.order_ids[0], f"message sequence {sequence} is out of order")
        previous_sequence = sequence
        sequences.add(sequence)
        destination.append_location(message_id, location)
    return sequences


def _load_subscriptions(
    page_file: PageFile, pages: _DestinationPages, sequences: BitMap64, destination: StoredDestination
) -> None:
    pending_ranges = page_file.read_list(pages.pending_sequences_id, _read_sequence_ranges)
    locations = page_file.read_list(pages.subscription_locations_id, NodeReader.read_location)
    for key, command in page_file.iterate_tree(
        pages.subscriptions_id, NodeReader.read_string, NodeReader.read_protobuf
    ):
        backlog = Backlog(command.get_bytes(commands.SUBSCRIPTION_FRAME), locations.get(key, 0))
        destination.backlogs[key] = backlog
        # The last range includes the sequence of the next message, which does not exist yet.
        for first_sequence, last_sequence in pending_ranges.get(key, []):
            first_index = sequences.rank(first_sequence) - (first_sequence in sequences)
            backlog.indexes.add_range(first_index, sequences.rank(last_sequence))
