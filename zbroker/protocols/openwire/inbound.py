"""Decodes OpenWire message commands into the broker's messages."""

from typing import Final, final

from mypy_extensions import i64

from zbroker.model.destination import Destination
from zbroker.model.errors import InvalidDestinationError, ProtocolError
from zbroker.model.message import PRIORITY_LEVEL_COUNT, BodyKind, Envelope, Message, MessageFormat
from zbroker.protocols.openwire import commands
from zbroker.protocols.openwire.commands import BLOB_MESSAGE, MESSAGE, MESSAGE_ID, PRODUCER_ID, QUEUE
from zbroker.protocols.openwire.decoder import StructView
from zbroker.protocols.openwire.identifiers import DESTINATION_LAYOUTS, format_resource_id, parse_destination_name
from zbroker.protocols.openwire.layout import StructLayout
from zbroker.session.consumer_spec import MAX_ID_CHARACTERS

BODY_KINDS: Final = {
    commands.MESSAGE.code: BodyKind.EMPTY,
    commands.BYTES_MESSAGE.code: BodyKind.BYTES,
    commands.MAP_MESSAGE.code: BodyKind.MAP,
    commands.OBJECT_MESSAGE.code: BodyKind.OBJECT,
    commands.STREAM_MESSAGE.code: BodyKind.STREAM,
    commands.TEXT_MESSAGE.code: BodyKind.TEXT,
    commands.BLOB_MESSAGE.code: BodyKind.EMPTY,
}
# A BlobMessage contains only the URL of its body. The URL is stored in annotations, so other protocols see it too.
BLOB_URL: Final = "JMS_AMQ_BlobUrl"
BLOB_MIME_TYPE: Final = "JMS_AMQ_BlobMimeType"

_DESTINATION_INDEX: Final[i64] = MESSAGE.get_field_index("destination")
_ORIGINAL_DESTINATION_INDEX: Final[i64] = MESSAGE.get_field_index("original_destination")
_MESSAGE_ID_INDEX: Final[i64] = MESSAGE.get_field_index("message_id")
_GROUP_ID_INDEX: Final[i64] = MESSAGE.get_field_index("group_id")
_GROUP_SEQUENCE_INDEX: Final[i64] = MESSAGE.get_field_index("group_sequence")
_CORRELATION_ID_INDEX: Final[i64] = MESSAGE.get_field_index("correlation_id")
_PERSISTENT_INDEX: Final[i64] = MESSAGE.get_field_index("persistent")
_EXPIRATION_INDEX: Final[i64] = MESSAGE.get_field_index("expiration")
_PRIORITY_INDEX: Final[i64] = MESSAGE.get_field_index("priority")
_REPLY_TO_INDEX: Final[i64] = MESSAGE.get_field_index("reply_to")
_TIMESTAMP_INDEX: Final[i64] = MESSAGE.get_field_index("timestamp")
_TYPE_INDEX: Final[i64] = MESSAGE.get_field_index("type")
_CONTENT_INDEX: Final[i64] = MESSAGE.get_field_index("content")
_PROPERTIES_INDEX: Final[i64] = MESSAGE.get_field_index("properties")
_COMPRESSED_INDEX: Final[i64] = MESSAGE.get_field_index("compressed")
_USER_ID_INDEX: Final[i64] = MESSAGE.get_field_index("user_id")
_BLOB_URL_INDEX: Final[i64] = BLOB_MESSAGE.get_field_index("blob_url")
_MIME_TYPE_INDEX: Final[i64] = BLOB_MESSAGE.get_field_index("mime_type")
_ID_PRODUCER_INDEX: Final[i64] = MESSAGE_ID.get_field_index("producer_id")
_ID_SEQUENCE_INDEX: Final[i64] = MESSAGE_ID.get_field_index("producer_sequence")
_DESTINATION_NAME_INDEX: Final[i64] = QUEUE.get_field_index("name")

# Longer properties are not cached, so an idle producer uses little memory.
_MAX_CACHED_PROPERTIES_BYTES: Final = 4096


@final
class _FieldRange:
    """Adjacent fields of a message, with their encoded bytes in the previous message."""

    def __init__(self, first_index: i64, last_index: i64) -> None:
        self.first_index = first_index
        self.last_index = last_index
        self.cached_bytes = b""


def _group_field_ranges(field_indexes: list[int]) -> list[_FieldRange]:
    field_ranges: list[_FieldRange] = []
    for field_index in sorted(field_indexes):
        if field_ranges and field_ranges[-1].last_index == field_index - 1:
            field_ranges[-1].last_index = field_index
        else:
            field_ranges.append(_FieldRange(field_index, field_index))
    return field_ranges


_ENVELOPE_FIELD_INDEXES: Final[list[int]] = [
    _DESTINATION_INDEX,
    _ORIGINAL_DESTINATION_INDEX,
    _GROUP_ID_INDEX,
    _GROUP_SEQUENCE_INDEX,
    _CORRELATION_ID_INDEX,
    _PERSISTENT_INDEX,
    _PRIORITY_INDEX,
    _REPLY_TO_INDEX,
    _TYPE_INDEX,
    _PROPERTIES_INDEX,
    _COMPRESSED_INDEX,
    _USER_ID_INDEX,
]


