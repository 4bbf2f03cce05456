"""An in-memory `Disk` that simulates power loss, lack of space and I/O errors."""

import errno
import posixpath
import random

from zbroker.store.errors import StoreError

SECTOR_BYTES = 512


class _FileContent:
    """The bytes of one file, and the earlier versions of its unsynced sectors."""

    def __init__(self):
        self.data = bytearray()
        self.allocated_bytes = 0  # counted but not stored, since the reserve file is large and never read
        self.synced_bytes = 0
        # For each sector changed since the last sync, its content at that sync and before each later write.
        self.unsynced_sector_versions = {}

    def get_size_bytes(self):
        return max(len(self.data), self.allocated_bytes)

    def snapshot_sectors(self, start, end):
        for sector in range(start // SECTOR_BYTES, -(-end // SECTOR_BYTES)):
            self.unsynced_sector_versions.setdefault(sector, []).append(
                self.data[sector * SECTOR_BYTES : (sector + 1) * SECTOR_BYTES]
            )

    def sync(self):
        self.synced_bytes = len(self.data)
        self.unsynced_sector_versions = {}

    def simulate_power_loss(self, rng):
        if not self.unsynced_sector_versions:
            return
        survival_probability = rng.choice([0, 0.1, 0.5, 0.9, 1])
        min_size_bytes, max_size_bytes = sorted((self.synced_bytes, len(self.data)))
        size_bytes = rng.choice([min_size_bytes, max_size_bytes, rng.randint(min_size_bytes, max_size_bytes)])
        self.data += bytes(max_size_bytes + SECTOR_BYTES - len(self.data))
        for sector, versions in self.unsynced_sector_versions.items():
            if rng.random() >= survival_probability and sector * SECTOR_BYTES < max_size_bytes:
                old_version = rng.choice(versions) if survival_probability else versions[0]
                self.data[sector * SECTOR_BYTES : (sector + 1) * SECTOR_BYTES] = old_version.ljust(SECTOR_BYTES, b"\0")
        del self.data[size_bytes:]
        self.sync()


class MemoryFile:
    """An open `File` of a `MemoryDisk`."""

    def __init__(self, disk, content, writable):
        self._disk = disk
        self._content = content
        self._is_writable = writable
        self._boot_count_at_open = disk.boot_count
        self._is_closed = False

    def _begin_operation(self, operation, is_write=True):
        assert not self._is_closed, "the file is closed"
        assert self._boot_count_at_open == self._disk.boot_count, "the file was opened before the power was lost"
        assert self._is_writable or not is_write, "the file is read-only"
        self._disk.record_operation(operation)
        return self._content

    def read(self, offset, size_bytes):
        data = bytes(self._begin_operation("read", is_write=False).data[offset : offset + size_bytes])
        self._disk.read_bytes += len(data)
        return data

    def write(self, offset, buffers):
        content = self._begin_operation("write")
        requested_data = b"".join(buffers)
        data = requested_data[: max(content.get_size_bytes() + self._disk.get_free_bytes() - offset, 0)]
        if data:
            content.snapshot_sectors(min(offset, len(content.data)), offset + len(data))
            content.data += bytes(max(offset - len(content.data), 0))
            content.data[offset : offset + len(data)] = data
        if len(data) < len(requested_data):
            raise OSError(errno.ENOSPC, "No space left on device")

    def allocate(self, size_bytes):
        content = self._begin_operation("allocate")
        if size_bytes - content.get_size_bytes() > self._disk.get_free_bytes():
            raise OSError(errno.ENOSPC, "No space left on device")
        content.allocated_bytes = size_bytes

    def truncate(self, size_bytes):
        content = self._begin_operation("truncate")
        if size_bytes < len(content.data):
            content.snapshot_sectors(size_bytes, len(content.data))
            del content.data[size_bytes:]
        content.allocated_bytes = size_bytes if size_bytes > len(content.data) else 0

    def get_size_bytes(self):
        return self._content.get_size_bytes()

    def sync(self):
        self._begin_operation("sync").sync()

    def close(self):
        assert not self._is_closed, "the file is closed twice"
        self._is_closed = True


class MemoryDisk:
    """A file system in which a sector write is atomic, and nothing else is guaranteed until it is synced.

    Dropping a store without `simulate_power_loss` simulates a process crash: the next store sees all of its writes.
    """

    def __init__(self, seed=0, capacity_bytes=1 << 40):
        self._rng = random.Random(seed)
        self.capacity_bytes = capacity_bytes
        self.files = {}
        self._directories = set()
        self._synced_files = {}
        self._unsynced_directory_changes = []  # (directory, the entries that one operation added or removed)
        self.fail_after(None)
        self.boot_count = 0
        self.operations = []
        self.read_bytes = 0

    def fail_after(self, operation_count, operation_prefix=""):
        """Allow `operation_count` more operations that start with `operation_prefix`, then fail all operations.

        `simulate_power_loss` or `fail_after(None)` clears the failure.
        """
        self._operations_until_failure = operation_count
        self._failing_operation_prefix = operation_prefix
        self._has_failed = False

    def simulate_power_loss(self):
        """Randomly keep, lose or tear each unsynced change."""
        for _directory, entries in self._unsynced_directory_changes:
            if self._rng.random() < 0.5:
                self._apply_directory_entries(self._synced_files, entries)
        self._unsynced_directory_changes = []
        self.files = dict(self._synced_files)
        for content in self.files.values():
            content.simulate_power_loss(self._rng)
        self.fail_after(None)
        self.boot_count += 1

    def get_used_bytes(self):
        return sum(content.get_size_bytes() for content in self.files.values())

    def get_free_bytes(self):
        return max(self.capacity_bytes - self.get_used_bytes(), 0)

    def record_operation(self, operation):
        if self._operations_until_failure is not None and operation.startswith(self._failing_operation_prefix):
            self._has_failed = self._operations_until_failure <= 0
            self._operations_until_failure -= 1
        if self._has_failed:
            raise StoreError("cannot sync") if "sync" in operation else OSError(errno.EIO, "Input/output error")
        self.operations.append(operation)

    def make_directory(self, path):
        path = posixpath.normpath(path)
        while path not in self._directories:
            self._directories.add(path)
            path = posixpath.dirname(path)

    def list_directory(self, directory):
        directory = posixpath.normpath(directory)
        paths = map(posixpath.split, [*self.files, *self._directories])
        return sorted(name for parent, name in paths if name and (parent or ".") == directory)

    def create(self, path):
        self.record_operation("create")
        path = posixpath.normpath(path)
        if posixpath.dirname(path) not in self._directories:
            raise FileNotFoundError(errno.ENOENT, "No such file or directory", path)
        if path not in self.files:
            self._change_directory_entries({path: _FileContent()})
        file = self.open(path, writable=True)
        file.truncate(0)
        return file

    def open(self, path, writable=False):
        return MemoryFile(self, self._get_content(path), writable)

    def rename(self, path, new_path):
        self.record_operation("rename")
        self._change_directory_entries(
            {posixpath.normpath(path): None, posixpath.normpath(new_path): self._get_content(path)}
        )

    def remove(self, path):
        self.record_operation("remove")
        self._get_content(path)
        self._change_directory_entries({posixpath.normpath(path): None})

    def sync_directory(self, directory):
        self.record_operation("sync_directory")
        directory = posixpath.normpath(directory)
        for parent, entries in self._unsynced_directory_changes:
            if parent == directory:
                self._apply_directory_entries(self._synced_files, entries)
        self._unsynced_directory_changes = [
            change for change in self._unsynced_directory_changes if change[0] != directory
        ]

    def get_free_and_total_bytes(self, _directory):
        return self.get_free_bytes(), self.capacity_bytes

    def _get_content(self, path):
        try:
            return self.files[posixpath.normpath(path)]
        except KeyError:
            raise FileNotFoundError(errno.ENOENT, "No such file or directory", path) from None

    def _change_directory_entries(self, entries):
        self._apply_directory_entries(self.files, entries)
        self._unsynced_directory_changes.append((posixpath.dirname(next(iter(entries))) or ".", entries))

    @staticmethod
    def _apply_directory_entries(files, entries):
        for path, content in entries.items():
            if content is None:
                files.pop(path, None)
            else:
                files[path] = content
