"""Length-prefixed framing, at every read size and across buffer growth."""

import pytest

from zbroker.util.framing import FrameDecoder, encode_length_prefix


def encode_frames(frames):
    return b"".join(encode_length_prefix(frame) + frame for frame in frames)


def decode_stream(decoder, stream, max_read_bytes):
    while stream:
        buffer = decoder.get_buffer()
        read_bytes = min(len(buffer), len(stream), max_read_bytes)
        assert read_bytes
        buffer[:read_bytes], stream = stream[:read_bytes], stream[read_bytes:]
        decoder.buffer_updated(read_bytes)
        while (frame := decoder.read_frame()) is not None:
            yield bytes(frame)


def test_frames_are_decoded_at_every_read_size():
    frames = [bytes(range(size)) for size in (0, 1, 11, 12, 13, 100, 0, 200, 50, 3)]
    for max_read_bytes in range(1, 220):
        decoder = FrameDecoder(16)
        assert list(decode_stream(decoder, encode_frames(frames), max_read_bytes)) == frames
        assert len(decoder.get_buffer()) == 16


def test_frame_above_the_limit_is_rejected_at_its_length_prefix():
    decoder = FrameDecoder(16, max_frame_bytes=100)
    assert list(decode_stream(decoder, encode_frames([bytes(100)]), 7)) == [bytes(100)]
    with pytest.raises(ValueError, match="101 bytes exceeds the 100-byte limit"):
        list(decode_stream(decoder, encode_length_prefix(bytes(101)), 7))


def test_limits_can_be_raised_between_frames():
    decoder = FrameDecoder(16, max_frame_bytes=5)
    frames = decode_stream(decoder, encode_frames([b"hello", b"x" * 40]), 16)
    assert next(frames) == b"hello"
    decoder.set_limits(64, 1000)
    assert list(frames) == [b"x" * 40]
    assert len(decoder.get_buffer()) == 64