@final
class OpenWireMessageDecoder:
    """Decodes one producer's messages. Consecutive messages with byte-identical headers share an Envelope."""

    def __init__(self, version: int) -> None:
        self._message_id_view = StructView(version)
        self._field_view = StructView(version)
        self._field_ranges = _group_field_ranges(_ENVELOPE_FIELD_INDEXES)
        self._cached_layout: StructLayout = MESSAGE
        self._cached_envelope: Envelope | None = None
        self._raw_producer_id = b""
        self._producer_id = ""

    def decode_message(self, view: StructView) -> Message:
        id_view = self._message_id_view
        try:
            if not id_view.scan_field(view, _MESSAGE_ID_INDEX, MESSAGE_ID):
                raise ProtocolError("an OpenWire message has no message id")
            if not id_view.matches_raw(_ID_PRODUCER_INDEX, _ID_PRODUCER_INDEX, self._raw_producer_id):
                self._read_producer_id(id_view)
            envelope = self._cached_envelope
            if envelope is None or not self._matches_cached_envelope(view):
                envelope = self._read_envelope(view)
            expires_ms = view.read_int(_EXPIRATION_INDEX)
            return Message(
                envelope,
                id_view.read_int(_ID_SEQUENCE_INDEX),
                view.read_int(_TIMESTAMP_INDEX),
                expires_ms if expires_ms > 0 else 0,
                view.read_bytes(_CONTENT_INDEX),
            )
        finally:
            id_view.release()
            self._field_view.release()

    def _read_producer_id(self, id_view: StructView) -> None:
        # A network connector forwards the messages of many producers, so use the producer id in the message's id.
        if not self._field_view.scan_field(id_view, _ID_PRODUCER_INDEX, PRODUCER_ID):
            raise ProtocolError("an OpenWire message id names no producer")
        producer_id = format_resource_id(self._field_view.decode_struct())
        if len(producer_id) > 2 * MAX_ID_CHARACTERS:
            raise ProtocolError(f"an OpenWire producer id is longer than {2 * MAX_ID_CHARACTERS} characters")
        self._producer_id = producer_id
        self._raw_producer_id = id_view.read_raw(_ID_PRODUCER_INDEX, _ID_PRODUCER_INDEX)
        self._cached_envelope = None

    def _matches_cached_envelope(self, view: StructView) -> bool:
        if view.layout is not self._cached_layout:
            return False
        for field_range in self._field_ranges:
            if not view.matches_raw(field_range.first_index, field_range.last_index, field_range.cached_bytes):
                return False
        return True

    def _read_envelope(self, view: StructView) -> Envelope:
        destination = self._read_destination(view, _DESTINATION_INDEX)
        if destination is None:
            raise InvalidDestinationError("a message has no destination")
        envelope = Envelope(
            destination,
            self._producer_id,
            MessageFormat.OPENWIRE,
            BODY_KINDS[view.layout.code],
            not view.is_null(_PERSISTENT_INDEX),
            min(max(view.read_int(_PRIORITY_INDEX), 0), PRIORITY_LEVEL_COUNT - 1),
            view.read_bytes(_PROPERTIES_INDEX),
        )
        envelope.is_compressed = not view.is_null(_COMPRESSED_INDEX)
        envelope.correlation_id = view.read_string(_CORRELATION_ID_INDEX)
        envelope.type = view.read_string(_TYPE_INDEX)
        envelope.reply_to = self._read_destination(view, _REPLY_TO_INDEX)
        envelope.group_id = view.read_string(_GROUP_ID_INDEX)
        envelope.group_sequence = view.read_int(_GROUP_SEQUENCE_INDEX)
        envelope.user_id = view.read_string(_USER_ID_INDEX)
        envelope.original_destination = self._read_destination(view, _ORIGINAL_DESTINATION_INDEX)
        self._cached_envelope = None
        if view.layout is BLOB_MESSAGE:
            envelope.annotations = {
                BLOB_URL: view.read_string(_BLOB_URL_INDEX),
                BLOB_MIME_TYPE: view.read_string(_MIME_TYPE_INDEX),
            }
        elif len(envelope.raw_properties) <= _MAX_CACHED_PROPERTIES_BYTES:
            self._cached_envelope = envelope
            self._cached_layout = view.layout
            for field_range in self._field_ranges:
                field_range.cached_bytes = view.read_raw(field_range.first_index, field_range.last_index)
        return envelope

    def _read_destination(self, view: StructView, field_index: i64) -> Destination | None:
        field_view = self._field_view
        if not field_view.scan_field(view, field_index, None):
            return None
        name = (
            field_view.read_string(_DESTINATION_NAME_INDEX)
            if field_view.layout in DESTINATION_LAYOUTS.values()
            else None
        )
        return parse_destination_name(field_view.layout, name or "")
