"""Reports the broker's state to systemd, using the protocol of sd_notify(3)."""

import logging
import os
import socket
import time

_log = logging.getLogger("zbroker")
_PINGS_PER_TIMEOUT = 8


class SystemdNotifier:
    """Sends state notifications and watchdog pings to NOTIFY_SOCKET."""

    def __init__(self, address: str = "", watchdog_timeout_s: float = 0.0) -> None:
        """An empty `address` disables notifications."""
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self.watchdog_timeout_s = watchdog_timeout_s
        self.ping_interval_s = watchdog_timeout_s / _PINGS_PER_TIMEOUT
        self._last_ping_s = float("-inf")
        self.is_ready = False  # READY=1 has been sent

    @classmethod
    def from_environment(cls) -> SystemdNotifier:
        timeout_us = os.environ.get("WATCHDOG_USEC", "")
        is_watchdog_enabled = (
            os.environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid()) and timeout_us.isdecimal()
        )
        return cls(os.environ.get("NOTIFY_SOCKET", ""), int(timeout_us) / 1e6 if is_watchdog_enabled else 0.0)

    def notify(self, **fields: object) -> None:
        self.is_ready |= "READY" in fields
        if not self._address:
            return
        text = "".join(f"{name}={' '.join(str(value).split())}\n" for name, value in fields.items())
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket:
                notify_socket.settimeout(1)
                notify_socket.sendto(text.encode(errors="replace"), self._address)
        except OSError as error:
            _log.warning("cannot notify the service manager at NOTIFY_SOCKET: %s", error.strerror or error)

    def ping_watchdog(self) -> None:
        if self.ping_interval_s and time.monotonic() - self._last_ping_s >= self.ping_interval_s:
            self._last_ping_s = time.monotonic()
            self.notify(WATCHDOG=1)
