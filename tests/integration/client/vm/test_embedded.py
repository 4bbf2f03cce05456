"""Embedded brokers, which a vm:// connection starts."""

import asyncio
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

import zbroker
from tests.support.broker import TIMEOUT_S, RunningBroker, wait_until
from tests.support.vm import find_embedded_processes, list_open_files, list_runtime_files, run_python_program

CLIENT_PROGRAM = """
    sys.stdin.readline()
    connection = zbroker.connect(sys.argv[1])
    connection.producer("q").send("here")
    print("connected", flush=True)
    sys.stdin.readline()
"""


@pytest.fixture
def uri(name):
    """The URI of a non-persistent embedded broker. Teardown checks that it has stopped and removed its files."""
    yield f"vm://{name}?broker.persistent=false"
    wait_for_stop(name)


def wait_for_stop(name):
    wait_until(lambda: not list_runtime_files(name) and not find_embedded_processes(name), "the broker to stop")


def resume_process(process):
    process.stdin.write("\n")
    process.stdin.flush()


def list_queued_bodies(connection):
    return [message.body for message in connection.browse("q")]


def test_first_connection_starts_the_broker_and_the_last_stops_it(uri):
    with zbroker.connect(uri) as first:
        first.producer("q").send("one")
        second = zbroker.connect(uri)
    with second, zbroker.connect(f"{uri}&marshal=true") as third:
        assert list_queued_bodies(second) == list_queued_bodies(third) == ["one"]
    with zbroker.connect(uri) as second_instance:
        assert list_queued_bodies(second_instance) == []


def test_asyncio_connection_starts_the_broker(uri):
    async def send_and_receive():
        async with zbroker.aio.connect(f"failover:({uri})") as connection:
            await connection.producer("q").send("one")
            return (await (await connection.consumer("q")).receive(TIMEOUT_S)).body

    assert asyncio.run(send_and_receive()) == "one"


def test_broker_runs_until_its_last_client_is_killed(uri, name):
    with (
        run_python_program(CLIENT_PROGRAM, uri) as first_client,
        run_python_program(CLIENT_PROGRAM, uri) as last_client,
    ):
        for process in (first_client, last_client):
            resume_process(process)
            assert process.stdout.readline() == "connected\n"
        first_client.kill()
        assert first_client.stdout.read() == ""  # the broker does not hold the pipe open
        with zbroker.connect(f"{uri}&create=false") as connection:
            assert list_queued_bodies(connection) == ["here", "here"]
    wait_for_stop(name)


def test_processes_and_threads_that_race_get_one_broker(uri, name):
    with ExitStack() as stack, ThreadPoolExecutor(4) as thread_pool:
        clients = [
            stack.enter_context(run_python_program(f"    zbroker.connect; print(flush=True){CLIENT_PROGRAM}", uri))
            for _ in range(4)
        ]
        for client in clients:
            client.stdout.readline()
        for client in clients:
            resume_process(client)
        connections = [stack.enter_context(opened) for opened in thread_pool.map(zbroker.connect, [uri] * 4)]
        assert [client.stdout.readline() for client in clients] == ["connected\n"] * 4
        assert [list_queued_bodies(connection) for connection in connections] == [["here"] * 4] * 4
        assert sorted(find_embedded_processes(name).values()) == ["lease", "store", "supervisor", "worker 0"]


def test_connect_that_races_the_stop_finds_the_stored_messages(name, data_home):
    for count in range(4):
        with zbroker.connect(f"vm://{name}") as connection:
            assert list_queued_bodies(connection) == ["kept"] * count
            connection.producer("q").send("kept")
    wait_for_stop(name)
    assert (data_home / "zbroker" / name / "broker.log").read_text().count("supervisor: stopped") == 4


def test_failover_starts_another_after_it_is_killed(name):
    with zbroker.connect(f"failover:(vm://{name})") as connection:
        connection.producer("q").send("kept")
        [supervisor] = [pid for pid, role in find_embedded_processes(name).items() if role == "supervisor"]
        os.kill(supervisor, signal.SIGKILL)
        wait_until(lambda: supervisor not in (found := find_embedded_processes(name)) and "worker 0" in found.values())
        assert connection.consumer("q").receive(TIMEOUT_S).body == "kept"
    wait_for_stop(name)


