"""Spawns the process of an embedded broker."""

import json
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from typing import NamedTuple

# The application's sys.path is appended, so that its modules cannot shadow those that the broker needs.
_BOOTSTRAP_CODE = "import sys; sys.path += sys.argv[1:]; from zbroker.runtime.embedded import main; main()"
_MAX_REASON_CHARACTERS = 4000
_EXIT_TIMEOUT_S = 5.0


class LaunchConfig(NamedTuple):
    """The configuration that a client passes to the embedded broker that it starts."""

    config: str | None  # path of a configuration file
    settings: dict[str, object]  # top-level settings, which override the file


class EmbeddedBrokerProcess:
    """An embedded broker's supervisor process.

    It is a new interpreter, because fork is unsafe with threads, in a new session, which Ctrl-C does not reach.
    """

    def __init__(self, launch_config: LaunchConfig, listener: socket.socket) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOTSTRAP_CODE, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
        startup_message = json.dumps({"listener": listener.fileno(), **launch_config._asdict()}).encode() + b"\n"
        self._stderr_output = b""
        self._reaper_thread = threading.Thread(
            target=self._wait_for_exit, args=(startup_message,), name="zbroker embedded", daemon=True
        )
        self._reaper_thread.start()

    def _wait_for_exit(self, startup_message: bytes) -> None:
        with suppress(OSError):
            _, self._stderr_output = self._process.communicate(startup_message)

    def get_failure_reason(self) -> str:
        """Wait for the process to exit, and return its standard error or its exit status."""
        self._reaper_thread.join(_EXIT_TIMEOUT_S)
        stderr_text = self._stderr_output.decode(errors="replace").strip()[-_MAX_REASON_CHARACTERS:]
        return stderr_text or f"the process exited with status {self._process.returncode}"
