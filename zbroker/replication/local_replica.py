"""Manages this broker's copy of the group's journal, with its replica identity and commit index."""

import logging
from collections.abc import Callable
from contextlib import closing
from struct import Struct
from typing import Final

import msgspec
from msgspec.structs import replace
from xxhash import xxh3_128_digest

from zbroker.config_loader.security_marker import LOGIN_MARKER_NAME
from zbroker.replication.group import JournalStatus
from zbroker.replication.history import MAX_TERMS, CommitIndex, contains_commit_index
from zbroker.replication.messages import MIRRORED_NAME_PATTERN
from zbroker.store.disk import Disk, read_file, replace_file
from zbroker.store.disk_reserve import DiskReserve
from zbroker.store.errors import JournalDamagedError, StoreError
from zbroker.store.recovery import SWITCH_FILE_NAME, JournalRecovery
from zbroker.store.replica_identity import IDENTITY_FILE_NAME, ReplicaIdentity, Term, read_identity
from zbroker.store.segment import Segment, unwrap_header, wrap_header

_COMMIT_INDEX_FILE_NAME: Final = "confirmed"
_COMMIT_INDEX_STRUCT: Final = Struct("<QQQ")

_log: Final = logging.getLogger("zbroker")


class _SwitchPlan(msgspec.Struct, frozen=True):
    """The intent record of a journal switch. Once it is on disk, the switch completes even after a crash."""

    identity: ReplicaIdentity
    kept: list[str]
    staged: list[str]


def list_mirrored_names(disk: Disk, directory: str) -> list[str]:
    return list(filter(MIRRORED_NAME_PATTERN.match, disk.list_directory(directory)))


def compute_fingerprint(disk: Disk, directory: str, name: str) -> bytes | None:
    """Return a hash of a sealed segment's header and seal, which cover its random marker and length; otherwise None."""
    if not name.endswith(".journal"):
        return None
    segment = Segment(directory, int(name.partition(".")[0]))
    with closing(disk.open(segment.path)) as file:
        try:
            segment.read_header(file)
            seal = segment.read_seal(file)
        except JournalDamagedError:
            return None
    return xxh3_128_digest(segment.encode_header() + seal.data[seal.buffer_offset : seal.end_buffer_offset])


def _encode_commit_index(commit_index: CommitIndex) -> bytes:
    """The result is smaller than a sector, so overwriting it in place is atomic."""
    return wrap_header(_COMMIT_INDEX_STRUCT.pack(commit_index.epoch, commit_index.token, commit_index.sequence))