def test_uri_options_configure_the_broker_and_no_tcp_port_is_opened(uri, name, tmp_path):
    config = tmp_path / "zbroker.toml"
    config.write_text('listen = ["tcp://127.0.0.1:0"]\nlimits.max_message_bytes = 2048')
    options = f"brokerConfig={config}&broker.workers=2&broker.dataDirectory={tmp_path}/d&broker.useJmx=false"
    with zbroker.connect(f"{uri}&{options}&broker.advisorySupport=false") as connection:
        advisories = connection.consumer("topic://ActiveMQ.Advisory.Queue")
        connection.create_destination("new")
        assert advisories.receive(0) is None
        with pytest.raises(zbroker.MessageTooLargeError):
            connection.producer("q").send(bytes(2049))
        processes = find_embedded_processes(name)
        assert "worker 1" in processes.values()
        tcp = {f"socket:[{line.split()[9]}]" for line in Path("/proc/net/tcp").read_text().splitlines()}
        assert not tcp & {path for pid in processes for path in list_open_files(pid)}
    assert "not persistent" in (tmp_path / "d/broker.log").read_text()


@pytest.mark.parametrize("name_prefix", ["..", "é%20" * 20, "x" * 90])
def test_unusual_name_has_its_own_directory(name_prefix, name, data_home, tmp_path):
    with zbroker.connect(f"vm://{name_prefix}{name}"):
        assert [path.parent.parent for path in tmp_path.rglob("broker.log")] == [data_home / "zbroker"]


def test_reason_for_a_failed_start_reaches_every_caller(uri, tmp_path):
    (tmp_path / "file").touch()
    with ThreadPoolExecutor(3) as thread_pool:
        futures = [
            thread_pool.submit(zbroker.connect, f"{uri}&broker.dataDirectory={tmp_path}/file/d") for _ in range(3)
        ]
    for future in futures:
        with pytest.raises(zbroker.ConfigurationError, match=r"cannot start .*file/d: Not a directory"):
            future.result()
    with pytest.raises(zbroker.ConfigurationError, match=r"missing\.toml"):
        zbroker.connect(f"failover:({uri}&brokerConfig={tmp_path}/missing.toml)")


def test_locked_data_directory_is_reported(uri, own_server):
    with pytest.raises(zbroker.ConfigurationError, match="in use by another zbroker"):
        zbroker.connect(f"{uri}&broker.dataDirectory={own_server.data_directory}")


@pytest.mark.parametrize("options", ["create=false", "create=false&waitForStart=50"])
def test_create_false_starts_nothing(uri, name, options):
    with pytest.raises(zbroker.ConnectionFailedError, match=f"no broker named '{name}'"):
        zbroker.connect(f"{uri}&{options}")


def test_wait_for_start_connects_to_a_broker_that_starts_later(tmp_path):
    second_instance = RunningBroker(tmp_path, workers=1)
    with ThreadPoolExecutor(1) as thread_pool:
        future = thread_pool.submit(zbroker.connect, f"vm://{second_instance.name}?waitForStart={TIMEOUT_S * 1000}")
        with second_instance, future.result() as connection, zbroker.connect(second_instance.uri) as tcp_connection:
            connection.producer("q").send("one")
            assert list_queued_bodies(tcp_connection) == ["one"]


def test_broker_is_started_when_wait_for_start_expires(uri, name):
    with zbroker.connect(f"{uri}&waitForStart=50"):
        assert find_embedded_processes(name)


@pytest.mark.parametrize(
    ("uri_suffix", "hint"),
    [
        ("?broker.persistant=false", r"broker\.persistent"),
        ("?marshall=false", "'marshal'"),
        ("?async=maybe", "true or false"),
        (":61616", "no port"),
    ],
)
def test_invalid_uri_error_includes_a_hint(name, uri_suffix, hint):
    with pytest.raises(zbroker.ConfigurationError, match=hint):
        zbroker.connect(f"vm://{name}{uri_suffix}")
    assert not list_runtime_files(name)
