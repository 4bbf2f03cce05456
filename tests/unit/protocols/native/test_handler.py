"""The native handler's responses to valid, split and malformed input."""

import itertools
import random
import struct

import cbor2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from zbroker.protocols.native import frames
from zbroker.protocols.native.rows import MAX_ROWS


def build_command_sequence(client):
    properties = cbor2.dumps({"n": 1})
    return [
        client.encode_handshake(),
        frames.HEARTBEAT,
        client.encode_send(b"one", b"", properties=properties, timestamp_ms=5),
        client.encode_send("twö".encode(), headers={"kind": 1}),
        client.encode_frame(frames.BEGIN, 0, 7),
        client.encode_subscribe(),
        client.encode_frame(frames.COMMIT, 5, 7),
        client.encode_frame(frames.ACKNOWLEDGE, 0, 1, 0, 0, frames.MAX_NUMBER),
        client.encode_frame(frames.CREATE_DESTINATION, 6, "temp-queue://t"),
    ]


def get_last_error(client):
    kind, _, code, text = client.parse_frames()[-1]
    assert client.is_closed == (kind == frames.CLOSING)
    return kind, code, text


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.sets(st.integers(1, 250)))
def test_frames_may_be_split_anywhere(create_client, split_offsets):
    client = create_client()
    data = b"".join(build_command_sequence(client)[:-2])
    boundaries = [0, *sorted(offset for offset in split_offsets if offset < len(data)), len(data)]
    for start, end in itertools.pairwise(boundaries):
        client.send_bytes(data[start:end])
    assert client.list_bodies() == [b"one", b"", "twö".encode()]
    assert [item[1] for item in client.parse_frames() if item[0] == frames.DONE] == [1, 2, 3, 3, 4, 5]


def mutate_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        data[rng.randrange(len(data))] = rng.choice([0, 1, 0x7F, 0x80, 0xFF, rng.randrange(256)])
    return bytes(data)


def build_random_command(rng, client):
    values = [
        0,
        1,
        1,
        1,
        7,
        -1,
        1 << 62,
        (1 << 63) - 1,
        1 << 63,
        1 << 70,
        1.5,
        True,
        False,
        None,
        "",
        "q",
        "a.>",
        b"q",
        [],
    ]
    return client.encode_frame(rng.randint(0, 19), 9, *[rng.choice(values) for _ in range(rng.randint(0, 5))])


@pytest.mark.parametrize("seed", range(8))
def test_malformed_input_affects_only_its_own_connection(create_client, seed, caplog):
    rng = random.Random(seed)
    other_client = create_client()
    other_client.send_bytes(other_client.encode_handshake("bystander") + other_client.encode_subscribe("safe"))
    for _ in range(150):
        client = create_client(other_client.broker)
        parts = build_command_sequence(client)
        index = rng.randrange(len(parts))
        parts[index] = mutate_bytes(rng, parts[index]) if rng.random() < 0.6 else build_random_command(rng, client)
        for part in parts:
            client.send_bytes(part)
        client.handler.on_eof()
        client.broker.run_until_idle()
        assert client.is_closed
    other_client.send_bytes(other_client.encode_send(b"fine", headers={"destination": "safe"}))
    assert other_client.list_bodies() == [b"fine"]
    assert "a fault in the broker" not in caplog.text
    assert len(other_client.broker.worker.sessions) == 1


def test_another_version_is_rejected_with_the_supported_version(create_client):
    client = create_client().send_bytes(b"ZBRK\x02\0\0\0")
    assert client.written.startswith(frames.PREFACE)
    assert "version 1" in get_last_error(client)[2]


def test_first_frame_must_be_a_small_login(create_client):
    client = create_client()
    assert "must be a login" in get_last_error(client.send_bytes(frames.PREFACE + client.encode_send(b"x")))[2]
    assert (
        "before login" in get_last_error(create_client().send_bytes(frames.PREFACE + struct.pack("<II", 10, 70_000)))[2]
    )


