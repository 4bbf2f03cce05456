"""Helpers for the tests of network connectors, multicast discovery and ActiveMQ interoperability."""

import json
import os
import re
import shutil
import socket
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.broker import TIMEOUT_S
from tests.support.paths import REPOSITORY_ROOT

DOCS_DIRECTORY = REPOSITORY_ROOT / "docs"
ACTIVEMQ_LIB_DIRECTORY = Path(os.environ.get("ACTIVEMQ_LIB", "/usr/share/activemq/lib"))
JAVA_COMMAND = ["java", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"]
SECRET = "0123456789abcdef" * 2
FAST_MULTICAST_URI = "multicast://default?keepAliveInterval=50"
DISCOVERY_LISTEN_OPTIONS = f"?discoveryUri={FAST_MULTICAST_URI}"

requires_java = pytest.mark.skipif(
    not (shutil.which("javac") and any(ACTIVEMQ_LIB_DIRECTORY.glob("activemq-broker*.jar"))),
    reason=f"needs a JDK, and ActiveMQ in {ACTIVEMQ_LIB_DIRECTORY}: install Debian's activemq, or set ACTIVEMQ_LIB",
)


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS_DIRECTORY / page).read_text(), re.DOTALL)


def build_network_config(*uris, secret="", anonymous=False, **connector):
    """Return TOML settings with one connector for each of `uris`."""
    text = f"[network]\nsecret = {json.dumps(secret)}\nanonymous_peers = {json.dumps(anonymous)}\n"
    fields = "".join(f"{name} = {json.dumps(value)}\n" for name, value in connector.items())
    return text + "".join(f"[[network.connectors]]\nuri = {json.dumps(uri)}\n{fields}" for uri in uris)


def read_connector_status(broker):
    with suppress(FileNotFoundError):
        return json.loads((broker.data_directory / "run" / "connectors.json").read_text())
    return [{"peers": [], "error": ""}]


def read_peer_states(broker):
    return {
        peer["address"]: peer["state"] for connector in read_connector_status(broker) for peer in connector["peers"]
    }


def accept_connection(server):
    server.settimeout(TIMEOUT_S)
    stream, _ = server.accept()
    stream.settimeout(TIMEOUT_S)
    return stream


def read_bytes(stream, size_bytes=None):
    """Read `size_bytes`, or until EOF if that is None."""
    data = bytearray()
    with suppress(ConnectionResetError):
        while len(data) != size_bytes and (chunk := stream.recv((size_bytes or len(data) + 65_536) - len(data))):
            data += chunk
    return bytes(data)


def send_announcement(uri, state="alive"):
    """Call only inside a test network namespace, since it sends multicast."""
    with socket.socket(type=socket.SOCK_DGRAM) as sender:
        sender.sendto(f"default.ActiveMQ-4.{state}.%localhost%{uri}".encode(), ("239.255.2.3", 6155))


def receive_bodies(consumer, message_count):
    bodies = []
    for _ in range(message_count):
        with consumer.receive(timeout=TIMEOUT_S) as message:
            bodies.append(message.body)
    return bodies