class LocalReplica:
    """The journal directory of one replica.

    Opening it completes an interrupted switch, and assigns a new replica id if the journal is damaged.
    """

    def __init__(self, disk: Disk, directory: str, generate_id: Callable[[], str], should_verify_all: bool) -> None:
        self.disk = disk
        self.directory = directory
        self.staging_directory = f"{directory}/incoming"
        self._generate_id = generate_id
        disk.make_directory(directory)
        self.reserve = DiskReserve(disk, directory)
        self.reserve.run_with_reserve(0, lambda: disk.make_directory(self.staging_directory))
        # After a process crash, the directory entries may be only in the page cache.
        disk.sync_directory(directory)
        if SWITCH_FILE_NAME in disk.list_directory(directory):
            path = f"{directory}/{SWITCH_FILE_NAME}"
            encoded_plan = unwrap_header(path, read_file(disk, path))
            self._apply_switch_plan(msgspec.msgpack.decode(encoded_plan, type=_SwitchPlan))
        for name in disk.list_directory(self.staging_directory):
            disk.remove(f"{self.staging_directory}/{name}")
        self.identity = self._load_identity()
        self.commit_index = CommitIndex()
        try:
            self.journal_status = self._inspect_journal(should_verify_all)
        except JournalDamagedError as error:
            if not self.identity.group:
                raise
            self.journal_status = "damage"
            self.reset_replica_id(f"its journal is damaged at {error.description}")
        self._replace_file(_COMMIT_INDEX_FILE_NAME, _encode_commit_index(self.commit_index))
        self.reserve.refill()
        self._commit_index_file = disk.open(f"{directory}/{_COMMIT_INDEX_FILE_NAME}", writable=True)

    def _load_identity(self) -> ReplicaIdentity:
        try:
            if identity := read_identity(self.disk, self.directory):
                return identity
        except JournalDamagedError as error:
            _log.warning("this broker's journal no longer counts as a replica: %s", error.description)
        self._save_identity(ReplicaIdentity(self._generate_id()))
        return self.identity

    def _inspect_journal(self, should_verify_all: bool) -> JournalStatus:
        disk, identity, commit_index_path = self.disk, self.identity, f"{self.directory}/{_COMMIT_INDEX_FILE_NAME}"
        if identity.group:
            if _COMMIT_INDEX_FILE_NAME not in disk.list_directory(self.directory):
                raise JournalDamagedError(commit_index_path, 0, "the file is missing")
            self.commit_index = CommitIndex(
                *_COMMIT_INDEX_STRUCT.unpack(unwrap_header(commit_index_path, read_file(disk, commit_index_path)))
            )
        recovery = JournalRecovery(disk, self.directory)
        for segment in recovery.unverified_segments if should_verify_all or identity.is_doubted else []:
            recovery.verify_segment(segment)
        if not identity.group:
            return "data" if recovery.state.queues or recovery.state.prepared else "nothing"
        if self.is_missing_records(recovery.sequence):
            raise JournalDamagedError(self.directory, 0, f"the records after {recovery.sequence} are missing")
        return "copy"

    def is_missing_records(self, sequence: int) -> bool:
        """Return whether a journal that ends at `sequence` lacks records that this replica is known to have stored."""
        history = self.identity.history
        return bool(history) and (
            sequence <= history[-1].base_sequence or not contains_commit_index(history, sequence, self.commit_index)
        )

    def read_last_sequence(self) -> int:
        return 0 if self.journal_status == "damage" else JournalRecovery(self.disk, self.directory).sequence

    def get_replaceable_bytes(self, retained_names: list[str]) -> int:
        total_bytes = 0
        for name in set(list_mirrored_names(self.disk, self.directory)).difference(retained_names):
            with closing(self.disk.open(f"{self.directory}/{name}")) as file:
                total_bytes += file.get_size_bytes()
        return total_bytes

    def mark_suspect(self) -> None:
        self._save_identity(replace(self.identity, is_doubted=True))

    def reset_replica_id(self, reason: str) -> None:
        """Take a new id, which is not in the in-sync set. The files remain until a catch-up replaces them."""
        previous_id = self.identity.id
        self._save_identity(replace(self.identity, id=self._generate_id()))
        _log.warning("this broker is no longer replica %s, but %s: %s", previous_id, self.identity.id, reason)

    def discard_journal(self, reason: str) -> None:
        self.reset_replica_id(reason)
        self.switch_journal(ReplicaIdentity(self.identity.id), [], [])

    def begin_term(self, group_id: str, term: Term) -> None:
        self._save_identity(
            ReplicaIdentity(self.identity.id, group_id, [*self.identity.history[1 - MAX_TERMS :], term])
        )
        self.journal_status = "copy"

    def has_login_marker(self) -> bool:
        return LOGIN_MARKER_NAME in self.disk.list_directory(self.directory)

    def record_commit_index(self, sequence: int) -> None:
        term = self.identity.history[-1]
        commit_index = CommitIndex(term.epoch, term.token, sequence)
        if sequence and commit_index != self.commit_index:
            self._commit_index_file.write(0, [_encode_commit_index(commit_index)])
            self.commit_index = commit_index

    def switch_journal(self, identity: ReplicaIdentity, retained_names: list[str], staged_names: list[str]) -> None:
        """Atomically replace the journal with `retained_names` and the staging directory's `staged_names`."""
        for path in [f"{self.directory}/{name}" for name in retained_names] + [
            f"{self.staging_directory}/{name}" for name in staged_names
        ]:
            with closing(self.disk.open(path, writable=True)) as file:
                file.sync()
        self.disk.sync_directory(self.staging_directory)
        self.disk.sync_directory(self.directory)
        plan = _SwitchPlan(identity, retained_names, staged_names)
        try:
            self._write_struct(SWITCH_FILE_NAME, plan)
            self._apply_switch_plan(plan)
        except OSError as error:
            # An OSError could be handled as a connection failure, but only a restart can complete the switch.
            raise StoreError(
                f"cannot replace the files in {self.directory}: {error.strerror}; check the disk"
            ) from error
        self.journal_status = "copy" if identity.group else "nothing"

    def _apply_switch_plan(self, plan: _SwitchPlan) -> None:
        disk = self.disk
        for name in list_mirrored_names(disk, self.staging_directory):
            if name in plan.staged:
                disk.rename(f"{self.staging_directory}/{name}", f"{self.directory}/{name}")
        for name in sorted(set(list_mirrored_names(disk, self.directory)) - {*plan.kept, *plan.staged}):
            disk.remove(f"{self.directory}/{name}")
        disk.sync_directory(self.directory)
        disk.sync_directory(self.staging_directory)
        self._save_identity(plan.identity)
        disk.remove(f"{self.directory}/{SWITCH_FILE_NAME}")
        disk.sync_directory(self.directory)

    def _save_identity(self, identity: ReplicaIdentity) -> None:
        self._write_struct(IDENTITY_FILE_NAME, identity)
        self.identity = identity

    def _write_struct(self, name: str, content: ReplicaIdentity | _SwitchPlan) -> None:
        self._replace_file(name, wrap_header(msgspec.msgpack.encode(content)))

    def _replace_file(self, name: str, content: bytes) -> None:
        self.reserve.run_with_reserve(len(content), lambda: replace_file(self.disk, self.directory, name, content))
