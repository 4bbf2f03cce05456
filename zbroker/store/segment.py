"""Journal segment files: the file header, the summary of stored messages, and the sparse index."""

import os
import re
from collections.abc import Iterator
from struct import Struct
from typing import Final, final

from pyroaring import BitMap64
from xxhash import xxh3_64_intdigest

from zbroker.store import schema
from zbroker.store.disk import Disk, File
from zbroker.store.errors import JournalDamagedError, StoreError
from zbroker.store.records import SEAL, JournalRecord, RecordScanner

FORMAT_VERSION: Final = 1
_MAGIC: Final = b"ZBROKER\n"
_PREAMBLE: Final = Struct("<8sI")
_CHECKSUM_BYTES: Final = 8
_HEADER: Final = Struct("<IQQq")  # flags, number, last number, marker
FIRST_RECORD_OFFSET: Final = 48

# Segment flags.
HAS_CHECKPOINT: Final = 1  # its first records are a checkpoint
IS_COMPACTED: Final = 2  # it contains only COMPACTED_MESSAGES records

BLOCK_BYTES: Final = 64 * 1024  # each record with messages starts less than this far after an index entry
_FILE_NAME_PATTERN: Final = re.compile(r"(\d{12})\.journal")


def wrap_header(fields: bytes) -> bytes:
    checksummed_bytes = _PREAMBLE.pack(_MAGIC, FORMAT_VERSION) + fields
    return checksummed_bytes + xxh3_64_intdigest(checksummed_bytes).to_bytes(_CHECKSUM_BYTES, "little")


def unwrap_header(path: str, header: bytes) -> bytes:
    if len(header) >= _PREAMBLE.size:
        magic, version = _PREAMBLE.unpack_from(header)
        fields = header[_PREAMBLE.size : -_CHECKSUM_BYTES]
        if wrap_header(fields) == header:
            return fields
        # If the checksum matches FORMAT_VERSION, the version field itself is corrupt.
        if magic == _MAGIC and version != FORMAT_VERSION and wrap_header(fields)[-8:] != header[-8:]:
            raise StoreError(
                f"{path} has journal format version {version}, and this zbroker reads only version "
                f"{FORMAT_VERSION}; run the zbroker that wrote it, or a newer one"
            )
    raise JournalDamagedError(path, 0, "the file's header is not intact")


def list_segment_numbers(disk: Disk, directory: str) -> list[int]:
    return [int(match[1]) for name in disk.list_directory(directory) if (match := _FILE_NAME_PATTERN.fullmatch(name))]


@final
class SizeClass:
    """Messages of similar size, so that live bytes can be estimated from the count of live ids."""

    def __init__(self, total_bytes: int, store_ids: BitMap64) -> None:
        self.total_bytes = total_bytes
        self.store_ids = store_ids


@final
class SegmentIndex:
    """A sparse index from store id to the file offset at which to start scanning."""

    def __init__(self, first_ids: list[int], offsets: list[int]) -> None:
        self.first_ids = first_ids
        self.offsets = offsets

    def encode(self, seal_offset: int) -> bytes:
        numbers = [*self.first_ids, *self.offsets, seal_offset]
        return Struct(f"<{len(numbers)}Q").pack(*numbers)


def decode_index(payload: bytes) -> SegmentIndex:
    numbers = list(Struct(f"<{len(payload) // 8}Q").unpack(payload))
    entry_count = len(numbers) // 2
    return SegmentIndex(numbers[:entry_count], numbers[entry_count:-1])