@pytest.mark.parametrize(("sizes", "code"), [((1 << 20, 0), "protocol"), ((10, 0xFFFFFFFF), "message-too-large")])
def test_a_size_is_rejected_as_soon_as_it_is_announced(create_client, sizes, code):
    client = create_client()
    assert get_last_error(client.send_bytes(client.encode_handshake() + struct.pack("<II", *sizes)))[:2] == (
        frames.CLOSING,
        code,
    )


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"headers": {"priority": 10}}, (frames.CLOSING, "protocol")),
        ({"headers": {"priority": True}}, (frames.CLOSING, "protocol")),
        ({"headers": {"persistent": 1}}, (frames.CLOSING, "protocol")),
        ({"timestamp_ms": -1}, (frames.CLOSING, "protocol")),
        ({"properties": cbor2.dumps({"a": "x" * 70_000})}, (frames.CLOSING, "protocol")),
        ({"headers": {"kind": 3}}, (frames.FAILED, "invalid-message")),
        ({"properties": b"\xff"}, (frames.FAILED, "invalid-message")),
        ({"properties": cbor2.dumps({"a": [1]})}, (frames.FAILED, "invalid-message")),
        ({"properties": cbor2.dumps({"a": 1 << 63})}, (frames.FAILED, "invalid-message")),
        ({"headers": {"destination": "a\0"}}, (frames.FAILED, "invalid-destination")),
        ({"headers": {"destination": "q.>"}}, (frames.FAILED, "invalid-destination")),
    ],
)
def test_an_invalid_message_is_rejected_every_time_and_never_stored(create_client, fields, expected):
    client = create_client()
    client.send_bytes(client.encode_handshake())
    for _ in range(2):
        assert get_last_error(client.send_bytes(client.encode_send(b"bad", **fields)))[:2] == expected
    reader = create_client(client.broker)
    assert reader.send_bytes(reader.encode_handshake("reader") + reader.encode_subscribe()).list_bodies() == []


@pytest.mark.parametrize("count", [0, MAX_ROWS + 1])
def test_a_send_contains_a_bounded_number_of_messages(create_client, count):
    client = create_client()
    assert get_last_error(client.send_bytes(client.encode_handshake() + client.encode_send(*[b""] * count)))[:2] == (
        frames.CLOSING,
        "protocol",
    )


def test_an_acknowledgement_of_an_unknown_tag_fails_and_settles_nothing(create_client):
    client = create_client()
    [(tag, _)] = client.send_bytes(
        client.encode_handshake() + client.encode_send(b"x") + client.encode_subscribe()
    ).list_deliveries()
    client.send_bytes(client.encode_frame(frames.ACKNOWLEDGE, 0, 1, 0, tag, tag, tag + 1, tag + 1))
    assert get_last_error(client)[:2] == (frames.FAILED, "invalid-acknowledgement")
    client.send_bytes(client.encode_frame(frames.ACKNOWLEDGE, 9, 1, 0, tag, tag))
    assert client.parse_frames()[-1] == [frames.DONE, 9]


def test_a_malformed_map_is_dead_lettered_once_and_does_not_block_the_queue(create_client):
    client = create_client()
    client.send_bytes(
        client.encode_handshake()
        + client.encode_send(b"\xff", b"\xa0", headers={"kind": 2})
        + client.encode_subscribe()
    )
    reader = create_client(client.broker)
    reader.send_bytes(reader.encode_handshake("reader") + reader.encode_subscribe("ActiveMQ.DLQ"))
    assert (client.list_bodies(), reader.list_bodies()) == ([b"\xa0"], [b"\xff"])


def test_heartbeats_are_sent_and_an_idle_client_is_disconnected(create_client):
    client = create_client()
    client.send_bytes(client.encode_handshake(idle_timeout_ms=1000))
    for _ in range(30):
        client.broker.advance_clock(100)
        client.send_bytes(frames.HEARTBEAT)
    assert [] in client.parse_frames() and not client.is_closed
    for _ in range(15):
        client.broker.advance_clock(100)
    assert client.is_closed
