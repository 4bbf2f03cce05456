import json
import socket
import subprocess
from pathlib import Path

import pytest
from click.testing import CliRunner

import zbroker
from tests.support.broker import TIMEOUT_S, ZBROKER_COMMAND, RunningBroker
from zbroker.cli.main import main


def run_user_command(data_directory, *arguments, password=None):
    return CliRunner().invoke(main, ["user", *arguments, "--data", str(data_directory)], input=password)


def test_users_are_added_changed_and_removed(tmp_path):
    assert run_user_command(tmp_path, "add", "zoë", "-g", "staff,admins", password="sésame\r\n").exit_code == 0
    assert run_user_command(tmp_path, "add", "till", "--certificate", "CN=till, O=Example").exit_code == 0
    assert run_user_command(tmp_path, "groups", "till", "shops").exit_code == 0
    assert json.loads(run_user_command(tmp_path, "list", "--json").stdout) == [
        {"name": "zoë", "login": "password", "groups": ["staff", "admins"]},
        {"name": "till", "login": "certificate", "groups": ["shops"]},
    ]
    path = tmp_path / "users.toml"
    assert "sésame" not in path.read_text() and path.stat().st_mode & 0o777 == 0o600
    assert run_user_command(tmp_path, "remove", "zoë").exit_code == 0
    assert "no users are left" in run_user_command(tmp_path, "remove", "till").output


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        (["add", "ann"], "contains no password"),
        (["add", "till", "--certificate", "CN=other"], "exists"),
        (["add", "twin", "--certificate", "cn = till"], "given twice"),
        (["add", "a\nb", "--certificate", "CN=a"], "printable"),
        (["add", "ann", "--certificate", "/(/"], "bad certificate subject"),
        (["remove", "ann"], "has no 'ann'"),
    ],
)
def test_invalid_edit_leaves_the_users_file_unchanged(tmp_path, arguments, expected_error):
    run_user_command(tmp_path, "add", "till", "--certificate", "CN=till")
    original_text = (tmp_path / "users.toml").read_text()
    result = run_user_command(tmp_path, *arguments, password="")
    assert result.exit_code == 1 and expected_error in result.output
    assert (tmp_path / "users.toml").read_text() == original_text


def test_sighup_reloads_users_and_an_invalid_file_keeps_the_previous_ones(tmp_path):
    def send_and_receive(password, queue="orders"):
        with zbroker.connect(f"{broker.uri}?jms.userName=ann&jms.password={password}") as connection:
            connection.producer(queue).send("hello")
            assert connection.consumer(queue).receive(10).body == "hello"

    with RunningBroker(tmp_path, config="security.max_failed_logins = 2") as broker:
        run_user_command(broker.data_directory, "add", "ann", password="first-secret\n")
        assert broker.reload()
        for index in range(8):  # some of these connections migrate to the other worker
            send_and_receive("first-secret", f"queue{index}")
        run_user_command(broker.data_directory, "passwd", "ann", password="second-secret\n")
        assert broker.reload()
        (broker.data_directory / "users.toml").write_text("[[users]\n")
        assert not broker.reload()
        broker.kill_child("worker 0")
        with pytest.raises(zbroker.AccessDeniedError):
            send_and_receive("first-secret")
        send_and_receive("second-secret")
    assert "-secret" not in broker.read_log()


@pytest.mark.parametrize(("subcommand", "option", "scheme"), [("receive", "--uri", "tcp"), ("why", "--url", "http")])
def test_password_is_redacted_from_the_process_title(subcommand, option, scheme):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(TIMEOUT_S)
        uri = f"{scheme}://ann:title-secret@127.0.0.1:{listener.getsockname()[1]}"
        with subprocess.Popen([*ZBROKER_COMMAND, subcommand, "orders", option, uri]) as command:
            try:
                with listener.accept()[0]:
                    title = Path(f"/proc/{command.pid}/cmdline").read_text()
            finally:
                command.kill()
    assert f"{subcommand} orders" in title and "title-secret" not in title
