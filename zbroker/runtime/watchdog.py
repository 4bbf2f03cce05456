"""Detects and kills hung child processes."""

import logging
import time
from contextlib import suppress
from pathlib import Path

from zbroker.runtime.child_process import ChildProcess

_log = logging.getLogger("zbroker")
_POLL_INTERVAL_S = 0.25
# A longer gap between polls means that the machine or service was suspended, including the children.
_MAX_ELAPSED_S = 1.5
_UNRESPONSIVE_THRESHOLD_S = 2.0
_FUSE_WAIT_CHANNEL = "request_wait_answer"  # unlike other disk waits, it has process state S and not D


class Watchdog:
    """Kills a child that records no heartbeat for `timeout_s`, unless it is still starting or is doing disk I/O."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._last_poll_s = time.monotonic()
        self._unresponsive_s: dict[ChildProcess, float] = {}
        self._io_counters: dict[ChildProcess, str] = {}

    def check_children(self, children: list[ChildProcess]) -> None:
        now_s = time.monotonic()
        if now_s - self._last_poll_s < _POLL_INTERVAL_S:
            return
        elapsed_s = min(now_s - self._last_poll_s, _MAX_ELAPSED_S)
        self._last_poll_s = now_s
        self._unresponsive_s = {
            child: 0.0 if self._is_making_progress(child) else self._unresponsive_s.get(child, 0.0) + elapsed_s
            for child in children
            if child.last_status  # startup, including recovery, has no timeout
        }
        self._io_counters = {
            child: io_counters for child, io_counters in self._io_counters.items() if child in self._unresponsive_s
        }
        for child, unresponsive_s in self._unresponsive_s.items():
            if unresponsive_s - elapsed_s < self._timeout_s <= unresponsive_s:
                _log.error("%s has not responded for %.0f s (hang_timeout_ms); killing it", child.role, unresponsive_s)
                child.kill()

    def are_responsive(self, children: list[ChildProcess]) -> bool:
        return all(self._unresponsive_s.get(child, 0.0) < _UNRESPONSIVE_THRESHOLD_S for child in children)

    def _is_making_progress(self, child: ChildProcess) -> bool:
        if child.channel.consume_heartbeat():
            return True
        if not self._unresponsive_s.get(child):  # probably between two heartbeats
            return False
        proc_directory = Path(f"/proc/{child.pid}")
        with suppress(OSError):  # the process has exited, or the kernel lacks this file
            if (proc_directory / "stat").read_text().rpartition(")")[2].split()[0] == "D":
                return True
        with suppress(OSError):
            if (proc_directory / "wchan").read_text() == _FUSE_WAIT_CHANNEL:
                return True
        with suppress(OSError):
            io_counters = (proc_directory / "io").read_text().partition("read_bytes")[2]
            previous_counters, self._io_counters[child] = self._io_counters.get(child, io_counters), io_counters
            return io_counters != previous_counters
        return False
