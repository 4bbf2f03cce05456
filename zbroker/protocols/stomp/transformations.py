"""Applies the `transformation` header of SEND and SUBSCRIBE. Only maps and advisories are converted."""

from typing import Final

from zbroker.model.codecs import java
from zbroker.model.codecs.message_body import decode_body
from zbroker.model.errors import InvalidMessageError
from zbroker.model.message import BodyKind, Envelope, Message, MessageFormat
from zbroker.protocols.stomp import xstream

TRANSFORMATION_HEADER: Final = "transformation"
JSON_SYNTAX: Final = "json"
XML_SYNTAX: Final = "xml"
_MAP_SYNTAXES: Final = {"jms-map-json": JSON_SYNTAX, "jms-map-xml": XML_SYNTAX}


def _normalize_name(transformation: str) -> str:
    return transformation.strip().lower().replace("_", "-")


def parse_subscription_syntax(headers: dict[str, str]) -> str:
    """Return the syntax that a SUBSCRIBE requests, or "" if it requests none."""
    name = _normalize_name(headers.get(TRANSFORMATION_HEADER, ""))
    return "" if name in ("", "jms-byte") else JSON_SYNTAX if name.endswith(JSON_SYNTAX) else XML_SYNTAX


def transform_sent_body(headers: dict[str, str], envelope: Envelope, body: bytes) -> tuple[Envelope, bytes]:
    """Return the map that a SEND describes, or its unchanged body with the reason in `transformation-error`."""
    name = _normalize_name(headers[TRANSFORMATION_HEADER])
    if "content-length" in headers or name == "jms-byte":
        return envelope, body
    try:
        if name not in _MAP_SYNTAXES:
            raise ValueError("only jms-map-json and jms-map-xml are converted")
        map_body = java.encode_map(xstream.parse_map(body, _MAP_SYNTAXES[name] == JSON_SYNTAX))
        raw_properties = java.encode_map(envelope.get_properties())
    except (ValueError, InvalidMessageError) as error:
        return envelope.with_annotations({"transformation-error": str(error)[:200]}), body
    # Only OpenWire's format preserves Java's numeric types.
    map_envelope = envelope.copy()
    map_envelope.message_format = MessageFormat.OPENWIRE
    map_envelope.body_kind = BodyKind.MAP
    map_envelope.raw_properties = raw_properties
    return map_envelope, map_body


def select_syntax(envelope: Envelope, subscription_syntax: str) -> str:
    """Return the syntax in which to deliver a message, or "" if no transformation applies to it."""
    if envelope.body_kind is BodyKind.ADVISORY:
        return subscription_syntax
    if envelope.body_kind is not BodyKind.MAP:
        return ""
    # The replies of the statistics destinations have the type Advisory, and ActiveMQ delivers them as XML.
    return (
        subscription_syntax
        or _MAP_SYNTAXES.get(_normalize_name(str(envelope.get_properties().get(TRANSFORMATION_HEADER))), "")
        or (XML_SYNTAX if envelope.type == "Advisory" else "")
    )


def format_transformation_name(envelope: Envelope, syntax: str) -> str:
    return f"jms-{'map' if envelope.body_kind is BodyKind.MAP else 'advisory'}-{syntax}"


def transform_delivered_body(message: Message, syntax: str, max_body_bytes: int) -> bytes:
    """Return a map or an advisory in `syntax`. Raises InvalidMessageError."""
    envelope = message.envelope
    if envelope.body_kind is BodyKind.ADVISORY:
        if syntax == JSON_SYNTAX:
            return message.body
        element = xstream.convert_json_document(message.body)
    else:
        entries = decode_body(message, max_body_bytes)
        assert isinstance(entries, dict)
        type_names: dict[str, str] = {}
        if envelope.message_format is MessageFormat.OPENWIRE and entries:
            raw_map = java.inflate(message.body, max_body_bytes) if envelope.is_compressed else message.body
            type_names = java.get_primitive_type_names(raw_map)
        element = xstream.build_map_element(entries, type_names)
    return xstream.format_json(element) if syntax == JSON_SYNTAX else xstream.format_xml(element).encode()
