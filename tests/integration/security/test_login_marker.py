"""A data directory that has had users admits no anonymous client until `zbroker user disable-login`."""

import shutil
import subprocess
import urllib.error
import urllib.request

import pytest
from click.testing import CliRunner

import zbroker
from tests.support.broker import ZBROKER_COMMAND, RunningBroker, wait_until
from tests.support.replica_simulator import JOURNAL_DIRECTORY, ReplicaSimulator
from zbroker.cli.main import main
from zbroker.config_loader.security_marker import LOGIN_MARKER_NAME

CONFIG_WITH_USER = '[[security.users]]\nname = "ann"\npassword = "secret"\n'


def run_command(data_directory, *arguments, exit_code=0):
    result = CliRunner().invoke(main, [*map(str, arguments), "--data", str(data_directory)], input="secret\n")
    assert result.exit_code == exit_code, result.output
    return result.output


def is_login_accepted(uri, **credentials):
    try:
        zbroker.connect(uri, **credentials).close()
    except zbroker.AccessDeniedError:
        return False
    return True


def get_http_status(broker):
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            f"{broker.http_uri}/metrics"
        ) as response:
            return response.status
    except urllib.error.HTTPError as error:
        with error:
            return error.code


@pytest.mark.parametrize("damage", ["deleted", "emptied"])
def test_lost_users_file_admits_no_client_until_login_is_disabled(tmp_path, damage):
    broker = RunningBroker(tmp_path, workers=1, http=True)
    users_path = broker.data_directory / "users.toml"
    run_command(broker.data_directory, "user", "add", "ann")
    assert "has 1 user(s)" in run_command(broker.data_directory, "user", "disable-login", exit_code=1)
    users_path.unlink() if damage == "deleted" else users_path.write_text("")
    with broker:
        assert not is_login_accepted(broker.uri)
        assert not is_login_accepted(f"vm://{broker.name}")
        assert get_http_status(broker) == 401
        assert "zbroker user disable-login" in broker.read_log()
        run_command(broker.data_directory, "user", "disable-login")
        assert broker.reload()
        wait_until(lambda: is_login_accepted(broker.uri) and get_http_status(broker) == 200)
    assert "does not require a login" in run_command(broker.data_directory, "user", "disable-login", exit_code=1)


def test_login_requirement_persists_through_a_reload_and_with_the_journal(tmp_path):
    with RunningBroker(tmp_path / "first", workers=1, config="# no users\n") as broker:
        assert broker.reload(CONFIG_WITH_USER)
        assert broker.reload("# no users\n")
        wait_until(lambda: not is_login_accepted(broker.uri, user="ann", password="secret"))
        assert not is_login_accepted(broker.uri)
    moved = RunningBroker(tmp_path / "second", workers=1)
    shutil.copytree(broker.data_directory / "journal", moved.data_directory / "journal")
    with moved:
        assert not is_login_accepted(moved.uri)


def test_embedded_broker_requires_login_after_the_last_user_is_removed(tmp_path):
    run_command(tmp_path, "user", "add", "ann")
    assert "disable-login" in run_command(tmp_path, "user", "remove", "ann")
    name = RunningBroker(tmp_path).name
    assert not is_login_accepted(f"vm://{name}?broker.dataDirectory={tmp_path}")


def test_standby_reads_users_that_were_added_while_it_waited(tmp_path):
    standby = RunningBroker(tmp_path / "standby", workers=1, arguments=["--standby"])
    with RunningBroker(tmp_path / "active", workers=1) as active:
        standby.data_directory = active.data_directory
        with (standby.directory / "broker.log").open("wb") as log:
            standby.process = subprocess.Popen(standby.build_command(), stdout=log, stderr=log, start_new_session=True)
        try:
            wait_until(lambda: "standing by" in standby.read_log())
            run_command(active.data_directory, "user", "add", "ann")
            active.stop()
            wait_until(standby.count_ready_events)
            assert not is_login_accepted(standby.uri)
            assert is_login_accepted(standby.uri, user="ann", password="secret")
        finally:
            standby.__exit__()


@pytest.mark.parametrize("method", ["export", "salvage"])
@pytest.mark.parametrize("user_source", ["users_file", "settings"])
def test_copy_of_a_data_directory_requires_a_login(tmp_path, method, user_source):
    original = RunningBroker(tmp_path / "original", 1, CONFIG_WITH_USER if user_source == "settings" else "")
    restored = RunningBroker(tmp_path / "restored", 1)
    if user_source == "users_file":
        run_command(original.data_directory, "user", "add", "ann")
    with original:
        pass
    if method == "export":
        run_command(original.data_directory, "store", "export", tmp_path / "backup")
        run_command(restored.data_directory, "store", "import", tmp_path / "backup")
    else:
        run_command(original.data_directory, "store", "salvage", restored.data_directory)
    with restored:
        assert not is_login_accepted(restored.uri)
        assert is_login_accepted(restored.uri, user="ann", password="secret") == (user_source == "users_file")
    if user_source == "users_file":
        assert (restored.data_directory / "users.toml").stat().st_mode & 0o777 == 0o600


def test_redirected_export_is_private_and_import_keeps_existing_users(tmp_path):
    backup_path, target = tmp_path / "backup", tmp_path / "target"
    run_command(tmp_path / "data", "user", "add", "ann")
    with RunningBroker(tmp_path, workers=1) as broker:
        pass
    with backup_path.open("wb") as backup:
        backup_path.chmod(0o644)
        subprocess.run(
            [*ZBROKER_COMMAND, "store", "export", "--data", broker.data_directory], stdout=backup, check=True
        )
    assert backup_path.stat().st_mode & 0o777 == 0o600
    run_command(target, "user", "add", "bob")
    assert "Kept the existing" in run_command(target, "store", "import", backup_path)
    assert run_command(target, "user", "list").split() == ["bob", "password"]


@pytest.mark.parametrize("seed", range(3))
def test_followers_copy_the_marker_of_their_leader(seed):
    simulator = ReplicaSimulator(seed).start()
    simulator.wait_for_in_sync_replicas()
    leader = simulator.get_leader()
    offline = next(host for host in simulator.hosts if host is not leader)
    offline.kill()
    leader.disk.create(f"{JOURNAL_DIRECTORY}/{LOGIN_MARKER_NAME}").close()
    simulator.run_for(1000)
    assert [LOGIN_MARKER_NAME in host.disk.list_directory(JOURNAL_DIRECTORY) for host in simulator.hosts].count(
        True
    ) == 2
    offline.start()
    simulator.wait_for_in_sync_replicas()
    offline.kill(loses_power=True)
    assert LOGIN_MARKER_NAME in offline.disk.list_directory(JOURNAL_DIRECTORY)
