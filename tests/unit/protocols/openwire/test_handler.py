"""The OpenWire handler's responses to valid, split and malformed input."""

import random

import cbor2
import pytest

from tests.support.openwire import encode_frame
from tests.support.openwire_client import InMemoryBroker, InMemoryOpenWireClient, connect_openwire_client
from zbroker.config.settings import DestinationPolicy, LimitSettings, UsageSettings
from zbroker.model.codecs import java
from zbroker.model.destination import parse_destination
from zbroker.model.message import BodyKind, Envelope, Message, MessageFormat
from zbroker.protocols.openwire import acknowledgements, commands, transactions

ROLLED_BACK = "javax.jms.TransactionRolledBackException"


@pytest.fixture
def broker():
    return InMemoryBroker()


def build_ack(consumer_id, first, last, count, ack_type=acknowledgements.STANDARD, **fields):
    ids = {
        "first_message_id": first and first.get_struct("message_id"),
        "last_message_id": last.get_struct("message_id"),
    }
    return commands.MESSAGE_ACK.build_struct(
        consumer_id=consumer_id, ack_type=ack_type, message_count=count, **ids, **fields
    )


def begin_transaction(client):
    transaction_id = commands.LOCAL_TRANSACTION_ID.build_struct(value=1)
    client.send_command(commands.TRANSACTION_INFO.build_struct(transaction_id=transaction_id, type=transactions.BEGIN))
    return transaction_id


def commit_transaction(client, transaction_id):
    return client.send_request(
        commands.TRANSACTION_INFO.build_struct(transaction_id=transaction_id, type=transactions.COMMIT_ONE_PHASE)
    )


def consume_bodies(broker, queue="orders"):
    client = connect_openwire_client(broker)
    client.subscribe(queue)
    return client.pop_bodies()


def send_in_format(client, message_format, kind, body, raw_properties=b""):
    """Send a message as a client of another protocol would."""
    envelope = Envelope(parse_destination("orders"), "other:1:1", message_format, kind, True, 4, raw_properties)
    message = Message(envelope, next(client.sequences), 0, 0, body)
    client.handler.session.create_producer("other").send([message], None, None)
    client.broker.run_until_idle()


def test_frames_may_arrive_a_byte_at_a_time(broker):
    client = connect_openwire_client(broker)
    for byte in encode_frame(client.build_message(content=b"a")) + encode_frame(client.build_message(content=b"b")):
        client.send_bytes(bytes([byte]))
    assert consume_bodies(broker) == [b"a", b"b"]


@pytest.mark.parametrize(
    "header",
    [
        {"group_id": "g"},
        {"group_sequence": 3},
        {"correlation_id": "c😀"},
        {"persistent": True},
        {"priority": 9},
        {"reply_to": commands.TEMP_QUEUE.build_struct(name="ID:x:1")},
        {"original_destination": commands.TOPIC.build_struct(name="news")},
        {"type": "t"},
        {"properties": java.encode_map({"a": 1})},
        {"compressed": True},
        {"user_id": "u"},
        {"timestamp": 5},
        {"expiration": 1 << 50},
    ],
    ids=lambda header: next(iter(header)),
)
def test_a_header_belongs_only_to_the_message_that_had_it(broker, header):
    client = connect_openwire_client(broker)
    client.subscribe()
    for fields in {}, header, {}:
        client.send(**fields)
    [(name, value)] = header.items()
    assert [item.fields[name] == value for item in client.pop_messages()] == [False, True, False]


def test_bare_parts_of_a_composite_have_the_type_of_the_whole(broker):
    connect_openwire_client(broker).send(
        destination=commands.QUEUE.build_struct(name="topic://news, orders, http://host"), content=b"a"
    )
    assert consume_bodies(broker) == consume_bodies(broker, "http://host") == [b"a"]


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"\0\0\0\1\xc8", "unknown OpenWire command type 200"),
        (b"\xff\xff\xff\xff\x0a", "has a size of -1 bytes"),
        (b"\x7f\xff\xff\xff\x1c", "over the 104,857,600-byte limit"),
        (b"\x01\0\0\0\x05", "for anything but a message"),
        (b"\0\0\0\2\x1c\0", "runs past its end"),
        (encode_frame(commands.RESPONSE.build_struct()), "cannot send an OpenWire Response"),
        (encode_frame(commands.CONSUMER_INFO.build_struct()), "has no valid consumer_id"),
        (encode_frame(commands.TEXT_MESSAGE.build_struct()), "has no message id"),
    ],
    ids=range(8),
)
def test_an_invalid_frame_closes_only_its_connection_with_a_logged_reason(broker, caplog, data, reason):
    client, other = connect_openwire_client(broker), connect_openwire_client(broker)
    client.send_bytes(encode_frame(client.build_message(content=b"before")) + data)
    assert client.is_closed
    assert reason in caplog.text
    assert reason in client.pop_commands(commands.CONNECTION_ERROR)[0].fields["exception"][1]
    other.subscribe()
    assert other.pop_bodies() == [b"before"]


