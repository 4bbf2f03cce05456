"""A vm:// name refers to one journal, and to a directory that no other user controls."""

import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

import zbroker
from tests.support.broker import TIMEOUT_S, RunningBroker, wait_until
from tests.support.vm import find_embedded_processes, list_runtime_files
from zbroker.transport import local_endpoint, name_registry


@pytest.fixture
def temporary_roots(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(local_endpoint, "RUNTIME_ROOT", tmp_path_factory.mktemp("tmp"))
    monkeypatch.setattr(local_endpoint, "STATE_ROOT", tmp_path_factory.mktemp("var"))


@pytest.mark.parametrize("method_name", ["stop", "kill"])
def test_client_fails_or_waits_while_the_served_broker_is_down(own_server, data_home, method_name):
    uri = f"vm://{own_server.name}"
    getattr(own_server, method_name)()
    with pytest.raises(zbroker.ConnectionFailedError, match="is stopped"):
        zbroker.connect(uri)
    with ThreadPoolExecutor(1) as thread_pool:
        connect_future = thread_pool.submit(
            zbroker.connect, f"failover:({uri})?maxReconnectDelay=50", timeout=TIMEOUT_S
        )
        own_server.start()
        with connect_future.result() as connection, zbroker.connect(own_server.uri) as tcp_connection:
            connection.producer("q").send("one")
            assert [message.body for message in tcp_connection.browse("q")] == ["one"]
    assert not data_home.exists()


def test_served_broker_rejects_the_name_of_an_embedded_broker(tmp_path, name, data_home):
    served_broker = RunningBroker(tmp_path / "served", workers=1, name=name)
    with zbroker.connect(f"vm://{name}") as connection:
        connection.producer("q").send("kept")
        with pytest.raises(AssertionError, match="an embedded broker is running"):
            served_broker.start()
    wait_until(lambda: not list_runtime_files(name) and not find_embedded_processes(name))
    with pytest.raises(AssertionError, match="belongs to an embedded broker"):
        served_broker.start()
    served_broker.data_directory = data_home / "zbroker" / name
    with served_broker, zbroker.connect(f"vm://{name}") as connection:
        assert [message.body for message in connection.browse("q")] == ["kept"]


def test_owner_record_survives_a_reboot_but_not_its_data_directory(temporary_roots, tmp_path):
    name_registry.reserve_served_name("orders", str(tmp_path))
    shutil.rmtree(local_endpoint.find_user_directory(local_endpoint.RUNTIME_ROOT))
    assert name_registry.find_owner("orders").uses_directory(str(tmp_path))
    shutil.rmtree(tmp_path)
    assert name_registry.find_owner("orders") is None


def test_owner_on_an_unmounted_file_system_keeps_its_name(tmp_path):
    assert not name_registry.NameOwner(False, str(tmp_path / "data"), str(tmp_path)).is_obsolete()


def test_unwritable_record_is_logged_and_does_not_prevent_the_start(temporary_roots, tmp_path, caplog):
    local_endpoint.STATE_ROOT.rmdir()
    name_registry.reserve_served_name("orders", str(tmp_path))
    assert "cannot record the owner" in caplog.text
    assert name_registry.find_owner("orders") is not None


@pytest.mark.parametrize("entry_type", ["file", "symlink", "directory"])
def test_occupied_directory_name_yields_one_private_fallback(tmp_path, entry_type):
    occupied_path = tmp_path / f"zbroker-{os.geteuid()}"
    if entry_type == "file":
        occupied_path.touch()
    elif entry_type == "symlink":
        occupied_path.symlink_to(tmp_path)
    elif os.geteuid() == 0:
        for directory in (occupied_path, tmp_path / f"{occupied_path.name}-0"):
            directory.mkdir(mode=0o700)
            (directory / "selected").touch()
            os.chown(directory, 65534, 65534)
    else:
        pytest.skip("creating another user's directory needs root")
    with ThreadPoolExecutor(8) as thread_pool:
        [fallback] = set(thread_pool.map(local_endpoint.ensure_user_directory, [tmp_path] * 8))
    file_stat = fallback.lstat()
    assert (file_stat.st_uid, file_stat.st_mode) == (os.geteuid(), stat.S_IFDIR | 0o700)
    occupied_path.rename(tmp_path / "released")
    assert local_endpoint.ensure_user_directory(tmp_path) == fallback


@pytest.mark.parametrize("has_config", [False, True])
def test_uri_without_data_directory_reopens_the_embedded_owners_journal(tmp_path, name, data_home, has_config):
    config_path = tmp_path / "zbroker.toml"
    config_path.write_text("advisories = false")
    with zbroker.connect(f"vm://{name}?broker.dataDirectory={tmp_path}/data") as connection:
        connection.producer("q").send("first")
    with zbroker.connect(f"vm://{name}" + (f"?brokerConfig={config_path}" if has_config else "")) as connection:
        connection.producer("q").send("second")
        assert [message.body for message in connection.browse("q")] == ["first", "second"]
    assert not data_home.exists()


def test_embedded_broker_does_not_start_while_its_journal_is_unmounted(tmp_path, name, monkeypatch):
    owner = name_registry.NameOwner(True, str(tmp_path / "data"), str(tmp_path))
    monkeypatch.setattr("zbroker.client.vm.connector.find_owner", lambda _: owner)
    with pytest.raises(zbroker.ConnectionFailedError, match="mount its file system"):
        zbroker.connect(f"vm://{name}")
