"""A scripted native client, connected in memory to a one-worker broker."""

import struct

import cbor2
import pytest

from tests.support.openwire_client import InMemoryBroker
from zbroker.config.listeners import ListenerSettings
from zbroker.protocols.builtin import create_protocol_registry
from zbroker.protocols.native import frames
from zbroker.protocols.native.rows import RowReader, RowWriter
from zbroker.protocols.transport import Transport


class InMemoryNativeClient(Transport):
    """A native client without a socket. `parse_frames` returns each item, followed by the (tag, body) of its rows."""

    def __init__(self, broker):
        super().__init__(ListenerSettings("tcp"), "test", True)
        self.broker = broker
        self.written = b""
        self.is_closed = False
        self.handler = create_protocol_registry(broker.worker).create_handler("native", self, "unused")

    def write(self, chunks):
        self.written += b"".join(chunks)

    def close(self, should_flush):
        self.is_closed = True

    def send_bytes(self, data):
        self.handler.on_data_received(data)
        self.broker.run_until_idle()
        return self

    @staticmethod
    def encode_frame(*item, rows=b""):
        return frames.encode_frame_header(list(item), len(rows)) + rows

    @classmethod
    def encode_handshake(cls, name="c", idle_timeout_ms=0):
        """Log in, and open producer 1."""
        login = cls.encode_frame(frames.LOGIN, 1, name, "", "", "", False, idle_timeout_ms)
        return frames.PREFACE + login + cls.encode_frame(frames.OPEN_PRODUCER, 2, 1, None)

    @classmethod
    def encode_send(cls, *bodies, headers=None, properties=b"", timestamp_ms=0, request=3):
        fields = {"destination": "q", "kind": 0, "persistent": True, "priority": 4} | (headers or {})
        writer = RowWriter()
        for sequence, body in enumerate(bodies, 1):
            encoded = cbor2.dumps([*fields.values(), None, None, None, None, 0])
            writer.add_row(encoded, properties, timestamp_ms, 0, sequence, body)
        return cls.encode_frame(frames.SEND, request, 1, 0, rows=b"".join(writer.finish()))

    @classmethod
    def encode_subscribe(cls, queue="q"):
        return cls.encode_frame(frames.SUBSCRIBE, 4, 1, queue, "", "", None, 0, False, False, False, False)

    def parse_frames(self):
        items, offset = [], frames.PREFACE_BYTES
        while offset < len(self.written):
            item_bytes, rows_bytes = struct.unpack_from("<II", self.written, offset)
            rows_offset = offset + 8 + item_bytes
            items.append(cbor2.loads(self.written[offset + 8 : rows_offset]) if item_bytes else [])
            offset = rows_offset + rows_bytes
            reader = RowReader(self.written, rows_offset, offset)
            while reader.read_row():
                items[-1].append((reader.tag, reader.body))
        return items

    def list_deliveries(self):
        return [row for item in self.parse_frames() if item[:1] == [frames.DELIVER] for row in item[2:]]

    def list_bodies(self):
        return [body for _, body in self.list_deliveries()]


@pytest.fixture(scope="session")
def create_client():
    """Return a function that connects a client to the given broker, or to a new one."""

    def create_native_client(broker=None):
        return InMemoryNativeClient(broker or InMemoryBroker())

    return create_native_client
