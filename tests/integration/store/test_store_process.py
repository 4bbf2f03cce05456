"""Tests the event loop of the store process, with real sockets and files."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.store import StoreDriver, build_section, build_store_settings, unpack_bodies_by_id
from zbroker.runtime.store_process import run_store
from zbroker.store import requests
from zbroker.store.disk import OsDisk
from zbroker.store.errors import StoreError
from zbroker.store.requests import LoadRequest, RecoveredState, WriteRequest, WriteResponse

TIMEOUT_S = 30


def encode_frame(*items):
    encoded = requests.encode(list(items))
    return len(encoded).to_bytes(4, "little") + encoded


class WorkerEndpoint:
    """The worker's end of a socket pair to the store."""

    def __init__(self):
        self.socket, self.store_socket = socket.socketpair()
        self.socket.settimeout(TIMEOUT_S)
        self._file = self.socket.makefile("rb")

    def receive(self, response_count=1):
        responses = []
        while len(responses) < response_count:
            responses += requests.decode_responses(self._file.read(int.from_bytes(self._file.read(4), "little")))
        return responses

    def close(self):
        self._file.close()
        self.socket.close()


@pytest.fixture
def running_store(tmp_path):
    workers = [WorkerEndpoint(), WorkerEndpoint()]
    ready_events = []
    with ThreadPoolExecutor(1) as pool:
        sockets = [worker.store_socket for worker in workers]
        store_future = pool.submit(
            run_store, build_store_settings(tmp_path), sockets, lambda: ready_events.append(True)
        )
        try:
            assert [worker.receive() for worker in workers] == [[RecoveredState(1, [], [], [])]] * 2
            assert ready_events == [True]
            yield workers, store_future
        finally:
            for worker in workers:
                worker.close()
        store_future.result(TIMEOUT_S)
    for worker in workers:
        worker.store_socket.close()


def test_frames_of_any_size_can_be_split_at_any_offset(running_store):
    (worker, _), _ = running_store
    bodies = [b"a", b"b" * 3_000_000, b"c" * 200_000, b"d" * 100_000, b"e"]
    stream = encode_frame(WriteRequest(created_queues={1: b""})) + b"".join(
        encode_frame(WriteRequest(1, sections=[build_section([1], [body])])) for body in bodies
    )
    for offset in range(300):
        worker.socket.sendall(stream[offset : offset + 1])
    worker.socket.sendall(stream[300:] + encode_frame(LoadRequest(2, [1, 2, 3, 4, 5], 0)))
    *written, loaded = worker.receive(6)
    assert written == [WriteResponse(1, store_id) for store_id in range(1, 6)]
    assert list(unpack_bodies_by_id(loaded.stored_payload).values()) == bodies


def test_commit_can_have_more_buffers_than_one_system_call_accepts(running_store):
    (worker, _), _ = running_store
    writes = [WriteRequest(sections=[build_section([1], [b"%d" % n])]) for n in range(3000)]
    worker.socket.sendall(
        encode_frame(WriteRequest(created_queues={1: b""}), *writes, LoadRequest(1, list(range(3001)), 0))
    )
    assert list(unpack_bodies_by_id(worker.receive()[0].stored_payload).values()) == [b"%d" % n for n in range(3000)]


def test_stalled_or_closed_worker_does_not_block_others(running_store):
    (stalled, other), _ = running_store
    stalled.socket.sendall(encode_frame(WriteRequest(1, {1: b""}, [build_section([1], [bytes(2_000_000)])])))
    stalled.receive()
    stalled.socket.sendall(encode_frame(LoadRequest(2, [1], 0)))
    stalled.socket.recv(1, socket.MSG_PEEK)
    other.socket.sendall(encode_frame(WriteRequest(3)))
    assert other.receive() == [WriteResponse(3, 2)]
    stalled.close()
    other.socket.sendall(encode_frame(WriteRequest(4)))
    assert other.receive() == [WriteResponse(4, 2)]


def test_writes_received_before_the_sockets_close_are_stored(running_store, tmp_path):
    workers, store_future = running_store
    workers[0].socket.sendall(
        encode_frame(WriteRequest(0, {1: b""}, [build_section([1], [b"a"])])) + b"half a frame"[:3]
    )
    for worker in workers:
        worker.close()
    store_future.result(TIMEOUT_S)
    driver = StoreDriver(OsDisk(), build_store_settings(tmp_path))
    assert driver.load_backlog(1) == {1: b"a"}
    driver.store.close()


def test_unusable_directory_gives_a_one_line_error(tmp_path):
    (tmp_path / "journal").touch()
    with pytest.raises(StoreError, match=f"^the store cannot use {tmp_path}/journal: File exists; [^\n]*$"):
        run_store(build_store_settings(tmp_path), [], pytest.fail)
