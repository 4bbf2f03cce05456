"""Reads KahaDB's index files: chains of fixed-size pages that hold the nodes of B-trees and linked lists."""

import os
import re
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Final, final
from zlib import adler32

from librt.strings import read_i32_be, read_i64_be, read_u16_be

from zbroker.activemq_import.errors import DECODING_ERRORS, SourceDamagedError, build_damage_error
from zbroker.activemq_import.journal import build_location
from zbroker.activemq_import.protobuf import ProtobufMessage, read_varint
from zbroker.model.codecs.java import decode_string

_FILE_HEADER_BYTES: Final = 4096  # two copies of a Java properties file
_PAGE_SIZE_PATTERN: Final = re.compile(rb"^pageSize=([1-9][0-9]{1,7})\r?$", re.MULTILINE)
_PAGE_HEADER: Final = struct.Struct(">B8xq4x")  # the type, and the next page's id or the last page's length
_CONTINUED_PAGE: Final = 1
_LAST_PAGE: Final = 2
_REDO_HEADER: Final = struct.Struct(">8xQI")  # Adler-32 of the pages, and their count
_NO_PAGE: Final = -1


@final
class NodeReader:
    """Reads the values of Java's DataOutput from one node. Raises IndexError or ValueError at its end."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._offset = 0

    def skip_bytes(self, size_bytes: int) -> int:
        """Advance by `size_bytes`, and return the previous offset."""
        offset = self._offset
        self._offset = offset + size_bytes
        if size_bytes < 0 or self._offset > len(self._data):
            raise ValueError("a value runs past the end of its page")
        return offset

    def read_bool(self) -> bool:
        return self._data[self.skip_bytes(1)] != 0

    def read_short(self) -> int:
        return int(read_u16_be(self._data, self.skip_bytes(2)))

    def read_int(self) -> int:
        return int(read_i32_be(self._data, self.skip_bytes(4)))

    def read_long(self) -> int:
        return int(read_i64_be(self._data, self.skip_bytes(8)))

    def read_location(self) -> int:
        file_number, offset = self.read_int(), self.read_int()
        if file_number < 0 or offset < 0:
            raise ValueError(f"invalid journal location {file_number}:{offset}")
        return build_location(file_number, offset)

    def read_optional_location(self) -> int:
        return self.read_location() if self.read_bool() else 0

    def read_raw_string(self) -> bytes:
        start = self.skip_bytes(self.read_short())
        return self._data[start : self._offset]

    def read_string(self) -> str:
        return decode_string(self.read_raw_string())

    def read_protobuf(self) -> ProtobufMessage:
        size_bytes, self._offset = read_varint(self._data, self._offset)
        return ProtobufMessage(self._data, self.skip_bytes(size_bytes), self._offset)


@final
class PageFile:
    """An index file, with the pages of its redo file applied in memory. Call `close` after use."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with path.open("rb") as file:
            header = file.read(_FILE_HEADER_BYTES)
        match = _PAGE_SIZE_PATTERN.search(header)
        if match is None:
            raise build_damage_error(path, 0, "expected the header of a KahaDB page file")
        self._page_bytes = int(match[1])
        self._redo_pages = {} if b"cleanShutdown=true" in header else self._read_redo_pages(path.with_suffix(".redo"))
        self._descriptor = os.open(path, os.O_RDONLY)

    def close(self) -> None:
        os.close(self._descriptor)

    def is_empty(self) -> bool:
        return not self._read_page(0)

    def build_error(self, page_id: int, reason: str) -> SourceDamagedError:
        return build_damage_error(self._path, _FILE_HEADER_BYTES + page_id * self._page_bytes, reason)

    def _read_redo_pages(self, path: Path) -> dict[int, bytes]:
        """Return the last batch of page writes. If it is incomplete, none of it has reached the index file."""
        if not path.exists() or path.stat().st_size < _FILE_HEADER_BYTES:
            return {}
        pages: dict[int, bytes] = {}
        checksum = adler32(b"")
        with path.open("rb") as file:
            expected_checksum, page_count = _REDO_HEADER.unpack_from(file.read(_FILE_HEADER_BYTES))
            for _ in range(page_count):
                page_id, page = int.from_bytes(file.read(8)), file.read(self._page_bytes)
                if len(page) < self._page_bytes:
                    return {}
                pages[page_id] = page
                checksum = adler32(page, checksum)
        return pages if checksum == expected_checksum else {}

    def _read_page(self, page_id: int) -> bytes:
        offset = _FILE_HEADER_BYTES + page_id * self._page_bytes
        return self._redo_pages.get(page_id) or os.pread(self._descriptor, self._page_bytes, offset)

    def read_node[T](self, page_id: int, decode_node: Callable[[NodeReader], T]) -> T:
        """Join the chain of pages that starts at `page_id`, and return the result of `decode_node` for it."""
        chunks: dict[int, bytes] = {}
        next_id = page_id
        while True:
            page = self._read_page(next_id) if 0 <= next_id < 1 << 32 and next_id not in chunks else b""
            if len(page) < self._page_bytes or page[0] not in (_CONTINUED_PAGE, _LAST_PAGE):
                raise self.build_error(page_id, f"page {next_id} is missing, free or part of a cycle")
            page_type, link = _PAGE_HEADER.unpack_from(page)
            chunks[next_id] = page[_PAGE_HEADER.size : link if page_type == _LAST_PAGE else len(page)]
            if page_type == _LAST_PAGE:
                break
            next_id = link
        try:
            return decode_node(NodeReader(b"".join(chunks.values())))
        except DECODING_ERRORS as error:
            raise self.build_error(page_id, f"invalid page: {error}") from error

    def iterate_tree[K, V](
        self, root_id: int, read_key: Callable[[NodeReader], K], read_value: Callable[[NodeReader], V]
    ) -> Iterator[tuple[K, V]]:
        """Yield the entries of a B-tree in key order."""

        def decode_node(reader: NodeReader) -> tuple[list[tuple[K, V]], list[int]]:
            keys = [read_key(reader) for _ in range(reader.read_short())]
            if reader.read_bool():  # a branch
                return [], [reader.read_long() for _ in range(len(keys) + 1)]
            return [(key, read_value(reader)) for key in keys], []

        return self._iterate_nodes(root_id, decode_node)

    def read_list[V](self, head_id: int, read_value: Callable[[NodeReader], V]) -> dict[str, V]:
        """Return the entries of a linked list whose keys are strings."""

        def decode_node(reader: NodeReader) -> tuple[list[tuple[str, V]], list[int]]:
            next_id = reader.read_long()
            entries = [(reader.read_string(), read_value(reader)) for _ in range(reader.read_short())]
            return entries, [] if next_id == _NO_PAGE else [next_id]

        return dict(self._iterate_nodes(head_id, decode_node))

    def _iterate_nodes[T](
        self, first_id: int, decode_node: Callable[[NodeReader], tuple[list[T], list[int]]]
    ) -> Iterator[T]:
        """Yield the entries of a depth-first traversal. `decode_node` returns a node's entries and its children."""
        stack = [first_id]
        visited_ids: set[int] = set()
        while stack:
            page_id = stack.pop()
            if page_id in visited_ids:
                raise self.build_error(page_id, "the page is linked twice")
            visited_ids.add(page_id)
            entries, child_ids = self.read_node(page_id, decode_node)
            stack += reversed(child_ids)
            yield from entries


def open_page_file(path: Path) -> PageFile | None:
    """Return None if the index does not exist or has no pages yet."""
    if not path.exists():
        return None
    page_file = PageFile(path)
    if page_file.is_empty():
        page_file.close()
        return None
    return page_file
