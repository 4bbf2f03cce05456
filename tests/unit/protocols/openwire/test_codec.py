"""Encoding and decoding of OpenWire structures."""

import random

import pytest

from tests.support.openwire import build_message, encode_frame, parse_frames, scan_frame
from zbroker.model.errors import ProtocolError
from zbroker.protocols.openwire import commands, layout

LAYOUTS = [item for item in commands.LAYOUTS_BY_CODE if item is not None]


def build_random_struct(rng, struct_layout, version, depth=0):
    fields = zip(struct_layout.field_names, struct_layout.types_by_version[version], strict=True)
    return struct_layout.build_struct(
        **{
            name: build_random_value(rng, field_type, version, depth)
            for name, field_type in fields
            if field_type != layout.ABSENT
        }
    )


def build_random_value(rng, field_type, version, depth):
    if field_type == layout.BOOL:
        return rng.random() < 0.5
    if field_type <= layout.LONG:
        return int.from_bytes(rng.randbytes(field_type), signed=True)
    if rng.random() < 0.3 or depth > 1:
        return None
    match field_type:
        case layout.STRING:
            return "".join(rng.choices("ab\0é世😀", k=rng.randrange(5)))
        case layout.BYTES:
            return rng.randbytes(rng.randrange(5))
        case layout.STRUCT:
            return build_random_struct(rng, rng.choice(LAYOUTS), version, depth + 1)
        case layout.ARRAY:
            return [build_random_value(rng, layout.STRUCT, version, depth) for _ in range(rng.randrange(3))]
    return tuple(build_random_value(rng, layout.STRING, version, depth) for _ in range(2))


@pytest.mark.parametrize("version", range(1, layout.MAX_VERSION + 1))
def test_every_structure_is_read_as_it_was_written(version):
    rng = random.Random(version)
    structs = [build_random_struct(rng, struct_layout, version) for struct_layout in LAYOUTS * 3]
    assert parse_frames(b"".join(encode_frame(struct, version) for struct in structs), version) == structs


def test_a_frame_has_the_bytes_that_java_writes():
    session = commands.SESSION_ID.build_struct(connection_id="c", value=5)
    command = commands.SESSION_INFO.build_struct(command_id=2, response_required=True, session_id=session)
    assert encode_frame(command) == bytes.fromhex("00000014 04 00000002 01 01 79 01 0001 63 0000000000000005")


def test_a_frame_truncated_anywhere_is_rejected_even_if_more_bytes_follow():
    frame = encode_frame(
        build_message(content=b"body", correlation_id="c", broker_path=[commands.BROKER_ID.build_struct(value="b")])
    )
    view = scan_frame(frame)
    for end in range(4, len(frame)):
        for data in frame, frame[:end]:
            with pytest.raises(ProtocolError):
                view.scan_frame(data, 4, end)


def test_bytes_after_the_command_are_rejected():
    with pytest.raises(ProtocolError, match="has trailing bytes after its KeepAliveInfo"):
        scan_frame(encode_frame(commands.KEEP_ALIVE_INFO.build_struct()) + b"\0")


def test_an_unknown_command_is_reported():
    with pytest.raises(ProtocolError, match="unknown OpenWire command type 200"):
        scan_frame(b"\0\0\0\1\xc8")


def test_deep_nesting_is_rejected():
    with pytest.raises(ProtocolError, match="nests"):
        scan_frame(b"\0\0\0\0" + b"\x04\0\0\0\0\0\1" * 100_000)


def test_mutated_frames_are_read_or_rejected_with_a_protocol_error():
    rng = random.Random(1)
    outcomes = set()
    for _ in range(3000):
        data = bytearray(encode_frame(build_random_struct(rng, rng.choice(LAYOUTS), 12)))
        for _ in range(rng.randrange(1, 4)):
            data[rng.randrange(4, len(data))] = rng.choice([0, 1, 0x7F, 0x80, 0xFF, rng.randrange(256)])
        try:
            scan_frame(bytes(data)).decode_struct()
            outcomes.add("read")
        except ProtocolError:
            outcomes.add("rejected")
    assert outcomes == {"read", "rejected"}
