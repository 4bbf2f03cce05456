"""Validates an envelope received from a remote broker, and updates its broker path."""

from typing import Annotated

import msgspec
from msgspec import Meta

from zbroker.config.network import MAX_HOPS
from zbroker.model.codecs.registry import get_codec
from zbroker.model.message import PRIORITY_LEVEL_COUNT, BodyKind, Envelope, MessageFormat, build_envelope
from zbroker.network.frames import LinkIdentifier
from zbroker.services.dead_letters import SUBSCRIPTION_PROPERTY

type _Int32 = Annotated[int, Meta(ge=-(1 << 31), lt=1 << 31)]
type _Int64 = Annotated[int, Meta(ge=-(1 << 63), le=(1 << 63) - 1)]


# The sender's identity, and the subscription that a replay of a dead letter is delivered to.
_TRUSTED_ANNOTATIONS = {"JMSXUserID", SUBSCRIPTION_PROPERTY}


class _EnvelopeFields(msgspec.Struct, array_like=True, gc=False):
    """The fields that `Envelope.encode` writes, with their valid ranges."""

    destination: str
    producer_id: Annotated[str, Meta(max_length=4096)]
    message_format: Annotated[int, Meta(ge=0, lt=len(MessageFormat))]
    body_kind: Annotated[int, Meta(ge=0, lt=len(BodyKind))]
    persistent: bool
    priority: Annotated[int, Meta(ge=0, lt=PRIORITY_LEVEL_COUNT)]
    raw_properties: bytes
    compressed: bool
    correlation_id: str | None
    type: str | None
    reply_to: str | None
    group_id: str | None
    group_sequence: _Int32
    user_id: str | None
    original_destination: str | None
    annotations: dict[str, str | _Int64 | None] | None
    broker_path: Annotated[list[LinkIdentifier], Meta(max_length=MAX_HOPS)] = []


_decode = msgspec.msgpack.Decoder(_EnvelopeFields).decode


def decode_remote_envelope(
    encoded: bytes, remote_name: str, local_name: str, is_trusted: bool, is_return: bool = False
) -> Envelope:
    """Raises ValueError or InvalidDestinationError if `encoded` is invalid."""
    fields = _decode(encoded)
    if is_return and (fields.broker_path[-1:] != [local_name] or not fields.destination.startswith("queue://")):
        raise ValueError(f"the link is one-way, and this is not a queue message that came from broker {local_name!r}")
    # Consumers of the same protocol receive these bytes verbatim, so they must not be able to break its framing.
    get_codec(MessageFormat(fields.message_format)).validate_properties(fields.raw_properties)
    if fields.body_kind == BodyKind.ADVISORY.value:  # advisory bodies refer to objects local to their broker
        fields.body_kind = BodyKind.TEXT.value
    if fields.annotations and not is_trusted:
        for name in _TRUSTED_ANNOTATIONS & fields.annotations.keys():
            fields.annotations[name] = None
    if local_name in fields.broker_path:
        del fields.broker_path[fields.broker_path.index(local_name) :]
    else:
        fields.broker_path = [*fields.broker_path[1 - MAX_HOPS :], remote_name]
    return build_envelope(list(msgspec.structs.astuple(fields)))
