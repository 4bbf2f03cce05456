"""Commands that a failover client repeats, XA branches, and messages that cannot be converted."""

import zlib

import pytest

from tests.support.openwire import encode_frame
from tests.support.openwire_client import InMemoryBroker, InMemoryOpenWireClient, connect_openwire_client
from tests.support.stomp_memory_client import InMemoryStompClient
from zbroker.config.security import SecuritySettings, UserAccount
from zbroker.config.settings import DestinationPolicy
from zbroker.eventloop.futures import spawn
from zbroker.model.codecs import java
from zbroker.model.destination import parse_destination
from zbroker.model.message import BodyKind, Envelope, MessageFormat
from zbroker.protocols.openwire import commands
from zbroker.protocols.openwire.inbound import BLOB_MIME_TYPE, BLOB_URL

XID = commands.XA_TRANSACTION_ID.build_struct(format_id=1, global_id=b"g", branch_qualifier=b"b")
BEGIN, PREPARE, COMMIT_ONE_PHASE, COMMIT, ROLL_BACK, END = 0, 1, 2, 3, 4, 7
POISON, STANDARD = 1, 2


def build_xa_command(command_type):
    return commands.TRANSACTION_INFO.build_struct(
        transaction_id=XID, type=command_type, command_id=command_type + 1, response_required=True
    )


def build_ack(consumer_id, message, command_type, **fields):
    message_id = message.fields["message_id"]
    return commands.MESSAGE_ACK.build_struct(
        consumer_id=consumer_id, ack_type=command_type, last_message_id=message_id, message_count=1, **fields
    )


def consume_bodies(broker, *queue):
    reader = connect_openwire_client(broker)
    reader.subscribe(*queue)
    return reader.pop_bodies()


@pytest.mark.parametrize("received_count", range(2, 6))
def test_branch_replayed_after_any_step_commits_and_is_stored_once(received_count):
    broker = InMemoryBroker()
    first = connect_openwire_client(broker, fault_tolerant=True)
    send = first.build_message(transaction_id=XID, content=b"once", persistent=True)
    command_sequence = [
        build_xa_command(BEGIN),
        send,
        build_xa_command(END),
        build_xa_command(PREPARE),
        build_xa_command(COMMIT),
    ]
    for command in command_sequence[:received_count]:
        first.send_command(command)
    first.disconnect()
    second = InMemoryOpenWireClient(broker)
    second.connection_id = first.connection_id
    second.send_handshake().log_in(fault_tolerant=True, failover_reconnect=True)
    second.send_bytes(b"".join(map(encode_frame, command_sequence)))
    assert not second.pop_commands(commands.EXCEPTION_RESPONSE)
    assert consume_bodies(broker) == [b"once"]


def test_send_repeated_within_a_branch_is_stored_once():
    broker = InMemoryBroker()
    client = connect_openwire_client(broker, fault_tolerant=True)
    send = client.build_message(transaction_id=XID, content=b"once", persistent=True)
    for command in [build_xa_command(BEGIN), send, send, build_xa_command(END), build_xa_command(COMMIT_ONE_PHASE)]:
        client.send_command(command)
    assert consume_bodies(broker) == [b"once"]


def test_operator_may_resolve_another_users_prepared_branch():
    users = (UserAccount(name="app", password="a"), UserAccount(name="manager", password="m", groups=("recovery",)))
    broker = InMemoryBroker(security=SecuritySettings(users=users, operators=("recovery",)))
    app = connect_openwire_client(broker, user_name="app", password="a")
    for command in [
        build_xa_command(BEGIN),
        app.build_message(transaction_id=XID, content=b"kept"),
        build_xa_command(END),
        build_xa_command(PREPARE),
    ]:
        app.send_command(command)
    manager = connect_openwire_client(broker, user_name="manager", password="m")
    assert manager.send_request(build_xa_command(COMMIT)) is None
    manager.subscribe()
    assert manager.pop_bodies() == [b"kept"]


def test_sends_of_a_branch_count_as_published():
    broker = InMemoryBroker()
    client = connect_openwire_client(broker)
    send = client.build_message(transaction_id=XID, destination=commands.TOPIC.build_struct(name="news"))
    for command in [build_xa_command(BEGIN), send, build_xa_command(END), build_xa_command(COMMIT_ONE_PHASE)]:
        client.send_command(command)
    assert broker.worker.router.publish_counters["topic://news"].message_count == 1


