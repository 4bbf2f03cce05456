"""Represents a message's body in the JSON of an advisory, for `include_body_for_advisory`."""

from zbroker.model.codecs import java
from zbroker.model.codecs.message_body import decode_body
from zbroker.model.errors import InvalidMessageError
from zbroker.model.message import BodyKind, Message, MessageFormat


def build_body_fields(message: Message, limit_bytes: int) -> dict[str, object]:
    """Return `bodyKind` with either `text` or `content`. The latter is bytes, in Java's encoding if structured.

    A body that is malformed, or that JMS cannot represent, is returned unchanged as the kind `bytes`.
    """
    envelope = message.envelope
    body_kind = envelope.body_kind
    try:
        if envelope.message_format is MessageFormat.OPENWIRE and body_kind in (
            BodyKind.MAP,
            BodyKind.OBJECT,
            BodyKind.STREAM,
        ):
            is_compressed = envelope.is_compressed and bool(message.body)
            content = java.inflate(message.body, limit_bytes) if is_compressed else message.body
            return {"bodyKind": body_kind.name.lower(), "content": content}
        body = decode_body(message, limit_bytes)
        if body is None:
            return {}
        if isinstance(body, str):
            return {"bodyKind": "text", "text": body.encode(errors="replace").decode()}
        if isinstance(body, dict):
            return {"bodyKind": "map", "content": java.encode_map(body, False)}
        return {"bodyKind": "bytes", "content": body if isinstance(body, bytes) else message.body}
    except InvalidMessageError:
        return {"bodyKind": "bytes", "content": message.body}
