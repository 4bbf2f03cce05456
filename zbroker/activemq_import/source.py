"""Verifies and recovers all the stores of one ActiveMQ broker."""

from pathlib import Path
from typing import final

from zbroker.activemq_import.destinations import MessageIdTable
from zbroker.activemq_import.directories import StoreKind
from zbroker.activemq_import.job_store import JobStore
from zbroker.activemq_import.journal import Journal
from zbroker.activemq_import.message_store import MessageStore, is_local_transaction, read_commit_decisions
from zbroker.store.errors import StoreError
from zbroker.store.journal_builder import ProgressCallback


@final
class ActiveMqSource:
    """The state that ActiveMQ would have after a restart. Call `recover` first, and `close` afterwards."""

    def __init__(self, kinds_by_directory: dict[Path, StoreKind]) -> None:
        self._kinds_by_journal = {Journal(directory): kind for directory, kind in kinds_by_directory.items()}
        id_table = MessageIdTable()
        self.message_stores = [MessageStore(journal, id_table) for journal in self._list_journals(StoreKind.MESSAGES)]
        self.job_stores = [JobStore(journal) for journal in self._list_journals(StoreKind.JOBS)]
        self.warnings: list[str] = []

    def _list_journals(self, expected_kind: StoreKind) -> list[Journal]:
        return [journal for journal, kind in self._kinds_by_journal.items() if kind is expected_kind]

    def close(self) -> None:
        for journal in self._kinds_by_journal:
            journal.close()

    def get_size_bytes(self) -> int:
        return sum(path.stat().st_size for journal in self._kinds_by_journal for path in journal.paths.values())

    def recover(self, on_progress: ProgressCallback) -> None:
        """Recover every store. `on_progress` receives `get_size_bytes()` in total."""
        if len(self.job_stores) > 1:
            raise _build_conflict_error("scheduled jobs", self.job_stores[0].journal, self.job_stores[1].journal)
        for journal in self._kinds_by_journal:
            journal.verify(on_progress)
            journal.close()  # mKahaDB can have more stores than a process has descriptors
            if journal.torn_locations:
                self.warnings.append(f"The last write in {journal.directory} is incomplete, and was never confirmed.")
        stores: list[MessageStore | JobStore] = [*self.message_stores, *self.job_stores]
        for store in stores:
            store.recover()
            store.journal.close()
            if not store.has_index:
                self.warnings.append(f"{store.journal.directory} has no index, so its whole journal was replayed.")
        if not self.message_stores:
            self.warnings.append("Found no store of queues and topics.")
        self._resolve_local_transactions()
        self._reject_duplicate_destinations()

    def _resolve_local_transactions(self) -> None:
        journals = self._list_journals(StoreKind.TRANSACTIONS)
        committed_ids = {transaction_id for journal in journals for transaction_id in read_commit_decisions(journal)}
        for store in self.message_stores:
            if not journals and any(map(is_local_transaction, store.prepared)):
                raise StoreError(
                    f"{store.journal.directory} has a transaction whose outcome is in mKahaDB's txStore directory; "
                    "name that with another --from-activemq"
                )
            store.resolve_local_transactions(committed_ids)

    def _reject_duplicate_destinations(self) -> None:
        """Raise StoreError if a destination with messages is in two stores, as it is in a store and its backup."""
        first_stores: dict[tuple[int, str], MessageStore] = {}
        for store in self.message_stores:
            for key, destination in store.destinations.items():
                first_store = first_stores.setdefault(key, store)
                if first_store is not store and (
                    destination.get_pending_indexes() or first_store.destinations[key].get_pending_indexes()
                ):
                    raise _build_conflict_error(repr(destination.name), first_store.journal, store.journal)


def _build_conflict_error(subject: str, first_journal: Journal, second_journal: Journal) -> StoreError:
    return StoreError(
        f"both {first_journal.directory} and {second_journal.directory} contain {subject}, so one may be a backup or "
        "belong to another broker; name each store to import with its own --from-activemq"
    )
