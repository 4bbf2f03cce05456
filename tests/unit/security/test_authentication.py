"""Logins, with a scripted OpenWire client and a broker whose clock and hashing the test controls."""

import pytest
from msgspec.structs import replace

from tests.support.openwire_client import InMemoryBroker, InMemoryOpenWireClient, connect_openwire_client
from zbroker.config.security import Grant, SecuritySettings, UserAccount
from zbroker.protocols.builtin import create_protocol_registry
from zbroker.protocols.openwire import commands
from zbroker.security.passwords import hash_password

LOW_HASH_COST = (4, 1, 1)
ANN = UserAccount("ann", hash_password("ann's", LOW_HASH_COST), groups=("staff",))
BOB = UserAccount("bob", password="bob's")
ANN_LOGIN = {"user_name": "ann", "password": "ann's"}
BOB_LOGIN = {"user_name": "bob", "password": "bob's"}


class AuthenticatingBroker(InMemoryBroker):
    """Counts password hashes. While `deferred_callbacks` is a list, their completions are queued in it."""

    def __init__(self, users=(ANN, BOB), **security):
        super().__init__(security=SecuritySettings(users=users, **security))
        self.hash_count = 0
        self.deferred_callbacks = None

    def run_in_background(self, function, on_done):
        self.hash_count += 1
        function()
        on_done() if self.deferred_callbacks is None else self.deferred_callbacks.append(on_done)

    def reload(self, **changes):
        settings = self.worker.settings
        self.worker.auth_service.reload(replace(settings, security=replace(settings.security, **changes)))
        self.run_until_idle()


def connect_remote_client(broker, host="192.0.2.1"):
    client = InMemoryOpenWireClient(broker)
    client.handler.close()
    client.remote_address, client.is_local, client.is_closed = f"{host}:1", False, False
    client.handler = create_protocol_registry(broker.worker).create_handler("openwire", client)
    return client.send_handshake()


def build_login_command(client, **fields):
    return commands.CONNECTION_INFO.build_struct(
        connection_id=commands.CONNECTION_ID.build_struct(value=client.connection_id), **fields
    )


def get_login_error(broker, host="192.0.2.1", **fields):
    client = connect_remote_client(broker, host)
    exception = client.send_request(build_login_command(client, **fields))
    assert client.is_closed == (exception is not None)
    return exception and exception[1]


def test_remote_client_error_names_the_remedy_when_there_are_no_users():
    text = get_login_error(AuthenticatingBroker(users=()), **ANN_LOGIN)
    assert "zbroker user add" in text and "allow_anonymous" in text
    assert get_login_error(AuthenticatingBroker(users=(), allow_anonymous=True), **ANN_LOGIN) is None


def test_local_client_must_log_in_when_there_are_users():
    client = InMemoryOpenWireClient(AuthenticatingBroker()).send_handshake()
    assert client.send_request(build_login_command(client))[0] == "java.lang.SecurityException"


@pytest.mark.parametrize("user", ["ann", "bob", "nobody"])
def test_wrong_password_and_unknown_user_have_the_same_error_and_cost(user):
    broker = AuthenticatingBroker(allow_anonymous=True)
    assert get_login_error(broker, user_name=user, password="guess") == f"user name {user!r} or its password is wrong"
    assert broker.hash_count == 1
    assert get_login_error(broker) is None


def test_concurrent_logins_of_one_user_share_one_hash_and_block_no_other_client():
    broker = AuthenticatingBroker(allow_anonymous=True)
    broker.deferred_callbacks = []
    clients = [connect_remote_client(broker) for _ in range(50)]
    for client in clients:
        client.send_command(build_login_command(client, response_required=True, **ANN_LOGIN))
    connect_openwire_client(broker).send()
    assert not any(client.pop_commands(commands.RESPONSE) for client in clients)
    broker.deferred_callbacks.pop()()
    broker.run_until_idle()
    assert all(client.pop_commands(commands.RESPONSE) for client in clients)
    assert get_login_error(broker, **ANN_LOGIN) is None
    assert broker.hash_count == 1


