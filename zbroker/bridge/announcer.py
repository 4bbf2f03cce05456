"""Announces the listeners that have a `discoveryUri`, while the broker serves clients."""

import asyncio
import logging
import socket
from contextlib import suppress
from time import monotonic

from zbroker.config.connector_uris import parse_multicast_group
from zbroker.config.listeners import ListenerSettings
from zbroker.model.uri import parse_uri
from zbroker.transport.multicast import DiscoveredService, MulticastAnnouncer

_log = logging.getLogger("zbroker")
_MIN_REANNOUNCE_INTERVAL_S = 0.1


class ListenerAnnouncer:
    """Sends periodic `alive` datagrams for each listener between `start` and `stop`, then a `dead` datagram."""

    def __init__(self, listener_uris: list[tuple[ListenerSettings, str]]) -> None:
        self._announcers: list[MulticastAnnouncer] = []
        self._timers: dict[MulticastAnnouncer, asyncio.TimerHandle] = {}
        self._last_logged: dict[MulticastAnnouncer, str] = {}
        self._last_reannounce_s = 0.0
        for listener, uri_text in listener_uris:
            if listener.discovery_uri:
                uri, group = parse_uri(uri_text), parse_multicast_group(parse_uri(listener.discovery_uri))
                self._announcers.append(
                    MulticastAnnouncer(group, uri.scheme, socket.gethostbyname(uri.host), uri.port or 0)
                )

    def is_local_service(self, service: DiscoveredService) -> bool:
        """Whether `service`, which must be on this host, is one of this broker's listeners."""
        return any(
            announcer.port == service.port and announcer.host in (service.host, "0.0.0.0")
            for announcer in self._announcers
        )

    def start(self) -> None:
        for announcer in self._announcers:
            if announcer not in self._timers:
                self._announce_and_reschedule(announcer)

    def announce_now(self) -> None:
        """Announce ahead of schedule, so that a newly discovered broker finds this one without delay."""
        now_s = monotonic()
        if now_s - self._last_reannounce_s >= _MIN_REANNOUNCE_INTERVAL_S:
            self._last_reannounce_s = now_s
            for announcer, timer in list(self._timers.items()):
                timer.cancel()
                self._announce_and_reschedule(announcer)

    def stop(self) -> None:
        while self._timers:
            announcer, timer = self._timers.popitem()
            timer.cancel()
            with suppress(OSError):  # peers then remove the service by timeout
                announcer.announce("dead")

    def _announce_and_reschedule(self, announcer: MulticastAnnouncer) -> None:
        self._timers[announcer] = asyncio.get_running_loop().call_later(
            announcer.get_next_delay_s(), self._announce_and_reschedule, announcer
        )
        try:
            announcer.announce("alive")
            level, log_message = logging.INFO, f"announcing {announcer.uri} in {announcer.group}"
        except OSError as error:
            reason = error.strerror or error
            level, log_message = (
                logging.WARNING,
                f"announcing {announcer.uri} in {announcer.group} to this host only: {reason}",
            )
        if log_message != self._last_logged.get(announcer):
            self._last_logged[announcer] = log_message
            _log.log(level, "%s", log_message)
