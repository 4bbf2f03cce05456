"""Splits a link's input into frames: after PREFACE, each is a 4-byte little-endian length and a MessagePack payload."""

from enum import Enum, auto
from typing import Final, final

from librt.strings import read_u16_le, read_u32_le

from zbroker.model.errors import ProtocolError
from zbroker.protocols.parser import FrameLimits, FrameParser
from zbroker.util.framing import LENGTH_PREFIX_BYTES

# The bridge process starts an outbound link with this byte, the connector index (u32), and the length (u16) and text
# of the remote address. After that header it only relays the remote broker's bytes.
CONNECT_BYTE: Final = 0xF2
_CONNECT_HEADER_BYTES: Final = 7
PREFACE: Final = b"\xf4ZL1"  # the last byte is the protocol version


class LinkFrameType(Enum):
    """The types of frame that `LinkFrameParser` distinguishes."""

    CONNECT = auto()  # its payload is the remote address
    PREFACE = auto()
    HEARTBEAT = auto()  # a frame of length 0
    DATA = auto()


@final
class LinkFrameParser(FrameParser):
    """Parses the connect header of an outbound link, then the preface, then length-prefixed frames."""

    def __init__(self, limits: FrameLimits, max_overhead_bytes: int, is_outbound: bool) -> None:
        super().__init__()
        self._limits = limits
        self._max_overhead_bytes = max_overhead_bytes
        self._expects_connect_header = is_outbound
        self._expects_preface = True
        self.frame_type = LinkFrameType.PREFACE
        self.connector_index = 0
        self.payload_start = 0
        self.payload_end = 0

    def parse(self, data: bytes, offset: int, is_logged_in: bool) -> int:
        if self._expects_connect_header:
            return self._parse_connect_header(data, offset)
        if self._expects_preface:
            return self._parse_preface(data, offset)
        start = self.payload_start = offset + LENGTH_PREFIX_BYTES
        if start > len(data):
            return self.require_bytes(LENGTH_PREFIX_BYTES)
        size_bytes = int(read_u32_le(data, offset))
        self._limits.check_frame_size(size_bytes, self._max_overhead_bytes, is_logged_in)
        self.frame_type = LinkFrameType.DATA if size_bytes else LinkFrameType.HEARTBEAT
        end = self.payload_end = start + size_bytes
        return end if end <= len(data) else self.require_bytes(end - offset)

    def _parse_connect_header(self, data: bytes, offset: int) -> int:
        start = self.payload_start = offset + _CONNECT_HEADER_BYTES
        if start > len(data):
            return self.require_bytes(_CONNECT_HEADER_BYTES)
        end = self.payload_end = start + int(read_u16_le(data, start - 2))
        if end > len(data):
            return self.require_bytes(end - offset)
        self._expects_connect_header = False
        self.frame_type = LinkFrameType.CONNECT
        self.connector_index = int(read_u32_le(data, offset + 1))
        return end

    def _parse_preface(self, data: bytes, offset: int) -> int:
        end = offset + len(PREFACE)
        if end > len(data):
            return self.require_bytes(len(PREFACE))
        preface = data[offset:end]
        if preface[:-1] != PREFACE[:-1]:
            raise ProtocolError("the peer is not a zbroker's tcp:// listener; point the network connector at one")
        if preface != PREFACE:
            raise ProtocolError(
                f"link version mismatch: expected preface {PREFACE!r}, received {preface!r}; upgrade the older broker"
            )
        self._expects_preface = False
        self.frame_type = LinkFrameType.PREFACE
        return end
