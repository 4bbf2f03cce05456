"""Converts the JSON body of an advisory message to the OpenWire structure that JMS clients expect."""

import base64
from typing import Any, Final

import msgspec

from zbroker.model.codecs import java
from zbroker.model.destination import parse_destination
from zbroker.protocols.openwire import commands
from zbroker.protocols.openwire.identifiers import build_destination_struct, build_resource_id_struct
from zbroker.protocols.openwire.layout import OpenWireStruct

_LAYOUTS_BY_NAME: Final = {
    layout.name: layout
    for layout in [
        commands.CONNECTION_INFO,
        commands.CONSUMER_INFO,
        commands.PRODUCER_INFO,
        commands.DESTINATION_INFO,
        commands.REMOVE_INFO,
    ]
}
_MESSAGE_LAYOUTS_BY_BODY_KIND: Final = {
    "empty": commands.MESSAGE,
    "bytes": commands.BYTES_MESSAGE,
    "map": commands.MAP_MESSAGE,
    "object": commands.OBJECT_MESSAGE,
    "stream": commands.STREAM_MESSAGE,
    "text": commands.TEXT_MESSAGE,
}


def build_advisory_struct(body: bytes) -> OpenWireStruct | None:
    """Return the message's `dataStructure`, or None for an advisory that ActiveMQ sends with only properties."""
    document: dict[str, dict[str, Any]] = msgspec.json.decode(body)
    name, json_fields = document.popitem()
    fields = {
        _to_snake_case(key): _convert_field(key, value) for key, value in json_fields.items() if value is not None
    }
    if name == "RemoveInfo":
        return commands.REMOVE_INFO.build_struct(object_id=fields.popitem()[1])
    if name == "Message":
        if "text" in fields:
            fields["content"] = fields.pop("text")
        return OpenWireStruct(_MESSAGE_LAYOUTS_BY_BODY_KIND[str(fields.pop("body_kind", "empty"))], fields)
    return OpenWireStruct(_LAYOUTS_BY_NAME[name], fields) if name in _LAYOUTS_BY_NAME else None


def _to_snake_case(key: str) -> str:
    return "".join([f"_{character.lower()}" if character.isupper() else character for character in key])


def _convert_field(key: str, value: Any) -> object:
    if key == "destination":
        return build_destination_struct(parse_destination(value))
    if key == "text":
        return java.encode_text(value)
    if key == "content":
        return base64.b64decode(value)
    if key == "connectionId":
        return commands.CONNECTION_ID.build_struct(value=value)
    if key == "consumerId":
        return build_resource_id_struct(commands.CONSUMER_ID, value)
    if key == "producerId":
        return build_resource_id_struct(commands.PRODUCER_ID, value)
    if key == "messageId":
        producer_id, _, sequence = value.rpartition(":")
        producer = build_resource_id_struct(commands.PRODUCER_ID, producer_id)
        return commands.MESSAGE_ID.build_struct(producer_id=producer, producer_sequence=int(sequence))
    return value
