"""A broker whose data directory is a small tmpfs."""

import subprocess

import pytest

from tests.support.flow_control import (
    KIB,
    MIB,
    FlowControlBroker,
    encode_send_frames,
    receive_numbers,
    send_until_blocked,
    start_thread,
)
from tests.support.stomp_socket_client import PERSISTENT


@pytest.fixture
def small_disk(tmp_path):
    """Mount a 64 MiB tmpfs as the data directory. The broker's log is outside it."""
    data_directory = tmp_path / "data"
    data_directory.mkdir()
    mount_command = ["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", data_directory]
    if subprocess.run(mount_command, capture_output=True, check=False).returncode:
        pytest.skip("mounting a tmpfs needs CAP_SYS_ADMIN")
    yield data_directory
    subprocess.run(["umount", "--lazy", data_directory], check=True)


def fill_disk(path):
    with pytest.raises(OSError, match="No space"):
        path.write_bytes(bytes(64 * MIB))


def test_the_disk_alarm_blocks_persistent_sends_and_clears_automatically(small_disk, start_broker):
    broker = start_broker(f"[usage]\ndisk_alarm_free_bytes = {32 * MIB}")
    assert broker.find_in_log("limits: .*disk alarm below 32 MiB")
    (small_disk / "other").write_bytes(bytes(32 * MIB))
    producer = broker.stomp.connect()
    send_until_blocked(broker, producer, "/queue/a", KIB, PERSISTENT)
    assert broker.find_in_log("is blocked: .*less than 33,554,432 bytes free")
    (small_disk / "other").unlink()
    producer.expect_frame("RECEIPT")


@pytest.mark.parametrize("filled_by", ["the broker", "another program"])
def test_full_disk_blocks_concurrent_producers_and_recovers_as_messages_are_consumed(
    small_disk, start_broker, filled_by
):
    broker = start_broker("[usage]\ndisk_alarm_free_bytes = 0")
    queues = [f"/queue/{number}" for number in range(12)]
    producers = [broker.stomp.connect() for _ in queues]
    for producer, queue in zip(producers, queues, strict=True):
        producer.send(queue, "0", PERSISTENT)
    frame_batches = [encode_send_frames(queue, range(1, 700), 10 * KIB, PERSISTENT) for queue in queues]
    if filled_by == "another program":
        fill_disk(small_disk / "other")
    senders = [start_thread(producer.write, frames) for producer, frames in zip(producers, frame_batches, strict=True)]
    broker.wait_for_log("is blocked: .* is full")
    assert receive_numbers(broker.stomp.create_consumer(queues[0], ack="client"), 1) == [0]
    (small_disk / "other").unlink(missing_ok=True)

    received = {}
    consumers = [
        start_thread(
            lambda queue: received.update({queue: receive_numbers(broker.stomp.create_consumer(queue), 700)}), queue
        )
        for queue in queues[1:]
    ]
    for thread in consumers + senders:
        thread.join()
    assert received == {queue: list(range(700)) for queue in queues[1:]}
    assert broker.count_ready_events() == 1


def test_full_disk_rejects_sends_with_send_fail_if_no_space_and_allows_a_restart(small_disk, tmp_path):
    config = "[usage]\ndisk_alarm_free_bytes = 0\nsend_fail_if_no_space = true"
    with FlowControlBroker(tmp_path, "w1", config) as broker:
        broker.stomp.connect().send("/queue/a", "kept", PERSISTENT)
        fill_disk(small_disk / "other")
        broker.restart()
        error = broker.stomp.connect().expect_error("SEND", {"destination": "/queue/a", **PERSISTENT})
        assert "is full" in error.headers["message"]
        assert broker.stomp.create_consumer("/queue/a").receive().text == "kept"
