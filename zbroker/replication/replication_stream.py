"""The leader's stream to one follower: live file changes, interleaved with chunks of the files that it lacks."""

from contextlib import closing
from typing import Final

from xxhash import xxh3_128_digest

from zbroker.replication import messages
from zbroker.replication.local_replica import LocalReplica, compute_fingerprint, list_mirrored_names
from zbroker.replication.messages import (
    CHUNK_BYTES,
    BeginCatchUp,
    FileChange,
    FileCopied,
    FollowerHello,
    ReplicaConnection,
    encode,
)
from zbroker.store.disk import File
from zbroker.store.errors import JournalDamagedError
from zbroker.store.head import HEAD_FILE_NAME, read_head
from zbroker.store.segment import FIRST_RECORD_OFFSET, Segment

_WINDOW_BYTES: Final = 2 * CHUNK_BYTES  # the maximum of catch-up data queued ahead of live changes
_CHUNKS_PER_ITERATION: Final = 4


class _FileCopyState:
    """The progress of copying one file during catch-up. A segment's records are verified before they are sent."""

    def __init__(self, size_bytes: int, segment: Segment | None) -> None:
        self.offset = 0
        self.size_bytes = size_bytes  # at connection time; later data is sent as live changes
        self._segment = segment
        self._records_end_offset = segment.size_bytes if segment else 0
        self._verified_offset = FIRST_RECORD_OFFSET

    def verify_up_to(self, file: File, offset: int) -> None:
        if self._segment is None:
            return
        records = self._segment.iterate_verified_records(file, self._verified_offset)
        while self._verified_offset < min(offset, self._records_end_offset):
            record = next(records, None)
            self._verified_offset = record.end_offset if record else self._records_end_offset


def _create_file_copy_state(replica: LocalReplica, name: str, segment: Segment | None) -> _FileCopyState:
    with closing(replica.disk.open(f"{replica.directory}/{name}")) as file:
        size_bytes = file.get_size_bytes()
        if segment is None:
            return _FileCopyState(size_bytes, None)
        if file.read(0, FIRST_RECORD_OFFSET) != segment.encode_header() or size_bytes < segment.size_bytes:
            raise JournalDamagedError(segment.path, 0, "the file has been modified or truncated")
        if segment.index is None:
            segment.read_seal(file)
    return _FileCopyState(size_bytes, segment)


class ReplicationStream:
    """Sends live changes and catch-up chunks to one follower, and tracks its acknowledged position.

    Each chunk is read at send time and no change is omitted, so the two can interleave in any order. The follower
    replaces its own files with these, so a missing or corrupt file raises JournalDamagedError.
    """

    def __init__(
        self,
        replica: LocalReplica,
        segments: list[Segment],
        connection: ReplicaConnection,
        hello: FollowerHello,
        is_required: bool,
        now_ms: int,
    ) -> None:
        self._replica = replica
        self.connection = connection
        self._hello = hello
        self.replica_id = hello.replica_id
        self.last_received_ms = now_ms
        self.acked_position = 0  # above 0 once the follower has switched to the leader's journal
        self.full_reason = ""
        self._has_switched = False
        self._catch_up_credit_bytes = 0
        self._pending_files: dict[str, _FileCopyState] = {}
        retained_names = []
        names = list_mirrored_names(replica.disk, replica.directory)
        segments_by_name = {segment.path.rpartition("/")[2]: segment for segment in segments}
        if missing_names := {HEAD_FILE_NAME, *segments_by_name}.difference(names):
            raise JournalDamagedError(f"{replica.directory}/{min(missing_names)}", 0, "the file is missing")
        read_head(replica.disk, replica.directory)
        for name in names:
            if name in hello.sealed_fingerprints and hello.sealed_fingerprints[name] == compute_fingerprint(
                replica.disk, replica.directory, name
            ):
                retained_names.append(name)
            else:
                self._pending_files[name] = _create_file_copy_state(replica, name, segments_by_name.get(name))
        group_id, history = replica.identity.group, replica.identity.history
        begin = BeginCatchUp(
            group_id, history, retained_names, list(self._pending_files), self.get_uncopied_bytes(), is_required
        )
        begin.requires_login = replica.has_login_marker()
        connection.send(encode(begin))

    def get_uncopied_bytes(self) -> int:
        return sum(copy_state.size_bytes - copy_state.offset for copy_state in self._pending_files.values())

    def send_change(self, change: FileChange, frame: bytes) -> None:
        self.connection.send(frame)
        if self._pending_files:
            self._catch_up_credit_bytes += len(frame)
            if isinstance(change, messages.RenameFile):
                self._pending_files.pop(change.new_name, None)
                if change.name in self._pending_files:
                    self._pending_files[change.new_name] = self._pending_files.pop(change.name)
            elif isinstance(change, messages.CreateFile | messages.RemoveFile):
                self._pending_files.pop(change.name, None)

    def has_pending_work(self) -> bool:
        # Catch-up gets at least half of the bandwidth, even if live changes alone would saturate the connection.
        return not self._has_switched and (
            self.connection.get_unsent_bytes() < _WINDOW_BYTES or self._catch_up_credit_bytes >= CHUNK_BYTES
        )

    def send_catch_up_chunks(self, position: int) -> None:
        for _chunk in range(_CHUNKS_PER_ITERATION):
            if not self.has_pending_work():
                return
            if self._pending_files:
                self._copy_chunk(*next(iter(self._pending_files.items())))
            else:
                self.connection.send(encode(messages.SwitchJournal(position)))
                self._has_switched = True

    def _copy_chunk(self, name: str, copy_state: _FileCopyState) -> None:
        size_bytes = min(CHUNK_BYTES, copy_state.size_bytes - copy_state.offset)
        with closing(self._replica.disk.open(f"{self._replica.directory}/{name}")) as file:
            copy_state.verify_up_to(file, copy_state.offset + size_bytes)
            data = file.read(copy_state.offset, size_bytes)
        chunk_index = copy_state.offset // CHUNK_BYTES
        if name == self._hello.newest_segment_name and self._hello.chunk_hashes[chunk_index : chunk_index + 1] == [
            xxh3_128_digest(data)
        ]:
            self.connection.send(encode(messages.ReuseChunk(name, copy_state.offset)))
        elif data:
            self.connection.send(encode(messages.WriteFile(name, copy_state.offset, memoryview(data))))
        self._catch_up_credit_bytes = max(self._catch_up_credit_bytes - CHUNK_BYTES, 0)
        copy_state.offset += size_bytes
        if copy_state.offset == copy_state.size_bytes:
            del self._pending_files[name]
            self.connection.send(encode(FileCopied(name)))
