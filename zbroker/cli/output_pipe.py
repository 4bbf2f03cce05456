"""Detects whether the process at the other end of a pipe or socket has read what was written to it."""

import fcntl
import os
import select
import stat
import sys
import termios
import time

_MIN_POLL_INTERVAL_S = 0.00002
_MAX_POLL_INTERVAL_S = 0.02


class OutputPipe:
    """The write end of a pipe or socket, with queries for its reader's progress."""

    def __init__(self, descriptor: int, unread_bytes_request: int) -> None:
        self._descriptor = descriptor
        self._unread_bytes_request = unread_bytes_request  # the ioctl request code
        self._poller = select.poll()
        self._poller.register(descriptor, 0)  # POLLERR and POLLHUP are always reported

    def check_open(self) -> None:
        """Raise BrokenPipeError if the reader has closed its end."""
        if self._poller.poll(0):
            raise BrokenPipeError

    def wait_until_read(self) -> None:
        """Raise BrokenPipeError if the reader closes its end first. The kernel has no event for an empty pipe."""
        interval_s = _MIN_POLL_INTERVAL_S
        while True:
            # Poll before counting, since the reader may read and then exit between the two calls.
            is_closed = bool(self._poller.poll(0))
            if not self._count_unread_bytes():
                break
            if is_closed:
                raise BrokenPipeError
            time.sleep(interval_s)
            interval_s = min(interval_s * 2, _MAX_POLL_INTERVAL_S)
        # Closing a socket discards its unread data, and reports that to the writer as POLLERR.
        is_socket = self._unread_bytes_request == termios.TIOCOUTQ
        if is_socket and any(events & select.POLLERR for _, events in self._poller.poll(0)):
            raise BrokenPipeError

    def _count_unread_bytes(self) -> int:
        return int.from_bytes(fcntl.ioctl(self._descriptor, self._unread_bytes_request, bytes(4)), sys.byteorder)


def detect_pipe(descriptor: int) -> OutputPipe | None:
    """Return None for a file or a terminal. Some shells and runtimes connect a pipeline with sockets."""
    mode = os.fstat(descriptor).st_mode
    if stat.S_ISFIFO(mode):
        return OutputPipe(descriptor, termios.FIONREAD)
    return OutputPipe(descriptor, termios.TIOCOUTQ) if stat.S_ISSOCK(mode) else None
