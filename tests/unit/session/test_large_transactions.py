"""Large transactions: their memory, the work per iteration of their commit, and its atomicity and order."""

import pytest

from tests.support.openwire_client import InMemoryBroker
from tests.support.stomp_memory_client import InMemoryStompClient, encode_stomp_frame
from zbroker.config.settings import LimitSettings
from zbroker.model.message import OVERHEAD_BYTES
from zbroker.session.transaction_sends import MAX_CHUNK_MESSAGES, MAX_UNPACKED_MESSAGES
from zbroker.store import requests

MESSAGE_COUNT = MAX_UNPACKED_MESSAGES + 2000


def send_in_transaction(client, get_headers=lambda index: {}, message_count=MESSAGE_COUNT):
    client.send_command("BEGIN", transaction="t")
    headers = {"destination": "/queue/q", "transaction": "t", "persistent": "true"}
    client.send_bytes(
        *[
            encode_stomp_frame("SEND", str(index), n=index, **headers | get_headers(index))
            for index in range(message_count)
        ]
    )


def receive_bodies(broker, queue_name):
    consumer = InMemoryStompClient(broker)
    consumer.send_command("SUBSCRIBE", destination=f"/queue/{queue_name}", id="1")
    broker.advance_clock(1000)
    return consumer.pop_bodies()


def run_iteration(broker):
    broker.worker.run_queue.run()
    for _, responses in broker.store.flush():
        broker.worker.on_store_frame(requests.encode(responses))


def get_enqueued_count(broker):
    return sum(queue.enqueued_count for queue in broker.worker.shard.queues.values())


def test_transaction_whose_message_sizes_fit_the_limit_is_serialized_and_commits():
    message_count = 25_000
    limit_bytes = message_count * (OVERHEAD_BYTES + len("n:25000\n25000"))
    broker = InMemoryBroker(limits=LimitSettings(max_transaction_bytes=limit_bytes, max_message_bytes=limit_bytes))
    client = InMemoryStompClient(broker)
    send_in_transaction(client, message_count=message_count)
    [transaction] = [item for session in broker.worker.sessions.values() for item in session.transactions.list_local()]
    assert len(transaction.sends._messages) <= MAX_CHUNK_MESSAGES + 1
    assert sum(len(chunk.data) for chunk in transaction.sends._chunks) < 30 * message_count
    client.send_command("COMMIT", transaction="t", receipt="r")
    assert client.pop_frames("RECEIPT")
    assert get_enqueued_count(broker) == message_count


@pytest.mark.parametrize("is_persistent", [True, False])
def test_commit_handles_one_chunk_per_iteration_and_writes_one_record(is_persistent):
    broker = InMemoryBroker()
    client = InMemoryStompClient(broker)
    send_in_transaction(client, lambda index: {"persistent": str(is_persistent).lower()})
    state = broker.store.get_journal().state
    first_store_id, stored_counts = state.next_store_id, set()
    client._handler.on_data_received(encode_stomp_frame("COMMIT", transaction="t", receipt="r"))
    for _ in range(100):
        previous_count = get_enqueued_count(broker)
        run_iteration(broker)
        assert get_enqueued_count(broker) - previous_count <= MAX_CHUNK_MESSAGES
        stored_counts.add(state.next_store_id - first_store_id)
        if client.pop_frames("RECEIPT"):
            break
    else:
        pytest.fail("the commit has no receipt after 100 iterations")
    assert get_enqueued_count(broker) == MESSAGE_COUNT
    assert stored_counts == {0, MESSAGE_COUNT * is_persistent}


def test_concurrent_commits_keep_order_and_assign_the_store_ids_of_the_journal():
    broker = InMemoryBroker()
    clients = {name: InMemoryStompClient(broker) for name in "ab"}
    for name, client in clients.items():
        send_in_transaction(
            client,
            lambda index, name=name: {
                "destination": f"/queue/{name}{index % 2}",
                "persistent": str(index % 3 > 0).lower(),
                "priority": index // 100 % 10,
            },
        )
    for name, client in clients.items():
        client._handler.on_data_received(
            encode_stomp_frame("SEND", "before", destination=f"/queue/{name}0", persistent="true")
            + encode_stomp_frame("COMMIT", transaction="t")
            + encode_stomp_frame("SEND", "after", destination=f"/queue/{name}0")
        )
    broker.run_until_idle()
    numbers = [str(index) for index in range(MESSAGE_COUNT)]
    for name in clients:
        assert receive_bodies(broker, f"{name}0") == ["before", *numbers[::2], "after"]
        assert receive_bodies(broker, f"{name}1") == numbers[1::2]
    assert not broker.store.get_journal().state.reference_counts.live_ids


@pytest.mark.parametrize("command", ["COMMIT", "ABORT"])
def test_disconnect_after_the_outcome_keeps_it_and_releases_the_quota(command):
    broker = InMemoryBroker()
    client = InMemoryStompClient(broker)
    send_in_transaction(client)
    client._handler.on_data_received(encode_stomp_frame(command, transaction="t"))
    run_iteration(broker)
    client.disconnect()
    assert get_enqueued_count(broker) == (MESSAGE_COUNT if command == "COMMIT" else 0)
    assert broker.worker.session_factory._transaction_quota._used_bytes == 0
    assert not broker.worker.sessions
