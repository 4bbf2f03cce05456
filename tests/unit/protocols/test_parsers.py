"""Each frame parser finds the same frames wherever its input is split, without a session."""

import itertools
import struct

import pytest

from tests.support.openwire import build_message, encode_frame
from zbroker.model.errors import BrokerError
from zbroker.protocols.admin.frames import MAGIC_BYTE, REQUEST_HEADER
from zbroker.protocols.admin.parser import AdminFrameParser
from zbroker.protocols.input_buffer import InputBuffer
from zbroker.protocols.link.parser import CONNECT_BYTE, PREFACE, LinkFrameParser
from zbroker.protocols.native import frames
from zbroker.protocols.native.parser import NativeFrameParser
from zbroker.protocols.openwire import commands
from zbroker.protocols.openwire.parser import OpenWireFrameParser
from zbroker.protocols.parser import INCOMPLETE, FrameLimits
from zbroker.protocols.stomp.parser import StompFrameParser

LIMITS = FrameLimits(max_message_bytes=1000, max_header_bytes=500, max_login_bytes=200)


def create_openwire_parser():
    parser = OpenWireFrameParser(LIMITS)
    parser.accepts_messages = True
    return parser


PARSER_FACTORIES = {
    "admin": lambda: AdminFrameParser(2),
    "link": lambda: LinkFrameParser(LIMITS, 0, is_outbound=True),
    "native": lambda: NativeFrameParser(LIMITS),
    "openwire": create_openwire_parser,
    "stomp": lambda: StompFrameParser(LIMITS),
}
LINK_HEADER = [struct.pack("<BIH", CONNECT_BYTE, 3, 6) + b"host:1", PREFACE]
VALID_FRAMES = {
    "admin": [REQUEST_HEADER.pack(MAGIC_BYTE, 1, 7, 3) + b"abc", REQUEST_HEADER.pack(MAGIC_BYTE, 0, 8, 0)],
    "link": [*LINK_HEADER, b"\3\0\0\0abc", bytes(4), b"\1\0\0\0d"],
    "native": [frames.PREFACE, frames.encode_frame_header([frames.SEND, 1], 4) + b"rows", frames.HEARTBEAT],
    "openwire": [encode_frame(commands.KEEP_ALIVE_INFO.build_struct()), encode_frame(build_message(content=b"body"))],
    "stomp": [
        b"CONNECT\r\naccept-version:1.2\r\n\r\n\0",
        b"\n",
        b"SEND\ncontent-length:4\nreceipt:1\n\n\0\n\n\0\0",
        b"SEND\ndestination:q\n\ntext\n\n\0",
        b"ACK\nid:1-2\n\n\0",
    ],
}
OVERSIZED_PREFIXES = {
    "link": b"".join(LINK_HEADER) + struct.pack("<I", 1001),
    "native": frames.PREFACE + struct.pack("<II", 1, 1 << 30),
    "openwire": struct.pack(">IB", (1 << 30) + 1, commands.MESSAGE.code),
    "stomp": b"SEND\ncontent-length:1001\n\n",
}


def parse_chunks(parser, chunks):
    """Return the bytes of each frame. Like a handler, call `parser` only when it may make progress."""
    buffer, parsed_frames = InputBuffer(), []
    for chunk in chunks:
        buffer.append(chunk)
        if buffer.get_unread_bytes() < buffer.required_bytes or not parser.may_complete_frame(chunk, True):
            continue
        buffer.required_bytes = 0
        buffer.join_chunks()
        while buffer.offset < len(buffer.data):
            end = parser.parse(buffer.data, buffer.offset, True)
            if end == INCOMPLETE:
                assert parser.required_bytes > buffer.get_unread_bytes()
                buffer.required_bytes = parser.required_bytes
                break
            parsed_frames.append(buffer.data[buffer.offset : end])
            buffer.offset = end
    return parsed_frames


@pytest.mark.parametrize("protocol", VALID_FRAMES)
def test_frames_are_found_at_every_pair_of_split_points(protocol):
    stream = b"".join(VALID_FRAMES[protocol])
    offsets = range(1, len(stream))
    for split_offsets in [offsets, *itertools.combinations(offsets, 1), *itertools.combinations(offsets, 2)]:
        chunks = [stream[start:end] for start, end in itertools.pairwise([0, *split_offsets, len(stream)])]
        assert parse_chunks(PARSER_FACTORIES[protocol](), chunks) == VALID_FRAMES[protocol], split_offsets


@pytest.mark.parametrize("protocol", OVERSIZED_PREFIXES)
def test_oversized_frame_is_rejected_before_its_body_arrives(protocol):
    with pytest.raises(BrokerError, match="1,000-byte limit"):
        parse_chunks(PARSER_FACTORIES[protocol](), [OVERSIZED_PREFIXES[protocol]])
