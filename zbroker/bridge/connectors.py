"""Network connectors: each maintains an outbound link to every configured or discovered broker."""

import asyncio
import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

from msgspec.structs import replace

from zbroker.bridge.announcer import ListenerAnnouncer
from zbroker.bridge.connect import authenticate_peer
from zbroker.bridge.connector_log import ConnectorLog
from zbroker.bridge.outbound_link import AlreadyLinkedError, BridgeContext, OutboundLink
from zbroker.config.connector_uris import DiscoveryTarget, PeerTarget
from zbroker.security.peer_auth import PeerAuthConfig
from zbroker.transport.multicast import MAX_SERVICES, DiscoveredService, MulticastListener, is_local_address

_log = logging.getLogger("zbroker")


class StaticConnector:
    """Maintains a link to each peer in a `static:` URI."""

    error = ""

    def __init__(self, context: BridgeContext, connector_index: int, peers: list[PeerTarget]) -> None:
        self._links = [OutboundLink(context, connector_index, peer, ConnectorLog()) for peer in peers]
        for link in self._links:
            _log.info("establishing a network connection to %s", " or ".join(map(str, link.peer.addresses)))
            link.thread.start()

    def list_links(self) -> list[OutboundLink]:
        return self._links


class DiscoveryConnector:
    """Maintains a link to each broker that announces itself in a multicast group."""

    def __init__(
        self,
        context: BridgeContext,
        connector_index: int,
        discovery: DiscoveryTarget,
        auth_config: PeerAuthConfig,
        announcer: ListenerAnnouncer,
    ) -> None:
        self.error = ""
        self._context = context
        self._connector_index = connector_index
        self._discovery = discovery
        self._auth_config = auth_config
        self._announcer = announcer
        self._loop = asyncio.get_running_loop()
        self._multicast_listener: MulticastListener | None = None
        self._links: dict[DiscoveredService, OutboundLink] = {}
        self._ignored_services: dict[DiscoveredService, bool] = {}  # True if ignored because it is on another host
        self._linked_identities: set[bytes] = set()
        self._lock = threading.Lock()
        self._connector_log = ConnectorLog()  # shared, since announcements determine the number of links
        scope_text = " on this host only, since network.secret is not set" if auth_config.is_local_only else ""
        _log.info("discovering brokers in %s%s", discovery.group, scope_text)
        self._on_timer()

    def list_links(self) -> list[OutboundLink]:
        return list(self._links.values())

    def _on_timer(self) -> None:
        group = self._discovery.group
        self._loop.call_later(group.interval_ms / 1000, self._on_timer)
        if self._multicast_listener is None:
            try:
                self._multicast_listener = MulticastListener(group)
            except OSError as error:
                self._set_error(f"cannot listen: {error.strerror}")
                return
            self._loop.add_reader(self._multicast_listener.fileno(), self._on_readable, self._multicast_listener)
        self._multicast_listener.refresh_membership(monotonic())
        self._reconcile_links(self._multicast_listener)

    def _on_readable(self, listener: MulticastListener) -> None:
        previous_change_count = listener.registry.change_count
        listener.receive_packets(monotonic())
        if listener.registry.change_count != previous_change_count:
            self._reconcile_links(listener)

    def _reconcile_links(self, listener: MulticastListener) -> None:
        services = listener.registry.services
        # `dead` datagrams can be forged and multicast is lossy, so only a heartbeat timeout closes a connected link.
        for service, link in list(self._links.items()):
            if service not in services and link.status.state != "connected":
                link.stop_event.set()
            if link.stop_event.is_set() and not link.thread.is_alive():
                del self._links[service]
                self._context.on_status_changed()
        self._ignored_services = {
            service: is_remote for service, is_remote in self._ignored_services.items() if service in services
        }
        for service in services:
            if service not in self._links and service not in self._ignored_services:
                self._on_service_discovered(service)
        remote_services = [service for service, is_remote in self._ignored_services.items() if is_remote]
        ignored_error = (
            "ignoring brokers on other hosts; give all the same network.secret, or set network.anonymous_peers"
        )
        self._set_error(listener.join_error or (ignored_error if remote_services else ""))

    def _on_service_discovered(self, service: DiscoveredService) -> None:
        is_local = is_local_address(service.host)
        if is_local and self._announcer.is_local_service(service):
            self._ignored_services[service] = False
        elif self._auth_config.is_local_only and not is_local:
            self._ignored_services[service] = True
        elif len(self._links) < MAX_SERVICES:
            self._connector_log.write(f"discovered {service}; establishing a network connection", logging.INFO)
            peer = PeerTarget(
                (replace(self._discovery.address_template, **service._asdict()),), self._discovery.reconnect_policy
            )
            link = self._links[service] = OutboundLink(
                self._context, self._connector_index, peer, self._connector_log, self._verify_peer
            )
            link.thread.start()
            self._announcer.announce_now()
            self._context.on_status_changed()

    @contextmanager
    def _verify_peer(self, sock: socket.socket) -> Iterator[None]:
        identity = authenticate_peer(sock, self._auth_config)
        with self._lock:
            if identity in self._linked_identities:
                raise AlreadyLinkedError("already linked to that broker through another of its listeners")
            self._linked_identities.add(identity)
        try:
            yield
        finally:
            self._linked_identities.remove(identity)

    def _set_error(self, error: str) -> None:
        if error != self.error:
            self.error = error
            self._context.on_status_changed()
            if error:
                self._connector_log.write(f"{self._discovery.group}: {error}")
