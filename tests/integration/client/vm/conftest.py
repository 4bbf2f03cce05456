import pytest

from tests.support.broker import RunningBroker


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with RunningBroker(tmp_path_factory.mktemp("vm"), workers=3) as running_broker:
        yield running_broker


@pytest.fixture
def uri(server):
    return f"vm://{server.name}?create=false"


@pytest.fixture
def own_server(tmp_path):
    with RunningBroker(tmp_path, workers=1) as running_broker:
        yield running_broker


@pytest.fixture(autouse=True)
def data_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "share"))
    return tmp_path / "share"
