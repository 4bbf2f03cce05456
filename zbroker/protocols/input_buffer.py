"""Buffers the bytes that a connection has received and its parser has not yet consumed."""

from typing import Final, final

from zbroker.protocols.large_frame import LargeFrameBuffer

_MIN_LARGE_FRAME_MISSING_BYTES: Final = 32 << 10


@final
class InputBuffer:
    """Unconsumed input: `data[offset:]`, followed by chunks that are joined to it only when parsing can continue."""

    def __init__(self) -> None:
        self.data = b""
        self.offset = 0
        self.required_bytes = 0  # the minimum size of the incomplete frame at `offset`; 0 if there is none
        self._chunks: list[bytes] = []
        self._chunk_bytes = 0
        self._detached_frame: LargeFrameBuffer | None = None  # until it is appended whole

    def append(self, chunk: bytes) -> None:
        self._detached_frame = None
        self._chunks.append(chunk)
        self._chunk_bytes += len(chunk)

    def get_unread_bytes(self) -> int:
        return len(self.data) - self.offset + self._chunk_bytes

    def get_received_bytes(self) -> int:
        """Like `get_unread_bytes`, including the received part of a detached frame."""
        return self.get_unread_bytes() if self._detached_frame is None else self._detached_frame.filled_bytes

    def copy_unread(self) -> bytes:
        return b"".join([self.data[self.offset :], *self._chunks])

    def join_chunks(self) -> None:
        """Move all unconsumed input into `data`. A single chunk is not copied."""
        if self._chunks:
            if self.offset < len(self.data):
                self._chunks.insert(0, self.data[self.offset :])
            self.data = self._chunks[0] if len(self._chunks) == 1 else b"".join(self._chunks)
            self.offset = self._chunk_bytes = 0
            self._chunks = []

    def release_consumed(self) -> None:
        """Free `data` if all of it is consumed."""
        if self.offset == len(self.data):
            self.data, self.offset = b"", 0

    def clear(self) -> None:
        self.data, self.offset = b"", 0
        self._chunks, self._chunk_bytes = [], 0
        self._detached_frame = None

    def detach_large_frame(self, max_bytes: int) -> LargeFrameBuffer | None:
        """Move the incomplete frame to its own buffer, if much of it is missing and it is within `max_bytes`."""
        min_bytes = len(self.data) - self.offset + _MIN_LARGE_FRAME_MISSING_BYTES
        if self._chunks or not min_bytes <= self.required_bytes <= max_bytes:
            return None
        frame = LargeFrameBuffer(self.required_bytes, memoryview(self.data)[self.offset :])
        self.clear()
        self._detached_frame = frame
        return frame
