"""Links between real broker processes."""

import re
import subprocess
import sys
import tomllib

import pytest

import zbroker
from tests.support.broker import ZBROKER_COMMAND, RunningBroker, wait_until
from tests.support.hosts import find_missing_requirement
from tests.support.paths import REPOSITORY_ROOT
from zbroker.config_loader.load import load_settings

MANUAL = (REPOSITORY_ROOT / "docs/networks.md").read_text()
SECURITY_TEMPLATE = """
[security]
users = [
    {{ name = "branch", password = "branch secret", groups = ["links"] }},
    {{ name = "app", password = "app secret", groups = ["apps"] }},
]
rights = [
    {{ destination = "queue://>,topic://>", read = ["apps"], write = ["apps"], admin = ["apps"] }},
    {{ destination = "{allowed}", read = ["links"], write = ["links"], admin = ["links"] }},
    {{ destination = "topic://ActiveMQ.Advisory.>", read = ["links"] }},
]
"""


def build_connector_config(remote_broker, **settings):
    lines = [f'uri = "static:({remote_broker.uri})"', *(f"{name} = {value}" for name, value in settings.items())]
    return "[[network.connectors]]\n" + "\n".join(lines) + "\n"


def wait_for_log(broker, text):
    return wait_until(lambda: text in broker.read_log(), f"the log line {text!r}")


def test_the_manuals_commands_forward_a_message(tmp_path):
    commands = [line.split() for line in re.search(r"```sh\n(.*?)```", MANUAL, re.DOTALL)[1].splitlines()]
    with (
        RunningBroker(tmp_path / "b") as b,
        RunningBroker(tmp_path / "a", arguments=[commands[1][-3], f"static:({b.uri})"]) as a,
    ):
        subprocess.run([*ZBROKER_COMMAND, *commands[2][1:-1], a.uri], check=True)
        received = subprocess.run(
            [*ZBROKER_COMMAND, *commands[3][1:-1], b.uri], check=True, capture_output=True, text=True
        )
        assert "hello" in received.stdout
        assert f"link 'NC' to broker '{b.name}' at {b.uri} has been established" in a.read_log()

        b.kill()
        wait_for_log(a, "has been lost")
        b.start()
        wait_until(lambda: a.read_log().count("has been established") == 2)
        b.stop()
        wait_for_log(a, "has been closed")


def test_a_backlog_returns_over_a_one_way_link_after_its_consumer_leaves(tmp_path):
    bodies = [str(index) for index in range(1000)]
    with (
        RunningBroker(tmp_path / "b") as b,
        RunningBroker(tmp_path / "a", config=build_connector_config(b)) as a,
        zbroker.connect(a.uri) as connection,
    ):
        connection.producer("orders").send_batch(bodies)
        with zbroker.connect(b.uri) as remote_connection:
            remote_connection.producer("orders").send("local to b")
            remote_consumer = remote_connection.consumer("orders", ack="individual", prefetch=2000)
            assert all(remote_consumer.receive(timeout=30) for _ in range(1001))
        b.kill()
        b.start()
        consumer = connection.consumer("orders", ack="auto")
        assert [consumer.receive(timeout=30).body for _ in bodies] == bodies
        with zbroker.connect(b.uri) as remote_connection:
            assert remote_connection.consumer("orders", ack="auto").receive(timeout=30).body == "local to b"


def test_a_broker_without_a_journal_returns_its_backlog_when_it_stops(tmp_path):
    bodies = [str(index) for index in range(1000)]
    with (
        RunningBroker(tmp_path / "b", config="persistent = false") as b,
        RunningBroker(tmp_path / "a", config=build_connector_config(b)) as a,
        zbroker.connect(a.uri) as connection,
    ):
        connection.producer("orders").send_batch(bodies)
        with zbroker.connect(b.uri) as remote_connection:
            remote_consumer = remote_connection.consumer("orders", ack="individual", prefetch=2000)
            messages = [remote_consumer.receive(timeout=30) for _ in bodies]
            messages[0].ack()
        b.stop()
        consumer = connection.consumer("orders", ack="auto")
        assert [consumer.receive(timeout=30).body for _ in bodies[1:]] == bodies[1:]


