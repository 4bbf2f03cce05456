"""Jobs, dead letters and commits while their target or the disk is full."""

import pytest

from tests.support.backlogs import (
    DEAD_LETTER_QUEUE,
    KIB,
    MIB,
    build_message,
    consume_numbers,
    create_simulator,
    send_messages,
)
from tests.support.session_client import SessionClient
from zbroker.model.errors import TransactionRolledBackError


def set_free_disk_bytes(simulator, free_bytes):
    simulator.disk.capacity_bytes = simulator.disk.get_used_bytes() + free_bytes
    simulator._store.run_maintenance()
    simulator.submit_to_store(0, b"\x90")
    simulator.run_for(100)


def create_simulator_with_small_reserve(seed):
    """The reserve is an eighth of the disk at startup, so 512 KiB."""
    simulator = create_simulator(seed)
    simulator.disk.capacity_bytes = 4 * MIB
    simulator.crash()
    simulator.disk.capacity_bytes = 1 << 40
    return simulator


def sum_system_backlog_bytes(simulator):
    return sum(worker.store.system_backlog_bytes for worker in simulator.workers)


@pytest.mark.parametrize("seed", range(3))
def test_repeating_job_waits_while_its_target_cannot_page(seed):
    simulator = create_simulator(seed, temp_bytes=MIB)
    client = SessionClient(simulator)
    job = build_message(client, "queue://work", 7, is_persistent=False, size_bytes=32 * KIB)
    job.envelope.raw_properties = b"AMQ_SCHEDULED_PERIOD:1\nAMQ_SCHEDULED_REPEAT:399\n"
    send_messages(client, [job])
    simulator.run_for(10_000)
    assert sum(worker.shard.memory.local_bytes for worker in simulator.workers) < 2 * MIB
    consumer = SessionClient(simulator).subscribe("queue://work")
    delivery_count = 0
    while (delivery := consumer.receive(31_000 if delivery_count < 400 else 1000)) is not None:
        assert "zbroker.backoff" not in delivery.message.envelope.annotations
        consumer.session.acknowledge(delivery, None)
        delivery_count += 1
    assert delivery_count == 400
    assert sum_system_backlog_bytes(simulator) == 0


@pytest.mark.parametrize("seed", range(3))
def test_consumer_leaves_expired_messages_on_a_full_disk(seed):
    simulator = create_simulator_with_small_reserve(seed)
    client = SessionClient(simulator)
    for number in range(8):
        message = build_message(client, "queue://work", number, time_to_live_ms=5000, size_bytes=2 * MIB)
        send_messages(client, [message])
    send_messages(client, [build_message(client, "queue://work", 8)])
    set_free_disk_bytes(simulator, 0)
    simulator.run_for(6000)
    assert consume_numbers(simulator, "queue://work") == [8]
    assert sum_system_backlog_bytes(simulator) == 0
    set_free_disk_bytes(simulator, 1 << 30)
    simulator.run_for(3000)
    assert consume_numbers(simulator, DEAD_LETTER_QUEUE) == list(range(8))


class ResultRecordingClient(SessionClient):
    """Appends each result to the list that is its token."""

    def write_result(self, token, error):
        token.append(error)


def send_in_transaction(client, transaction):
    producer = client.session.create_producer("producer")
    for number in range(8):
        producer.send([build_message(client, "queue://work", number, size_bytes=100 * KIB)], transaction, None)
        client.simulator.run_for(50)


def run_branch_operation(client, operation, *arguments):
    """Return a list that receives the operation's error, or None, when it completes."""
    errors = []
    operation("xid", *arguments, lambda _result, error: errors.append(error))
    client.simulator.run_for(500)
    return errors


@pytest.mark.parametrize("operation", ["local commit", "prepare", "one-phase commit"])
def test_transaction_that_does_not_fit_the_disk_is_rolled_back(operation):
    simulator = create_simulator_with_small_reserve(1)
    client = ResultRecordingClient(simulator)
    transactions = client.session.transactions
    is_local = operation == "local commit"
    send_in_transaction(client, transactions.begin("local") if is_local else transactions.join_branch("xid"))
    set_free_disk_bytes(simulator, 0)
    if is_local:
        errors = []
        transactions.commit("local", errors)
        simulator.run_for(500)
    elif operation == "prepare":
        errors = run_branch_operation(client, transactions.prepare_branch)
    else:
        errors = run_branch_operation(client, transactions.commit_branch, True)
    [error] = errors
    assert isinstance(error, TransactionRolledBackError)
    assert "free some disk space" in str(error)
    assert consume_numbers(simulator, "queue://work") == []


def test_prepared_commit_waits_for_disk_space():
    simulator = create_simulator_with_small_reserve(1)
    client = ResultRecordingClient(simulator)
    transactions = client.session.transactions
    send_in_transaction(client, transactions.join_branch("xid"))
    assert run_branch_operation(client, transactions.prepare_branch) == [None]
    set_free_disk_bytes(simulator, 0)
    errors = run_branch_operation(client, transactions.commit_branch, False)
    assert errors == []
    set_free_disk_bytes(simulator, 1 << 30)
    simulator.run_for(500)
    assert errors == [None]
    assert consume_numbers(simulator, "queue://work") == list(range(8))
