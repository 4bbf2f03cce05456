"""The interface between the sans-I/O core and the driver that performs its I/O."""

import math
from collections.abc import Callable, Generator
from time import monotonic
from typing import Final, final

from librt.threading import Lock
from mypy_extensions import mypyc_attr

NO_DEADLINE: Final = math.inf


@mypyc_attr(allow_interpreted_subclasses=True)
class DriverInterface:
    """The driver methods that the core calls. `lock` must be held to call them or to access the core's state."""

    def __init__(self) -> None:
        self.lock = Lock()

    def flush(self) -> None:
        """Write every channel's buffered output now."""

    def flush_soon(self) -> None:
        """Schedule a `flush` within about a millisecond, independently of further calls by the application."""

    def wake_waiters(self) -> None:
        """Resume each operation whose WaitCondition became ready without input from the broker."""

    def schedule_callback(self, callback: Callable[[], object]) -> None:
        """Schedule an application callback, which runs without the lock."""


@final
class WaitCondition:
    """Yielded by an operation. The driver flushes, and resumes it once `is_ready()` or at monotonic `deadline_s`."""

    def __init__(self, is_ready: Callable[[], bool], deadline_s: float) -> None:
        self.is_ready = is_ready
        self.deadline_s = deadline_s


type Operation[T] = Generator[WaitCondition, None, T]
"""A generator that may block. A driver runs it with the lock held between waits, and flushes its output."""


def compute_deadline(timeout_s: float | None) -> float:
    if timeout_s is None:
        return NO_DEADLINE
    if not timeout_s >= 0:
        raise ValueError(f"timeout must be None or at least 0 seconds, not {timeout_s}")
    return monotonic() + timeout_s