def test_nothing_is_sent_or_read_before_login(broker):
    sender, reader = InMemoryOpenWireClient(broker).send_handshake(), InMemoryOpenWireClient(broker).send_handshake()
    sender.send_command(sender.build_message())
    reader.send_command(commands.CONSUMER_INFO.build_struct())
    assert sender.is_closed and reader.is_closed


@pytest.mark.parametrize("size_bytes", [1001, 1_000_000])
def test_an_oversized_message_fails_with_its_transaction_and_the_connection_stays_open(size_bytes):
    broker = InMemoryBroker(limits=LimitSettings(max_message_bytes=1000))
    client = connect_openwire_client(broker)
    transaction_id = begin_transaction(client)
    data = encode_frame(client.build_message(content=bytes(size_bytes), transaction_id=transaction_id))
    for offset in range(0, len(data), 50_000):
        client.send_bytes(data[offset : offset + 50_000])
    assert "1,000-byte limit" in client.pop_commands(commands.CONNECTION_ERROR)[0].fields["exception"][1]
    assert commit_transaction(client, transaction_id)[0] == ROLLED_BACK
    client.send(content=bytes(1000))
    assert consume_bodies(broker) == [bytes(1000)]


def test_producer_ack_returns_the_size_that_java_charged_even_for_a_rejected_send(broker):
    client = connect_openwire_client(broker)
    client.send_request(commands.PRODUCER_INFO.build_struct(producer_id=client.producer_id, window_size=1))
    client.send_command(client.build_message(content=bytes(10), properties=bytes(4)))
    client.send_command(client.build_message(destination=commands.QUEUE.build_struct(name="")))
    client.send()
    assert [item.get_int("size") for item in client.pop_commands(commands.PRODUCER_ACK)] == [1038, 1024]


def test_an_asynchronous_send_without_space_rolls_back_its_transaction():
    broker = InMemoryBroker(
        usage=UsageSettings(disk_alarm_free_bytes=0, send_fail_if_no_space=True),
        policies=(DestinationPolicy(memory_limit_bytes=1000, keep_in_memory=True),),
    )
    client = connect_openwire_client(broker)
    client.send_request(commands.PRODUCER_INFO.build_struct(producer_id=client.producer_id, window_size=1))
    client.send(content=bytes(2000))
    assert client.send_request(client.build_message())[0] == "javax.jms.ResourceAllocationException"
    transaction_id = begin_transaction(client)
    client.send_command(client.build_message(transaction_id=transaction_id))
    assert commit_transaction(client, transaction_id)[0] == ROLLED_BACK


def test_keep_alives_are_sent_and_an_idle_client_is_disconnected(broker):
    client = InMemoryOpenWireClient(broker).send_handshake(inactivity_ms=1000).log_in()
    broker.advance_clock(999)
    assert client.pop_commands(commands.KEEP_ALIVE_INFO)
    assert not client.is_closed
    broker.advance_clock(300)
    assert client.is_closed


def test_a_socket_can_log_in_again_after_closing_its_connection(broker):
    client = connect_openwire_client(broker, client_id="first")
    remove_info = commands.REMOVE_INFO.build_struct(
        object_id=commands.CONNECTION_ID.build_struct(value=client.connection_id)
    )
    connection_info = commands.CONNECTION_INFO.build_struct(
        connection_id=commands.CONNECTION_ID.build_struct(value=client.connection_id), client_id="second"
    )
    client.send_bytes(
        encode_frame(remove_info) + encode_frame(connection_info) + encode_frame(client.build_message(content=b"a"))
    )
    connect_openwire_client(broker, client_id="first")
    assert consume_bodies(broker) == [b"a"]


