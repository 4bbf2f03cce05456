"""Process crashes under load, and orderly shutdown."""

import os
import signal
from contextlib import suppress
from pathlib import Path

from tests.support.broker import wait_until
from tests.support.stomp_socket_client import PERSISTENT, RECEIVE_TIMEOUT_S, encode_frame

QUEUES = [f"/queue/q.{number}" for number in range(4)]


def encode_transaction(text):
    transaction = {"transaction": text}
    sends = [encode_frame("SEND", {"destination": queue, **transaction, **PERSISTENT}, text) for queue in QUEUES]
    return b"".join(
        [encode_frame("BEGIN", transaction), *sends, encode_frame("COMMIT", {**transaction, "receipt": text})]
    )


def send_until_crash(client, label, crash):
    """Crash with many transactions in flight, and return those that were confirmed."""
    transactions = [encode_transaction(f"{label}/{number}") for number in range(300)]
    client.write(b"".join(transactions[:100]))
    confirmed = [client.expect_frame("RECEIPT")]
    client.write(b"".join(transactions[100:]))
    confirmed.append(client.expect_frame("RECEIPT"))
    crash()
    with suppress(EOFError):
        while True:
            confirmed.append(client.expect_frame("RECEIPT"))
    return [receipt.headers["receipt-id"] for receipt in confirmed]


def test_confirmed_transactions_stay_atomic_and_durable_when_any_process_crashes(running_broker, broker):
    crashes = {role: lambda role=role: running_broker.kill_child(role) for role in ("store", "worker 0", "worker 1")}
    crashes["everything"] = running_broker.restart
    crashes["SIGTERM"] = lambda: (running_broker.stop(), running_broker.start())
    confirmed = [text for label, crash in crashes.items() for text in send_until_crash(broker.connect(), label, crash)]
    first, *others = [broker.browse(queue) for queue in QUEUES]
    assert others == [first] * 3
    assert len(set(first)) == len(first)
    assert [text for text in first if text in set(confirmed)] == confirmed


def test_sigterm_stops_everything_and_leaves_only_the_journal(running_broker, broker, client):
    socket_path = Path(running_broker.ipc_uri.removeprefix("ipc://"))
    assert running_broker.get_pids_by_role().keys() == {"supervisor", "store", "worker 0", "worker 1"}
    for queue in QUEUES:
        broker.create_consumer(queue)
    assert running_broker.stop() == 0
    client.expect_close()
    assert running_broker.get_pids_by_role() == {}
    assert not socket_path.exists()
    remaining_paths = [
        path.relative_to(running_broker.data_directory)
        for path in running_broker.data_directory.rglob("*")
        if not path.is_dir()
    ]
    assert {path.parts[0] for path in remaining_paths} == {"journal", "lock"}
    assert {line.split()[2] for line in running_broker.read_log().splitlines()} == {"INFO"}


def test_sigint_to_the_process_group_stops_the_broker_cleanly(running_broker):
    os.killpg(running_broker.process.pid, signal.SIGINT)
    assert running_broker.process.wait(RECEIVE_TIMEOUT_S) == 0
    assert running_broker.read_log().endswith("stopped\n")


def test_children_exit_with_the_supervisor_and_the_next_start_needs_no_repair(running_broker, broker, client):
    client.send("q", "kept", PERSISTENT)
    running_broker.process.kill()
    wait_until(lambda: not running_broker.get_pids_by_role(), "the exit of the children")
    running_broker.restart()
    assert broker.browse("q") == ["kept"]
    assert "another broker" not in running_broker.read_log()


def test_client_that_connects_while_the_children_restart_is_served(running_broker, broker):
    initial_pids = running_broker.get_pids_by_role()
    os.kill(initial_pids["store"], signal.SIGKILL)
    wait_until(lambda: "store was killed by signal 9" in running_broker.read_log(), "the log line of the crash")
    broker.connect().send("q", "", PERSISTENT)
    assert running_broker.get_pids_by_role()["supervisor"] == initial_pids["supervisor"]