@pytest.mark.parametrize(("password", "accepted_count", "hash_count"), [("right", 25, 25), ("guess", 0, 10)])
def test_concurrent_valid_logins_from_one_host_do_not_count_as_failures(password, accepted_count, hash_count):
    users = tuple(UserAccount(f"user{number}", hash_password("right", LOW_HASH_COST)) for number in range(25))
    broker = AuthenticatingBroker(users, max_failed_logins=1)
    broker.deferred_callbacks = []
    clients = [connect_remote_client(broker) for _ in users]
    for client, user in zip(clients, users, strict=True):
        client.send_command(build_login_command(client, response_required=True, user_name=user.name, password=password))
    while broker.deferred_callbacks:
        broker.deferred_callbacks.pop()()
        broker.run_until_idle()
    assert sum(not client.is_closed for client in clients) == accepted_count
    assert broker.hash_count == hash_count


def test_failed_logins_block_that_host_and_user_until_the_window_expires():
    broker = AuthenticatingBroker(max_failed_logins=3)
    for guess in "abc":
        assert "is wrong" in get_login_error(broker, user_name="ann", password=guess)
    assert "too many failed logins" in get_login_error(broker, **ANN_LOGIN)
    assert get_login_error(broker, **BOB_LOGIN) is None
    assert get_login_error(broker, "192.0.2.2", **ANN_LOGIN) is None
    broker.advance_clock(59_999)
    assert "try again in 1 s" in get_login_error(broker, **ANN_LOGIN)
    broker.advance_clock(1)
    assert get_login_error(broker, **ANN_LOGIN) is None


def test_host_limit_exempts_users_that_have_logged_in_from_that_host():
    broker = AuthenticatingBroker(max_failed_logins=1)
    assert get_login_error(broker, **ANN_LOGIN) is None
    for number in range(10):
        assert "is wrong" in get_login_error(broker, user_name=f"user{number}", password="guess")
    assert "too many failed logins" in get_login_error(broker, **BOB_LOGIN)
    assert get_login_error(broker, **ANN_LOGIN) is None


def test_repeated_wrong_password_counts_once():
    broker = AuthenticatingBroker(max_failed_logins=3)
    for _ in range(10):
        assert "is wrong" in get_login_error(broker, user_name="ann", password="old")
    assert broker.hash_count == 1
    assert get_login_error(broker, **ANN_LOGIN) is None


def test_an_old_password_counts_once_through_many_reloads():
    broker = AuthenticatingBroker(max_failed_logins=3)
    for number in range(5):
        assert "is wrong" in get_login_error(broker, user_name="ann", password="old")
        broker.reload(users=(ANN, UserAccount(f"user{number}", password="new")))
    assert get_login_error(broker, **ANN_LOGIN) is None


def test_login_fails_if_the_password_changes_during_hashing():
    broker = AuthenticatingBroker()
    broker.deferred_callbacks = []
    before, after = connect_remote_client(broker), connect_remote_client(broker)
    before.send_command(build_login_command(before, response_required=True, **ANN_LOGIN))
    broker.reload(users=(replace(ANN, password_hash=hash_password("new", LOW_HASH_COST)),))
    after.send_command(build_login_command(after, response_required=True, **ANN_LOGIN))
    while broker.deferred_callbacks:
        broker.deferred_callbacks.pop()()
        broker.run_until_idle()
    assert before.is_closed and after.is_closed


def test_limited_number_of_java_connections_get_the_extended_login_timeout():
    broker = AuthenticatingBroker(max_waiting_logins=2, java_login_timeout_ms=100_000)
    used, unused, excess = (connect_remote_client(broker) for _ in range(3))
    broker.advance_clock(29_999)
    assert not excess.is_closed
    broker.advance_clock(1)
    assert [used.is_closed, unused.is_closed, excess.is_closed] == [False, False, True]
    broker.advance_clock(99_999)
    used.log_in(**ANN_LOGIN)
    broker.advance_clock(1)
    assert [used.is_closed, unused.is_closed] == [False, True]
    assert not broker.worker.auth_service.unauthenticated_sessions