def test_the_client_is_notified_when_a_policy_changes_its_prefetch():
    client = connect_openwire_client(InMemoryBroker(policies=(DestinationPolicy(prefetch=5),)))
    consumer_id = client.subscribe(prefetch_size=1000)
    client.send_command(commands.CONSUMER_CONTROL.build_struct(consumer_id=consumer_id, prefetch=1000))
    assert [item.get_int("prefetch") for item in client.pop_commands(commands.CONSUMER_CONTROL)] == [5, 5]


def test_an_acknowledgement_that_spans_more_than_it_counts_consumes_nothing(broker):
    client = connect_openwire_client(broker)
    consumer_id = client.subscribe()
    for content in b"a", b"b", b"c":
        client.send(content=content)
    first, _, last = client.pop_messages()
    assert "spans 3" in client.send_request(build_ack(consumer_id, first, last, 2))[1]
    client.disconnect()
    assert consume_bodies(broker) == [b"a", b"b", b"c"]


@pytest.mark.parametrize("taken_by_another", [False, True])
def test_acknowledgements_from_before_a_failover_are_matched_by_message_id(broker, taken_by_another):
    old_client = connect_openwire_client(broker, fault_tolerant=True)
    consumer_id = old_client.subscribe()
    for content in b"a", b"b", b"c":
        old_client.send(content=content)
    first, second, _ = old_client.pop_messages()
    old_client.disconnect()
    competitor = connect_openwire_client(broker)
    competitor.subscribe(prefetch_size=int(taken_by_another))
    new_client = InMemoryOpenWireClient(broker)
    new_client.connection_id = old_client.connection_id
    new_client.send_handshake().log_in(fault_tolerant=True, failover_reconnect=True).subscribe()
    transaction_id = begin_transaction(new_client)
    new_client.send_command(build_ack(consumer_id, first, second, 2, transaction_id=transaction_id))
    error = commit_transaction(new_client, transaction_id)
    competitor.disconnect()
    new_client.disconnect()
    assert (error and error[0]) == (ROLLED_BACK if taken_by_another else None)
    browser = connect_openwire_client(broker)  # a consumer would get them one at a time, after two lost connections
    browser.subscribe(browser=True)
    *remaining, _ = browser.pop_messages()
    assert [message.get_bytes("content") for message in remaining] == (
        [b"a", b"b", b"c"] if taken_by_another else [b"c"]
    )


@pytest.mark.parametrize("prefetch", [0, 1])
@pytest.mark.parametrize(
    ("message_format", "kind", "body", "raw_properties"),
    [
        (MessageFormat.STOMP, BodyKind.TEXT, b"\xff", b""),
        (MessageFormat.NATIVE, BodyKind.BYTES, b"a", cbor2.dumps({"k" * 70_000: 1})),
        (MessageFormat.OPENWIRE, BodyKind.BYTES, b"a", b"\xed"),
    ],
    ids=["text", "name", "damaged"],
)
def test_an_unconvertible_message_is_dead_lettered_once(broker, prefetch, message_format, kind, body, raw_properties):
    client = connect_openwire_client(broker)
    send_in_format(client, message_format, kind, body, raw_properties)
    client.send(content=b"next")
    consumer_id = client.subscribe(prefetch_size=prefetch)
    client.send_command(commands.MESSAGE_PULL.build_struct(consumer_id=consumer_id))
    assert client.pop_bodies() == [b"next"]
    client.subscribe("ActiveMQ.DLQ", 2)
    [dead_letter] = client.pop_messages()
    assert (dead_letter.layout, dead_letter.get_bytes("content")) == (commands.BYTES_MESSAGE, body)
    assert (
        "cannot be converted" in java.decode_properties(dead_letter.get_bytes("properties"))["dlqDeliveryFailureCause"]
    )


def test_native_maps_and_properties_become_java_ones(broker):
    client = connect_openwire_client(broker)
    entries = {"text": "😀", "big": 1 << 40, "ratio": 0.5, "flag": True}
    send_in_format(
        client, MessageFormat.NATIVE, BodyKind.MAP, cbor2.dumps(entries | {"list": [b"x"]}), cbor2.dumps(entries)
    )
    client.subscribe()
    [received] = client.pop_messages()
    assert received.layout is commands.MAP_MESSAGE
    assert java.decode_properties(received.get_bytes("properties")) == entries
    assert java.decode_properties(received.get_bytes("content")) == entries | {"list": [b"x"]}


