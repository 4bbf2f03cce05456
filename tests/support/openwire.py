"""Encodes and decodes OpenWire frames for tests that act as the client."""

import io

from librt.strings import BytesWriter

from zbroker.protocols.openwire import commands
from zbroker.protocols.openwire.decoder import StructView
from zbroker.protocols.openwire.encoder import write_frame

DEFAULT_PRODUCER_ID = commands.PRODUCER_ID.build_struct(connection_id="ID:test", session_id=1, value=2)


def encode_frame(command, version=12):
    writer = BytesWriter()
    write_frame(writer, command, version)
    return writer.getvalue()


def scan_frame(frame_bytes, version=12):
    view = StructView(version)
    view.scan_frame(frame_bytes, 4, len(frame_bytes))
    return view


def parse_frames(data, version=12):
    stream = io.BytesIO(data)
    structs = []
    while size_prefix := stream.read(4):
        structs.append(scan_frame(size_prefix + stream.read(int.from_bytes(size_prefix)), version).decode_struct())
    return structs


def build_message(sequence=1, layout=commands.BYTES_MESSAGE, producer=DEFAULT_PRODUCER_ID, **fields):
    defaults = {
        "producer_id": producer,
        "destination": commands.QUEUE.build_struct(name="orders"),
        "message_id": commands.MESSAGE_ID.build_struct(producer_id=producer, producer_sequence=sequence),
        "priority": 4,
    }
    return layout.build_struct(**defaults | fields)
