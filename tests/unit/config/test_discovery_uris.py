"""Connector and discovery URIs, and the reconnect backoff that they configure."""

import pytest

from tests.support.discovery import SECRET, build_network_config
from zbroker.bridge.backoff import ReconnectBackoff
from zbroker.client.options import ConnectionConfig
from zbroker.config.connector_uris import ReconnectPolicy, find_ignored_options, parse_connector
from zbroker.config_loader.load import load_settings
from zbroker.model.errors import ConfigurationError


@pytest.fixture
def load_toml(tmp_path):
    def load_toml(text):
        (tmp_path / "zbroker.toml").write_text(text)
        return load_settings(str(tmp_path / "zbroker.toml"), data_directory=str(tmp_path))

    return load_toml


@pytest.mark.parametrize(
    ("uri", "links"),
    [
        ("nio://a", [["tcp://a:61616"]]),
        ("static://(tcp://a:1,nio+ssl://[::1]:2,ipc:///run/x)", [["tcp://a:1"], ["ssl://[::1]:2"], ["ipc:///run/x"]]),
        ("masterslave:(tcp://a:1,tcp://b:2)", [["tcp://a:1", "tcp://b:2"]]),
        ("static:(failover:(tcp://a:1,tcp://b:2),tcp://c:3)", [["tcp://a:1", "tcp://b:2"], ["tcp://c:3"]]),
    ],
)
def test_a_connector_makes_one_link_for_each_member_of_its_list(uri, links):
    assert [list(map(str, peer.addresses)) for peer in parse_connector(uri)] == links


def test_the_attempt_limit_of_a_failover_uri_does_not_stop_its_connector():
    failover_uri = "failover:(tcp://a,tcp://b)?maxReconnectAttempts=1&randomize=false&initialReconnectDelay=7"
    [peer] = parse_connector(f"static:({failover_uri})?maxReconnectDelay=9")
    assert (peer.reconnect_policy, peer.randomize) == (ReconnectPolicy(initial_delay_ms=7, max_delay_ms=9), False)


def test_openwire_options_are_reported_as_ignored():
    assert find_ignored_options("static:(tcp://a?wireFormat.cacheSize=1&keepAlive=true)") == ["wireFormat.cacheSize"]


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        (build_network_config("static:(tcp://a)?maxReconectDelay=1"), "did you mean 'maxReconnectDelay'"),
        (build_network_config("static:(tcp://a)?maxReconnectDelay=soon"), "maxReconnectDelay: must be a whole number"),
        (build_network_config("static:(stomp://a)"), "unknown scheme 'stomp'"),
        (build_network_config("static://a"), "name the brokers"),
        (build_network_config("static:(multicast://default)"), "a connector of its own"),
        (build_network_config("tcp://user:word@a"), "as the connector's settings"),
        (build_network_config("multicast://192.0.2.1:1"), "224.0.0.0"),
        (build_network_config("multicast://default?group="), "group must be"),
        (build_network_config("tcp://a:61616", "static:(nio://a)"), "a name of its own"),
        (build_network_config("tcp://a", excluded=["nothing://x"]), r"excluded\[0\]"),
        (build_network_config("tcp://a", static_bridge=True), "would forward nothing"),
        (build_network_config(secret=SECRET[1:]), "at least 32 random"),
        (build_network_config(secret="ab" * 16), "at least 32 random"),
        ('listen = ["ipc:///x?discoveryUri=multicast://default"]', "IPv4"),
        ('listen = ["tcp://a:1?discoveryUri=tcp://b"]', "write multicast://default"),
    ],
)
def test_an_invalid_network_setting_reports_the_cause(load_toml, text, expected_error):
    with pytest.raises(ConfigurationError, match=expected_error):
        load_toml(text)


@pytest.mark.parametrize(
    ("text", "user"),
    [
        (build_network_config("tcp://a", user="u"), "u"),
        (build_network_config("multicast://default", user="u"), ""),
        (build_network_config("multicast://default", user="u", secret=SECRET), "u"),
        (build_network_config("multicast://default", user="u", anonymous=True), "u"),
    ],
)
def test_credentials_are_sent_only_to_configured_or_trusted_brokers(load_toml, text, user):
    settings = load_toml(text).network
    assert settings.get_credentials(settings.connectors[0]) == (user, "")


@pytest.mark.parametrize(
    ("uri", "expected_error"),
    [
        ("discovery:(tcp://a)", "write multicast://default"),
        ("discovery:(multicast://default)?secret=short", r"secret=\*\*\*: the secret must"),
        ("discovery:(multicast://default)?discovered.nothing=1", "unknown option 'nothing'"),
        ("fanout:(multicast://default,tcp://a)", "one multicast group"),
        ("peer://group?persistent=true", "needs a name"),
        ("peer://group/name?persistant=true", "did you mean 'persistent'"),
    ],
)
def test_an_invalid_client_uri_reports_the_cause(uri, expected_error):
    with pytest.raises(ConfigurationError, match=expected_error):
        ConnectionConfig(uri)


def test_the_backoff_limit_is_higher_after_a_rejection_and_a_stable_link_resets_the_delay():
    backoff = ReconnectBackoff(ReconnectPolicy())
    assert [backoff.get_next_delay_s(None) for _ in range(6)] == [0.1, 0.2, 0.4, 0.8, 1, 1]
    assert [backoff.get_next_delay_s(2.9) for _ in range(4)] == [2, 4, 5, 5]
    assert backoff.get_next_delay_s(3) == 0.1


def test_a_connector_stops_after_max_attempts():
    backoff = ReconnectBackoff(ReconnectPolicy(max_attempts=3, use_exponential_backoff=False))
    assert [backoff.get_next_delay_s(None) for _ in range(3)] == [0.1, 0.1, None]
