"""Tests startup on a simulated disk with no free space."""

import pytest

from tests.support.disk import MemoryDisk
from tests.support.store import StoreDriver, build_store_settings
from zbroker.replication.local_replica import LocalReplica
from zbroker.store.errors import StoreError

KIB = 1024
SETTINGS = build_store_settings(segment_bytes=64 * KIB)


def exhaust_space(disk):
    file = disk.create("data/other" + str(len(disk.operations)))
    file.allocate(disk.get_free_bytes())
    file.close()


@pytest.mark.parametrize("message_bytes", [10, 1000, 100 * KIB, 700 * KIB])
def test_a_store_whose_messages_exhausted_the_disk_starts_and_frees_space(message_bytes):
    disk = MemoryDisk(capacity_bytes=2048 * KIB)
    driver = StoreDriver(disk, SETTINGS).create_queues(1)
    store_ids = []
    for size_bytes in (max(message_bytes, 20 * KIB), message_bytes):  # the second size fills the remaining space
        with pytest.raises(StoreError, match="no confirmed message is lost"):
            while True:
                store_ids += driver.send([1], [bytes(size_bytes)])
        driver = StoreDriver(disk, SETTINGS)
    for _ in range(20):
        exhaust_space(disk)
        driver = StoreDriver(disk, SETTINGS)
    assert "is full" in driver.space_status.store_full_reason
    assert list(driver.load_backlog(1)) == store_ids
    driver.create_queues(2)
    for store_id in store_ids:
        driver.write(acknowledged={1: [store_id]})
        driver.store.run_maintenance()
    driver.run_until_idle()
    assert not driver.space_status.store_full_reason


def test_a_replica_that_has_never_led_starts_on_a_full_disk():
    disk = MemoryDisk(capacity_bytes=2048 * KIB)
    replica_id = LocalReplica(disk, "data/journal", lambda: "first", should_verify_all=True).identity.id
    for _ in range(20):
        exhaust_space(disk)
        replica = LocalReplica(disk, "data/journal", lambda: "second", should_verify_all=True)
        assert replica.identity.id == replica_id
    replica.mark_suspect()


def test_a_store_without_a_journal_starts_on_a_full_disk():
    disk, settings = MemoryDisk(capacity_bytes=2048 * KIB), build_store_settings(persistent=False)
    StoreDriver(disk, settings)
    exhaust_space(disk)
    assert StoreDriver(disk, settings).recovered.epoch == 2