def test_queue_is_not_idle_while_a_prepared_branch_holds_its_message():
    broker = InMemoryBroker(policies=(DestinationPolicy(destination="queue://>", remove_when_idle_ms=1000),))
    client = connect_openwire_client(broker)
    client.send(content=b"kept", persistent=True)
    consumer_id = client.subscribe()
    [message] = client.pop_messages()
    ack = build_ack(consumer_id, message, STANDARD, transaction_id=XID)
    for command in [build_xa_command(BEGIN), ack, build_xa_command(END), build_xa_command(PREPARE)]:
        client.send_command(command)
    client.disconnect()
    broker.advance_clock(3000)
    connect_openwire_client(broker).send_command(build_xa_command(ROLL_BACK))
    assert consume_bodies(broker) == [b"kept"]


def test_dead_letter_that_is_rejected_as_a_duplicate_is_redelivered_under_a_new_id():
    client = connect_openwire_client(InMemoryBroker())
    client.send(destination=commands.QUEUE.build_struct(name="ActiveMQ.DLQ"), content=b"letter", persistent=True)
    consumer_id = client.subscribe("ActiveMQ.DLQ")
    [first] = client.pop_messages()
    cause = ("java.lang.Throwable", "Suppressing duplicate delivery on connection")
    client.send_command(build_ack(consumer_id, first, POISON, poison_cause=cause))
    [second] = client.pop_messages()
    assert second.fields["content"] == b"letter"
    assert second.get_struct("message_id").get_struct("producer_id") != first.get_struct("message_id").get_struct(
        "producer_id"
    )
    assert java.decode_properties(second.fields["properties"])["originalMessageId"].startswith(client.connection_id)


def test_dead_letter_whose_own_annotations_cannot_be_written_is_read_as_bytes():
    broker = InMemoryBroker()
    client = connect_openwire_client(broker)
    client.subscribe()
    blob = encode_frame(client.build_message(layout=commands.BLOB_MESSAGE, persistent=True, blob_url="U" * 44_000))
    client.send_bytes(blob.replace(b"U" * 44_000, "😀".encode() * 11_000))  # 50% longer in modified UTF-8
    reader = connect_openwire_client(broker)
    reader.subscribe("ActiveMQ.DLQ")
    assert [message.layout for message in reader.pop_messages()] == [commands.BYTES_MESSAGE]


def test_browser_gets_plain_bytes_of_a_message_whose_composite_is_too_long_for_openwire():
    broker = InMemoryBroker()
    others = [f"{number}{'😀' * 1000}" for number in range(12)]  # 50% longer in modified UTF-8
    InMemoryStompClient(broker).send_command("SEND", "x", destination=",".join(["orders", *others]))
    browser = connect_openwire_client(broker)
    browser.subscribe(browser=True)
    assert [message.layout for message in browser.pop_messages() if message] == [commands.BYTES_MESSAGE]


def test_blob_url_that_another_broker_gave_as_a_number_is_written_as_text():
    broker = InMemoryBroker()
    system_sender = broker.worker.system_sender
    envelope = Envelope(parse_destination("orders"), "far:1:1", MessageFormat.OPENWIRE, BodyKind.EMPTY, True)
    envelope.annotations = {BLOB_URL: 1, BLOB_MIME_TYPE: 2}
    spawn(system_sender.send([system_sender.create_message(envelope, b"")], 0, []))
    reader = connect_openwire_client(broker)
    reader.subscribe()
    assert [(item.get_string("blob_url"), item.get_string("mime_type")) for item in reader.pop_messages()] == [
        ("1", "2")
    ]


def test_small_stream_that_inflates_to_too_many_values_is_dead_lettered():
    broker = InMemoryBroker()
    empty_maps = zlib.compress(b"\x0b\0\0\0\0" * (java.MAX_VALUES + 1))
    connect_openwire_client(broker).send(layout=commands.STREAM_MESSAGE, compressed=True, content=empty_maps)
    reader = InMemoryStompClient(broker)
    reader.send_command("SUBSCRIBE", id=1, destination="/queue/orders")
    assert reader.pop_bodies() == []
    assert consume_bodies(broker, "ActiveMQ.DLQ") == [empty_maps]


def test_connection_that_completed_its_handshake_may_delay_login():
    broker = InMemoryBroker()
    client = InMemoryOpenWireClient(broker).send_handshake(0)
    broker.advance_clock(60_000)
    assert not client.is_closed
