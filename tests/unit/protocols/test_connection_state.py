"""A handler that imports another handler's state continues the connection without repeating a response."""

import pytest

from tests.support.openwire import encode_frame
from tests.support.openwire_client import InMemoryBroker, InMemoryOpenWireClient
from tests.support.stomp_memory_client import encode_stomp_frame
from zbroker.config.listeners import ListenerSettings
from zbroker.protocols.builtin import create_protocol_registry
from zbroker.protocols.native import frames
from zbroker.protocols.openwire import commands, transactions
from zbroker.protocols.transport import Transport
from zbroker.services.advisories import TEMP_DESTINATION_ADVISORIES


class RecordingTransport(Transport):
    """Collects the output of a handler on a new broker, which represents one worker."""

    def __init__(self, protocol):
        super().__init__(ListenerSettings(scheme="tcp"), "127.0.0.1:1", True)
        self.broker = InMemoryBroker()
        self.output = b""
        self.handler = create_protocol_registry(self.broker.worker).create_handler(protocol, self, "ID:client")

    def write(self, chunks):
        self.output += b"".join(chunks)

    def send_bytes(self, *chunks):
        self.handler.on_data_received(b"".join(chunks))
        self.broker.run_until_idle()

    def migrate_to_new_broker(self, unread):
        target = RecordingTransport(self.handler.name)
        target.handler.on_migrated(self.handler.export_state(), unread)
        target.broker.run_until_idle()
        return target


def test_stomp_keeps_its_version_heartbeats_transactions_and_advisory_subscription():
    source = RecordingTransport("stomp")
    source.send_bytes(
        encode_stomp_frame("CONNECT", accept_version="1.2", heart_beat="0,1000"),
        encode_stomp_frame(
            "SUBSCRIBE",
            id="advisories",
            destination=TEMP_DESTINATION_ADVISORIES.qualified_name.replace(",Active", ",topic://Active"),
        ),
        encode_stomp_frame("BEGIN", transaction="t", receipt="begin"),
    )
    target = source.migrate_to_new_broker(encode_stomp_frame("SEND", "body", destination="q", transaction="t"))
    assert target.output == b""
    target.broker.advance_clock(500)
    assert target.output == b"\n"
    target.send_bytes(
        encode_stomp_frame("COMMIT", transaction="t"),
        encode_stomp_frame("SUBSCRIBE", id="orders", destination="q", ack="client"),
        encode_stomp_frame("SEND", destination="/temp-queue/replies"),
    )
    assert b"subscription:orders\nack:2-" in target.output
    assert b"subscription:advisories\n" in target.output
    assert b"ERROR" not in target.output


def test_stomp_connection_with_a_queue_consumer_exports_no_state():
    source = RecordingTransport("stomp")
    source.send_bytes(encode_stomp_frame("CONNECT"), encode_stomp_frame("SUBSCRIBE", id="1", destination="q"))
    assert source.handler.export_state() is None


def test_rollback_only_transaction_cannot_commit_after_migration():
    source = RecordingTransport("stomp")
    source.send_bytes(
        encode_stomp_frame("CONNECT"),
        encode_stomp_frame("BEGIN", transaction="t"),
        encode_stomp_frame("SEND", destination="q", transaction="t", priority="invalid"),
    )
    target = source.migrate_to_new_broker(encode_stomp_frame("COMMIT", transaction="t"))
    assert b"code:transaction-rolled-back" in target.output


@pytest.mark.parametrize("destination", [None, "q", "temp-queue://deleted"])
def test_native_keeps_its_producers_and_transactions(destination):
    source = RecordingTransport("native")
    items = [
        [frames.LOGIN, 1, "c", "", "", "", False, 0],
        [frames.OPEN_PRODUCER, 2, 5, destination],
        [frames.BEGIN, 3, 7],
    ]
    source.send_bytes(frames.PREFACE, *map(frames.encode_frame_header, items))
    unread = frames.encode_frame_header([frames.COMMIT, 4, 7]) + frames.encode_frame_header(
        [frames.CLOSE_PRODUCER, 5, 5]
    )
    expected = frames.encode_frame_header([frames.DONE, 4]) + frames.encode_frame_header([frames.DONE, 5])
    assert source.migrate_to_new_broker(unread).output == expected


def test_openwire_keeps_its_producers_transactions_keep_alives_and_advisory_consumer():
    source = InMemoryOpenWireClient(InMemoryBroker()).send_handshake(inactivity_ms=1000).log_in(client_id="app")
    advisory_topic = commands.TOPIC.build_struct(name=TEMP_DESTINATION_ADVISORIES.name)
    advisory_consumer_id = source.subscribe(number=2, destination=advisory_topic)
    queue = commands.QUEUE.build_struct(name="orders")
    source.send_request(
        commands.PRODUCER_INFO.build_struct(producer_id=source.producer_id, destination=queue, window_size=1)
    )
    transaction_id = commands.LOCAL_TRANSACTION_ID.build_struct(value=1)
    source.send_request(commands.TRANSACTION_INFO.build_struct(transaction_id=transaction_id, type=transactions.BEGIN))

    target = InMemoryOpenWireClient(InMemoryBroker())
    unread = encode_frame(source.build_message(content=b"body", transaction_id=transaction_id))
    target.handler.on_migrated(source.handler.export_state(), unread)
    target.broker.run_until_idle()
    assert [command.layout for command in target.inbox] == [commands.PRODUCER_ACK]
    assert target.handler.session.credentials.client_id == "app"

    commit = commands.TRANSACTION_INFO.build_struct(transaction_id=transaction_id, type=transactions.COMMIT_ONE_PHASE)
    assert target.send_request(commit) is None
    target.subscribe()
    assert target.pop_bodies() == [b"body"]
    temporary = commands.TEMP_QUEUE.build_struct(name=f"{source.connection_id}:1")
    assert target.send_request(commands.DESTINATION_INFO.build_struct(destination=temporary)) is None
    [dispatch] = target.pop_commands(commands.MESSAGE_DISPATCH)
    assert dispatch.get_struct("consumer_id") == advisory_consumer_id
    target.broker.advance_clock(999)
    assert target.pop_commands(commands.KEEP_ALIVE_INFO)
