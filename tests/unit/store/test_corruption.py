"""Tests that recovery distinguishes torn writes from corruption, and that unusable directories are rejected."""

import os
import re

import pytest
from xxhash import xxh3_64_intdigest

from tests.support.disk import MemoryDisk
from tests.support.store import StoreDriver, build_section, build_store_settings
from zbroker.model.errors import ConfigurationError
from zbroker.store.directory_lock import lock_directory
from zbroker.store.disk import OsDisk
from zbroker.store.errors import JournalDamagedError, StoreError
from zbroker.store.recovery import VERIFY_BUDGET_BYTES
from zbroker.store.requests import WriteRequest

SETTINGS = build_store_settings(segment_bytes=4096)


@pytest.fixture
def disk():
    return MemoryDisk()


def list_segments(disk):
    return sorted(path for path in disk.files if path.endswith(".journal"))


def flip_bit(disk, text):
    """Flip one bit of `text`, and return the path of the segment that contains it."""
    [path] = [path for path in list_segments(disk) if text in disk.files[path].data]
    data = disk.files[path].data
    data[data.index(text)] ^= 1
    return path


def create_filled_store(disk, message_count=12, settings=SETTINGS):
    driver = StoreDriver(disk, settings).create_queues(1)
    for number in range(message_count):
        driver.send([1], [b"message-%02d" % number + b"." * 1000])
    return driver


def test_torn_write_and_later_unsynced_records_are_dropped_permanently(disk):
    driver = StoreDriver(disk).create_queues(1)
    driver.send([1], [b"kept"])
    driver.submit_requests(*[WriteRequest(sections=[build_section([1], [body])]) for body in (b"torn", b"leftover")])
    flip_bit(disk, b"torn")

    driver = StoreDriver(disk)
    assert driver.load_backlog(1) == {1: b"kept"}
    driver.send([1], [b"same"])
    assert StoreDriver(disk).load_backlog(1) == {1: b"kept", 2: b"same"}


def test_invalid_record_is_corruption_if_a_later_record_marks_it_synced(disk):
    create_filled_store(disk, 2)
    path = flip_bit(disk, b"message-00")
    with pytest.raises(JournalDamagedError, match=rf"{path}, offset \d+.*zbroker store salvage"):
        StoreDriver(disk)


@pytest.mark.parametrize("method_name", ["close", "run_maintenance"])
def test_invalid_last_record_is_corruption_after_close_or_maintenance(disk, method_name):
    getattr(create_filled_store(disk, 2).store, method_name)()
    flip_bit(disk, b"message-01")
    with pytest.raises(JournalDamagedError):
        StoreDriver(disk)


def test_journal_embedded_in_a_torn_message_is_not_parsed_as_records(disk):
    other_disk = MemoryDisk()
    create_filled_store(other_disk, 30, build_store_settings())
    driver = StoreDriver(disk).create_queues(1)
    driver.submit_requests(
        WriteRequest(sections=[build_section([1], [b"torn" + other_disk.files[list_segments(other_disk)[0]].data])])
    )
    flip_bit(disk, b"torn")
    assert StoreDriver(disk).load_backlog(1) == {}


def test_bit_flip_at_any_offset_is_detected_without_writing(disk):
    driver = StoreDriver(disk, build_store_settings(segment_bytes=700)).create_queues(1)
    for _ in range(5):
        driver.send([1], [b"x" * 40])
    driver.store.close()
    assert len(list_segments(disk)) > 1
    disk.operations.clear()
    for path in [*list_segments(disk), "data/journal/head"]:
        data = disk.files[path].data
        for offset in range(len(data)):
            data[offset] ^= 0x80
            with pytest.raises(JournalDamagedError, match=path):
                StoreDriver(disk)
            data[offset] ^= 0x80
    assert set(disk.operations) == {"read"}


@pytest.mark.parametrize("segment_index", [0, 1, -2, -1])
def test_missing_segment_is_detected(disk, segment_index):
    create_filled_store(
        disk
    ).store.run_maintenance()  # only `head` reveals a missing last segment that has no checkpoint
    path = list_segments(disk)[segment_index]
    disk.remove(path)
    with pytest.raises(JournalDamagedError, match=f"{path}.*missing"):
        StoreDriver(disk)


