"""Decodes the Protocol Buffers wire format, as far as KahaDB's commands use it: varints and byte strings.

A generated decoder would reject KahaDB's schema, in which one message has two fields with the same number.
"""

from typing import Final, final

_VARINT: Final = 0
_LENGTH_DELIMITED: Final = 2


@final
class ProtobufMessage:
    """The fields in `data[start:end]`, by field number. Raises ValueError or IndexError if they are malformed."""

    def __init__(self, data: bytes, start: int, end: int) -> None:
        self._integers: dict[int, int] = {}
        self._strings: dict[int, bytes] = {}
        offset = start
        while offset < end:
            tag = data[offset]
            value = data[offset + 1]
            offset += 2
            if tag > 0x7F:
                raise ValueError(f"unknown protobuf tag {tag}")
            if value > 0x7F:
                value, offset = read_varint(data, offset - 1)
            if tag & 7 == _LENGTH_DELIMITED and value >= 0:
                self._strings[tag >> 3] = data[offset : offset + value]
                offset += value
            elif tag & 7 == _VARINT:
                self._integers[tag >> 3] = value
            else:
                raise ValueError(f"unknown protobuf tag {tag}")
        if offset != end:
            raise ValueError("a protobuf field runs past the end of its message")

    def get_int(self, field_number: int) -> int:
        return self._integers.get(field_number, 0)

    def get_bytes(self, field_number: int) -> bytes:
        return self._strings.get(field_number, b"")

    def get_string(self, field_number: int) -> str:
        return self.get_bytes(field_number).decode()

    def get_message(self, field_number: int) -> ProtobufMessage:
        return decode_message(self.get_bytes(field_number))


def decode_message(data: bytes) -> ProtobufMessage:
    return ProtobufMessage(data, 0, len(data))


def read_varint(data: bytes, offset: int) -> tuple[int, int]:
    """Return the signed 64-bit value at `offset`, and the offset after it."""
    value = 0
    for shift in range(0, 70, 7):
        byte = data[offset]
        offset += 1
        value |= (byte & 0x7F) << shift
        if byte <= 0x7F:
            return (value - (1 << 64) if value >> 63 else value), offset
    raise ValueError("a varint is longer than 10 bytes")
