"""Decoding of untrusted CBOR."""

import datetime
import decimal
import re

import cbor2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from zbroker.model.codecs import cbor
from zbroker.model.errors import InvalidMessageError

scalars = st.none() | st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.floats(allow_nan=False) | st.text()
scalars |= st.binary()
values = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=8)


@settings(derandomize=True, max_examples=50)
@given(st.dictionaries(st.text(), scalars), st.dictionaries(st.text(), values, max_size=3))
def test_plain_data_round_trips(properties, entries):
    assert cbor.decode_properties(cbor2.dumps(properties)) == properties
    assert cbor.decode_map(cbor2.dumps(entries)) == entries


@pytest.mark.parametrize(
    "value", [datetime.date(2020, 1, 1), decimal.Decimal(1), re.compile("a"), {1}, 2**64, cbor2.CBORTag(4660, 1)]
)
def test_semantic_tags_are_rejected(value):
    with pytest.raises(InvalidMessageError, match="semantic tags"):
        cbor.loads(cbor2.dumps([value]))


@pytest.mark.parametrize("option", ["value_sharing", "string_referencing"])
def test_shared_references_are_rejected(option):
    shared = ["some text"]
    with pytest.raises(InvalidMessageError):
        cbor.loads(cbor2.dumps([shared, shared], **{option: True}))


@pytest.mark.parametrize("raw", ["", "a000", "61ff", "ff", "9bffffffffffffffff", "5b00000000ffffffff", "a10101"])
def test_malformed_input_raises_invalid_message_error(raw):
    with pytest.raises(InvalidMessageError, match="invalid CBOR"):
        cbor.loads(bytes.fromhex(raw))


def test_nesting_depth_is_limited():
    assert cbor.loads(b"\x81" * cbor.MAX_DEPTH + b"\x01")
    with pytest.raises(InvalidMessageError, match="depth"):
        cbor.loads(b"\x81" * (cbor.MAX_DEPTH + 1) + b"\x01")


@pytest.mark.parametrize("value", [2**63, -(2**63) - 1, cbor2.undefined, cbor2.CBORSimpleValue(16), {b"key": 1}])
def test_values_that_no_protocol_supports_are_rejected(value):
    with pytest.raises(InvalidMessageError):
        cbor.decode_properties(cbor2.dumps({"name": value}))
    with pytest.raises(InvalidMessageError):
        cbor.decode_map(cbor2.dumps({"name": [value]}))


@pytest.mark.parametrize("value", [[1], {"name": [1]}, {"name": {}}, {b"name": 1}])
def test_properties_are_one_flat_map_with_text_keys(value):
    with pytest.raises(InvalidMessageError):
        cbor.decode_properties(cbor2.dumps(value))
