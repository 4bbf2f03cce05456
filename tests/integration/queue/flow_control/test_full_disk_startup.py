"""A broker starts and serves consumers on a full tmpfs, which is mounted in a private mount namespace."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.broker import wait_until
from tests.support.flow_control import (
    KIB,
    MIB,
    FlowControlBroker,
    encode_send_frames,
    receive_numbers,
    send_numbered_messages,
)
from tests.support.stomp_socket_client import PERSISTENT, get_time_ms

DISK_BYTES = 64 * MIB  # so the reserve is 8 MiB
NO_ALARM = "[usage]\ndisk_alarm_free_bytes = 0\n"
REPEAT_FOREVER = {"AMQ_SCHEDULED_PERIOD": "1", "AMQ_SCHEDULED_REPEAT": "-1", **PERSISTENT}


class PrivateDisk:
    """A tmpfs data directory in the mount namespace of the process `process_id`."""

    def __init__(self, directory, process_id):
        self._directory = directory
        self._prefix = ["nsenter", "--mount", "--target", str(process_id)]
        self.path = Path(f"/proc/{process_id}/root{directory}/data")

    def create_broker(self, config):
        return FlowControlBroker(self._directory, "w3", config, prefix=self._prefix)

    def exhaust_space(self):
        with (self.path / "other").open("ab", buffering=0) as file, pytest.raises(OSError, match="No space"):
            while True:
                file.write(bytes(MIB))

    def count_journal_bytes(self):
        return sum(path.stat().st_size for path in self.path.glob("journal/*.journal"))


@pytest.fixture
def disk(tmp_path):
    (tmp_path / "data").mkdir()
    script = f'mount -t tmpfs -o size={DISK_BYTES} tmpfs "$0" && echo mounted && exec cat'
    command = ["unshare", "--mount", "sh", "-c", script, tmp_path / "data"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        if not process.stdout.readline():
            pytest.skip("mounting a tmpfs needs CAP_SYS_ADMIN")
        yield PrivateDisk(tmp_path, process.pid)


@pytest.mark.parametrize(
    ("config", "max_journal_bytes"),
    [
        (NO_ALARM + f"store_bytes = {16 * MIB}", 20 * MIB),
        (f"[usage]\ndisk_alarm_free_bytes = {40 * MIB}", 20 * MIB),
        (NO_ALARM, 56 * MIB),
    ],
    ids=["store limit", "disk alarm", "full disk"],
)
def test_a_repeating_job_waits_at_a_limit_and_resumes_when_its_messages_are_consumed(disk, config, max_journal_bytes):
    with disk.create_broker(config + f"\n[journal]\nsegment_bytes = {MIB}") as broker:
        broker.stomp.connect().send("/queue/ticks", "x" * 200 * KIB, REPEAT_FOREVER)
        broker.wait_for_log("scheduled deliveries .* are deferred")
        assert broker.stop() == 0
        assert disk.count_journal_bytes() < max_journal_bytes + 4 * MIB
        broker.start()
        consumer = broker.stomp.create_consumer("/queue/ticks")
        message_count = DISK_BYTES // (200 * KIB) + 1  # more than fit on the disk
        assert len({consumer.receive().headers["message-id"] for _ in range(message_count)}) == message_count
        assert broker.count_ready_events() == 2


@pytest.mark.parametrize("headers", [{"AMQ_SCHEDULED_DELAY": "1000"}, {"ttl": 1000}], ids=["scheduled", "expiring"])
def test_a_message_larger_than_the_reserve_waits_for_disk_space_while_consumers_are_served(disk, headers):
    with disk.create_broker(NO_ALARM) as broker:
        client = broker.stomp.connect()
        send_numbered_messages(client, "/queue/small", range(100), KIB, PERSISTENT)
        destination = "/queue/large"
        if "ttl" in headers:
            headers, destination = {"expires": str(get_time_ms() + headers["ttl"])}, "/queue/ActiveMQ.DLQ"
        client.send("/queue/large", "x" * 12 * MIB, {**headers, **PERSISTENT})
        due_ms = get_time_ms() + 1000
        broker.kill()
        wait_until(lambda: get_time_ms() > due_ms, "the message's due time")
        for _ in range(3):
            disk.exhaust_space()
            broker.start().kill()
        disk.exhaust_space()
        broker.start()
        assert receive_numbers(broker.stomp.create_consumer("/queue/small"), 100) == list(range(100))
        broker.stomp.create_consumer("/queue/large" if "expires" in headers else "/queue/new")
        consumer = broker.stomp.create_consumer(destination)
        (disk.path / "other").unlink()
        assert len(consumer.receive().body) == 12 * MIB
        assert broker.count_ready_events() == 5


def test_a_send_larger_than_the_free_space_blocks_its_producer_only(disk):
    with disk.create_broker(NO_ALARM) as broker:
        broker.stomp.connect().write(encode_send_frames("/queue/large", [0], 70 * MIB, PERSISTENT))
        broker.wait_for_log("is blocked: .*too full for a send")
        broker.stomp.connect().send("/queue/small", "stored", PERSISTENT)
        assert broker.stomp.create_consumer("/queue/small").receive().text == "stored"
        assert broker.count_ready_events() == 1


def test_a_standby_takes_over_a_full_disk(disk):
    with disk.create_broker(NO_ALARM) as active:
        active.stomp.connect().send("/queue/a", "stored", PERSISTENT)
        standby = disk.create_broker(NO_ALARM)
        standby.arguments = ["--standby"]
        with ThreadPoolExecutor() as executor:
            started = executor.submit(standby.start)
            try:
                active.wait_for_log("standing by")
                disk.exhaust_space()
                active.kill()
                started.result()
                assert standby.stomp.create_consumer("/queue/a").receive().text == "stored"
            finally:
                standby.__exit__()
