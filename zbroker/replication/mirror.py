"""Intercepts the leader's operations on journal files, so that followers can apply the same operations."""

import posixpath
from collections.abc import Callable, Sequence

from zbroker.replication.messages import (
    CHUNK_BYTES,
    MIRRORED_NAME_PATTERN,
    CreateFile,
    FileChange,
    RemoveFile,
    RenameFile,
    SyncFile,
    TruncateFile,
    WriteFile,
)
from zbroker.store.disk import Disk, File


class MirroredDisk:
    """A `Disk` that reports each change of a journal file to `on_change`.

    Followers apply the changes in order, including syncs, so their crash states are possible crash states of this disk.
    """

    def __init__(self, disk: Disk, directory: str) -> None:
        self._disk = disk
        self._directory = posixpath.normpath(directory)
        self.position = self.synced_position = 1
        self.on_change: Callable[[FileChange], None] = lambda _change: None
        self._writable_files: list[_MirroredFile] = []
        self.make_directory = disk.make_directory
        self.list_directory = disk.list_directory
        self.get_free_and_total_bytes = disk.get_free_and_total_bytes

    def _get_mirrored_name(self, path: str) -> str:
        directory, name = posixpath.split(posixpath.normpath(path))
        return name if (directory or ".") == self._directory and MIRRORED_NAME_PATTERN.match(name) else ""

    def create(self, path: str) -> File:
        file = self._disk.create(path)
        if name := self._get_mirrored_name(path):
            self.on_change(CreateFile(name))
            return _MirroredFile(self, file, name, self._writable_files)
        return file

    def open(self, path: str, writable: bool = False) -> File:
        file = self._disk.open(path, writable)
        name = self._get_mirrored_name(path) if writable else ""
        return _MirroredFile(self, file, name, self._writable_files) if name else file

    def rename(self, path: str, new_path: str) -> None:
        self._disk.rename(path, new_path)
        if name := self._get_mirrored_name(path):
            change = RenameFile(name, self._get_mirrored_name(new_path))
            for file in self._writable_files:
                if file.name == name:
                    file.name = change.new_name
            self.on_change(change)

    def remove(self, path: str) -> None:
        self._disk.remove(path)
        if name := self._get_mirrored_name(path):
            self.on_change(RemoveFile(name))

    def sync_directory(self, directory: str) -> None:
        if posixpath.normpath(directory) == self._directory:
            self.replicate_sync(None)
        self._disk.sync_directory(directory)

    def replicate_sync(self, name: str | None) -> None:
        self.position = self.synced_position = self.position + 1
        self.on_change(SyncFile(name, self.position))


class _MirroredFile:
    """A writable journal `File` that reports its changes to the `MirroredDisk`."""

    def __init__(self, mirror: MirroredDisk, file: File, name: str, writable_files: list[_MirroredFile]) -> None:
        self._mirror = mirror
        self._file = file
        self.name = name
        self._writable_files = writable_files
        self.read = file.read
        self.get_size_bytes = file.get_size_bytes
        writable_files.append(self)

    def write(self, offset: int, buffers: Sequence[bytes | memoryview]) -> None:
        data = memoryview(b"".join(buffers))
        self._file.write(offset, [data])
        self._mirror.position += len(data)
        for chunk_offset in range(0, len(data), CHUNK_BYTES):
            self._mirror.on_change(
                WriteFile(self.name, offset + chunk_offset, data[chunk_offset : chunk_offset + CHUNK_BYTES])
            )

    def allocate(self, size_bytes: int) -> None:
        self._file.allocate(size_bytes)
        self._mirror.on_change(TruncateFile(self.name, self._file.get_size_bytes()))

    def truncate(self, size_bytes: int) -> None:
        self._file.truncate(size_bytes)
        self._mirror.on_change(TruncateFile(self.name, size_bytes))

    def sync(self) -> None:
        self._mirror.replicate_sync(self.name)  # before the local sync, so that all replicas sync concurrently
        self._file.sync()

    def close(self) -> None:
        self._writable_files.remove(self)
        self._file.close()
