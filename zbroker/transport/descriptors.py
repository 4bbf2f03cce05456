"""Handles file descriptor exhaustion, which client connections can cause in a worker."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_SPARE_COUNT = 8


def has_free_descriptor() -> bool:
    try:
        os.close(os.eventfd(0))
    except OSError:
        return False
    return True


class SpareDescriptors:
    """Reserves descriptors, and frees them temporarily for operations that must open files."""

    def __init__(self) -> None:
        self._descriptors: list[int] = []
        self._acquire()

    def _acquire(self) -> None:
        with suppress(OSError):  # retried after the next release
            while len(self._descriptors) < _SPARE_COUNT:
                self._descriptors.append(os.eventfd(0))

    @contextmanager
    def release(self) -> Iterator[None]:
        while self._descriptors:
            os.close(self._descriptors.pop())
        try:
            yield
        finally:
            self._acquire()
