"""Defines the notation for the layouts of OpenWire structures, and the class of decoded structures."""

import re
from typing import Final, final

from zbroker.model.errors import ProtocolError

MAX_VERSION: Final = 12

# Field types. Up to LONG, the number is also the width in bytes.
ABSENT: Final = 0  # in this version of the protocol
BYTE: Final = 1
INT: Final = 4
LONG: Final = 8
BOOL: Final = 9
STRING: Final = 10
BYTES: Final = 11
STRUCT: Final = 12
ARRAY: Final = 13
THROWABLE: Final = 14  # a Java class name and a message, treated as two strings and never deserialized

_TYPES_BY_NAME: Final = {
    "byte": BYTE,
    "int": INT,
    "long": LONG,
    "bool": BOOL,
    "string": STRING,
    "bytes": BYTES,
    "struct": STRUCT,
    "array": ARRAY,
    "throwable": THROWABLE,
}
_FIELD_PATTERN: Final = re.compile(r"(\w+):(\w+)(?:@(\d+)(?:-(\d+))?)?")


@final
class StructLayout:
    """The fields of a structure in wire order, each `name:type`, `name:type@FIRST` or `name:type@FIRST-LAST`.

    FIRST and LAST are the protocol versions that have the field. In the loose encoding without a cache, which is
    the only one that the broker negotiates, ActiveMQ's "cached" and "nested" objects are both a plain `struct`.
    """

    def __init__(self, code: int, name: str, field_spec: str) -> None:
        fields: list[tuple[str, str, str, str]] = _FIELD_PATTERN.findall(field_spec)
        assert len(fields) == len(field_spec.split())
        self.code = code
        self.name = name
        self.field_names = [field[0] for field in fields]
        self.types_by_version = [
            bytes(
                [
                    _TYPES_BY_NAME[type_name]
                    if int(first_version or 1) <= version <= int(last_version or MAX_VERSION)
                    else ABSENT
                    for _, type_name, first_version, last_version in fields
                ]
            )
            for version in range(MAX_VERSION + 1)
        ]

    def get_field_index(self, name: str) -> int:
        return self.field_names.index(name)

    def build_struct(self, **fields: object) -> OpenWireStruct:
        """Return a structure with this layout. Omitted fields are null, zero or false."""
        return OpenWireStruct(self, fields)


@final
class OpenWireStruct:
    """A decoded structure. The getters return a default for a null field, except `get_struct`, which raises."""

    def __init__(self, layout: StructLayout, fields: dict[str, object]) -> None:
        self.layout = layout
        self.fields = fields

    def get_bool(self, name: str) -> bool:
        return self.fields.get(name) is True

    def get_int(self, name: str, default: int = 0) -> int:
        value = self.fields.get(name)
        return value if isinstance(value, int) else default

    def get_string(self, name: str) -> str:
        value = self.fields.get(name)
        return value if isinstance(value, str) else ""

    def get_bytes(self, name: str) -> bytes:
        value = self.fields.get(name)
        return value if isinstance(value, bytes) else b""

    def get_struct(self, name: str, layout: StructLayout | None = None) -> OpenWireStruct:
        value = self.fields.get(name)
        if isinstance(value, OpenWireStruct) and (layout is None or value.layout is layout):
            return value
        raise ProtocolError(f"an OpenWire {self.layout.name} has no valid {name}")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OpenWireStruct) and self.layout is other.layout and self.fields == other.fields

    def __repr__(self) -> str:
        return f"{self.layout.name}({self.fields})"
