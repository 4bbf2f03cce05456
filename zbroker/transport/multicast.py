"""Multicast discovery in ActiveMQ's format: `GROUP.ActiveMQ-4.alive.%localhost%URI`, or `dead`.

Packets are unauthenticated, so one can announce only a port on its sender's host. `security.peer_auth` then
authenticates the broker at that port.
"""

import errno
import random
import re
import socket
import struct
from collections import Counter
from contextlib import suppress
from ipaddress import IPv4Address
from typing import NamedTuple

from zbroker.config.connector_uris import OUTBOUND_SCHEMES, MulticastGroup

MAX_SERVICES = 256
MAX_SERVICES_PER_HOST = 64
_MAX_MISSED_ANNOUNCEMENTS = 10
_MAX_PACKET_BYTES = 8192
_MAX_PACKETS_PER_READ = 256
_IP_MULTICAST_ALL = 49
_ANY_ADDRESS = "0.0.0.0"
_LOOPBACK_ADDRESS = "127.0.0.1"
_ANNOUNCEMENT_PATTERN = re.compile(
    rb"(alive|dead)\.%[^%]*%([a-z+]{1,16})://([\w.-]{1,255}):([0-9]{1,5})(?:[/?].*)?", re.DOTALL
)


class DiscoveredService(NamedTuple):
    """The address of a broker listener that was announced by multicast."""

    scheme: str  # tcp or ssl
    host: str  # an IPv4 address
    port: int

    def __str__(self) -> str:
        return f"{self.scheme}://{self.host}:{self.port}"


def is_local_address(address: str) -> bool:
    return IPv4Address(address).is_loopback or _get_source_address(address) == address


def _get_source_address(address: str) -> str | None:
    with socket.socket(type=socket.SOCK_DGRAM) as probe, suppress(OSError):
        probe.connect((address, 9))  # sends nothing
        return str(probe.getsockname()[0])
    return None


def _build_packet_prefix(group: MulticastGroup) -> bytes:
    return f"{group.name}.ActiveMQ-4.".encode()


def _build_membership_request(group: MulticastGroup, interface_address: str, interface_name: str) -> bytes:
    """Return an ip_mreqn struct. If address and name are both empty, the routing table selects the interface."""
    interface_index = socket.if_nametoindex(interface_name) if interface_name else 0
    return (
        socket.inet_aton(group.address)
        + socket.inet_aton(interface_address or _ANY_ADDRESS)
        + struct.pack("i", interface_index)
    )


def _join_group(membership_socket: socket.socket, request: bytes) -> None:
    try:
        membership_socket.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, request)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:  # the socket is already a member
            raise


class MulticastAnnouncer:
    """Announces one listener. The route is looked up for each packet, because the host may change networks."""

    def __init__(self, group: MulticastGroup, scheme: str, host: str, port: int) -> None:
        self.group = group
        self.uri = ""  # as last announced
        self._scheme = scheme
        self.host = host  # an IPv4 address, or 0.0.0.0 for all
        self.port = port
        self._membership_socket = socket.socket(type=socket.SOCK_DGRAM)

    def get_next_delay_s(self) -> float:
        # Clients select the first broker announced, so jitter keeps one broker from always being first.
        return self.group.interval_ms / 1000 * random.uniform(0.8, 1)

    def announce(self, state: str) -> None:
        """Send `state`, "alive" or "dead". On failure, announce on loopback instead and raise OSError."""
        try:
            self._send_announcement(state, self.group.interface_address, self.group.interface_name)
        except OSError:
            self._send_announcement(state, _LOOPBACK_ADDRESS, "")
            raise

    def _send_announcement(self, state: str, interface_address: str, interface_name: str) -> None:
        group, host = self.group, self.host
        is_loopback = IPv4Address(host).is_loopback
        with socket.socket(type=socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as send_socket:
            send_socket.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_TTL, 0 if is_loopback else group.ttl)
            interface = _build_membership_request(group, interface_address, interface_name)
            send_socket.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_IF, interface)
            if is_loopback:
                # Linux confines a packet with TTL 0 to the host only while the host is a group member.
                _join_group(self._membership_socket, interface)
            else:
                send_socket.bind((host, 0))  # receivers connect to the packet's source address
            send_socket.connect((group.address, group.port))
            self.uri = f"{self._scheme}://{host if is_loopback else send_socket.getsockname()[0]}:{self.port}"
            send_socket.send(_build_packet_prefix(group) + f"{state}.%localhost%{self.uri}".encode())


