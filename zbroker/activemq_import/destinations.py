"""The unacknowledged messages of KahaDB's destinations, in about 30 bytes of memory for each message."""

from array import array
from typing import Final, final

from pyroaring import BitMap
from xxhash import xxh3_128_digest

QUEUE_TYPE: Final = 0
TOPIC_TYPE: Final = 1  # the higher types are temporary destinations
QUEUE_KEY: Final = ""  # the subscription key of a queue's only backlog
NOT_FOUND: Final = -1
_DIGEST_BYTES: Final = 16
_INDEX_BYTES: Final = 4


@final
class MessageIdTable:
    """A hash table from a destination's serial and a message id to the message's latest index in that destination.

    A bucket is a byte array of 128-bit digests, each followed by its index. A dict would be five times as large.
    """

    def __init__(self) -> None:
        self._buckets: dict[int, bytearray] = {}
        self._last_serial = 0

    def allocate_serial(self) -> int:
        self._last_serial += 1
        return self._last_serial

    def put_index(self, serial: int, message_id: bytes, index: int) -> None:
        digest: bytes = xxh3_128_digest(message_id, serial)
        bucket_key = digest[0] << 8 | digest[1]
        bucket = self._buckets.get(bucket_key)
        if bucket is None:
            bucket = self._buckets[bucket_key] = bytearray()
        bucket.extend(digest + index.to_bytes(_INDEX_BYTES))

    def find_index(self, serial: int, message_id: bytes) -> int:
        digest: bytes = xxh3_128_digest(message_id, serial)
        bucket = self._buckets.get(digest[0] << 8 | digest[1])
        if bucket is None or (offset := bucket.rfind(digest)) < 0:
            return NOT_FOUND
        return int.from_bytes(bucket[offset + _DIGEST_BYTES : offset + _DIGEST_BYTES + _INDEX_BYTES])


@final
class Backlog:
    """The messages that a queue or one durable subscription has yet to deliver, as indexes in their destination."""

    def __init__(self, subscription_frame: bytes, start_position: int) -> None:
        self.subscription_frame = subscription_frame  # an OpenWire SubscriptionInfo; empty for a queue
        self.start_position = start_position  # it receives the messages that are committed after this
        self.indexes = BitMap()


@final
class StoredDestination:
    """A queue or topic. Replaying commands that the index already includes gives the same result."""

    def __init__(self, destination_type: int, name: str, id_table: MessageIdTable) -> None:
        self.destination_type = destination_type
        self.name = name
        self.is_queue = destination_type % 2 == QUEUE_TYPE
        self.locations: array[int] = array("Q")  # by message index, which is the delivery order
        self.backlogs: dict[str, Backlog] = {QUEUE_KEY: Backlog(b"", 0)} if self.is_queue else {}
        self._id_table = id_table
        self._serial = id_table.allocate_serial()

    def find_index(self, message_id: bytes) -> int:
        return self._id_table.find_index(self._serial, message_id)

    def get_pending_indexes(self) -> BitMap:
        return BitMap().union(*[backlog.indexes for backlog in self.backlogs.values()])

    def append_location(self, message_id: bytes, location: int) -> int:
        index = len(self.locations)
        self.locations.append(location)
        self._id_table.put_index(self._serial, message_id, index)
        return index

    def _find_backlogs(self, index: int) -> list[Backlog]:
        return [] if index == NOT_FOUND else [backlog for backlog in self.backlogs.values() if index in backlog.indexes]

    def add_message(self, message_id: bytes, location: int, commit_position: int) -> None:
        previous_index = self.find_index(message_id)
        previous_backlogs = self._find_backlogs(previous_index)
        if previous_backlogs and self.locations[previous_index] < location:
            return  # a duplicate of a pending message, which ActiveMQ ignores too
        index = self.append_location(message_id, location)
        for backlog in previous_backlogs:  # the index is ahead of the replay, which determines the order
            backlog.indexes.remove(previous_index)
            backlog.indexes.add(index)
        for backlog in self.backlogs.values():
            if backlog.start_position <= commit_position:
                backlog.indexes.add(index)

    def update_message(self, message_id: bytes, location: int) -> None:
        index = self.find_index(message_id)
        if self._find_backlogs(index):
            self.locations[index] = location
        else:
            self.add_message(message_id, location, location)

    def remove_message(self, message_id: bytes, subscription_key: str) -> None:
        index = self.find_index(message_id)
        if index == NOT_FOUND:
            return
        for key in [subscription_key] if subscription_key else self.backlogs:
            if key in self.backlogs:
                self.backlogs[key].indexes.discard(index)

    def add_subscription(self, key: str, frame: bytes, position: int, is_retroactive: bool) -> None:
        if key in self.backlogs:  # cleanup rewrites a subscription, so that its old file can be deleted
            self.backlogs[key].subscription_frame = frame
            return
        backlog = Backlog(frame, position)
        if is_retroactive:
            backlog.indexes = self.get_pending_indexes()
        self.backlogs[key] = backlog
