"""The file system interface of the store. Tests substitute an implementation that simulates power loss."""

import os
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Final, Protocol

from zbroker.store.errors import StoreError

_BUFFERS_PER_CALL: Final = os.sysconf("SC_IOV_MAX")
_BACKGROUND_CLOSE_MIN_FILE_BYTES: Final = 1024 * 1024
_BACKGROUND_CLOSE_MIN_FREE_BYTES: Final = 512 * 1024 * 1024  # with less free, a write may be waiting for the space


class File(Protocol):
    """An open file. Changes are durable only after `sync`.

    Failures raise OSError, except that a failed `sync` is fatal and raises StoreError.
    """

    def read(self, offset: int, size_bytes: int) -> bytes:
        """Return `size_bytes` bytes, or fewer only at the end of the file."""

    def write(self, offset: int, buffers: Sequence[bytes | memoryview]) -> None: ...

    def allocate(self, size_bytes: int) -> None:
        """Extend the file to `size_bytes`, allocating the disk blocks."""

    def truncate(self, size_bytes: int) -> None: ...

    def get_size_bytes(self) -> int: ...

    def sync(self) -> None: ...

    def close(self) -> None: ...


class Disk(Protocol):
    """A file system. Creating, renaming and removing a file are durable only after `sync_directory`."""

    def make_directory(self, path: str) -> None:
        """Durably create the directory and its parents, unless it exists."""

    def list_directory(self, directory: str) -> list[str]:
        """Return the sorted entry names, or an empty list if the directory does not exist."""

    def create(self, path: str) -> File:
        """Create an empty file, truncating any existing one."""

    def open(self, path: str, writable: bool = False) -> File: ...

    def rename(self, path: str, new_path: str) -> None: ...

    def remove(self, path: str) -> None: ...

    def sync_directory(self, directory: str) -> None: ...

    def get_free_and_total_bytes(self, directory: str) -> tuple[int, int]:
        """Return the free and total bytes of the file system that contains `directory`."""


def replace_file(disk: Disk, directory: str, name: str, content: bytes) -> None:
    """Atomically and durably replace the content of a small file."""
    file = disk.create(f"{directory}/{name}.new")
    try:
        file.write(0, [content])
        file.sync()
    finally:
        file.close()
    disk.rename(f"{directory}/{name}.new", f"{directory}/{name}")
    disk.sync_directory(directory)


def read_file(disk: Disk, path: str) -> bytes:
    file = disk.open(path)
    try:
        return file.read(0, file.get_size_bytes())
    finally:
        file.close()


def _build_sync_error(path: str, error: OSError) -> StoreError:
    return StoreError(f"cannot sync {path}: {error.strerror}; pending writes are not confirmed. Check the disk")


class OsFile:
    """A `File` backed by a file descriptor."""

    def __init__(self, path: str, flags: int) -> None:
        self._path = path
        self._descriptor = os.open(path, flags, 0o600)

    def read(self, offset: int, size_bytes: int) -> bytes:
        data = os.pread(self._descriptor, size_bytes, offset)
        # One system call transfers at most 2 GiB.
        while len(data) < size_bytes and (
            chunk := os.pread(self._descriptor, size_bytes - len(data), offset + len(data))
        ):
            data += chunk
        return data

    def write(self, offset: int, buffers: Sequence[bytes | memoryview]) -> None:
        for start_index in range(0, len(buffers), _BUFFERS_PER_CALL):
            batch = buffers[start_index : start_index + _BUFFERS_PER_CALL]
            end_offset = offset + sum(map(len, batch))
            offset += os.pwritev(self._descriptor, batch, offset)
            while offset < end_offset:
                offset += os.pwrite(self._descriptor, memoryview(b"".join(batch))[offset - end_offset :], offset)

    def allocate(self, size_bytes: int) -> None:
        os.posix_fallocate(self._descriptor, 0, size_bytes)

    def truncate(self, size_bytes: int) -> None:
        os.ftruncate(self._descriptor, size_bytes)

    def get_size_bytes(self) -> int:
        return os.fstat(self._descriptor).st_size

    def sync(self) -> None:
        try:
            os.fdatasync(self._descriptor)
        except OSError as error:
            # Linux marks pages clean after a failed write-back. Drop them, so that recovery reads what is on disk.
            os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
            raise _build_sync_error(self._path, error) from error

    def close(self) -> None:
        os.close(self._descriptor)


class OsDisk:
    """The `Disk` of the operating system."""

    def make_directory(self, path: str) -> None:
        directory = Path(path).absolute()
        if not directory.is_dir():
            self.make_directory(str(directory.parent))
            directory.mkdir(exist_ok=True)
            self.sync_directory(str(directory.parent))

    def list_directory(self, directory: str) -> list[str]:
        try:
            return sorted(entry.name for entry in Path(directory).iterdir())
        except FileNotFoundError, NotADirectoryError:
            return []

    def create(self, path: str) -> File:
        return OsFile(path, os.O_RDWR | os.O_CREAT | os.O_TRUNC)

    def open(self, path: str, writable: bool = False) -> File:
        return OsFile(path, os.O_RDWR if writable else os.O_RDONLY)

    def rename(self, path: str, new_path: str) -> None:
        Path(path).replace(new_path)

    def remove(self, path: str) -> None:
        file = self.open(path)
        try:
            Path(path).unlink()
            should_close_in_background = (
                file.get_size_bytes() > _BACKGROUND_CLOSE_MIN_FILE_BYTES
                and self.get_free_and_total_bytes(str(Path(path).parent))[0] > _BACKGROUND_CLOSE_MIN_FREE_BYTES
            )
        except OSError:
            file.close()
            raise
        # The last close frees the pages and blocks, which takes milliseconds.
        if should_close_in_background:
            threading.Thread(target=file.close).start()
        else:
            file.close()

    def sync_directory(self, directory: str) -> None:
        descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            raise _build_sync_error(directory, error) from error
        finally:
            os.close(descriptor)

    def get_free_and_total_bytes(self, directory: str) -> tuple[int, int]:
        status = os.statvfs(directory)
        return status.f_bavail * status.f_frsize, status.f_blocks * status.f_frsize
