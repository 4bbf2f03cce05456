"""A scripted STOMP client for the in-memory broker, for cases that depend on the exact order of events."""

from tests.support.stomp_socket_client import encode_frame
from zbroker.config.listeners import ListenerSettings
from zbroker.protocols.builtin import create_protocol_registry
from zbroker.protocols.transport import Transport


def encode_stomp_frame(command, body="", **headers):
    """An underscore in a lowercase header name stands for a hyphen."""
    named_headers = {name.replace("_", "-") if name.islower() else name: value for name, value in headers.items()}
    return encode_frame(command, named_headers, body, "1.0")


class InMemoryStompClient(Transport):
    """A STOMP client, by default of version 1.2, without a socket. The constructor sends CONNECT with `headers`."""

    def __init__(self, broker, listener=None, **headers):
        super().__init__(listener or ListenerSettings(scheme="stomp"), "127.0.0.1:1", True)
        self._broker = broker
        self._receive_buffer = b""
        self._handler = create_protocol_registry(broker.worker).create_handler("stomp", self)
        self.send_command("CONNECT", **{"accept_version": "1.2", **headers})

    def write(self, chunks):
        self._receive_buffer += b"".join(chunks)

    def send_bytes(self, *frames):
        self._handler.on_data_received(b"".join(frames))
        self._broker.run_until_idle()

    def send_command(self, command, body="", **headers):
        self.send_bytes(encode_stomp_frame(command, body, **headers))

    def pop_frames(self, command):
        """Return the headers and body of each `command` frame since the last call, and discard other frames."""
        received, self._receive_buffer = self._receive_buffer, b""
        frames = [text.partition("\n\n") for text in received.decode().split("\0\n")]
        return [
            (dict(line.split(":", 1) for line in head.split("\n")[1:]), body)
            for head, _, body in frames
            if head.startswith(command + "\n")
        ]

    def pop_bodies(self):
        return [body.strip() for _, body in self.pop_frames("MESSAGE")]

    def disconnect(self):
        self._handler.on_eof()
        self._broker.run_until_idle()
