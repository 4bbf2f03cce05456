"""Delta encoding of the rows of a native frame."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from zbroker.model.errors import ProtocolError
from zbroker.protocols.native.rows import RowReader, RowWriter

NUMBERS = st.one_of(st.integers(0, 3), st.integers(-(1 << 63), (1 << 63) - 1))
ROW = st.tuples(
    st.sampled_from([b"h", b"other"]),
    st.sampled_from([b"", b"p"]),
    NUMBERS,
    NUMBERS,
    NUMBERS,
    st.sampled_from([b"", b"body", bytes(20_000)]),
    st.integers(1, 4),
    st.integers(0, 2),
    st.booleans(),
)


def encode_rows(rows):
    writer = RowWriter()
    for row in rows:
        writer.add_row(*row)
    return b"".join(writer.finish())


def decode_rows(data, end):
    row = RowReader(data, 0, end)
    while row.read_row():
        shared = (row.headers, row.properties, row.timestamp_ms, row.expires_ms)
        yield (*shared, row.sequence, row.body, row.tag, row.redeliveries, row.is_first_in_group)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(ROW, max_size=6))
def test_rows_read_back_as_they_were_written(rows):
    data = encode_rows(rows)
    assert list(decode_rows(data, len(data))) == rows


def test_a_message_with_unchanged_headers_costs_five_bytes():
    rows = [(b"headers", b"properties", 9, 0, 7 + number, b"", 100 + number) for number in range(3)]
    assert len(encode_rows(rows)) - len(encode_rows(rows[:1])) == 2 * 5


def test_a_row_never_reads_past_its_frame():
    data = encode_rows([(b"headers", b"properties", 9, 9, 7, b"body", 5, 1)])
    for end in range(1, len(data)):
        with pytest.raises(ProtocolError):
            list(decode_rows(data, end))
