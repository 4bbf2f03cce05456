import json
import os
import select
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from tests.support.broker import TIMEOUT_S, ZBROKER_COMMAND, RunningBroker
from tests.support.python_client import drain_queue, get_bodies, receive_messages


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with RunningBroker(tmp_path_factory.mktemp("cli")) as running_broker:
        yield running_broker


@pytest.fixture
def run_cli(server):
    def run_subcommand(command, *arguments, input=b"", stdout=subprocess.PIPE, expected_status=0):
        command_line = [*ZBROKER_COMMAND, command, "-u", server.uri, *arguments]
        result = subprocess.run(command_line, input=input, stdout=stdout, stderr=subprocess.PIPE, timeout=TIMEOUT_S)
        assert (result.returncode, b"Traceback" in result.stderr) == (expected_status, False), result.stderr
        return result

    return run_subcommand


def test_input_lines_round_trip_as_text_messages(run_cli, name):
    run_cli("send", name, input="\ufeffone\r\n\r\n twö \nlast".encode())
    assert run_cli("receive", name, "--browse").stdout.decode() == "one\n twö \nlast\n"
    assert run_cli("receive", name, "-n", "1").stdout == b"one\n"
    assert run_cli("receive", name, "-t", "0").stdout.decode() == " twö \nlast\n"
    assert run_cli("receive", name, "-t", "0", expected_status=4).stdout == b""


def test_options_become_headers_and_typed_properties(run_cli, connection, name):
    run_cli("send", name, "a", "-p", "text=1=2", "-p", "size:=5", "--priority", "9", "--group", "g", "--non-persistent")
    [message] = drain_queue(connection, name)
    assert message.properties == {"text": "1=2", "size": 5}
    assert (message.priority, message.group, message.persistent) == (9, "g", False)


def test_binary_file_round_trips_unchanged(run_cli, name):
    run_cli("send", name, "-f", "-", input=bytes(range(256)))
    assert run_cli("receive", name, "-n", "1", "--raw").stdout == bytes(range(256))


def test_json_lines_preserve_body_properties_and_headers(run_cli, connection, name):
    sent = [
        b"\xff",
        "two\nlines\u2028",
        {"nested": [b"\0", 1.5], "$base64": "x"},
        {"$base64": "AA=="},
        {"$$a": 1},
        None,
    ]
    connection.producer(name, priority=2, correlation_id="c").send_batch(sent, {"raw": b"\1", "n": 1})
    lines = run_cli("receive", name, "--json", "-t", "0").stdout
    assert json.loads(lines.splitlines()[0])["body"] == {"$base64": "/w=="}
    run_cli("send", f"{name}.copy", "--json", input=lines)
    copies = drain_queue(connection, f"{name}.copy")
    assert get_bodies(copies) == sent
    assert (copies[0].properties, copies[0].priority, copies[0].correlation_id) == ({"raw": b"\1", "n": 1}, 2, "c")


@pytest.mark.parametrize(
    ("line", "expected_text"),
    [
        (b"{", "not JSON"),
        (b"[1]", 'a "body"'),
        (b'{"body": 5}', "a body must be"),
        (b'{"body": "", "priorty": 1}', "did you mean 'priority'"),
        (b'{"body": "", "persistent": "no"}', "True or False"),
        (b'{"body": "\xe9"}', "not UTF-8"),
        pytest.param(b"[" * 200_000, "deeply", id="deep"),
    ],
)
def test_invalid_line_is_reported_by_number_and_stops_the_send(run_cli, connection, name, line, expected_text):
    error_output = run_cli(
        "send", name, "--json", input=b'{"body": "a"}\n' + line + b'\n{"body": "b"}', expected_status=1
    ).stderr.decode()
    assert (
        "line 2" in error_output
        and expected_text in error_output
        and "the 1 message(s) before it were sent" in error_output
    )
    assert get_bodies(drain_queue(connection, name)) == ["a"]


def test_atomic_send_is_all_or_nothing(run_cli, connection, name):
    run_cli("send", name, "--atomic", input=b"a\n\xff\n", expected_status=1)
    run_cli("send", name, "--atomic", "b", "c")
    assert get_bodies(drain_queue(connection, name)) == ["b", "c"]


def test_unwritten_message_stays_in_the_queue(run_cli, connection, name):
    connection.producer(name).send("kept")
    with Path("/dev/full").open("wb") as full_device:
        assert b"No space left" in run_cli("receive", name, stdout=full_device, expected_status=1).stderr
    assert get_bodies(drain_queue(connection, name)) == ["kept"]


