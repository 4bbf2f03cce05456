"""Supervises the admin and bridge processes."""

import logging
import time
from collections.abc import Callable
from typing import Final

from zbroker.process.control_channel import ChildStatus, ControlChannel, ControlCommand
from zbroker.runtime.child_process import ChildProcess, list_open_descriptors
from zbroker.transport.bound_listener import BoundListener

_log: Final = logging.getLogger("zbroker")
_INITIAL_RESTART_DELAY_S: Final = 0.1
_MAX_RESTART_DELAY_S: Final = 30.0
_MAX_START_DELAY_S: Final = 1.0
_STOP_TIMEOUT_S: Final = 2.0


class AuxiliaryProcess:
    """Starts one auxiliary process, and restarts it with exponential backoff.

    It holds no messages, so it restarts independently while the broker keeps serving.
    """

    def __init__(self, role: str, main: Callable[[ControlChannel], None], listeners: list[BoundListener]) -> None:
        self.child: ChildProcess | None = None
        self._role = role
        self._main = main
        self._listener_descriptors = {bound.socket.fileno() for bound in listeners}
        self._restart_delay_s = 0.0
        self._started_s = 0.0
        # Its imports would slow the workers' startup, but it must report the state during a long recovery.
        self.start_due_s = time.monotonic() + _MAX_START_DELAY_S

    def get_descriptors(self) -> set[int]:
        return self._listener_descriptors | ({self.child.fileno()} if self.child else set())

    def start_if_due(self, is_broker_ready: bool) -> None:
        now_s = time.monotonic()
        if self.child is None and (now_s >= self.start_due_s or (is_broker_ready and not self._restart_delay_s)):
            self._started_s = now_s
            self.child = ChildProcess(self._role, self._main, list_open_descriptors() - self._listener_descriptors)

    def receive_status(self) -> None:
        assert self.child is not None
        status, reason = self.child.channel.receive()
        if status is ChildStatus.READY:
            self.child.last_status = ChildStatus.READY
            return
        self.child.wait(_STOP_TIMEOUT_S)
        exit_description = self.child.kill_and_reap()
        self.child = None
        now_s = time.monotonic()
        if now_s - self._started_s > _MAX_RESTART_DELAY_S:
            self._restart_delay_s = 0.0
        self._restart_delay_s = min(self._restart_delay_s * 2 or _INITIAL_RESTART_DELAY_S, _MAX_RESTART_DELAY_S)
        self.start_due_s = now_s + self._restart_delay_s
        _log.error(
            "%s %s; restarting it in %.1f s",
            self._role,
            f"failed: {reason}" if reason else exit_description,
            self._restart_delay_s,
        )

    def stop(self) -> None:
        if self.child is not None:
            if self.child.last_status:
                self.child.channel.send(ControlCommand.EXIT)
                self.child.wait(_STOP_TIMEOUT_S)
            self.child.kill_and_reap()
            self.child = None
