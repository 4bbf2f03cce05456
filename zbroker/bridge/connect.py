"""Opens the remote and local sockets of an outbound link. Every function blocks, and raises OSError on failure."""

import socket
import ssl
from collections.abc import Callable
from contextlib import ExitStack
from time import monotonic

from zbroker.client.socket_connect import SocketOptions, connect_tcp_socket, connect_unix_socket
from zbroker.config.connector_uris import PeerAddress
from zbroker.protocols.link.parser import CONNECT_BYTE
from zbroker.security.peer_auth import PEER_AUTH_TIMEOUT_S, RESPONSE_BYTES, PeerAuthClient, PeerAuthConfig

_LOCAL_SOCKET_OPTIONS = SocketOptions(buffer_bytes=0, timeout_ms=5000)

type TlsContextFactory = Callable[[PeerAddress], ssl.SSLContext]


def connect_to_broker(address: PeerAddress, tls_context_factory: TlsContextFactory) -> socket.socket:
    options = SocketOptions(address.socket_buffer_bytes, address.timeout_ms)
    if address.scheme == "ipc":
        return connect_unix_socket(address.host, options)
    sock = connect_tcp_socket(address.host, address.port, options, address.no_delay, address.keep_alive)
    if address.scheme == "tcp":
        return sock
    with sock:  # wrap_socket detaches the descriptor, so this closes it only on failure
        return tls_context_factory(address).wrap_socket(sock, server_hostname=address.host)


def authenticate_peer(sock: socket.socket, auth_config: PeerAuthConfig) -> bytes:
    """Run the challenge-response handshake, and return the remote broker's identity."""
    challenge = PeerAuthClient(auth_config, sock.getsockname(), sock.getpeername())
    deadline_s = monotonic() + PEER_AUTH_TIMEOUT_S
    sock.sendall(challenge.challenge)
    response = b""
    while len(response) < RESPONSE_BYTES:
        sock.settimeout(max(deadline_s - monotonic(), 0.001))
        if not (chunk := sock.recv(RESPONSE_BYTES - len(response))):
            break
        response += chunk
    sock.sendall(challenge.verify_response(response))
    return challenge.identity


def connect_to_worker(local_socket_path: str, connector_index: int, address: PeerAddress) -> socket.socket:
    """Connect to the local socket. The worker that accepts runs the link protocol with the broker at `address`."""
    uri = str(address).encode()
    with ExitStack() as cleanup:
        sock = cleanup.enter_context(connect_unix_socket(local_socket_path, _LOCAL_SOCKET_OPTIONS))
        sock.sendall(
            bytes([CONNECT_BYTE]) + connector_index.to_bytes(4, "little") + len(uri).to_bytes(2, "little") + uri
        )
        cleanup.pop_all()
    return sock
