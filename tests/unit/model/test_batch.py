"""Serialisation of message batches."""

from hypothesis import given, settings
from hypothesis import strategies as st

from zbroker.model.batch import pack_messages, unpack_messages
from zbroker.model.destination import parse_destination
from zbroker.model.message import BodyKind, Envelope, Message, MessageFormat

longs = st.sampled_from([0, 1, -1, -113, 2**31, 2**62, 2**63 - 1, -(2**63)])
texts = st.none() | st.text(max_size=5)
destinations = st.sampled_from(["a", "topic://é.>", "a,topic://b", "temp-queue://ID:1"]).map(parse_destination)
OPTIONAL_HEADERS = {
    "is_compressed": st.booleans(),
    "correlation_id": texts,
    "type": texts,
    "reply_to": st.none() | destinations,
    "group_id": texts,
    "group_sequence": longs,
    "user_id": texts,
    "original_destination": st.none() | destinations,
    "annotations": st.none() | st.dictionaries(st.text(max_size=3), texts | longs, max_size=2),
}
HEADERS = ["destination", "producer_id", "message_format", "body_kind", "is_persistent", "priority", "raw_properties"]
DELIVERY_STATE = {"store_id": longs, "position": longs, "redelivery_count": longs, "is_first_in_group": st.booleans()}


def set_fields(target, fields):
    for name, value in fields.items():
        setattr(target, name, value)
    return target


bare_envelopes = st.builds(
    Envelope,
    destinations,
    st.text(max_size=5),
    st.sampled_from(MessageFormat),
    st.sampled_from(BodyKind),
    st.booleans(),
    st.integers(0, 9),
    st.binary(max_size=5),
)
envelopes = st.builds(set_fields, bare_envelopes, st.fixed_dictionaries(OPTIONAL_HEADERS))


@st.composite
def batches(draw):
    shared = st.sampled_from(draw(st.lists(envelopes, min_size=1, max_size=2)))
    bare_messages = st.builds(Message, shared, longs, longs, longs, st.binary(max_size=20))
    return draw(st.lists(st.builds(set_fields, bare_messages, st.fixed_dictionaries(DELIVERY_STATE)), max_size=5))


def get_fields(message):
    message_fields = [
        getattr(message, name) for name in ("sequence", "timestamp_ms", "expires_ms", "body", *DELIVERY_STATE)
    ]
    return message_fields + [getattr(message.envelope, name) for name in (*HEADERS, *OPTIONAL_HEADERS)]


@settings(derandomize=True, max_examples=60)
@given(batches(), batches())
def test_concatenated_batches_round_trip(first, second):
    assert list(map(get_fields, unpack_messages(pack_messages(first) + pack_messages(second)))) == list(
        map(get_fields, first + second)
    )


def test_consecutive_messages_serialise_their_envelope_once():
    envelope = Envelope(parse_destination("orders"), "ID:c:1:1", MessageFormat.STOMP, BodyKind.TEXT, False)
    packed = pack_messages([Message(envelope, sequence, 0, 0, b"") for sequence in range(3)])
    assert packed.count(b"orders") == 1
    assert len({id(message.envelope) for message in unpack_messages(packed)}) == 1
