"""Splits a native client's input into frames: an 8-byte preface, then two lengths, a CBOR item and rows for each."""

from enum import Enum, auto
from typing import final

from librt.strings import read_u32_le

from zbroker.model.errors import ProtocolError
from zbroker.protocols.native.frames import MAX_ITEM_BYTES, PREFACE_BYTES, PREFIX_BYTES
from zbroker.protocols.native.rows import MAX_BATCH_OVERHEAD_BYTES
from zbroker.protocols.parser import FrameLimits, FrameParser


class NativeFrameType(Enum):
    """The types of frame that `NativeFrameParser` distinguishes."""

    PREFACE = auto()  # exposed as the item
    HEARTBEAT = auto()
    COMMAND = auto()


@final
class NativeFrameParser(FrameParser):
    """Locates a frame's item, `data[item_start:rows_start]`, and its rows, `data[rows_start:rows_end]`."""

    def __init__(self, limits: FrameLimits) -> None:
        super().__init__()
        self._limits = limits
        self._expects_preface = True
        self.frame_type = NativeFrameType.PREFACE
        self.item_start = 0
        self.rows_start = 0
        self.rows_end = 0

    def parse(self, data: bytes, offset: int, is_logged_in: bool) -> int:
        if self._expects_preface:
            return self._parse_preface(data, offset)
        if len(data) - offset < PREFIX_BYTES:
            return self.require_bytes(PREFIX_BYTES)
        item_bytes, rows_bytes = int(read_u32_le(data, offset)), int(read_u32_le(data, offset + 4))
        if item_bytes > MAX_ITEM_BYTES:
            raise ProtocolError(f"a command of {item_bytes:,} bytes is over the {MAX_ITEM_BYTES:,}-byte limit")
        overhead_bytes = item_bytes + self._limits.max_header_bytes + MAX_BATCH_OVERHEAD_BYTES
        self._limits.check_frame_size(item_bytes + rows_bytes, overhead_bytes, is_logged_in)
        self.frame_type = NativeFrameType.COMMAND if item_bytes or rows_bytes else NativeFrameType.HEARTBEAT
        self.item_start = offset + PREFIX_BYTES
        self.rows_start = self.item_start + item_bytes
        end = self.rows_end = self.rows_start + rows_bytes
        return end if end <= len(data) else self.require_bytes(end - offset)

    def skip_preface(self) -> None:
        """Expect no preface, because another worker has consumed it."""
        self._expects_preface = False

    def _parse_preface(self, data: bytes, offset: int) -> int:
        if len(data) - offset < PREFACE_BYTES:
            return self.require_bytes(PREFACE_BYTES)
        self._expects_preface = False
        self.item_start = offset
        self.rows_start = self.rows_end = offset + PREFACE_BYTES
        return self.rows_end