def test_another_user_can_neither_evict_a_connection_nor_mark_its_sends_as_duplicates():
    broker = AuthenticatingBroker()
    owner = connect_openwire_client(broker, fault_tolerant=True, **ANN_LOGIN)
    other_user = InMemoryOpenWireClient(broker).send_handshake()
    other_user.connection_id, other_user.producer_id = owner.connection_id, owner.producer_id
    other_user.log_in(fault_tolerant=True, **BOB_LOGIN).send(content=b"other")
    other_user.disconnect()
    assert not owner.is_closed
    owner.disconnect()
    reconnected = InMemoryOpenWireClient(broker).send_handshake()
    reconnected.connection_id, reconnected.producer_id = owner.connection_id, owner.producer_id
    reconnected.log_in(fault_tolerant=True, **ANN_LOGIN).send(content=b"own")
    reconnected.subscribe()
    assert reconnected.pop_bodies() == [b"other", b"own"]


def test_another_user_cannot_take_a_client_id_or_temporary_queue_by_its_connection_id():
    broker = AuthenticatingBroker()
    owner = connect_openwire_client(broker, client_id="shop", **ANN_LOGIN)
    replies = commands.TEMP_QUEUE.build_struct(name=f"{owner.connection_id}:1")
    assert owner.send_request(commands.DESTINATION_INFO.build_struct(destination=replies)) is None
    other_user, reader = (
        InMemoryOpenWireClient(broker).send_handshake(),
        InMemoryOpenWireClient(broker).send_handshake(),
    )
    other_user.connection_id = reader.connection_id = owner.connection_id
    assert "is in use" in other_user.send_request(build_login_command(other_user, client_id="shop", **BOB_LOGIN))[1]
    consumer_id = commands.CONSUMER_ID.build_struct(connection_id=reader.connection_id, session_id=1, value=1)
    subscription = commands.CONSUMER_INFO.build_struct(consumer_id=consumer_id, destination=replies)
    assert "only by the connection that created it" in reader.log_in(**BOB_LOGIN).send_request(subscription)[1]
    assert not owner.is_closed


@pytest.mark.parametrize(
    ("security", "claimed", "expected"),
    [
        ({}, "bob", "ann"),
        ({}, None, ""),
        ({"stamp_user": True}, None, "ann"),
        ({"forwarders": ("staff",), "stamp_user": True}, "bob", "bob"),
    ],
)
def test_message_user_id_is_the_authenticated_user(security, claimed, expected):
    client = connect_openwire_client(AuthenticatingBroker(**security), **ANN_LOGIN)
    client.send(user_id=claimed)
    client.subscribe()
    assert [message.get_string("user_id") for message in client.pop_messages()] == [expected]


def test_a_message_cannot_claim_an_origin_that_its_sender_may_not_write_to():
    client = connect_openwire_client(
        AuthenticatingBroker(rights=(Grant("orders,mine", ("*",), ("*",), ("*",)),)), **ANN_LOGIN
    )
    for origin in ("pay", "mine"):
        client.send(original_destination=commands.QUEUE.build_struct(name=origin))
    client.subscribe()
    origins = [message.fields.get("original_destination") for message in client.pop_messages()]
    assert [origin and origin.get_string("name") for origin in origins] == [None, "mine"]


def test_a_reload_closes_only_connections_that_could_not_log_in_now():
    broker = AuthenticatingBroker(users=())
    ann, bob, anonymous = (
        connect_openwire_client(broker, **ANN_LOGIN),
        connect_openwire_client(broker, **BOB_LOGIN),
        connect_openwire_client(broker),
    )
    broker.reload(users=(ANN, BOB))
    assert [ann.is_closed, bob.is_closed, anonymous.is_closed] == [False, False, True]
    broker.reload(users=(ANN, replace(BOB, password="new")))
    assert [ann.is_closed, bob.is_closed] == [False, True]
    broker.reload(users=(BOB,))
    assert ann.is_closed


def test_revoked_permissions_reject_sends_and_close_consumers_with_requeue():
    broker = AuthenticatingBroker(rights=(Grant(">", ("*",), ("*",), ("*",)),))
    producer, consumer = connect_openwire_client(broker, **BOB_LOGIN), connect_openwire_client(broker, **BOB_LOGIN)
    consumer.subscribe()
    producer.send(content=b"unacked")
    broker.reload(rights=(Grant(">", ("staff",), ("staff",)),))
    assert consumer.is_closed
    assert "no write right on queue://orders" in producer.send_request(producer.build_message())[1]
    next_consumer = connect_openwire_client(broker, **ANN_LOGIN)
    next_consumer.subscribe()
    assert next_consumer.pop_bodies() == [b"unacked"]