@final
class Segment:
    """The in-memory metadata of one journal file."""

    def __init__(self, directory: str, number: int, flags: int = 0) -> None:
        self.directory = directory
        self.path = f"{directory}/{number:012}.journal"
        self.number = number
        self.last_number = number  # the highest segment number that was merged into this one
        self.flags = flags
        # The marker starts every record. It is random, so a message body cannot forge a record.
        self.marker = int.from_bytes(os.urandom(8), signed=True) | 1
        self.size_bytes = FIRST_RECORD_OFFSET
        self.record_count = 0
        self.first_id = 0
        self.end_id = 0
        self.size_classes: dict[int, SizeClass] = {}
        self.index: SegmentIndex | None = SegmentIndex([], [])  # None once the segment is sealed

    def encode_header(self) -> bytes:
        return wrap_header(_HEADER.pack(self.flags, self.number, self.last_number, self.marker))

    def read_header(self, file: File) -> None:
        fields = unwrap_header(self.path, file.read(0, FIRST_RECORD_OFFSET))
        self.flags, number, self.last_number, self.marker = _HEADER.unpack(fields)
        if number != self.number:
            raise JournalDamagedError(self.path, 0, f"the file was renamed: its header has segment number {number}")

    def register_record(self, size_bytes: int, first_id: int, id_span: int) -> None:
        index = self.index
        assert index is not None
        if id_span:
            if not index.offsets or self.size_bytes - index.offsets[-1] >= BLOCK_BYTES:
                index.first_ids.append(first_id)
                index.offsets.append(self.size_bytes)
            self.first_id = self.first_id or first_id
            self.end_id = first_id + id_span
        self.size_bytes += size_bytes
        self.record_count += 1

    def register_messages(self, first_id: int, message_count: int, size_bytes: int) -> None:
        size_bit_length = (size_bytes // message_count).bit_length()
        size_class = self.size_classes.get(size_bit_length)
        if size_class is None:
            size_class = self.size_classes[size_bit_length] = SizeClass(0, BitMap64())
        size_class.total_bytes += size_bytes
        size_class.store_ids.add_range(first_id, first_id + message_count)

    def get_store_ids(self) -> BitMap64:
        return BitMap64().union(*[size_class.store_ids for size_class in self.size_classes.values()])

    def estimate_live_bytes(self, live_ids: BitMap64) -> int:
        """The estimate is 0 only if no message is live. For a fully live compacted segment, it is the file size."""
        live_bytes = total_bytes = 0
        for size_class in self.size_classes.values():
            store_ids = size_class.store_ids
            live_bytes += size_class.total_bytes * store_ids.intersection_cardinality(live_ids) // len(store_ids)
            total_bytes += size_class.total_bytes
        if self.flags & IS_COMPACTED and live_bytes:
            return self.size_bytes * live_bytes // total_bytes
        return live_bytes

    def encode_summary(self) -> bytes:
        encoded_size_classes = {}
        for size_bit_length, size_class in self.size_classes.items():
            size_class.store_ids.run_optimize()
            encoded_size_classes[size_bit_length] = (size_class.total_bytes, size_class.store_ids.serialize())
        return schema.encode(schema.SegmentSummary(self.record_count, encoded_size_classes))

    def read_seal(self, file: File) -> JournalRecord:
        scanner = RecordScanner(file, self.marker, window_bytes=0)
        last_offset = max(scanner.size_bytes - 8, 0)
        seal = scanner.read_record(int.from_bytes(file.read(last_offset, 8), "little"))
        if seal is None or seal.kind != SEAL or seal.end_offset != scanner.size_bytes:
            raise JournalDamagedError(self.path, last_offset, "the file does not end with an intact index")
        return seal

    def load_seal(self, seal: JournalRecord) -> None:
        summary = schema.decode_summary(seal.get_metadata())
        self.record_count = summary.record_count
        self.size_classes = {
            size_bit_length: SizeClass(total_bytes, BitMap64.deserialize(store_ids))
            for size_bit_length, (total_bytes, store_ids) in summary.size_classes.items()
        }
        if store_ids := self.get_store_ids():
            self.first_id, self.end_id = store_ids.min(), store_ids.max() + 1
        self.size_bytes = seal.end_offset
        self.index = None

    def iterate_verified_records(self, file: File, offset: int = FIRST_RECORD_OFFSET) -> Iterator[JournalRecord]:
        """Yield every record except the seal.

        The caller owns `file`, since a compiled generator that is garbage-collected does not run its cleanup.
        """
        scanner = RecordScanner(file, self.marker)
        while offset < self.size_bytes:
            record = scanner.read_record(offset)
            if record is None:
                raise self.build_damage_error(offset)
            if record.kind != SEAL:
                yield record
            offset = record.end_offset

    def build_damage_error(self, offset: int) -> JournalDamagedError:
        return JournalDamagedError(self.path, offset, "a record that was synced is not intact")
