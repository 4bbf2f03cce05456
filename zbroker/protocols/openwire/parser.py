"""Splits an OpenWire client's input into commands, each a 4-byte big-endian size followed by one structure."""

from enum import Enum, auto
from typing import Final, final

from librt.strings import read_i32_be
from mypy_extensions import i64

from zbroker.model.errors import ProtocolError
from zbroker.protocols.openwire import commands
from zbroker.protocols.openwire.decoder import StructView
from zbroker.protocols.openwire.layout import MAX_VERSION
from zbroker.protocols.parser import FrameLimits, FrameParser

MAX_COMMAND_BYTES: Final = 256 << 10  # for a command other than a message, and for a message's headers
# An oversized message up to this size is skipped and rejected. After a disconnect, a failover client would resend it.
MAX_SKIPPED_BYTES: Final = 1 << 30
_SIZE_PREFIX_BYTES: Final = 4

_FIRST_MESSAGE_CODE: Final[i64] = commands.MESSAGE.code
_LAST_MESSAGE_CODE: Final[i64] = commands.BLOB_MESSAGE.code
_TRANSACTION_ID_INDEX: Final[i64] = commands.MESSAGE.get_field_index("transaction_id")


class OpenWireFrameType(Enum):
    """The types of frame that `OpenWireFrameParser` distinguishes."""

    MESSAGE = auto()
    COMMAND = auto()  # any command other than a message
    OVERSIZED_MESSAGE = auto()  # its first MAX_COMMAND_BYTES; only the fields up to `transaction_id` are readable
    SKIPPED_BYTES = auto()  # a later part of an oversized message


@final
class OpenWireFrameParser(FrameParser):
    """Validates one command and exposes it as `view`, which the caller releases after use."""

    def __init__(self, limits: FrameLimits) -> None:
        super().__init__()
        self._limits = limits
        self._bytes_to_skip = 0
        self.accepts_messages = False  # True between a ConnectionInfo and its RemoveInfo
        self.frame_type = OpenWireFrameType.COMMAND
        self.size_bytes = 0
        self.view = StructView(MAX_VERSION)

    def set_version(self, version: int) -> None:
        self.view = StructView(version)

    def parse(self, data: bytes, offset: int, is_logged_in: bool) -> int:
        if self._bytes_to_skip:
            end = min(offset + self._bytes_to_skip, len(data))
            self._bytes_to_skip -= end - offset
            self.frame_type = OpenWireFrameType.SKIPPED_BYTES
            return end
        start = offset + _SIZE_PREFIX_BYTES
        if start >= len(data):
            return self.require_bytes(_SIZE_PREFIX_BYTES + 1)
        size_bytes = self.size_bytes = int(read_i32_be(data, offset))
        is_message = _FIRST_MESSAGE_CODE <= data[start] <= _LAST_MESSAGE_CODE
        if not 0 < size_bytes <= MAX_COMMAND_BYTES or not self.accepts_messages:
            self._check_command_size(is_message, is_logged_in)
            if size_bytes > self._limits.max_message_bytes + MAX_COMMAND_BYTES:
                return self._parse_oversized_message(data, offset)
        end = start + size_bytes
        if end > len(data):
            return self.require_bytes(end - offset)
        self.view.scan_frame(data, start, end)
        self.frame_type = OpenWireFrameType.MESSAGE if is_message else OpenWireFrameType.COMMAND
        return end

    def _check_command_size(self, is_message: bool, is_logged_in: bool) -> None:
        size_bytes = self.size_bytes
        if size_bytes <= 0:
            raise ProtocolError(f"a malformed OpenWire frame has a size of {size_bytes:,} bytes")
        if is_message and not self.accepts_messages:
            raise ProtocolError("an OpenWire message came before a ConnectionInfo; log in first")
        if not is_logged_in or size_bytes > MAX_SKIPPED_BYTES:
            self._limits.check_frame_size(size_bytes, MAX_COMMAND_BYTES, is_logged_in)
        if not is_message and size_bytes > MAX_COMMAND_BYTES:
            raise ProtocolError(
                f"an OpenWire command of {size_bytes:,} bytes is over the {MAX_COMMAND_BYTES:,}-byte limit "
                "for anything but a message"
            )

    def _parse_oversized_message(self, data: bytes, offset: int) -> int:
        end = offset + MAX_COMMAND_BYTES
        if end > len(data):
            return self.require_bytes(MAX_COMMAND_BYTES)
        self.view.scan_prefix(data, offset + _SIZE_PREFIX_BYTES, end, _TRANSACTION_ID_INDEX)
        self.frame_type = OpenWireFrameType.OVERSIZED_MESSAGE
        self._bytes_to_skip = _SIZE_PREFIX_BYTES + self.size_bytes - MAX_COMMAND_BYTES
        return end
