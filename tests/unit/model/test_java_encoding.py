"""Java's marshalling of properties and bodies."""

import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from zbroker.model.codecs import java
from zbroker.model.errors import InvalidMessageError

deterministic = settings(max_examples=100, derandomize=True, deadline=None, database=None)
scalars = (
    st.none() | st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.floats(allow_nan=False) | st.text() | st.binary()
)
values = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=8)


def encode_single_entry_map(tagged_value):
    return b"\0\0\0\1\0\1k" + tagged_value


@deterministic
@given(st.dictionaries(st.text(), values, max_size=5), st.booleans())
def test_map_round_trips(entries, standard_utf8):
    assert java.decode_properties(java.encode_map(entries, standard_utf8)) == entries


def test_strings_are_written_as_java_writes_them():
    assert java.encode_string("a\0é😀") == b"a\xc0\x80\xc3\xa9\xed\xa0\xbd\xed\xb8\x80"


def test_unpaired_surrogate_becomes_the_replacement_character():
    assert java.decode_string(b"a\xed\xa0\xbdb\xed\xa0\xbd\xed\xb8\x80") == "a\ufffdb😀"


@pytest.mark.parametrize(
    ("tagged", "value"),
    [
        (b"\x02\xf9", -7),
        (b"\x03\x00\xe9", "é"),
        (b"\x03\xd8\x3d", "\ufffd"),
        (b"\x04\x80\x00", -32768),
        (b"\x08\x3f\xc0\x00\x00", 1.5),
        (b"\x0d\0\0\0\2hi", "hi"),
    ],
)
def test_types_that_python_lacks_become_the_nearest_one(tagged, value):
    assert java.decode_properties(encode_single_entry_map(tagged)) == {"k": value}


def test_editing_a_map_keeps_the_java_types_of_the_other_entries():
    raw = b"\0\0\0\3" + b"\0\1k\x04\x00\x07" + b"\0\3old\x01\x01" + b"\0\4gone\x00"
    edited = java.edit_map(raw, {"old": "new"}, ["gone"], True)
    assert edited == b"\0\0\0\2" + b"\0\1k\x04\x00\x07" + b"\0\3old\x09\0\3new"


@pytest.mark.parametrize(
    "raw",
    [
        b"\0\0",
        b"\x7f\xff\xff\xff",
        encode_single_entry_map(b"\x63"),
        encode_single_entry_map(b"\x0a\x7f\xff\xff\xff"),
        encode_single_entry_map(b"\x0a\xff\xff\xff\xfe"),
        encode_single_entry_map(b"\x0c\x7f\xff\xff\xff"),
        encode_single_entry_map(b"\x09\0\1\xff"),
        encode_single_entry_map(b"\x0c\0\0\0\1" * 10_000 + b"\0"),
    ],
    ids=range(8),
)
def test_malformed_properties_are_rejected(raw):
    with pytest.raises(InvalidMessageError):
        java.decode_properties(raw)


@pytest.mark.parametrize("entries", [{"k": 2**63}, {"k": {1: 2}}, {"k": {1}}, {"k" * 70_000: 1}], ids=range(4))
def test_values_without_a_java_type_are_rejected(entries):
    with pytest.raises(InvalidMessageError):
        java.encode_map(entries)


@pytest.mark.parametrize(
    ("kind", "content", "value"),
    [
        ("TEXT", java.encode_text("😀\0"), "😀\0"),
        ("TEXT", java.encode_text(""), ""),
        ("MAP", java.encode_map({"a": 1}), {"a": 1}),
        ("STREAM", b"\x01\x01\x00\x02\x05", [True, None, 5]),
        ("OBJECT", b"\xac\xed", b"\xac\xed"),
        ("BYTES", b"abc", b"abc"),
    ],
)
def test_bodies_are_read_compressed_or_not(kind, content, value):
    length = len(content).to_bytes(4) if kind == "BYTES" else b""
    assert java.decode_body(kind, content, False, 100) == value
    assert java.decode_body(kind, length + zlib.compress(content), True, 100) == value


@pytest.mark.parametrize(("kind", "value"), [("TEXT", None), ("MAP", {}), ("STREAM", []), ("BYTES", b"")])
def test_absent_content_is_an_empty_body(kind, value):
    assert java.decode_body(kind, b"", True, 100) == value


def test_inflation_stops_at_the_limit():
    assert len(java.inflate(zlib.compress(bytes(1000)), 1000)) == 1000
    with pytest.raises(InvalidMessageError, match="1,000-byte limit"):
        java.inflate(zlib.compress(bytes(1001)), 1000)


def test_a_truncated_compressed_body_is_rejected():
    with pytest.raises(InvalidMessageError, match="truncated"):
        java.inflate(zlib.compress(bytes(1000))[:-5], 1000)
