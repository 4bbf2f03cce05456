"""Encodes OpenWire structures by their layouts, directly or as templates that are filled in for each message."""

from typing import Final, final

from librt.strings import BytesWriter, write_i8, write_i16_be, write_i32_be, write_i64_be
from librt.vecs import vec
from mypy_extensions import i8, i32, i64

from zbroker.model.codecs.java import write_short_string
from zbroker.protocols.openwire.layout import (
    ABSENT,
    ARRAY,
    BOOL,
    BYTE,
    BYTES,
    INT,
    LONG,
    STRING,
    STRUCT,
    OpenWireStruct,
)

_SLOT_COUNT: Final = 8


@final
class Placeholder:
    """Marks a variable field of a `FrameTemplate`.

    A number or bool comes from `TemplateValues.numbers[slot]`. Bytes, or an already encoded string or structure, come
    from `TemplateValues.data[slot]`.
    """

    def __init__(self, slot: int) -> None:
        assert 0 <= slot < _SLOT_COUNT
        self.slot: i64 = slot


@final
class TemplateValues:
    """The values of a template's placeholders, by slot. It is reused to avoid allocation."""

    def __init__(self) -> None:
        self.numbers = vec[i64]([0] * _SLOT_COUNT)
        self.data = [b""] * _SLOT_COUNT


@final
class _TemplateSegment:
    """The constant bytes before a placeholder, and that placeholder's type and slot."""

    def __init__(self, prefix: bytes, field_type: i64, slot: i64) -> None:
        self.prefix = prefix
        self.field_type = field_type
        self.slot = slot


@final
class FrameTemplate:
    """A frame whose constant parts are pre-encoded. Raises InvalidMessageError if a string is too long."""

    def __init__(self, command: OpenWireStruct, version: int) -> None:
        self._version = version
        self._segments: list[_TemplateSegment] = []
        self._variable_segments: list[_TemplateSegment] = []
        self.fixed_bytes: i64 = 0
        writer = BytesWriter()
        self._add_struct(writer, command)
        self._suffix = writer.getvalue()
        self.fixed_bytes += len(self._suffix)

    def write(self, writer: BytesWriter, values: TemplateValues) -> None:
        numbers = values.numbers
        size_bytes = self.fixed_bytes
        for segment in self._variable_segments:
            length: i64 = len(values.data[segment.slot])
            size_bytes += length if segment.field_type != BYTES else length + 5 if length else 1
        write_i32_be(writer, i32(size_bytes))
        for segment in self._segments:
            if len(segment.prefix) > 0:
                writer.write(segment.prefix)
            field_type = segment.field_type
            if field_type <= BOOL:
                _write_number(writer, field_type, numbers[segment.slot])
                continue
            data = values.data[segment.slot]
            if field_type != BYTES:
                writer.write(data)
            elif len(data) > 0:
                _write_bytes(writer, data)
            else:
                writer.append(0)
        writer.write(self._suffix)

    def _add_struct(self, writer: BytesWriter, struct: OpenWireStruct) -> None:
        layout = struct.layout
        writer.append(layout.code)
        field_types = layout.types_by_version[self._version]
        for field_index in range(len(field_types)):
            field_type: i64 = field_types[field_index]
            if field_type != ABSENT:
                self._add_field(writer, field_type, struct.fields.get(layout.field_names[field_index]))

    def _add_field(self, writer: BytesWriter, field_type: i64, value: object) -> None:
        if value is None:
            _write_number(writer, field_type, 0)
        elif isinstance(value, Placeholder):
            self._add_placeholder(writer, field_type, value)
        elif field_type <= BOOL:
            assert isinstance(value, int)
            _write_number(writer, field_type, value)
        elif field_type == BYTES:
            assert isinstance(value, bytes)
            _write_bytes(writer, value)
        else:
            writer.append(1)
            self._add_non_null_field(writer, field_type, value)

    def _add_non_null_field(self, writer: BytesWriter, field_type: i64, value: object) -> None:
        if field_type == STRING:
            assert isinstance(value, str)
            write_short_string(writer, value)
        elif field_type == STRUCT:
            assert isinstance(value, OpenWireStruct)
            self._add_struct(writer, value)
        elif field_type == ARRAY:
            assert isinstance(value, list)
            write_i16_be(writer, len(value))
            for element in value:
                self._add_field(writer, STRUCT, element)
        else:
            assert isinstance(value, tuple)
            self._add_field(writer, STRING, value[0])
            self._add_field(writer, STRING, value[1])

    def _add_placeholder(self, writer: BytesWriter, field_type: i64, placeholder: Placeholder) -> None:
        segment = _TemplateSegment(writer.getvalue(), field_type, placeholder.slot)
        writer.truncate(0)
        self._segments.append(segment)
        self.fixed_bytes += len(segment.prefix)
        if field_type <= BOOL:
            self.fixed_bytes += 1 if field_type == BOOL else field_type
        else:
            self._variable_segments.append(segment)


def _write_number(writer: BytesWriter, field_type: i64, number: i64) -> None:
    """Write an int, a long, or else one byte. For a variable-width type, a zero byte means null."""
    if field_type == LONG:
        write_i64_be(writer, number)
    elif field_type == INT:
        write_i32_be(writer, i32(number))
    elif field_type == BYTE:
        write_i8(writer, i8(number))
    else:
        writer.append(1 if number else 0)


def _write_bytes(writer: BytesWriter, data: bytes) -> None:
    writer.append(1)
    write_i32_be(writer, len(data))
    writer.write(data)


def encode_nullable_string(text: str | None) -> bytes:
    """Return the value for a string placeholder."""
    if text is None:
        return b"\0"
    writer = BytesWriter()
    writer.append(1)
    write_short_string(writer, text)
    return writer.getvalue()


_EMPTY_VALUES: Final = TemplateValues()


def write_frame(writer: BytesWriter, command: OpenWireStruct, version: int) -> None:
    FrameTemplate(command, version).write(writer, _EMPTY_VALUES)
