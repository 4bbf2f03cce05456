"""A startup error is reported in one line, and a broker without users accepts only local clients."""

import socket
import subprocess
import sys

import pytest

from tests.support.broker import TIMEOUT_S, RunningBroker
from tests.support.paths import REPOSITORY_ROOT
from tests.support.stomp_socket_client import PERSISTENT


def get_startup_error(command):
    """Run a broker that must fail to start, and return its last line of output."""
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_S)
    assert result.returncode == 1, result.stderr
    *log, last_line = result.stderr.splitlines()
    assert "Traceback" not in result.stderr
    assert all(" supervisor: " in line or " store: " in line for line in log), result.stderr
    return last_line


def test_second_broker_on_a_data_directory_fails_and_the_first_continues(running_broker, broker):
    assert f"{running_broker.data_directory} is in use" in get_startup_error(
        RunningBroker(running_broker.directory).build_command()
    )
    for number in range(4):
        broker.connect().send(f"q{number}", "", PERSISTENT)
    assert running_broker.count_ready_events() == 1


def test_error_names_the_port_in_use(tmp_path):
    broker = RunningBroker(tmp_path)
    with socket.create_server(("127.0.0.1", broker.stomp_port)):
        assert f"127.0.0.1:{broker.stomp_port}: the address is in use" in get_startup_error(broker.build_command())


def test_error_names_the_unwritable_directory(tmp_path):
    broker = RunningBroker(tmp_path)
    broker.data_directory.touch()  # unlike a missing permission, this stops root too
    assert f"cannot write to the directory {broker.data_directory}" in get_startup_error(broker.build_command())


def test_error_names_the_run_directory_that_cannot_be_created(tmp_path):
    broker = RunningBroker(tmp_path)
    broker.data_directory.mkdir()
    (broker.data_directory / "run").touch()
    assert str(broker.data_directory / "run") in get_startup_error(broker.build_command())


@pytest.mark.parametrize(
    ("config", "flags", "expected_text"),
    [
        ("[limits]\nmax_mesage_bytes = 2000", [], "max_message_bytes"),
        ("workers = [", [], "zbroker.toml"),
        ("", ["-w", "0"], "workers"),
        ("", ["--listen", "tpc://127.0.0.1:0"], "tpc"),
        ("", ["-c", "missing.toml"], "missing.toml"),
    ],
)
def test_error_names_the_invalid_setting(tmp_path, config, flags, expected_text):
    assert expected_text in get_startup_error(RunningBroker(tmp_path, config=config).build_command() + flags)


def test_damaged_journal_stops_the_broker_and_is_not_modified(running_broker, client):
    client.send_all("q", ["a message to damage", "a later one"], PERSISTENT)
    running_broker.stop()
    [segment] = [
        path for path in running_broker.data_directory.glob("journal/*.journal") if b"to damage" in path.read_bytes()
    ]
    damaged = segment.read_bytes().replace(b"to damage", b"is broken")
    segment.write_bytes(damaged)
    line = get_startup_error(running_broker.build_command())
    assert segment.name in line and "zbroker store salvage" in line
    assert segment.read_bytes() == damaged


def test_child_that_cannot_boot_stops_the_broker_instead_of_looping(tmp_path):
    broker = RunningBroker(tmp_path)
    arguments = broker.build_command()[broker.build_command().index("serve") :]
    exit_after_fork = "import os, runpy; os.register_at_fork(after_in_child=lambda: os._exit(3)); "
    command = [sys.executable, "-P", "-c", exit_after_fork + "runpy.run_module('zbroker', run_name='__main__')"]
    assert "cannot start: it exited with status 3" in get_startup_error(command + arguments)
    assert not (broker.data_directory / "run").exists()


def test_data_directory_may_be_deeper_than_a_socket_path_allows(tmp_path):
    with RunningBroker(tmp_path / ("deep" * 40)) as running_broker:
        assert running_broker.stop() == 0


def test_remote_client_is_rejected_while_there_are_no_users(tmp_path):
    unshare_command = ["unshare", "--map-root-user", "--net"]
    if subprocess.run(["env", *unshare_command, "ip", "link", "set", "lo", "up"], capture_output=True).returncode:
        pytest.skip("needs unshare, ip and the privilege to make a network namespace")
    command = [*unshare_command, sys.executable, "-m", "tests.integration.runtime.remote_client_probe", tmp_path]
    output = subprocess.check_output(command, cwd=REPOSITORY_ROOT, timeout=TIMEOUT_S)
    local_response, remote_response, _ = output.decode().split("\0")
    assert local_response.startswith("CONNECTED")
    assert remote_response.strip().startswith("ERROR") and "only clients on its own host" in remote_response