def test_the_manuals_connector_loads(tmp_path):
    text = re.search(r"```toml\n(.*?)```", MANUAL, re.DOTALL)[1]
    (tmp_path / "hub.toml").write_text(text)
    [loaded] = load_settings(str(tmp_path / "hub.toml")).network.connectors
    assert list(loaded.excluded) == tomllib.loads(text)["network"]["connectors"][0]["excluded"]


def test_a_request_keeps_its_headers_and_receives_its_reply(tmp_path):
    with (
        RunningBroker(tmp_path / "b") as b,
        RunningBroker(tmp_path / "a", config=build_connector_config(b, duplex="true")) as a,
        zbroker.connect(a.uri) as client,
        zbroker.connect(b.uri) as server,
    ):
        temporary = client.temporary_queue()
        replies = client.consumer(temporary)
        headers = {"correlation_id": "c", "type": "t", "priority": 7, "group": "g", "properties": {"é": 1.5}}
        client.producer("requests").send({"n": 1}, reply_to=temporary, **headers)
        request = server.consumer("requests").receive(timeout=30)
        assert {name: getattr(request, name) for name in headers} == headers
        assert (request.body, request.redelivered) == ({"n": 1}, False)
        server.producer(request.reply_to).send("done")
        assert replies.receive(timeout=30).body == "done"


def test_a_link_carries_only_what_its_user_may_read_and_write(tmp_path):
    login = {"user": '"branch"', "password": '"branch secret"', "duplex": "true"}
    with (
        RunningBroker(tmp_path / "hub", config=SECURITY_TEMPLATE.format(allowed="allowed.>")) as hub,
        RunningBroker(tmp_path / "branch", config=build_connector_config(hub, **login)) as branch,
        zbroker.connect(f"{hub.uri}?jms.userName=app&jms.password=app%20secret") as hub_connection,
        zbroker.connect(branch.uri) as branch_connection,
    ):
        directions = [(hub_connection, branch_connection, "down"), (branch_connection, hub_connection, "up")]
        denied_consumers = [receiver.consumer(f"denied.{direction}") for _, receiver, direction in directions]
        for sender, receiver, direction in directions:
            sender.producer(f"denied.{direction}").send("kept")
            sender.producer(f"allowed.{direction}").send("passed")
            assert receiver.consumer(f"allowed.{direction}").receive(timeout=30).body == "passed"
        wait_for_log(hub, "has no write right on queue://denied.up")
        wait_for_log(hub, "for 'queue://denied.down': the link's user may not read it")
        assert [consumer.receive(timeout=0) for consumer in denied_consumers] == [None, None]

        assert hub.reload(SECURITY_TEMPLATE.format(allowed="queue://>"))
        assert [consumer.receive(timeout=30).body for consumer in denied_consumers] == ["kept", "kept"]
        assert "branch secret" not in hub.read_log() + branch.read_log()


def test_a_wrong_password_is_rejected_and_the_initiator_logs_the_reason(tmp_path):
    with (
        RunningBroker(tmp_path / "hub", 1, SECURITY_TEMPLATE.format(allowed="allowed.>")) as hub,
        RunningBroker(
            tmp_path / "branch", 1, build_connector_config(hub, user='"branch"', password='"wrong"')
        ) as branch,
    ):
        wait_for_log(branch, "the remote broker rejected the link")
        assert "established" not in hub.read_log()


def test_a_mesh_neither_loses_nor_duplicates_messages_under_kills_and_partitions():
    if reason := find_missing_requirement():
        pytest.skip(reason)
    command = [
        sys.executable,
        "-P",
        REPOSITORY_ROOT / "scripts/fault_injection/network.py",
        "--brokers",
        "3",
        "--faults",
        "4",
        "--seed",
        "1",
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