class ServiceRegistry:
    """The announced services of one group. At MAX_SERVICES, new ones are ignored until others expire."""

    def __init__(self, group: MulticastGroup) -> None:
        self.services: dict[DiscoveredService, float] = {}  # expiry times, in seconds
        self.change_count = 0
        self._packet_prefix = _build_packet_prefix(group)
        self._ttl_s = group.interval_ms / 1000 * _MAX_MISSED_ANNOUNCEMENTS
        self._service_counts_by_host: Counter[str] = Counter()

    def handle_packet(self, packet: bytes, sender_address: str, now_s: float) -> None:
        match = (
            _ANNOUNCEMENT_PATTERN.fullmatch(packet, len(self._packet_prefix))
            if packet.startswith(self._packet_prefix)
            else None
        )
        if match is None:
            return
        state, scheme, announced_host, port = (part.decode() for part in match.groups())
        host = _resolve_announced_host(announced_host, sender_address)
        if host is None or scheme not in OUTBOUND_SCHEMES or not 0 < int(port) <= 65_535:
            return
        service = DiscoveredService(OUTBOUND_SCHEMES[scheme], host, int(port))
        if state == "dead":
            self._remove_service(service)
        elif service in self.services:
            self.services[service] = now_s + self._ttl_s
        elif len(self.services) < MAX_SERVICES and self._service_counts_by_host[host] < MAX_SERVICES_PER_HOST:
            self.change_count += 1
            self._service_counts_by_host[host] += 1
            self.services[service] = now_s + self._ttl_s

    def remove_expired(self, now_s: float) -> None:
        for service in [service for service, expiry_s in self.services.items() if expiry_s <= now_s]:
            self._remove_service(service)

    def _remove_service(self, service: DiscoveredService) -> None:
        if self.services.pop(service, None) is not None:
            self.change_count += 1
            self._service_counts_by_host[service.host] -= 1
            if not self._service_counts_by_host[service.host]:
                del self._service_counts_by_host[service.host]


def _resolve_announced_host(announced_host: str, sender_address: str) -> str | None:
    """Return `sender_address`, or the announced loopback address if the sender is local. Does no DNS lookup."""
    with suppress(ValueError):
        if (address := IPv4Address(_LOOPBACK_ADDRESS if announced_host == "localhost" else announced_host)).is_loopback:
            return str(address) if is_local_address(sender_address) else None
    # The kernel drops remote packets with a local source address, except 0.0.0.0, which would connect to this host.
    return None if sender_address == _ANY_ADDRESS else sender_address


class MulticastListener:
    """Receives announcements into `registry`.

    Call `receive_packets` when the socket is readable, and `refresh_membership` once per announcement interval.
    """

    def __init__(self, group: MulticastGroup) -> None:
        """Raises OSError."""
        self.registry = ServiceRegistry(group)
        self.join_error = ""  # set while only local announcements can be received
        self._group = group
        self._socket = socket.socket(type=socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        try:
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self._socket.setsockopt(socket.IPPROTO_IP, _IP_MULTICAST_ALL, 0)
            self._socket.bind((group.address, group.port))  # excludes unicast packets
            _join_group(self._socket, _build_membership_request(group, _LOOPBACK_ADDRESS, ""))
        except OSError:
            self._socket.close()
            raise
        self.refresh_membership(0.0)

    def fileno(self) -> int:
        return self._socket.fileno()

    def receive_packets(self, now_s: float) -> None:
        with suppress(BlockingIOError):
            for _ in range(_MAX_PACKETS_PER_READ):
                packet, (sender_address, _) = self._socket.recvfrom(_MAX_PACKET_BYTES)
                self.registry.handle_packet(packet, sender_address, now_s)

    def refresh_membership(self, now_s: float) -> None:
        """Remove expired services and rejoin the group, because the network interfaces may have changed."""
        group = self._group
        self.registry.remove_expired(now_s)
        try:
            _join_group(
                self._socket,
                _build_membership_request(
                    group, group.interface_address, group.join_interface_name or group.interface_name
                ),
            )
            self.join_error = ""
        except OSError as error:
            self.join_error = (
                f"cannot receive announcements from other hosts ({error.strerror or error}); "
                f"is there a route to {group.address}?"
            )

    def close(self) -> None:
        self._socket.close()