def test_closed_pipe_exits_without_consuming(server, connection, name):
    with subprocess.Popen([*ZBROKER_COMMAND, "receive", "-u", server.uri, name], stdout=subprocess.PIPE) as receiver:
        receiver.stdout.close()
        connection.producer(name).send("kept")
        assert receiver.wait(TIMEOUT_S) == 141
    assert get_bodies(drain_queue(connection, name)) == ["kept"]


def test_piping_into_head_consumes_exactly_one_message(server, connection, name):
    connection.producer(name).send_batch(map(str, range(100)))
    with subprocess.Popen([*ZBROKER_COMMAND, "receive", "-u", server.uri, name], stdout=subprocess.PIPE) as receiver:
        with subprocess.Popen(["head", "-1"], stdin=receiver.stdout, stdout=subprocess.PIPE) as head:
            receiver.stdout.close()
            assert head.stdout.read() == b"0\n"
        assert receiver.wait(TIMEOUT_S) == 141
    assert get_bodies(drain_queue(connection, name)) == [str(index) for index in range(1, 100)]


@pytest.mark.parametrize("uses_socket", [False, True])
def test_message_that_is_written_but_not_read_stays_in_the_queue(server, connection, name, uses_socket):
    connection.producer(name).send_batch(["a", "b", "c"])
    read_end, write_end = [end.detach() for end in socket.socketpair()] if uses_socket else os.pipe()
    with subprocess.Popen([*ZBROKER_COMMAND, "receive", "-u", server.uri, name], stdout=write_end) as receiver:
        os.close(write_end)
        assert os.read(read_end, 100) == b"a\n"
        assert select.select([read_end], [], [], TIMEOUT_S)[0]
        os.close(read_end)
        assert receiver.wait(TIMEOUT_S) == 141
    assert get_bodies(drain_queue(connection, name)) == ["b", "c"]


def test_bulk_does_not_wait_for_the_reader(server, connection, name):
    connection.producer(name).send_batch(["a", "b"])
    command = [*ZBROKER_COMMAND, "receive", "-u", server.uri, name, "--bulk", "-t", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as receiver:
        assert receiver.wait(TIMEOUT_S) == 0
        assert receiver.stdout.read() == b"a\nb\n"
    assert drain_queue(connection, name) == []


def test_line_is_sent_while_the_input_is_still_open(server, connection, name):
    with subprocess.Popen(
        [*ZBROKER_COMMAND, "send", "-u", server.uri, name], stdin=subprocess.PIPE, bufsize=0
    ) as sender:
        sender.stdin.write(b"early\n")
        assert get_bodies(receive_messages(connection.consumer(name), 1)) == ["early"]
    assert sender.returncode == 0


def test_exit_codes_distinguish_failures(run_cli, tmp_path, name):
    run_cli("send", name, "x", "-u", f"ipc://{tmp_path}/none", expected_status=3)
    run_cli("receive", name, "-s", "a =", expected_status=1)
    run_cli("receive", name, "-t", "nan", expected_status=2)
    run_cli("send", name, "x", "-p", "bare", expected_status=2)
    run_cli("send", name, "-f", "-", "-p", "a:=[1]", expected_status=1)


@pytest.mark.parametrize(
    "options", [["--producers", "2", "--properties"], ["--asyncio", "--persistent"], ["--latency"]]
)
def test_bench_reports_results(run_cli, options):
    results = json.loads(run_cli("bench", "-n", "101", "--json", *options).stdout)
    assert results["messages"] == 101 and min(results.values()) > 0


def list_redelivery_counts(connection, queue):
    return [message.redeliveries for message in drain_queue(connection, queue)]


def test_output_error_does_not_count_as_a_failed_delivery(run_cli, connection, name):
    connection.producer(name).send_batch(["a", "b"])
    with Path("/dev/full").open("wb") as full_device:
        assert b"message.ack()" not in run_cli("receive", name, stdout=full_device, expected_status=1).stderr
    assert list_redelivery_counts(connection, name) == [0, 0]


@pytest.mark.parametrize("signal_number", [None, signal.SIGTERM, signal.SIGHUP])
def test_broken_pipe_or_signal_does_not_count_as_a_failed_delivery(server, connection, name, signal_number):
    connection.producer(name).send_batch(["a", "b"])
    command = ["env", "--default-signal=HUP", *ZBROKER_COMMAND, "receive", "-u", server.uri, name]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as receiver:
        assert select.select([receiver.stdout], [], [], TIMEOUT_S)[0]
        if signal_number is None:
            receiver.stdout.close()
        else:
            receiver.send_signal(signal_number)
        assert receiver.wait(TIMEOUT_S) == (141 if signal_number is None else 130)
    assert list_redelivery_counts(connection, name) == [0, 0]
