"""Splits the admin process's input into requests."""

from typing import final

from zbroker.model.errors import ProtocolError
from zbroker.protocols.admin.frames import MAGIC_BYTE, REQUEST_HEADER
from zbroker.protocols.parser import FrameParser


@final
class AdminFrameParser(FrameParser):
    """Parses a request header and locates the payload."""

    def __init__(self, worker_count: int) -> None:
        super().__init__()
        self._worker_count = worker_count
        self.worker_index = 0
        self.request_id = 0
        self.payload_start = 0
        self.payload_end = 0

    def parse(self, data: bytes, offset: int, is_logged_in: bool) -> int:
        self.payload_start = offset + REQUEST_HEADER.size
        if self.payload_start > len(data):
            return self.require_bytes(REQUEST_HEADER.size)
        magic_byte, self.worker_index, self.request_id, size_bytes = REQUEST_HEADER.unpack_from(data, offset)
        if magic_byte != MAGIC_BYTE or self.worker_index >= self._worker_count:
            raise ProtocolError(
                f"invalid admin request: expected magic byte {MAGIC_BYTE:#x} and a worker index below "
                f"{self._worker_count}, received {magic_byte:#x} and {self.worker_index}"
            )
        end = self.payload_end = self.payload_start + int(size_bytes)
        return end if end <= len(data) else self.require_bytes(end - offset)
