"""The options of ActiveMQ's persistence adapters and listeners, on a running broker."""

import re
import socket
import subprocess

import pytest

from tests.support.broker import RunningBroker
from tests.support.flow_control import (
    KIB,
    MIB,
    build_activemq_xml,
    build_system_usage_xml,
    receive_numbers,
    send_numbered_messages,
)
from tests.support.paths import REPOSITORY_ROOT
from tests.support.stomp_socket_client import PERSISTENT
from zbroker.config.listeners import parse_listener
from zbroker.config_loader.load import load_settings
from zbroker.transport.bound_listener import BoundListener


@pytest.fixture
def layout():
    return "w3"


def build_adapter_xml(element):
    return f"<persistenceAdapter>{element}</persistenceAdapter>"


def test_without_persistence_a_backlog_spools_and_a_restart_discards_it(start_broker):
    broker = start_broker(build_activemq_xml(build_system_usage_xml(memory="1 mb"), attributes='persistent="false"'))
    send_numbered_messages(broker.stomp.connect(), "/queue/a,/queue/b", range(300), 10 * KIB, PERSISTENT)
    assert receive_numbers(broker.stomp.create_consumer("/queue/a"), 300) == list(range(300))
    broker.restart()
    assert broker.stomp.drain_queue("/queue/b") == []
    assert not list(broker.data_directory.rglob("*.journal"))


@pytest.mark.parametrize(
    "element",
    [
        '<kahaDB directory="{}" enableJournalDiskSyncs="false" indexCacheSize="1" journalMaxFileLength="1mb"/>',
        '<levelDB directory="{}" logSize="1048576"/>',
    ],
)
def test_either_adapter_configures_the_journal(start_broker, tmp_path, element):
    journal = tmp_path / "elsewhere"
    broker = start_broker(build_activemq_xml(build_adapter_xml(element.format(journal))))
    producer = broker.stomp.connect()
    for first in range(0, 500, 10):
        send_numbered_messages(producer, "/queue/a,/queue/b,/queue/c", range(first, first + 10), 10 * KIB, PERSISTENT)
    broker.restart()
    sizes = [path.stat().st_size for path in journal.glob("*.journal")]
    assert max(sizes) < 1.01 * MIB
    assert 500 * 10 * KIB < sum(sizes) < 7 * MIB
    assert receive_numbers(broker.stomp.create_consumer("/queue/c"), 500) == list(range(500))


def test_kahadb_directory_is_rejected_and_not_modified(tmp_path):
    kahadb_directory = tmp_path / "kahadb"
    kahadb_directory.mkdir()
    (kahadb_directory / "db-1.log").write_bytes(b"theirs")
    broker = RunningBroker(
        tmp_path, 1, build_activemq_xml(build_adapter_xml(f'<kahaDB directory="{kahadb_directory}"/>'))
    )
    result = subprocess.run(broker.build_command(), capture_output=True, text=True, timeout=30, check=False)
    assert result.returncode
    assert "contains an ActiveMQ store" in result.stderr
    assert [(path.name, path.read_bytes()) for path in kahadb_directory.iterdir()] == [("db-1.log", b"theirs")]


def test_deleting_a_deep_subscription_is_one_small_record(start_broker):
    broker = start_broker(
        build_activemq_xml(
            build_system_usage_xml(memory="1 mb"), build_adapter_xml('<kahaDB enableJournalDiskSyncs="false"/>')
        )
    )
    durable = {"activemq.subscriptionName": "deep"}
    client = broker.stomp.connect({"client-id": "deep"})
    client.unsubscribe(client.subscribe("/topic/a", durable))
    send_numbered_messages(client, "/topic/a", range(20_000), 100, PERSISTENT)
    initial_bytes = broker.get_directory_bytes("journal")
    client.unsubscribe("none", durable)
    assert 0 < broker.get_directory_bytes("journal") - initial_bytes < 200
    broker.restart()
    client = broker.stomp.connect({"client-id": "deep"})
    client.subscribe("/topic/a", durable)
    client.send("/topic/a", "new", PERSISTENT)
    assert client.receive().text == "new"


def test_frames_larger_than_both_buffers_pass(start_broker):
    broker = start_broker("", listen_options="?socketBufferSize=65536&ioBufferSize=1024")
    send_numbered_messages(broker.stomp.connect(), "/queue/a", range(5), 200 * KIB)
    assert receive_numbers(broker.stomp.create_consumer("/queue/a"), 5) == list(range(5))


def test_socket_buffers_are_set_only_when_configured():
    def get_receive_buffer_bytes(options):
        with BoundListener(parse_listener(f"tcp://127.0.0.1:0{options}")).socket as listening:
            return listening.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF)

    with socket.socket() as default_socket:
        assert get_receive_buffer_bytes("") == default_socket.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF)
    assert get_receive_buffer_bytes("?socketBufferSize=10000") == 20_000  # Linux doubles it


def test_documented_xml_and_toml_configurations_are_equivalent(tmp_path):
    documentation = (REPOSITORY_ROOT / "docs/flow-control.md").read_text()
    loaded = []
    for language, text in re.findall(r"```(xml|toml)\n(.*?)```", documentation, re.DOTALL):
        (tmp_path / f"example.{language}").write_text(text)
        loaded.append(load_settings(str(tmp_path / f"example.{language}")))
    xml, toml = loaded
    assert (xml.usage, xml.policies) == (toml.usage, toml.policies)