def build_command_sequence(client):
    """Return one of each command that a client sends."""
    consumer = commands.CONSUMER_ID.build_struct(connection_id=client.connection_id, session_id=1, value=1)
    queue, advisories = (
        commands.QUEUE.build_struct(name="orders"),
        commands.TOPIC.build_struct(name="ActiveMQ.Advisory.>"),
    )
    local = commands.LOCAL_TRANSACTION_ID.build_struct(value=1)
    xid = commands.XA_TRANSACTION_ID.build_struct(format_id=1, global_id=b"g", branch_qualifier=b"b")
    advisory_consumer = commands.CONSUMER_ID.build_struct(connection_id=client.connection_id, session_id=-1, value=1)
    last_message = client.build_message()
    last_message.get_struct("message_id").fields["broker_sequence"] = 1 << 61
    return [
        commands.CONSUMER_INFO.build_struct(consumer_id=advisory_consumer, destination=advisories, prefetch_size=100),
        commands.PRODUCER_INFO.build_struct(producer_id=client.producer_id, destination=queue, window_size=9),
        commands.CONSUMER_INFO.build_struct(
            consumer_id=consumer, destination=queue, prefetch_size=2, selector="a IS NULL"
        ),
        commands.DESTINATION_INFO.build_struct(
            destination=commands.TEMP_QUEUE.build_struct(name=f"{client.connection_id}:1")
        ),
        commands.TRANSACTION_INFO.build_struct(transaction_id=local, type=transactions.BEGIN),
        client.build_message(transaction_id=local, persistent=True, properties=java.encode_map({"k": ["😀", 1]})),
        commands.TRANSACTION_INFO.build_struct(transaction_id=local, type=transactions.COMMIT_ONE_PHASE),
        client.build_message(transaction_id=xid, layout=commands.MAP_MESSAGE, content=java.encode_map({"k": "😀"})),
        commands.TRANSACTION_INFO.build_struct(transaction_id=xid, type=transactions.PREPARE, response_required=True),
        commands.TRANSACTION_INFO.build_struct(type=transactions.RECOVER, response_required=True),
        commands.TRANSACTION_INFO.build_struct(transaction_id=xid, type=transactions.COMMIT_TWO_PHASE),
        *[build_ack(consumer, None, last_message, 9, ack_type) for ack_type in range(7)],
        commands.CONSUMER_CONTROL.build_struct(consumer_id=consumer, prefetch=0),
        commands.MESSAGE_PULL.build_struct(consumer_id=consumer, timeout=5),
        commands.REMOVE_SUBSCRIPTION_INFO.build_struct(subscription_name="s"),
        commands.REMOVE_INFO.build_struct(
            object_id=commands.SESSION_ID.build_struct(connection_id=client.connection_id, value=1)
        ),
        commands.REMOVE_INFO.build_struct(object_id=commands.CONNECTION_ID.build_struct(value=client.connection_id)),
        commands.SHUTDOWN_INFO.build_struct(),
    ]


def test_mutated_command_sequences_cause_no_internal_error_and_affect_no_other_client(broker, caplog):
    rng = random.Random(4)
    other_client = connect_openwire_client(broker)
    other_client.subscribe("quiet")
    for _ in range(200):
        client = connect_openwire_client(
            broker, fault_tolerant=rng.random() < 0.5, failover_reconnect=rng.random() < 0.5
        )
        frames = [bytearray(encode_frame(command)) for command in build_command_sequence(client)]
        for data in rng.sample(frames, 3):
            data[rng.randrange(4, len(data))] = rng.choice([0, 1, 0x7F, 0xFF, rng.randrange(256)])
        frames.insert(rng.randrange(len(frames)), rng.choice(frames))
        for data in frames:
            client.send_bytes(bytes(data))
        client.disconnect()
        broker.advance_clock(10)
        assert client.is_closed
    assert not [record for record in caplog.records if record.exc_info]
    other_client.send(destination=commands.QUEUE.build_struct(name="quiet"), content=b"fine")
    assert other_client.pop_bodies() == [b"fine"]
