"""Parsing of multicast announcements, and the peer authentication handshake, without network traffic."""

import random

import pytest

from tests.support.discovery import SECRET
from zbroker.config.connector_uris import MulticastGroup
from zbroker.security.peer_auth import PeerAuthClient, PeerAuthConfig, PeerAuthServer
from zbroker.transport.multicast import MAX_SERVICES, MAX_SERVICES_PER_HOST, ServiceRegistry

REMOTE_HOST, OTHER_HOST = "192.0.2.7", "192.0.2.8"
CLIENT_ADDRESS, BROKER_ADDRESS, RELAY_ADDRESS = ("192.0.2.1", 40_000), ("192.0.2.2", 61_616), ("192.0.2.3", 61_616)
CORRECT_SECRET, WRONG_SECRET = PeerAuthConfig(SECRET, False), PeerAuthConfig(SECRET[::-1], False)
NO_SECRET, ALLOW_ANONYMOUS = PeerAuthConfig("", False), PeerAuthConfig("", True)

pytestmark = pytest.mark.usefixtures("local_host")  # is_local_address consults the routing table


def build_packet(uri, state="alive", group="default"):
    return f"{group}.ActiveMQ-4.{state}.%localhost%{uri}".encode()


def discover_uris(data, sender=REMOTE_HOST):
    registry = ServiceRegistry(MulticastGroup())
    registry.handle_packet(data, sender, 0)
    return list(map(str, registry.services))


@pytest.mark.parametrize("uri", ["tcp://name:1", f"nio://{OTHER_HOST}:1?trace=true", "auto://0.0.0.0:1/"])
def test_announcement_resolves_to_its_sender(uri):
    assert discover_uris(build_packet(uri)) == [f"tcp://{REMOTE_HOST}:1"]


@pytest.mark.parametrize(
    "uri",
    ["tcp://localhost:1", "tcp://127.0.0.2:1", "ipc:///run/x", "vm://a:1", "stomp://a:1", "tcp://a:0", "tcp://a:65536"],
)
def test_remote_host_cannot_announce_loopback_or_an_invalid_uri(uri):
    assert discover_uris(build_packet(uri)) == []


def test_local_host_can_announce_loopback(local_host):
    assert discover_uris(build_packet("ssl://localhost:1"), local_host.address) == ["ssl://127.0.0.1:1"]


def test_other_groups_and_malformed_packets_are_ignored():
    assert discover_uris(build_packet("tcp://a:1", group="other")) == []
    random_source = random.Random(1)
    for size in range(len(build_packet("tcp://a:"))):
        assert discover_uris(build_packet("tcp://a:")[:size] + b"\xff" + random_source.randbytes(30)) == []


def test_service_is_removed_by_its_own_host_or_after_ten_missed_announcements():
    registry = ServiceRegistry(MulticastGroup())
    for port in (1, 2):
        registry.handle_packet(build_packet(f"tcp://{REMOTE_HOST}:{port}"), REMOTE_HOST, 0)
    registry.handle_packet(build_packet(f"tcp://{REMOTE_HOST}:1", "dead"), OTHER_HOST, 0)
    registry.handle_packet(build_packet(f"tcp://{REMOTE_HOST}:2", "dead"), REMOTE_HOST, 0)
    registry.remove_expired(4.9)
    assert [service.port for service in registry.services] == [1]
    registry.remove_expired(5)
    assert not registry.services


def test_registry_is_bounded_per_host_and_in_total():
    registry = ServiceRegistry(MulticastGroup())
    for host in range(2, 10):
        for port in range(1, 100):
            registry.handle_packet(build_packet(f"tcp://a:{port}"), f"192.0.2.{host}", 0)
        assert len(registry.services) == min((host - 1) * MAX_SERVICES_PER_HOST, MAX_SERVICES)


def run_handshake(
    client_config,
    broker_config,
    client_endpoints=(CLIENT_ADDRESS, BROKER_ADDRESS),
    broker_endpoints=(CLIENT_ADDRESS, BROKER_ADDRESS),
):
    client, server = (
        PeerAuthClient(client_config, *client_endpoints),
        PeerAuthServer(broker_config, "id", *broker_endpoints),
    )
    response = b"".join(server.receive_data(bytes([byte]))[0] for byte in client.challenge)
    assert server.receive_data(client.verify_response(response) + b"ZBRK") == (b"", b"ZBRK")
    return server.is_trusted


@pytest.mark.parametrize(
    ("client_config", "broker_config", "is_trusted"),
    [
        (CORRECT_SECRET, CORRECT_SECRET, True),
        (NO_SECRET, CORRECT_SECRET, False),
        (NO_SECRET, NO_SECRET, False),
        (ALLOW_ANONYMOUS, CORRECT_SECRET, False),
        (PeerAuthConfig(WRONG_SECRET.secret, True), CORRECT_SECRET, False),
        (NO_SECRET, ALLOW_ANONYMOUS, True),
    ],
)
def test_client_is_trusted_with_the_secret_or_if_anonymous_peers_are_allowed(client_config, broker_config, is_trusted):
    assert run_handshake(client_config, broker_config) is is_trusted


@pytest.mark.parametrize("broker_config", [WRONG_SECRET, NO_SECRET, ALLOW_ANONYMOUS])
def test_client_with_a_secret_rejects_a_broker_without_it(broker_config):
    with pytest.raises(PermissionError):
        run_handshake(CORRECT_SECRET, broker_config)


def test_relayed_handshake_fails():
    with pytest.raises(PermissionError, match="HMAC is invalid"):
        run_handshake(CORRECT_SECRET, CORRECT_SECRET, (CLIENT_ADDRESS, RELAY_ADDRESS), (RELAY_ADDRESS, BROKER_ADDRESS))


def test_reflected_and_replayed_hmacs_are_rejected():
    client = PeerAuthClient(CORRECT_SECRET, CLIENT_ADDRESS, BROKER_ADDRESS)
    first, second = (PeerAuthServer(CORRECT_SECRET, "id", CLIENT_ADDRESS, BROKER_ADDRESS) for _ in range(2))
    response, _ = first.receive_data(client.challenge)
    first.receive_data(response[-32:])
    second.receive_data(client.challenge + client.verify_response(response))
    assert first.is_complete and second.is_complete and not (first.is_trusted or second.is_trusted)
