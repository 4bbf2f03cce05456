"""Opens a socket to a broker, for a client or a network connector. The functions block, and raise OSError."""

import socket
from contextlib import ExitStack
from typing import NamedTuple


class SocketOptions(NamedTuple):
    """Buffer size and connect timeout of an outgoing socket."""

    buffer_bytes: int  # 0 leaves the kernel's autotuning on
    timeout_ms: int  # 0 disables the timeout


def connect_unix_socket(path: str, options: SocketOptions) -> socket.socket:
    return _connect_socket(socket.AF_UNIX, path, options)


def connect_tcp_socket(host: str, port: int, options: SocketOptions, no_delay: bool, keep_alive: bool) -> socket.socket:
    try:
        address_infos = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except UnicodeError:
        raise OSError("invalid host name") from None
    last_error = OSError("the host has no address")
    for family, _, _, _, address in address_infos:
        try:
            sock = _connect_socket(family, address, options)
        except OSError as error:
            last_error = error
            continue
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, no_delay)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, keep_alive)
        return sock
    raise last_error


def _connect_socket(family: int, address: str | tuple[object, ...], options: SocketOptions) -> socket.socket:
    with ExitStack() as cleanup:
        sock = cleanup.enter_context(socket.socket(family))
        if options.buffer_bytes:  # before connecting, when TCP negotiates the window scale
            for option in (socket.SO_SNDBUF, socket.SO_RCVBUF):
                sock.setsockopt(socket.SOL_SOCKET, option, options.buffer_bytes)
        sock.settimeout(options.timeout_ms / 1000 or None)
        sock.connect(address)
        if sock.getsockname() == sock.getpeername():  # TCP self-connect: the ephemeral port equals the target port
            raise ConnectionRefusedError("Connection refused")
        cleanup.pop_all()
    return sock
