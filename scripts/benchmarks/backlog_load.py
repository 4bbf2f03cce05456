"""A STOMP client that sends and parses in batches, so that the broker is the bottleneck."""

import re
import socket
from collections.abc import Callable
from typing import Self

SIZE_BYTES = 1024
PERSISTENT = "persistent:true\n"
_TIMEOUT_S = 120
_BATCH_MESSAGES = 500
_NUMBER_PATTERN = re.compile(rb"\n\n(\d{10})")


class BatchStompClient:
    """One STOMP connection that sends numbered messages, and verifies the order of those that it receives."""

    def __init__(self, port: int) -> None:
        self._socket = socket.create_connection(("127.0.0.1", port), _TIMEOUT_S)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._buffer = b""
        self._write_frame("CONNECT\naccept-version:1.2\nhost:/\n")
        self._expect_frame(b"CONNECTED")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()

    def _write_frame(self, head: str) -> None:
        self._socket.sendall(f"{head}\n\0".encode())

    def _read_frames(self) -> bytes:
        """Return all complete frames received so far, blocking until there is at least one."""
        data = self._buffer
        while not (end := data.rfind(b"\0") + 1):
            if not (chunk := self._socket.recv(1 << 20)):
                raise RuntimeError("the broker closed the connection")
            data += chunk
        self._buffer = data[end:]
        return data[:end]

    def _expect_frame(self, command: bytes) -> None:
        frame, _, remainder = self._read_frames().partition(b"\0")
        self._buffer = remainder + self._buffer
        if not frame.lstrip().startswith(command):
            raise RuntimeError(f"expected {command!r}, got {frame[:300]!r}")

    def send(self, destination: str, numbers: range, headers: str = "", size_bytes: int = SIZE_BYTES) -> None:
        """Send one message per number, without waiting for receipts."""
        frame = f"SEND\ndestination:{destination}\ncontent-length:{size_bytes}\n{headers}\n%010d".encode()
        frame += b"x" * (size_bytes - 10) + b"\0"
        for first in range(0, len(numbers), _BATCH_MESSAGES):
            self._socket.sendall(b"".join([frame % number for number in numbers[first : first + _BATCH_MESSAGES]]))

    def send_confirmed(self, destination: str, numbers: range, headers: str = "") -> None:
        self.send(destination, numbers[:-1], headers)
        self.send(destination, numbers[-1:], headers + "receipt:1\n")
        self._expect_frame(b"RECEIPT")

    def subscribe(self, destination: str, headers: str = "") -> None:
        self._write_frame(f"SUBSCRIBE\nid:1\ndestination:{destination}\nack:client\nreceipt:1\n{headers}")
        self._expect_frame(b"RECEIPT")

    def wait_for_message(self) -> None:
        frames = self._read_frames()
        self._buffer = frames + self._buffer

    def consume(self, numbers: range, on_progress: Callable[[int], None] = lambda _: None) -> None:
        """Receive and acknowledge exactly the messages in `numbers`, in order."""
        count = 0
        while count < len(numbers):
            frames = self._read_frames()
            received_numbers = list(map(int, _NUMBER_PATTERN.findall(frames)))
            if not received_numbers or received_numbers != list(numbers[count : count + len(received_numbers)]):
                raise RuntimeError(f"expected message {numbers[count]} and those after it, got {frames[:300]!r}")
            count += len(received_numbers)
            id_offset = frames.rindex(b"\nack:") + 5
            receipt = "receipt:1\n" if count == len(numbers) else ""
            self._write_frame(f"ACK\nid:{frames[id_offset : frames.index(b'\n', id_offset)].decode()}\n{receipt}")
            on_progress(count)
        self._expect_frame(b"RECEIPT")