def test_missing_head_or_only_segment_is_detected(disk):
    create_filled_store(disk, 1).store.close()
    disk.rename("data/journal/head", "data/head")
    with pytest.raises(JournalDamagedError, match=r"head.*missing"):
        StoreDriver(disk)
    disk.rename("data/head", "data/journal/head")
    disk.remove(list_segments(disk)[0])
    with pytest.raises(JournalDamagedError, match="missing"):
        StoreDriver(disk)


@pytest.mark.parametrize("segment_index", [0, -1])
@pytest.mark.parametrize("size_bytes", [0, 20, 48, 1000])
def test_truncated_segment_is_detected(disk, segment_index, size_bytes):
    create_filled_store(disk).store.close()
    del disk.files[list_segments(disk)[segment_index]].data[size_bytes:]
    with pytest.raises(JournalDamagedError):
        StoreDriver(disk)


@pytest.mark.parametrize("size_bytes", [100, 400_000])
def test_corruption_after_startup_is_detected_on_read(disk, size_bytes):
    driver = StoreDriver(disk).create_queues(1)
    store_ids = driver.send([1], [b"message" + bytes(size_bytes)])
    assert driver.load(store_ids)
    flip_bit(disk, b"message")
    with pytest.raises(JournalDamagedError):
        driver.load(store_ids)


def test_unknown_format_version_is_rejected(disk):
    create_filled_store(disk, 1)
    data = disk.files[list_segments(disk)[0]].data
    data[8] = 2
    data[40:48] = xxh3_64_intdigest(data[:40]).to_bytes(8, "little")
    with pytest.raises(StoreError, match="format version 2, and this zbroker reads only version 1"):
        StoreDriver(disk)


def test_failed_sync_confirms_nothing(disk):
    driver = StoreDriver(disk).create_queues(1)
    disk.fail_after(1)
    with pytest.raises(StoreError, match="cannot sync"):
        driver.send([1], [b"a"])


@pytest.mark.parametrize(
    "name",
    ["db.data", "kahadb/db-7.log", "localhost/KahaDB/db.data", "leveldb/store-version.txt", "0000000000000000.log"],
)
def test_activemq_directory_is_rejected_and_not_modified(tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_bytes(b"theirs")
    original_paths = list(tmp_path.rglob("*"))
    with pytest.raises(ConfigurationError, match="contains an ActiveMQ store"):
        lock_directory(tmp_path)
    assert list(tmp_path.rglob("*")) == original_paths


def test_store_rejects_an_activemq_journal_directory(disk):
    disk.make_directory("old")
    disk.create("old/db-1.log")
    with pytest.raises(ConfigurationError, match="contains an ActiveMQ store"):
        StoreDriver(disk, build_store_settings(directory="old"))
    assert disk.list_directory("old") == ["db-1.log"]


def test_directory_is_locked_until_its_descriptor_closes(tmp_path):
    descriptor = lock_directory(tmp_path / "a" / "b")
    with pytest.raises(ConfigurationError, match="in use by another zbroker"):
        lock_directory(tmp_path / "a" / "b")
    os.close(descriptor)
    os.close(lock_directory(tmp_path / "a" / "b"))


def test_error_names_a_directory_that_cannot_be_created(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigurationError, match=re.escape(f"cannot write to the directory {tmp_path}/file/data")):
        lock_directory(tmp_path / "file" / "data")


def test_corruption_beyond_the_verify_budget_fails_the_read_and_the_next_start(tmp_path):
    settings = build_store_settings(tmp_path, sync=False)
    driver = StoreDriver(OsDisk(), settings).create_queues(1)
    driver.send([1], [b"message" + bytes(VERIFY_BUDGET_BYTES)])
    driver.send([1], [b"next"])
    driver.store.close()
    largest_segment = max(tmp_path.glob("journal/*.journal"), key=lambda path: path.stat().st_size)
    with largest_segment.open("r+b") as file:
        file.seek(100_000)
        file.write(b"!")

    driver = StoreDriver(OsDisk(), settings)
    with pytest.raises(JournalDamagedError, match=largest_segment.name):
        driver.load([1])
    with pytest.raises(JournalDamagedError, match=largest_segment.name):
        StoreDriver(OsDisk(), settings)
    largest_segment.unlink()
